//! Questions about a flow: the one that a captured frame poses, and the network that one means.

use std::net::IpAddr;
use std::sync::Arc;

use sidelane_api::messages::{Explanation, FlowQuery};

use super::Inspector;
use super::explain::Explainer;
use crate::compile::Error;
use crate::snapshot::{Network, Service, Tables};
use crate::wire::ethernet;
use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::transport::{Flow, Ports};

pub fn explain(inspector: &Inspector, query: &FlowQuery) -> Result<Explanation, Error> {
    let network = network_of(inspector.cx.tables, query)?;
    let (ports, protocol) = (Ports::new(query.client.port(), query.vip.port()), query.protocol);
    match (query.client.ip(), query.vip.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            Ok(Explainer::tell(inspector, network, Flow { source, destination, ports, protocol }))
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            Ok(Explainer::tell(inspector, network, Flow { source, destination, ports, protocol }))
        }
        (client, vip) => Err(Error::invalid(
            "client",
            format_args!("{client} and {vip} are of different address families"),
            "give two IPv4 or two IPv6 addresses",
        )),
    }
}

/// The flow of a frame from `port` to a VIP, unless the tables of `generation` have been replaced.
pub fn flow_of(tables: &Tables, port: usize, frame: &[u8], generation: u64) -> Option<FlowQuery> {
    let tables = Some(tables).filter(|tables| tables.generation == generation)?;
    let link = ethernet::Header::parse(frame).ok()?;
    let network = tables.networks.get(tables.networks.port(port).id(link.vlan()))?;
    with_datagram!(AnyDatagram::parse(frame, &link).ok()?, |datagram| {
        let flow = Flow::of(&datagram, frame)?;
        let (client, vip) = (flow.sender(), flow.reversed().sender());
        let is_to_vip = tables.index.role(network.id, vip.ip()).is_vip;
        let network = Some(network.config.name.clone());
        is_to_vip.then_some(FlowQuery { protocol: flow.protocol, client, vip, network })
    })
}

/// The network that the query names, or else the only one that it can mean.
fn network_of<'a>(tables: &'a Tables, query: &FlowQuery) -> Result<&'a Network, Error> {
    let choices = |networks: &[&Network]| {
        let names: Vec<_> = networks.iter().map(|network| network.config.name.as_str()).collect();
        format!("pick one with --network: {}", names.join(", "))
    };
    let all: Vec<_> = tables.networks.iter().collect();
    if let Some(name) = &query.network {
        let unknown = || {
            Error::invalid("network", format_args!("there is no network `{name}`"), choices(&all))
        };
        return tables.networks.named(name).ok_or_else(unknown);
    }
    let (source, vip) = (query.client.ip(), query.vip.ip());
    let such =
        |test: &dyn Fn(&Network) -> bool| Vec::from_iter(all.iter().copied().filter(|it| test(it)));
    let role = |network: &Network, address| tables.index.role(network.id, address);
    let (mut meant, mut doubt) = (such(&|it| role(it, vip).is_outer), "is a VIP");
    let is_beside = |network: &Network| network.next_hop(source) == Some(source);
    let mut subject = vip;
    if meant.is_empty() {
        let sends = |network: &Network| {
            let is_inside = |it: &&Arc<Service>| it.backend_network == network.id;
            let has_it = |it: &Arc<Service>| {
                it.config.backends.iter().any(|it| it.addresses.contains(&source))
            };
            let from_vip =
                role(network, source).is_vip && tables.index.transit(network.id).from_backends;
            from_vip || tables.services.iter().flatten().filter(is_inside).any(has_it)
        };
        (meant, subject, doubt) = (such(&sends), source, "is a backend's address");
    } else if !meant.iter().any(|it| is_beside(it)) {
        // The client may be on the backends' network.
        meant = Some(such(&|it| role(it, vip).is_vip && is_beside(it)))
            .filter(|it| it.len() == 1)
            .unwrap_or(meant);
    }
    match (&meant[..], &all[..]) {
        ([network], _) | ([], [network, ..]) => Ok(network),
        ([], []) => Err(Error::invalid("network", "there are no networks", "configure one first")),
        _ => Err(Error::invalid(
            "network",
            format_args!("{subject} {doubt} on several networks"),
            choices(&meant),
        )),
    }
}

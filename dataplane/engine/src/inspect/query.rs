//! Questions about a flow: the one that a captured frame poses, and the network that one means.

use std::net::IpAddr;

use sidelane_api::messages::{Explanation, FlowQuery};

use super::Inspector;
use super::explain::Explainer;
use crate::compile::Error;
use crate::snapshot::{Network, Tables};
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

/// The flow of a frame from `port`, unless the tables of `generation` have been replaced.
pub fn flow_of(tables: &Tables, port: usize, frame: &[u8], generation: u64) -> Option<FlowQuery> {
    let tables = Some(tables).filter(|tables| tables.generation == generation)?;
    let link = ethernet::Header::parse(frame).ok()?;
    let network = tables.networks.get(tables.networks.port(port).id(link.vlan()))?;
    let network = Some(network.config.name.clone());
    with_datagram!(AnyDatagram::parse(frame, &link).ok()?, |datagram| {
        let flow = Flow::of(&datagram, frame)?;
        let (client, vip) = (flow.sender(), flow.reversed().sender());
        Some(FlowQuery { protocol: flow.protocol, client, vip, network })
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
    let vip = query.vip.ip();
    let with_vip: Vec<_> =
        all.iter().copied().filter(|network| tables.index.role(network.id, vip).is_vip).collect();
    match (&with_vip[..], &all[..]) {
        ([network], _) | ([], [network, ..]) => Ok(network),
        ([], []) => Err(Error::invalid("network", "there are no networks", "configure one first")),
        _ => Err(Error::invalid(
            "network",
            format_args!("{vip} is a VIP on several networks"),
            choices(&with_vip),
        )),
    }
}

//! Says where a flow goes and why, by the lookups that packets use.

use std::net::IpAddr;

use sidelane_api::config::HashInput;
use sidelane_api::messages::{Explanation, FlowQuery};

use super::{Balancer, Error};
use crate::Time;
use crate::address::Address;
use crate::lifetime::Signal;
use crate::snapshot::{Network, Service};
use crate::steer::{self, Context};
use crate::wire::transport::{Flow, Ports};

impl Balancer {
    pub fn explain(&self, query: &FlowQuery, now: Time) -> Result<Explanation, Error> {
        let (cx, network) = (self.context(now), self.network_of(query)?);
        let (ports, protocol) = (Ports::new(query.client.port(), query.vip.port()), query.protocol);
        match (query.client.ip(), query.vip.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                Ok(explain(self, &cx, network, Flow { source, destination, ports, protocol }))
            }
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                Ok(explain(self, &cx, network, Flow { source, destination, ports, protocol }))
            }
            (client, vip) => Err(Error::invalid(
                "client",
                format_args!("{client} and {vip} are of different address families"),
                "give two IPv4 or two IPv6 addresses",
            )),
        }
    }

    /// The network that the query names, or else the only one that it can mean.
    fn network_of(&self, query: &FlowQuery) -> Result<&Network, Error> {
        let tables = self.tables();
        let choices = |networks: &[&Network]| {
            let names: Vec<_> =
                networks.iter().map(|network| network.config.name.as_str()).collect();
            format!("pick one with --network: {}", names.join(", "))
        };
        let all: Vec<_> = tables.networks.iter().collect();
        if let Some(name) = &query.network {
            let unknown = || {
                Error::invalid(
                    "network",
                    format_args!("there is no network `{name}`"),
                    choices(&all),
                )
            };
            return tables.networks.named(name).ok_or_else(unknown);
        }
        let vip = query.vip.ip();
        let with_vip: Vec<_> = all
            .iter()
            .copied()
            .filter(|network| tables.index.role(network.id, vip).is_vip)
            .collect();
        match (&with_vip[..], &all[..]) {
            ([network], _) | ([], [network, ..]) => Ok(network),
            ([], []) => {
                Err(Error::invalid("network", "there are no networks", "configure one first"))
            }
            _ => Err(Error::invalid(
                "network",
                format_args!("{vip} is a VIP on several networks"),
                choices(&with_vip),
            )),
        }
    }
}

fn explain<A: Address>(
    balancer: &Balancer,
    cx: &Context,
    network: &Network,
    flow: Flow<A>,
) -> Explanation {
    let (vip, name): (IpAddr, _) = (flow.destination.into(), &network.config.name);
    let nothing = |reason| Explanation {
        network: name.clone(),
        service: None,
        backend: None,
        reason,
        mode: None,
        tracked: false,
        next_hop: None,
        health: None,
    };
    let Some(frontend) = cx.tables.index.frontend_of(network.id, &flow) else {
        return nothing(match cx.tables.index.role(network.id, vip).is_vip {
            true => format!(
                "dropped: no service on {vip} has {} port {}",
                flow.protocol,
                flow.ports.destination()
            ),
            false => format!("dropped: {vip} is not a VIP on network {name}"),
        });
    };
    let service = cx.tables.service(frontend.service);
    let tracked =
        steer::existing(cx, frontend, &flow, None).ok().flatten().map(|course| course.backend);
    let tracked = tracked.filter(|&backend| !cx.leaves(frontend, backend, Signal::Datagram));
    let backend = tracked.or_else(|| service.choose(&flow));
    let reason = match backend {
        None => "refused: the service has no backend that takes new flows".into(),
        Some(_) if tracked.is_some() => "the flow has a connection entry for this backend".into(),
        Some(_) => by_hash(service),
    };
    Explanation {
        service: Some(service.config.name.clone()),
        backend: backend
            .and_then(|id| cx.tables.backend(id))
            .map(|(_, backend)| backend.name.clone()),
        mode: Some(frontend.mode),
        tracked: tracked.is_some(),
        next_hop: backend
            .and_then(|id| cx.backend_hop(network.id, id, A::FAMILY).ok())
            .map(|hop| hop.mac()),
        health: backend
            .and_then(|id| cx.tables.backend(id))
            .and_then(|(service, backend)| balancer.health_of(service, backend)),
        ..nothing(reason + &balancer.health_remark(service))
    }
}

fn by_hash(service: &Service) -> String {
    let input = match service.config.hash {
        HashInput::Flow => "the client's address and both ports",
        HashInput::Source => "the client's address",
        HashInput::Ports => "both ports",
    };
    let choice = match service.config.groups.is_empty() {
        true => "it",
        false => "its group by the groups' weights, and then it,",
    };
    format!(
        "the hash of {input} picks {choice} from {} of {} backends",
        service.pool.count(),
        service.backends.len()
    )
}

//! Reads a captured frame as the question that `explain` answers.

use std::net::{Ipv4Addr, Ipv6Addr};

use sidelane_api::messages::FlowQuery;

use crate::snapshot::Tables;
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::ip::Datagram;
use crate::wire::transport::Flow;

/// The flow of a frame from `port`, unless the tables of `generation` have been replaced.
pub fn flow_of(tables: &Tables, port: usize, frame: &[u8], generation: u64) -> Option<FlowQuery> {
    let tables = Some(tables).filter(|tables| tables.generation == generation)?;
    let link = ethernet::Header::parse(frame).ok()?;
    let network = tables.networks.get(tables.networks.port(port).id(link.vlan()))?;
    let network = Some(network.config.name.clone());
    match link.ethertype {
        ethernet::IPV4 => query::<Ipv4Addr>(frame, link.length(), network),
        ethernet::IPV6 => query::<Ipv6Addr>(frame, link.length(), network),
        _ => None,
    }
}

fn query<A: Address>(frame: &[u8], start: usize, network: Option<String>) -> Option<FlowQuery> {
    let flow = Flow::of(&Datagram::<A>::parse(frame, start).ok()?, frame)?;
    Some(FlowQuery {
        protocol: flow.protocol,
        client: flow.sender(),
        vip: flow.reversed().sender(),
        network,
    })
}

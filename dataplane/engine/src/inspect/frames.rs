//! Reads a captured frame as the question that `explain` answers.

use sidelane_api::messages::FlowQuery;

use crate::snapshot::Tables;
use crate::wire::ethernet;
use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::transport::Flow;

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

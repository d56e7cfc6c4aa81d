//! A translation is a decision, and lasts only as long as what it was decided from.

use sidelane_api::config::Protocol;

use super::keeps_source;
use crate::conntrack::AnyTagged;
use crate::snapshot::Frontend;
use crate::steer::Context;
use crate::wire::address::family;
use crate::wire::transport::Ports;

/// Whether a flow from `client` can't be made to come from `source` any more: the target port is
/// another, the address is gone, or a service has come to listen there. A connection that opens also
/// follows a change between `dnat` and `full-nat`. A UDP flow keeps what works.
#[inline(never)]
pub fn is_outdated(
    cx: &Context,
    frontend: &Frontend,
    backend: u32,
    client: AnyTagged,
    source: AnyTagged,
) -> bool {
    let Some((service, backend)) = cx.tables.backend(backend) else { return false };
    let (index, network, protocol) =
        (&cx.tables.index, frontend.backend_network, frontend.protocol);
    let (port, seen) = (Ports(client.tag).destination(), Ports(source.tag));
    let target = backend.targets[family(frontend.vip)].and_then(|target| target.address);
    let is_ours = index.role(network, source.address).is_ours();
    // It may be a peer's own. Flow sync ends the flows of a peer that is gone.
    let is_balancers = is_ours || cx.send_queue.has_peers() && source.address != client.address;
    let has_address = match keeps_source(frontend.mode, Some(client.address), target) {
        _ if protocol == Protocol::Udp => is_balancers || source.address == client.address,
        true => !is_ours,
        false => is_balancers,
    };
    !has_address
        || seen.destination() != service.target_port(backend, protocol, port)
        || is_ours && index.listens(network, source.address, protocol, seen.source()).is_some()
}

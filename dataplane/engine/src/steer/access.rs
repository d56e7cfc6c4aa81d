//! Whom a service lets in: the clients in its `allow`, and the peers that its backends have dialled.
//!
//! The burst path doesn't ask about a flow whose entry is fresh. So when a list is narrowed, none of
//! the service's entries counts as fresh for a while.

use std::net::IpAddr;

use super::{Context, Stop, egress, limits};
use crate::DropReason::{NoConnection, NoEgress, NotAllowed};
use crate::conntrack::{Association, RawEntry, RecordKind, Signal};
use crate::snapshot::{Frontend, NetworkId, Tracking};
use crate::table::{Cells, Meta};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// Whether a flow with this client may go on, or with this peer if a backend has opened it.
#[inline(never)]
pub fn check(
    cx: &Context,
    frontend: &Frontend,
    remote: IpAddr,
    is_egress: bool,
) -> Result<(), Stop> {
    let service = cx.tables.service(frontend.service);
    // With one arm, a backend under NAT needs no `egress` to open associations from its port.
    let needs_egress = service.egress.is_some() || service.backend_network != service.network;
    let (is_allowed, reason) = match is_egress && needs_egress {
        true => (service.has_egress_to(remote), NoEgress),
        false => (service.allows(remote), NotAllowed),
    };
    if is_allowed { Ok(()) } else { Err(Stop::Denied { reason, service: service.id }) }
}

/// Checks a TCP or UDP packet to a guarded frontend, whose flow has this entry.
#[inline(never)]
pub fn guard<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: Flow<A>,
    entry: Option<Meta>,
    signal: Signal,
) -> Result<(), Stop> {
    // It is no client's. The general path looks for that first.
    if egress::on_service_port(cx, frontend, &flow, entry, signal)?.is_some() {
        return Err(NoConnection.into());
    }
    check(cx, frontend, flow.source.into(), false)?;
    limits::admit_if_new(cx, frontend, entry, signal)
}

/// Whether every service on a VIP shuts an address out. That decides for packets without ports.
pub fn is_shut_out<A: Address>(cx: &Context, network: NetworkId, source: A, vip: A) -> bool {
    let role = cx.tables.index.role(network, vip);
    let mut services =
        cx.tables.index.guarded(network, vip).iter().map(|&id| cx.tables.service(id));
    role.is_vip
        && !(role.is_open || role.is_own)
        && !services.any(|service| service.allows(source) || service.has_egress_to(source))
}

/// Whether a connection's entry is of a flow that a backend has opened.
pub fn is_egress(kind: RecordKind, frontend: &Frontend, cells: &Cells) -> bool {
    frontend.tracking == Tracking::Egress
        || kind.record_type().association(cells).is_some_and(Association::is_egress)
}

/// Frees the room of a connection whose packets would all be dropped.
pub fn remove_if_shut_out(cx: &Context, kind: RecordKind, meta: Meta, cells: Cells) -> Option<()> {
    let frontend = cx.tables.index.frontend(meta.owner()).filter(|it| it.is_guarded)?;
    let remote = kind.record_type().shown(&cells)?.client.address;
    check(cx, frontend, remote, is_egress(kind, frontend, &cells)).err()?;
    let (entry, context) =
        (RawEntry::new(kind, frontend.id, cells), cx.subject(kind, meta)?.0.context());
    cx.count(Some(cx.records.table(kind).take(entry.owner, &cells)?.0), None);
    cx.records.remove_exactly(&entry.twin(&context)?)
}

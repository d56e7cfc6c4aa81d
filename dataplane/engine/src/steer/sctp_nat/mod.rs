//! SCTP under NAT.
//!
//! An association has one *leg* for each network and family on which it reaches its backend. On a
//! leg the backend knows the client by one address, whichever path a packet took, and replies take
//! the path that was last active. All legs have the same ports, as SCTP demands.

mod bind;
mod legs;

pub use legs::Legs;
use legs::ReplyPlace;
use sidelane_api::config::Protocol::Sctp;

use super::nat::reply_plan;
use super::ports::PortSearch;
use super::sctp::{SctpPath, SteeredPath, listed};
use super::{Context, Plan, Rewrite, Steered, Stop};
use crate::DropReason::NatPortsExhausted;
use crate::conntrack::{Tagged, reply_key};
use crate::snapshot::{Frontend, NetworkId, Service};
use crate::table::ANY_OWNER;
use crate::wire::address::{Address, family};
use crate::wire::sctp::{Chunk, Summary};
use crate::wire::transport::{Flow, Ports};

/// The ports in a leg's entry for replies before the client has used that leg.
const NO_PATH: u32 = 0;

/// Steers a client's packet, and makes or keeps up its association's records and legs.
pub fn from_client<'a, A: Address>(
    cx: &'a Context<'a>,
    search: &mut PortSearch,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    packet: &[u8],
    may_wait: bool,
) -> Result<Steered<'a, A>, Stop> {
    let SteeredPath { binding, meta, opens } =
        SctpPath::new(cx, frontend, *flow).steer(packet, may_wait)?;
    let legs = Legs::new(cx, frontend, binding.backend, binding.association.id, flow)?;
    if opens {
        legs.end_if_outdated()?;
    }
    let summary = Summary::of(packet);
    let listed = listed(summary, packet);
    let offered = listed.as_deref().filter(|_| matches!(summary.chunk, Chunk::Init(_)));
    let plan = legs.steer(search, meta, offered)?;
    Ok((plan, listed.map(|_| legs.peers())))
}

/// Where the record would be that makes a backend's packet a reply.
#[inline(always)]
pub fn place_of_reply<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> ReplyPlace<'a> {
    let (source, destination) = reply_key(network, &flow.reversed());
    cx.records.leg_replies.place(ANY_OWNER, (source.into(), destination.into()))
}

/// The plan of a packet from a backend, if it is a reply, and its association's id.
pub fn existing_reply<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Result<Option<(Plan<'a, A>, u64)>, Stop> {
    let Some(entry) = place_of_reply(cx, network, flow).find() else { return Ok(None) };
    let (client, id) = entry.value;
    let client = client.narrow().filter(|client| client.tag != NO_PATH);
    let Some((frontend, client)) = cx.live(entry.meta)?.zip(client) else { return Ok(None) };
    Ok(Some((reply_plan(frontend, entry.meta.backend(), client), id)))
}

/// Steers a packet from a backend, if it is a reply or opens an association.
pub fn from_backend<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    packet: &[u8],
) -> Result<Option<Steered<'a, A>>, Stop> {
    let summary = Summary::of(packet);
    if let Chunk::Init(tag) = summary.chunk
        && !cx.tables.index.role(network, flow.destination).is_ours()
    {
        open_from_backend(cx, network, flow, tag)?;
    }
    let Some((plan @ Plan { frontend, backend, rewrite: Rewrite::NatReply(to) }, id)) =
        existing_reply(cx, network, flow)?
    else {
        return Ok(None);
    };
    let legs = || Legs::new(cx, frontend, backend, id, &to.reversed());
    if summary.signal().closes()
        && let Some(meta) =
            SctpPath::new(cx, frontend, to.reversed()).close(backend, id, summary)?
    {
        legs()?.follow(meta);
    }
    let vips = listed(summary, packet).map(|listed| legs().map(|legs| legs.vips(&listed)));
    Ok(Some((plan, vips.transpose()?)))
}

/// Sets up the association of an INIT that a backend sends from its target port, so that the peer
/// sees it come from the VIP.
fn open_from_backend<A: Address>(
    cx: &Context,
    network: NetworkId,
    flow: &Flow<A>,
    tag: u32,
) -> Result<(), Stop> {
    let mut services = cx.tables.index.nat(network).sctp.iter().map(|&id| cx.tables.service(id));
    let Some((frontend, backend, port)) = services.find_map(|service| served_by(cx, service, flow))
    else {
        return Ok(());
    };
    let client =
        Tagged { address: flow.destination, tag: Ports::new(flow.ports.destination(), port).0 };
    let from_client = client.flow_to(frontend.vip(), Sctp);
    let path = SctpPath::new(cx, frontend, from_client);
    if path.known()?.is_some_and(|(meta, _)| meta.backend() != backend && !meta.state().has_ended())
    {
        // Another backend has an association with this peer from the same VIP and port.
        return Err(NatPortsExhausted.into());
    }
    let (binding, meta) = path.open_from_backend(backend, tag)?;
    let legs = Legs::new(cx, frontend, backend, binding.association.id, &from_client)?;
    let has_port = legs.activate(Tagged::source_of(&flow.reversed()).into(), meta)?;
    has_port.then_some(()).ok_or(NatPortsExhausted.into())
}

/// The frontend, backend and service port for which `flow`'s source is the target.
fn served_by<'a, A: Address>(
    cx: &Context,
    service: &'a Service,
    flow: &Flow<A>,
) -> Option<(&'a Frontend, u32, u16)> {
    let backend = service
        .backends
        .iter()
        .find(|backend| cx.tables.backends.address(backend.id) == Some(flow.source))?;
    let frontend = service
        .frontends
        .iter()
        .find(|frontend| frontend.protocol == Sctp && family(frontend.vip) == A::FAMILY)?;
    let target = flow.ports.source();
    let ports = service.config.ports.iter().filter(|listed| listed.protocol == Sctp);
    let mut candidates =
        ports.map(|listed| if listed.port.contains(target) { target } else { listed.port.first });
    Some((
        frontend,
        backend.id,
        candidates.find(|&port| service.target_port(backend, Sctp, port) == target)?,
    ))
}

//! SCTP under NAT.
//!
//! An association has one *leg* for each network and family on which it reaches its backend. On a
//! leg the backend knows the client by one address, whichever path a packet took, and replies take
//! the path that was last active. All legs have the same ports, as SCTP demands.

mod bind;
mod legs;

pub use legs::Legs;
use legs::ReplyPlace;

use super::nat::reply_plan;
use super::ports::PortSearch;
use super::sctp::{SctpPath, SteeredPath, listed};
use super::{Arrival, Context, Plan, Rewrite, Steered, Stop, access, egress};
use crate::conntrack::{Association, reply_key};
use crate::snapshot::{Frontend, NetworkId};
use crate::table::ANY_OWNER;
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary};
use crate::wire::transport::Flow;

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
    let opens_legs = matches!(summary.chunk, Chunk::Init(_)) || legs.is_egress();
    let offered = listed.as_deref().filter(|_| opens_legs);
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
    let client = client.narrow::<A>().filter(|client| client.tag != NO_PATH);
    let Some((frontend, client)) = cx.live(entry.meta)?.zip(client) else { return Ok(None) };
    if frontend.is_guarded || Association::is_egress(id) {
        access::check(cx, frontend, client.address.into(), Association::is_egress(id))?;
    }
    Ok(Some((reply_plan(frontend, entry.meta.backend(), client), id)))
}

/// Steers a packet from a backend, if it is a reply or opens an association.
pub fn from_backend<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
) -> Result<Option<Steered<'a, A>>, Stop> {
    let summary = Summary::of(arrival.header);
    if let Chunk::Init(tag) = summary.chunk
        && !cx.tables.index.role(network, flow.destination).is_ours()
    {
        egress::dial_translated(cx, network, flow, tag)?;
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
    if Association::is_egress(id) {
        egress::release(cx, frontend.service, matches!(summary.chunk, Chunk::Init(_)), arrival)?;
    }
    let vips = listed(summary, arrival.header).map(|listed| legs().map(|legs| legs.vips(&listed)));
    Ok(Some((plan, vips.transpose()?)))
}

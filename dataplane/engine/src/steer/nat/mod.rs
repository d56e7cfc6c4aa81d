//! TCP and UDP under NAT.
//!
//! A flow has two entries, one for each direction, so that a packet mostly needs only its own.
//! Whatever changes one changes the other alike, and both are checked against each other then.
//! The reply's entry is also what reserves the port.

mod opening;
mod outdated;
mod sources;

pub use opening::{NatChoice, Opening};
pub use outdated::is_outdated;
use sidelane_api::config::{Mode, Protocol};
pub use sources::{ServicePort, keeps_source};

use super::admission::NewEntry;
use super::ports::{Demand, Need, PortSearch};
use super::{Context, Plan, Rewrite, Stop, access, choice};
use crate::DropReason::{NoBackend, TableFull};
use crate::conntrack::{FullKey, Side, Signal, Tagged, may_reopen, reply_key};
use crate::snapshot::{Frontend, NetworkId};
use crate::table::{ANY_OWNER, Entry, Insertion, Meta, Place, Words};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

#[inline(always)]
pub fn reply_place<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    translated: &Flow<A>,
) -> Place<'a, FullKey<A>, Tagged<A>> {
    cx.records.of().nat_replies.place(ANY_OWNER, reply_key(network, translated))
}

/// The plan of a client's packet that has this entry.
#[inline(always)]
pub fn plan<'a, A: Address>(
    cx: &Context,
    frontend: &'a Frontend,
    meta: Meta,
    source: Tagged<A>,
) -> Result<Plan<'a, A>, Stop> {
    let destination = cx.tables.backends.address(meta.backend()).ok_or(NoBackend)?;
    let rewrite = Rewrite::Nat(source.flow_to(destination, frontend.protocol));
    Ok(Plan { frontend, backend: meta.backend(), rewrite })
}

/// The plan of a backend's packet to this client.
#[inline(always)]
pub fn reply_plan<A: Address>(frontend: &Frontend, backend: u32, client: Tagged<A>) -> Plan<'_, A> {
    let rewrite = Rewrite::NatReply(client.flow_to(frontend.vip(), frontend.protocol).reversed());
    Plan { frontend, backend, rewrite }
}

/// Whether a packet is from the middle of a TCP connection that a peer may be about to tell of.
/// With any other port than the peer gave it, the backend would reset it.
#[inline(always)]
pub fn may_be_a_peers<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
    signal: impl FnOnce() -> Signal,
) -> bool {
    flow.protocol == Protocol::Tcp
        && cx.send_queue.has_peers()
        && frontend.mode == Mode::FullNat
        && signal() != Signal::Open
        && cx.records.of().nat.place_of(frontend.id, flow).find().is_none()
}

/// Steers a client's packet, and makes or keeps up its flow's entries.
pub fn from_client<'a, A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    signal: Signal,
) -> Result<Plan<'a, A>, Stop> {
    let (place, client) =
        (cx.records.of().nat.place_of(frontend.id, flow), Tagged::source_of(flow));
    loop {
        let entry = place.find();
        if frontend.is_guarded {
            access::guard(cx, frontend, *flow, entry.as_ref().map(|it| it.meta), signal)?;
        }
        let meta = match &entry {
            Some(entry) if cx.stays(frontend, flow, entry.meta, signal)? => {
                let decides = signal == Signal::Datagram
                    || signal == Signal::Open
                        && (!entry.meta.state().is_running() || may_reopen(entry.meta, cx.second));
                if !must_translate_anew(cx, frontend, client, entry, decides)
                    && let Some(meta) = keep_up(cx, frontend, flow, entry, signal)?
                {
                    return plan(cx, frontend, meta, entry.value);
                }
                // It needs another source, and keeps its backend. To that, TCP's is a new connection.
                match (signal, entry.meta.state()) {
                    (Signal::Datagram, state) => cx.stamp(frontend, entry.meta.backend(), state),
                    _ => cx.first(frontend, entry.meta.backend(), signal),
                }
            }
            _ => cx.first(frontend, cx.choose(frontend, flow)?, signal),
        };
        let source = allocate(cx, search, frontend, flow, meta)?;
        // If another worker wins the race for the entry, the port reserved here just expires.
        match entry {
            Some(entry) if cx.replace(&entry, meta, source) => {
                if (entry.meta.backend(), entry.value) != (meta.backend(), source) {
                    release(cx, frontend, client, entry.meta.backend(), entry.value);
                }
                return plan(cx, frontend, meta, source);
            }
            Some(_) => {}
            None => match place.insert(meta, source, &NewEntry::connection(cx, frontend)) {
                Insertion::Done => {
                    cx.count(None, Some(meta));
                    return plan(cx, frontend, meta, source);
                }
                Insertion::Exists(_) | Insertion::Contended => {}
                Insertion::Full => {
                    release(cx, frontend, client, meta.backend(), source);
                    return Err(TableFull.into());
                }
            },
        }
    }
}

/// Whether a packet that `decides` its flow's translation finds that out of date.
#[inline(always)]
fn must_translate_anew<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    client: Tagged<A>,
    entry: &Entry<Tagged<A>, Tagged<A>>,
    decides: bool,
) -> bool {
    // A datagram's entry was checked when it was last stamped, unless it is a peer's.
    let is_suspect = || {
        frontend.protocol != Protocol::Udp
            || cx.may_predate_snapshot(entry.meta)
            || cx.send_queue.has_peers()
    };
    decides
        && is_suspect()
        && is_outdated(cx, frontend, entry.meta.backend(), client.into(), entry.value.into())
}

/// Has both entries follow a client's packet. `None` if the flow has lost its port.
#[inline(always)]
fn keep_up<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
    entry: &Entry<Tagged<A>, Tagged<A>>,
    signal: Signal,
) -> Result<Option<Meta>, Stop> {
    let mut meta = cx.advance(frontend, entry.meta, Side::Client, signal);
    if signal == Signal::Datagram && cx.second < cx.tables.recheck_nat_until {
        meta = cx.stamp(frontend, meta.backend(), meta.state());
    }
    let holds_port = meta.says(entry.meta) && !Demand::Urgent.takes_port_of(meta, cx.second)
        || reserve(cx, frontend, flow, meta, entry.value, None)?;
    if holds_port {
        cx.update(entry, meta);
    }
    Ok(holds_port.then_some(meta))
}

fn allocate<A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
) -> Result<Tagged<A>, Stop> {
    let service_port = ServicePort::new(cx, frontend, flow);
    let sources = service_port.sources(cx, flow, meta.backend())?;
    let claim = |number, port, demand| -> Result<_, Stop> {
        let Some(source) = sources.offer(number, port) else { return Ok(None) };
        Ok(reserve(cx, frontend, flow, meta, source, Some(demand))?.then_some(source))
    };
    // The client's own port is free unless it has used it towards this backend at another VIP.
    if sources.is_client
        && let Some(source) = claim(0, flow.ports.source(), Demand::Low)?
    {
        return Ok(source);
    }
    let (backend, port) = (meta.backend(), flow.ports.destination());
    let need = Need { frontend: frontend.id, backend, port, second: cx.second };
    search.find(need, sources.addresses.len(), claim)
}

/// Makes or keeps up the entry for the replies to `source`, unless another flow has it.
fn reserve<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
    source: Tagged<A>,
    demand: Option<Demand>,
) -> Result<bool, Stop> {
    let destination = cx.tables.backends.address(meta.backend()).ok_or(NoBackend)?;
    let place =
        reply_place(cx, frontend.backend_network, &source.flow_to(destination, flow.protocol));
    let client = Tagged::source_of(flow);
    claim(cx, frontend, &place, (meta, client), demand, |entry| {
        entry.meta.owner() == frontend.id && entry.value == client
    })
}

/// Frees a port that the client's flow has no more use for.
fn release<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    client: Tagged<A>,
    backend: u32,
    source: Tagged<A>,
) {
    let Some(destination) = cx.tables.backends.address(backend) else { return };
    let place =
        reply_place(cx, frontend.backend_network, &source.flow_to(destination, frontend.protocol));
    let is_its = |entry: &Entry<_, _>| {
        (entry.meta.owner(), entry.meta.backend(), entry.value) == (frontend.id, backend, client)
    };
    place.find().filter(is_its).inspect(|entry| _ = entry.remove());
}

/// Writes the entry that holds a port, unless another flow has it and doesn't give way.
#[inline(always)]
pub fn claim<K: Words, V: Words + PartialEq>(
    cx: &Context,
    frontend: &Frontend,
    place: &Place<K, V>,
    (meta, value): (Meta, V),
    demand: Option<Demand>,
    is_ours: impl Fn(&Entry<K, V>) -> bool,
) -> Result<bool, Stop> {
    let insert = || place.insert(meta, value, &NewEntry::record(cx, frontend));
    loop {
        let entry = match place.find().map_or_else(insert, Insertion::Exists) {
            Insertion::Exists(entry) => entry,
            Insertion::Done => return Ok(true),
            Insertion::Contended if demand.is_none() => continue,
            Insertion::Contended => return Ok(false),
            Insertion::Full => return Err(TableFull.into()),
        };
        let gives_way = demand.is_some_and(|demand| demand.takes_port_of(entry.meta, cx.second));
        if !is_ours(&entry) && !gives_way && cx.live(entry.meta)?.is_some() {
            return Ok(false);
        }
        if entry.replace(meta, value) {
            return Ok(true);
        }
    }
}

/// Steers a packet from a backend, if it is a reply. Without a signal the entries stay as they are.
pub fn from_backend<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    signal: Option<Signal>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let translated = flow.reversed();
    let Some(entry) = reply_place(cx, network, &translated).find() else { return Ok(None) };
    let Some(frontend) = cx.live(entry.meta)? else { return Ok(None) };
    let twin = cx.records.of().nat.place(frontend.id, entry.value).find();
    let agrees = |twin: &Entry<_, _>| {
        twin.meta.backend() == entry.meta.backend() && twin.value == Tagged::source_of(&translated)
    };
    let Some(twin) = twin.filter(agrees) else { return Ok(None) };
    let client = entry.value.address.into();
    if frontend.is_guarded {
        access::check(cx, frontend, client, false)?;
    }
    // A fresh stamp would hide from the client's next packet that the flow has to move.
    if let Some(signal) = signal
        && !(frontend.has_locality_or_affinity
            && choice::must_come_home(cx, frontend, client, twin.meta))
        && !must_translate_anew(cx, frontend, entry.value, &twin, signal == Signal::Datagram)
    {
        // The port first: it may have been taken since it was read.
        let meta = cx.advance(frontend, twin.meta, Side::Server, signal);
        _ = entry.update(meta) && cx.update(&twin, meta);
    }
    Ok(Some(reply_plan(frontend, entry.meta.backend(), entry.value)))
}

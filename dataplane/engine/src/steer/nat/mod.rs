//! TCP and UDP under NAT.
//!
//! A flow has two entries, one for each direction, so that a packet mostly needs only its own.
//! Whatever changes one changes the other alike, and both are checked against each other then.
//! The reply's entry is also what reserves the port.

mod opening;
mod sources;

pub use opening::{Intent, Outlook};
use sidelane_api::config::{Mode, Protocol};
pub use sources::{Entrance, keeps_source};

use super::ports::PortSearch;
use super::{Context, Course, Stop, choice, sctp_nat};
use crate::DropReason::{NoBackend, TableFull};
use crate::address::Address;
use crate::lifetime::Signal;
use crate::records::{FullKey, Tagged, reply_key};
use crate::snapshot::{Frontend, NetworkId};
use crate::table::{ANY_OWNER, Entry, Insertion, Meta, Place, Words};
use crate::wire::transport::Flow;

#[inline(always)]
pub fn place<'a, A: Address>(
    cx: &Context<'a>,
    frontend: u32,
    flow: &Flow<A>,
) -> Place<'a, Tagged<A>, Tagged<A>> {
    cx.records.of().nat.place(frontend, Tagged::source_of(flow))
}

#[inline(always)]
pub fn reply_place<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    translated: &Flow<A>,
) -> Place<'a, FullKey<A>, Tagged<A>> {
    cx.records.of().nat_replies.place(ANY_OWNER, reply_key(network, translated))
}

/// The course of a client's packet that has this entry.
#[inline(always)]
pub fn course<'a, A: Address>(
    cx: &Context,
    frontend: &'a Frontend,
    meta: Meta,
    source: Tagged<A>,
) -> Result<Course<'a, A>, Stop> {
    let destination = cx.tables.backends.address(meta.backend()).ok_or(NoBackend)?;
    Ok(Course::to(frontend, meta.backend(), Some(source.flow_to(destination, frontend.protocol))))
}

/// The course of a backend's packet to this client.
#[inline(always)]
pub fn reply_course<A: Address>(
    frontend: &Frontend,
    backend: u32,
    client: Tagged<A>,
) -> Course<'_, A> {
    let translation = Some(client.flow_to(frontend.vip(), frontend.protocol).reversed());
    Course { frontend, backend, translation, is_reply: true }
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
        && cx.outlet.has_peers()
        && frontend.mode == Mode::FullNat
        && signal() != Signal::Open
        && place(cx, frontend.id, flow).find().is_none()
}

/// Steers a client's packet, and makes or keeps up its flow's entries.
pub fn from_client<'a, A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    signal: Signal,
) -> Result<Course<'a, A>, Stop> {
    let place = place(cx, frontend.id, flow);
    loop {
        let entry = place.find();
        let meta = match &entry {
            Some(entry) if cx.stays(frontend, flow, entry.meta, signal)? => {
                let meta = frontend.lifetime.advance(entry.meta, signal, cx.second);
                if meta == entry.meta || reserve(cx, frontend, flow, meta, entry.value)? {
                    entry.update(meta);
                    return course(cx, frontend, meta, entry.value);
                }
                // Its port was evicted and given away. The flow keeps at least its backend.
                meta
            }
            _ => cx.stamp(frontend, cx.choose(frontend, flow)?, signal.first_state()),
        };
        let source = allocate(cx, search, frontend, flow, meta)?;
        let course = course(cx, frontend, meta, source)?;
        // If another worker wins the race for the entry, the port reserved here just expires.
        match entry {
            Some(entry) if entry.replace(meta, source) => return Ok(course),
            Some(_) => {}
            None => match place.insert(meta, source, cx) {
                Insertion::Done => return Ok(course),
                Insertion::Exists(_) | Insertion::Contended => {}
                Insertion::Full => {
                    let reservation = course
                        .translation
                        .and_then(|to| reply_place(cx, frontend.network, &to).find());
                    if let Some(reservation) = reservation {
                        reservation.remove();
                    }
                    return Err(TableFull.into());
                }
            },
        }
    }
}

fn allocate<A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
) -> Result<Tagged<A>, Stop> {
    let entrance = Entrance::new(cx, frontend, flow);
    let sources = entrance.sources(cx, flow, meta.backend())?;
    let claim = |number, port| -> Result<_, Stop> {
        let Some(source) = sources.offer(number, port) else { return Ok(None) };
        Ok(reserve(cx, frontend, flow, meta, source)?.then_some(source))
    };
    // The client's own port is free unless it has used it towards this backend at another VIP.
    if sources.is_client
        && let Some(source) = claim(0, flow.ports.source())?
    {
        return Ok(source);
    }
    search.find(meta.backend(), sources.addresses.len(), claim)
}

/// Makes or keeps up the entry for the replies to `source`, unless another flow has it.
fn reserve<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
    source: Tagged<A>,
) -> Result<bool, Stop> {
    let destination = cx.tables.backends.address(meta.backend()).ok_or(NoBackend)?;
    let place = reply_place(cx, frontend.network, &source.flow_to(destination, flow.protocol));
    let client = Tagged::source_of(flow);
    claim(cx, &place, meta, client, |entry| {
        entry.meta.owner() == frontend.id && entry.value == client
    })
}

/// Writes an entry, unless there is a live one that isn't ours.
#[inline(always)]
pub fn claim<K: Words, V: Words + PartialEq>(
    cx: &Context,
    place: &Place<K, V>,
    meta: Meta,
    value: V,
    is_ours: impl Fn(&Entry<K, V>) -> bool,
) -> Result<bool, Stop> {
    loop {
        let entry =
            match place.find().map_or_else(|| place.insert(meta, value, cx), Insertion::Exists) {
                Insertion::Exists(entry) => entry,
                Insertion::Done => return Ok(true),
                Insertion::Contended => return Ok(false),
                Insertion::Full => return Err(TableFull.into()),
            };
        if !is_ours(&entry) && cx.live(entry.meta)?.is_some() {
            return Ok(false);
        }
        if entry.replace(meta, value) {
            return Ok(true);
        }
    }
}

/// The course of a packet of any protocol, if it is a reply under NAT. Changes no entry.
pub fn existing_reply<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Result<Option<Course<'a, A>>, Stop> {
    match flow.protocol {
        _ if !cx.tables.index.nat(network).any => Ok(None),
        Protocol::Sctp => {
            Ok(sctp_nat::from_backend(cx, network, flow, false)?.map(|(course, _)| course))
        }
        _ => from_backend(cx, network, flow, None),
    }
}

/// Steers a packet from a backend, if it is a reply. Without a signal the entries stay as they are.
pub fn from_backend<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    signal: Option<Signal>,
) -> Result<Option<Course<'a, A>>, Stop> {
    let translated = flow.reversed();
    let Some(entry) = reply_place(cx, network, &translated).find() else { return Ok(None) };
    let Some(frontend) = cx.live(entry.meta)? else { return Ok(None) };
    let twin = cx.records.of().nat.place(frontend.id, entry.value).find();
    let agrees = |twin: &Entry<_, _>| {
        twin.meta.backend() == entry.meta.backend() && twin.value == Tagged::source_of(&translated)
    };
    let Some(twin) = twin.filter(agrees) else { return Ok(None) };
    // A fresh stamp would hide from the client's next packet that the flow has to move.
    let client = entry.value.address.into();
    if let Some(signal) = signal
        && !(frontend.is_particular && choice::must_come_home(cx, frontend, client, twin.meta))
    {
        let meta = frontend.lifetime.advance(twin.meta, signal, cx.second);
        entry.update(meta);
        twin.update(meta);
    }
    Ok(Some(reply_course(frontend, entry.meta.backend(), entry.value)))
}

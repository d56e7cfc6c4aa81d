//! TCP and UDP under NAT.
//!
//! A flow has two entries, one for each direction, so that a packet mostly needs only its own.
//! Whatever changes one changes the other alike, and both are checked against each other then.
//! The reply's entry is also what reserves the port.

use sidelane_api::config::Mode;

use super::ports::PortSearch;
use super::{Context, Course, Stop};
use crate::DropReason::{NoBackend, TableFull};
use crate::address::Address;
use crate::lifetime::Signal;
use crate::records::{FullKey, Tagged, reply_key};
use crate::snapshot::{Frontend, NetworkId};
use crate::table::{ANY_OWNER, Entry, Insertion, Meta, Place, Words};
use crate::wire::transport::{Flow, Ports};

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

/// Starts loading the entry that a flow has, or is likely to get, for its replies.
#[inline(always)]
pub fn anticipate<A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
) -> Option<()> {
    let (backend, source) = match place(cx, frontend.id, flow).probe().peek() {
        Some((meta, source)) => (meta.backend(), source),
        None => {
            let (service, backend) = cx.tables.backend(cx.choose(frontend, flow).ok()?)?;
            let (address, port) = if frontend.mode == Mode::Dnat {
                (flow.source, flow.ports.source())
            } else {
                let sources = &cx.tables.networks[frontend.network].of::<A>().nat_sources;
                let (source, port) = search.foresee(backend.id, sources.len());
                (*sources.get(source)?, port)
            };
            let target_port = service.target_port(backend, flow.protocol, flow.ports.destination());
            (backend.id, Tagged { address, tag: Ports::new(port, target_port).0 })
        }
    };
    let translated = source.flow_to(cx.tables.backends.address(backend)?, frontend.protocol);
    let probe = reply_place(cx, frontend.network, &translated).probe();
    probe.prefetch();
    probe.prefetch_overflow();
    Some(())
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
            Some(entry) if cx.keeps(entry.meta, signal)? => {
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
                    reservation.inspect(|entry| _ = entry.remove());
                    return Err(TableFull.into());
                }
            },
        }
    }
}

/// Whether a backend sees the client's own address. One that is its own client can't: it would
/// answer itself directly.
pub fn keeps_source<T: PartialEq>(mode: Mode, client: T, backend: T) -> bool {
    mode == Mode::Dnat && client != backend
}

#[inline(always)]
fn allocate<A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
) -> Result<Tagged<A>, Stop> {
    let (service, backend) = cx.tables.backend(meta.backend()).ok_or(NoBackend)?;
    let target_port = service.target_port(backend, flow.protocol, flow.ports.destination());
    let own = &cx.tables.networks[frontend.network].of::<A>().nat_sources;
    let may_listen = own.is_empty() || cx.tables.index.nat(frontend.network).has_vip_as_source;
    let claim = |address: A, port| -> Result<_, Stop> {
        let source = Tagged { address, tag: Ports::new(port, target_port).0 };
        // Replies to a port on which a service listens would be taken for its clients.
        let listens = may_listen
            && cx
                .tables
                .index
                .listeners()
                .get(frontend.network, address, flow.protocol, port)
                .is_some();
        Ok((!listens && reserve(cx, frontend, flow, meta, source)?).then_some(source))
    };

    let sources =
        if keeps_source(frontend.mode, Some(flow.source), cx.tables.backends.address(backend.id)) {
            // The port is taken only if the client has used it towards this backend at another VIP.
            if let Some(source) = claim(flow.source, flow.ports.source())? {
                return Ok(source);
            }
            std::slice::from_ref(&flow.source)
        } else if own.is_empty() {
            std::slice::from_ref(&flow.destination)
        } else {
            own
        };
    search.find(backend.id, sources.len(), |source, port| claim(sources[source], port))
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
    if let Some(signal) = signal {
        let meta = frontend.lifetime.advance(twin.meta, signal, cx.second);
        entry.update(meta);
        twin.update(meta);
    }
    Ok(Some(reply_course(frontend, entry.meta.backend(), entry.value)))
}

//! TCP and UDP under NAT.
//!
//! A flow has two entries, one for each direction, so that a packet mostly needs only its own.
//! Whatever changes one changes the other alike, and both are checked against each other then.
//! The reply's entry is also what reserves the port.

use sidelane_api::config::{Mode, Protocol};

use super::ports::PortSearch;
use super::{Context, Course, Stop, choice, sctp_nat};
use crate::DropReason::{NoBackend, TableFull};
use crate::address::Address;
use crate::lifetime::Signal;
use crate::records::{FullKey, Tagged, reply_key};
use crate::snapshot::{Frontend, Listener, NetworkId, Scoped};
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

/// What a client's packet is going to need.
pub struct Outlook<'a, A> {
    pub own: Place<'a, Tagged<A>, Tagged<A>>,
    /// Where the entry for its replies is, or is going to be.
    pub reply: Place<'a, FullKey<A>, Tagged<A>>,
    pub translation: Flow<A>,
    /// For a flow without entries.
    pub new_backend: Option<u32>,
}

/// Looks ahead so that the entry for replies can be loaded early. For a new flow, that takes the
/// choice of a port, and of a backend unless `by_hash` has it.
#[inline(always)]
pub fn anticipate<'a, A: Address>(
    cx: &Context<'a>,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
    by_hash: Option<u32>,
) -> Option<Outlook<'a, A>> {
    let own = place(cx, frontend.id, flow);
    let outlook = |translation, new_backend| {
        let reply = reply_place(cx, frontend.network, &translation);
        Some(Outlook { own, reply, translation, new_backend })
    };
    if let Some(entry) = own.find() {
        return outlook(course(cx, frontend, entry.meta, entry.value).ok()?.translation?, None);
    }
    let backend = by_hash.or_else(|| cx.choose(frontend, flow).ok())?;
    let sources = Sources::new(cx, frontend, flow, backend).ok()?;
    let source = if sources.is_client {
        sources.offer(0, flow.ports.source())?
    } else {
        let (number, port) = search.next(backend, sources.addresses.len());
        sources.offer(number, port)?
    };
    outlook(source.flow_to(sources.backend, flow.protocol), Some(backend))
}

/// Makes both entries of a new flow and returns its backend. If anything is in the way, it leaves
/// the flow to [`from_client`].
#[inline(always)]
pub fn open<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
    signal: Signal,
    Outlook { own, reply, translation, new_backend }: &Outlook<A>,
) -> Option<u32> {
    let meta = cx.stamp(frontend, (*new_backend)?, signal.first_state());
    // Copies, which the atomic loads don't force to be read again.
    let (own, reply) = (*own, *reply);
    if !reply.insert_in_empty(meta, Tagged::source_of(flow)) {
        return None;
    }
    if own.insert_in_empty(meta, Tagged::source_of(translation)) {
        return *new_backend;
    }
    // Another worker that opens this flow from the client's own port relies on the same entry.
    if translation.source != flow.source {
        reply.find()?.remove();
    }
    None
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

/// Whether a backend sees the client's own address. One that is its own client can't: it would
/// answer itself directly.
pub fn keeps_source<T: PartialEq>(mode: Mode, client: T, backend: T) -> bool {
    mode == Mode::Dnat && client != backend
}

/// Where a backend may see a flow come from.
struct Sources<'a, A> {
    addresses: &'a [A],
    /// The only address is the client's, whose port comes first.
    is_client: bool,
    backend: A,
    target_port: u16,
    /// Present if a service may be listening on one of the addresses.
    listeners: Option<Scoped<'a>>,
}

impl<'a, A: Address> Sources<'a, A> {
    #[inline(always)]
    fn new(
        cx: &Context<'a>,
        frontend: &Frontend,
        flow: &'a Flow<A>,
        backend: u32,
    ) -> Result<Self, Stop> {
        let address = cx.tables.backends.address(backend).ok_or(NoBackend)?;
        let (service, port) = (cx.tables.service(frontend.service), flow.ports.destination());
        // A backend's own records are large, and so seldom in the cache.
        let target_port = if service.has_own_ports {
            service.target_port(cx.tables.backend(backend).ok_or(NoBackend)?.1, flow.protocol, port)
        } else {
            service.common_target_port(flow.protocol, port)
        };
        let own = &cx.tables.networks[frontend.network].of::<A>().nat_sources;
        let may_listen = own.is_empty() || cx.tables.index.nat(frontend.network).has_vip_as_source;
        let is_client = keeps_source(frontend.mode, flow.source, address);
        let addresses = if is_client {
            std::slice::from_ref(&flow.source)
        } else if own.is_empty() {
            std::slice::from_ref(&flow.destination)
        } else {
            own
        };
        Ok(Self {
            addresses,
            is_client,
            backend: address,
            target_port,
            listeners: may_listen
                .then(|| cx.tables.index.listeners().of(frontend.network, flow.protocol)),
        })
    }

    /// One of the addresses with a port, unless a service listens there: replies to it would be
    /// taken for that service's clients.
    #[inline(always)]
    fn offer(&self, number: usize, port: u16) -> Option<Tagged<A>> {
        let address = self.addresses[number];
        let listens = |all: &Scoped| all.get(address, Ports::new(0, port)) != Listener::NONE;
        (!self.listeners.as_ref().is_some_and(listens))
            .then(|| Tagged { address, tag: Ports::new(port, self.target_port).0 })
    }
}

fn allocate<A: Address>(
    cx: &Context,
    search: &mut PortSearch,
    frontend: &Frontend,
    flow: &Flow<A>,
    meta: Meta,
) -> Result<Tagged<A>, Stop> {
    let sources = Sources::new(cx, frontend, flow, meta.backend())?;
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

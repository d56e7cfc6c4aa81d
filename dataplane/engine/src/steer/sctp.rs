//! SCTP associations, all of whose paths must reach one backend.
//!
//! A path's entry settles a packet that has the tag it expects. Any other packet is looked up by
//! its tag, and by its address where the tag is not known yet or two associations share it.

use std::net::IpAddr;

use arrayvec::ArrayVec;

use super::admission::NewEntry;
use super::association::{self, TagState};
use super::{Context, Stop};
use crate::DropReason::{AmbiguousAssociation, BackendNotOnNetwork, UnknownAssociation};
use crate::conntrack::RecordKind::{Addresses, Tags};
use crate::conntrack::{
    AnyTagged, Association, Claim, RecordKind, Side, Signal, Tagged, may_reopen,
};
use crate::snapshot::{Frontend, Service, Tracking};
use crate::table::{ANY_OWNER, Insertion, Meta, Place, State, Words};
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary, listed_addresses};
use crate::wire::transport::Flow;

/// The addresses of an INIT that are remembered.
pub const MOST_ADDRESSES: usize = 16;

pub type ListedAddresses = ArrayVec<IpAddr, MOST_ADDRESSES>;

/// The addresses in an INIT or INIT ACK, and `None` for any other packet.
pub fn listed(summary: Summary, packet: &[u8]) -> Option<ListedAddresses> {
    matches!(summary.chunk, Chunk::Init(_) | Chunk::InitAck(_))
        .then(|| listed_addresses(packet).take(MOST_ADDRESSES).collect())
}

impl Side {
    fn tag_in(self, association: &Association) -> u32 {
        if self == Self::Client { association.client_tag } else { association.server_tag }
    }
}

/// An association and its backend in the service at hand.
#[derive(Clone, Copy)]
pub struct Binding {
    pub backend: u32,
    pub association: Association,
}

impl Binding {
    fn with_server_tag(self, server_tag: u32) -> Self {
        Self { association: Association { server_tag, ..self.association }, ..self }
    }
}

/// A client's packet, steered.
pub struct SteeredPath {
    pub binding: Binding,
    /// Its path's entry.
    pub meta: Meta,
    /// It is an INIT, and not a stray one on a running association.
    pub opens: bool,
}

/// A path's entry, if it has a live one.
type Known = Option<(Meta, Association)>;

/// The key of a tag in a scope: the tag, the ports, and whether it is the server's.
pub fn tag_key(scope: u32, (tag, ports, is_servers): (u32, u32, bool)) -> (u64, u64) {
    (u64::from(tag) << 32 | u64::from(ports), u64::from(scope) << 1 | u64::from(is_servers))
}

pub fn tag_key_parts((first, second): (u64, u64)) -> (u32, u32, bool) {
    ((first >> 32) as u32, first as u32, second & 1 == 1)
}

/// One path from a client to a frontend, and the records that concern it.
pub struct SctpPath<'a, A> {
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    service: &'a Service,
    flow: Flow<A>,
}

impl<'a, A: Address> SctpPath<'a, A> {
    const PATHS: RecordKind = RecordKind::Paths(A::FAMILY);

    pub fn new(cx: &'a Context<'a>, frontend: &'a Frontend, flow: Flow<A>) -> Self {
        Self { cx, frontend, service: cx.tables.service(frontend.service), flow }
    }

    /// Steers a client's packet. One that `may_wait` is not placed by hash while a peer may still
    /// tell of its association.
    pub fn steer(&self, packet: &[u8], may_wait: bool) -> Result<SteeredPath, Stop> {
        let (summary, path) = (Summary::of(packet), self.known()?);
        // Whose tag the packet carries.
        let is_reflected = matches!(summary.chunk, Chunk::Close { reflected: true, .. });
        let side = if is_reflected { Side::Client } else { Side::Server };
        let mut binding = match summary.chunk {
            Chunk::Init(tag) => {
                self.open(path, tag, &listed(summary, packet).unwrap_or_default())?
            }
            _ => match self.follow(path, side, summary)? {
                Some(binding) => binding,
                None if may_wait && !self.has_lost_backend(side, summary.tag) => {
                    return Err(Stop::Peers);
                }
                None => self.guess(side, summary)?,
            },
        };
        let expected = side.tag_in(&binding.association);
        let is_genuine = expected == summary.tag || expected == 0;
        if let (Chunk::InitAck(tag), true) = (summary.chunk, is_genuine) {
            binding.association.client_tag = tag;
        }

        let (signal, is_init) = (summary.signal(), matches!(summary.chunk, Chunk::Init(_)));
        let is_its = |meta: Meta, known: Association| {
            let has_its_tag = [0, binding.association.client_tag].contains(&known.client_tag);
            (meta.backend(), known.id) == (binding.backend, binding.association.id)
                && (has_its_tag || is_init || meta.state().is_running())
        };
        let before = match path {
            Some((meta, known)) if is_its(meta, known) => Some(meta),
            _ if is_init => None,
            _ => self.inherited(binding),
        };
        let meta = match before {
            // Without the tag, nobody can close an association, here no more than at its ends.
            Some(meta) if signal.closes() && !is_genuine => meta,
            Some(meta) => self.cx.advance(self.frontend, meta, Side::Client, signal),
            None => self.cx.first(self.frontend, binding.backend, signal),
        };
        let stored =
            self.place().find().map(|entry| (entry.meta.with_version_of(meta), entry.value));
        if stored != Some((meta, binding.association)) {
            self.record(binding, meta)?;
        }
        let is_stray = |meta: Meta| meta.state().is_running() && !may_reopen(meta, self.cx.second);
        let crosses_backends_init = path
            .is_some_and(|(meta, known)| meta.state() == State::Opening && known.client_tag == 0);
        Ok(SteeredPath {
            binding,
            meta,
            opens: is_init && !before.is_some_and(is_stray) && !crosses_backends_init,
        })
    }

    /// The path's entry, as the end of its association on any path has left it.
    pub fn known(&self) -> Result<Known, Stop> {
        Ok(self.cx.read(&self.place())?.and_then(|(meta, association)| {
            let (tag_state, second) = (self.tag_state(&association), self.cx.second);
            let meta = match tag_state {
                // It has come back to life on another path.
                TagState::Known(tag)
                    if meta.state().is_closing()
                        && tag.state().is_running()
                        && tag.age(second) < meta.age(second) =>
                {
                    meta.with_state(tag.state())
                }
                _ => association::follow_end(self.cx, self.frontend, meta, &tag_state)?,
            };
            Some((meta, association))
        }))
    }

    fn tag_state(&self, association: &Association) -> TagState {
        association::tag_state(self.cx, self.service.scope, self.flow.ports.0, association)
    }

    /// The state in which a further path of an association starts.
    fn inherited(&self, binding: Binding) -> Option<Meta> {
        let (TagState::Known(tag) | TagState::Shared(tag)) = self.tag_state(&binding.association)
        else {
            return None;
        };
        let state = match tag.state() {
            state if state.is_running() && !self.cx.readmits(self.frontend) => State::Opening,
            // A stray INIT has cast doubt on it, and this shows that it goes on.
            State::Adopted if binding.association.client_tag != 0 => State::Confirmed,
            state if state.is_closing() => {
                return Some(tag.with_owner(self.frontend.id).with_backend(binding.backend));
            }
            state => state,
        };
        Some(self.cx.stamp(self.frontend, binding.backend, state))
    }

    /// Records an association that a backend opens with this tag.
    pub fn open_from_backend(
        &self,
        backend: u32,
        server_tag: u32,
    ) -> Result<(Binding, Meta), Stop> {
        let binding = Binding {
            backend,
            association: Association { client_tag: 0, server_tag, id: self.id() },
        };
        let meta = self.cx.stamp(self.frontend, backend, State::Opening);
        self.record(binding, meta).map(|()| (binding, meta))
    }

    /// The association of the path, or else the one to whose client a packet with this tag went.
    pub fn find(&self, client_tag: Option<u32>) -> Result<Option<Binding>, Stop> {
        let path = self.known()?;
        match client_tag {
            Some(tag) => self.follow(path, Side::Client, Summary { tag, chunk: Chunk::Other }),
            None => {
                Ok(path.map(|(meta, association)| Binding { backend: meta.backend(), association }))
            }
        }
    }

    /// Notes that this backend is ending the association with this id, by a packet with this summary.
    /// Returns the path's entry, unless the packet lacks the tag or the client has gone on to another.
    pub fn close(&self, backend: u32, id: u64, summary: Summary) -> Result<Option<Meta>, Stop> {
        let known = match self.known()? {
            Some((meta, association)) => {
                Some((meta, Binding { backend: meta.backend(), association }))
            }
            None => self.find(Some(summary.tag))?.and_then(|it| Some((self.inherited(it)?, it))),
        };
        let is_its = |(_, it): &(Meta, Binding)| (it.backend, it.association.id) == (backend, id);
        let Some((meta, binding)) = known.filter(is_its) else { return Ok(None) };
        let is_reflected = matches!(summary.chunk, Chunk::Close { reflected: true, .. });
        let side = if is_reflected { Side::Server } else { Side::Client };
        if ![0, summary.tag].contains(&side.tag_in(&binding.association)) {
            return Ok(None);
        }
        let meta = self.cx.advance(self.frontend, meta, Side::Server, summary.signal());
        self.record(binding, meta).map(|()| Some(meta))
    }

    fn open(&self, path: Known, client_tag: u32, listed: &[IpAddr]) -> Result<Binding, Stop> {
        let previous =
            if path.is_some() { path } else { self.opened_elsewhere(client_tag, listed)? };
        let fresh = Association { client_tag, server_tag: 0, id: self.id() };
        let is_repeat = |meta: Meta, known: Association| {
            known.client_tag == client_tag && !meta.state().is_closing()
        };
        // Another tag is another association, and if the old one goes on, its tag still leads to its
        // backend. Under NAT the two would need the same ports.
        let as_init_finds = |meta: Meta, known: Association| {
            let is_other = ![0, client_tag].contains(&known.client_tag);
            if is_other && self.frontend.tracking == Tracking::Sctp {
                meta.with_state(State::Closed)
            } else {
                meta
            }
        };
        let binding = match previous {
            Some((meta, known))
                if self.cx.stays(
                    self.frontend,
                    &self.flow,
                    as_init_finds(meta, known),
                    Signal::Open,
                )? =>
            {
                let association = if is_repeat(meta, known) { known } else { fresh };
                Binding { backend: meta.backend(), association }
            }
            _ => {
                let backend = self.cx.choose(self.frontend, &self.flow)?;
                let left = previous.map(|(meta, _)| meta.backend());
                self.agree(Binding { backend, association: fresh }, left, listed)?
            }
        };
        if let Some((_, known)) = path.filter(|(_, known)| known.client_tag != client_tag) {
            self.doubt(&known);
        }

        let meta = self.cx.stamp(self.frontend, binding.backend, State::Opening);
        let claim = Claim { association: binding.association, contested: false };
        let source = self.flow.source.into();
        for address in listed.iter().copied().filter(|&address| address != source).chain([source]) {
            let place = self.address_place(address);
            match self.holder_of(address)? {
                Some((meta, other)) if address != source && self.is_rival(&other, binding)? => {
                    self.put(Addresses, &place, meta, Claim { contested: true, ..other })
                }
                _ => self.put(Addresses, &place, meta, claim),
            };
        }
        Ok(binding)
    }

    /// Workers that get an association's INIT at the same time, on one path or on two, agree on its
    /// backend: that of whoever writes the record of its lowest address first. `left` is a backend
    /// that the association has had and is leaving.
    fn agree(&self, own: Binding, left: Option<u32>, listed: &[IpAddr]) -> Result<Binding, Stop> {
        let source = self.flow.source.into();
        let addresses = || listed.iter().copied().chain([source]);
        let lowest = addresses().min().unwrap_or(source);
        let place = self.address_place(lowest);
        let meta = self.cx.stamp(self.frontend, own.backend, State::Opening);
        let claim = Claim { association: own.association, contested: false };
        let insert = || place.insert(meta, claim, &NewEntry::record(self.cx, self.frontend));
        self.cx.send_queue.watch(Addresses, &place, || {
            loop {
                let entry = match place.find().map_or_else(insert, Insertion::Exists) {
                    Insertion::Exists(entry) => entry,
                    Insertion::Contended => continue,
                    Insertion::Done | Insertion::Full => return Ok(own),
                };
                let (other, is_live) = (entry.value, self.cx.live(entry.meta)?.is_some());
                let is_its = other.association.client_tag == own.association.client_tag
                    && addresses().any(|address| self.id_from(address) == other.association.id);
                let is_recent =
                    entry.meta.state() == State::Opening && !may_reopen(entry.meta, self.cx.second);
                let backend = self.cx.tables.counterpart(entry.meta.backend(), self.service);
                match backend {
                    Some(backend) if is_live && is_its && is_recent && Some(backend) != left => {
                        return Ok(Binding { backend, association: other.association });
                    }
                    _ if !is_its && lowest != source && self.is_rival(&other, own)? => {
                        return Ok(own);
                    }
                    _ if entry.replace(meta, claim) => return Ok(own),
                    _ => {}
                }
            }
        })
    }

    /// Has an association that a new INIT seems to replace end soon, unless it shows that it goes on.
    fn doubt(&self, old: &Association) {
        for side in [Side::Client, Side::Server] {
            let place = self.tag_place(side, side.tag_in(old));
            let is_its = |claim: &Claim| !claim.contested && claim.association.id == old.id;
            if let Some(entry) = place.find()
                && is_its(&entry.value)
                && entry.meta.state() == State::Confirmed
            {
                let doubted = entry.meta.restamped(State::Adopted, self.cx.second);
                self.cx.send_queue.watch(Tags, &place, || entry.update(doubted));
            }
        }
    }

    /// The association that an INIT on a new path repeats or restarts: one that listed this
    /// address, and has the same tag or another address in common.
    fn opened_elsewhere(&self, client_tag: u32, listed: &[IpAddr]) -> Result<Known, Stop> {
        let source = self.flow.source.into();
        let Some((_, claim @ Claim { association, contested: false })) = self.holder_of(source)?
        else {
            return Ok(None);
        };
        let is_its = |&address: &IpAddr| {
            address != source
                && self.address_place(address).find().is_some_and(|entry| entry.value == claim)
        };
        if association.client_tag != client_tag && !listed.iter().any(is_its) {
            return Ok(None);
        }
        let current = self.cx.read(&self.tag_place(Side::Client, association.client_tag))?;
        Ok(current.filter(|(_, claim)| claim.association.id == association.id).and_then(
            |(meta, claim)| {
                let backend = self.cx.tables.counterpart(meta.backend(), self.service)?;
                Some((meta.with_backend(backend), claim.association))
            },
        ))
    }

    fn follow(
        &self,
        path: Known,
        side: Side,
        Summary { tag, chunk }: Summary,
    ) -> Result<Option<Binding>, Stop> {
        let own = path.map(|(meta, association)| Binding { backend: meta.backend(), association });
        let learn = |binding: Binding| {
            if side == Side::Server { binding.with_server_tag(tag) } else { binding }
        };
        if own.is_some_and(|own| side.tag_in(&own.association) == tag) {
            return Ok(own);
        }
        let opening = own.filter(|own| own.association.server_tag == 0);
        if chunk == Chunk::CookieEcho {
            let opener = if opening.is_some() { opening } else { self.opening_by_address()? };
            if opener.is_some() {
                return Ok(opener.map(learn));
            }
        }

        let holder = self.cx.read(&self.tag_place(side, tag))?;
        if let Some(opening) = opening
            && holder.is_none_or(|(_, claim)| claim.association.id != opening.association.id)
        {
            return Ok(Some(if chunk == Chunk::Probe { opening } else { learn(opening) }));
        }
        match holder {
            Some((meta, claim)) if !claim.contested => self.binding(meta, claim).map(Some),
            Some(_) => match self.holder_of(self.flow.source.into())? {
                Some((meta, claim)) if !claim.contested => {
                    self.binding(meta, claim).map(learn).map(Some)
                }
                _ => own.map(Some).ok_or(AmbiguousAssociation.into()),
            },
            None if chunk == Chunk::CookieEcho => Ok(own.map(learn)),
            None if own.is_some() => Ok(own),
            None => self
                .opening_by_address()?
                .map_or_else(|| self.opened_from_here(), |it| Ok(Some(it))),
        }
    }

    /// The association that was opened on this path, and has used only others since. One that is
    /// adopted here would have the same id, and take its translation.
    fn opened_from_here(&self) -> Result<Option<Binding>, Stop> {
        let holder = self.holder_of(self.flow.source.into())?;
        let Some((_, Claim { association, .. })) = holder else { return Ok(None) };
        let current = self.cx.read(&self.tag_place(Side::Client, association.client_tag))?;
        let is_its = |(meta, claim): &(Meta, Claim)| {
            meta.state().is_running() && claim.association.id == self.id()
        };
        current.filter(is_its).map(|(meta, claim)| self.binding(meta, claim)).transpose()
    }

    /// Adopts an association in mid-stream, by hash.
    fn guess(&self, side: Side, Summary { tag, chunk }: Summary) -> Result<Binding, Stop> {
        // A wrong backend would answer ABORT. That is welcome only if the right one is gone.
        if chunk == Chunk::Probe
            && self.service.config.multihoming()
            && !self.has_lost_backend(side, tag)
        {
            return Err(UnknownAssociation.into());
        }
        let server_tag = if side == Side::Server { tag } else { 0 };
        let association = Association { client_tag: 0, server_tag, id: self.id() };
        Ok(Binding { backend: self.cx.choose(self.frontend, &self.flow)?, association })
    }

    fn has_lost_backend(&self, side: Side, tag: u32) -> bool {
        let is_gone = |meta: Meta| self.cx.tables.backends.position(meta.backend()).is_none();
        self.place().find().is_some_and(|entry| is_gone(entry.meta))
            || self.tag_place(side, tag).find().is_some_and(|entry| is_gone(entry.meta))
    }

    /// The association that listed this address and has not yet shown its server's tag.
    fn opening_by_address(&self) -> Result<Option<Binding>, Stop> {
        let Some((meta, claim)) = self.holder_of(self.flow.source.into())? else {
            return Ok(None);
        };
        match self.cx.read(&self.tag_place(Side::Client, claim.association.client_tag))? {
            Some((_, now)) if now.contested || now.association.server_tag == 0 => {
                self.binding(meta, claim).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Whether the claim is that of another association, which is open.
    fn is_rival(&self, claim: &Claim, of: Binding) -> Result<bool, Stop> {
        let holder = self.cx.read(&self.tag_place(Side::Client, claim.association.client_tag))?;
        Ok(claim.association.id != of.association.id
            && holder.is_some_and(|(meta, _)| !meta.state().is_closing()))
    }

    /// The record of an address that an association has listed, while that lasts.
    fn holder_of(&self, address: IpAddr) -> Result<Option<(Meta, Claim)>, Stop> {
        let Some(entry) = self.address_place(address).find() else { return Ok(None) };
        let tag_state = self.tag_state(&entry.value.association);
        let Some(meta) = association::follow(self.cx, self.frontend, entry.meta, &tag_state) else {
            return Ok(None);
        };
        Ok(self.cx.live(meta)?.map(|_| (meta, entry.value)))
    }

    fn record(&self, Binding { backend, association }: Binding, meta: Meta) -> Result<(), Stop> {
        // Under NAT the association's leg decides: without one the packet is dropped.
        if !self.put_path(meta, association) && self.frontend.tracking == Tracking::Sctp {
            self.cx.counters.untracked.add(1);
        }
        // The tag of an adopted association may be another's by chance, so it takes `multihoming`
        // to trust it.
        if association.client_tag == 0 && !self.service.config.multihoming() {
            return Ok(());
        }
        for side in
            [Side::Client, Side::Server].into_iter().filter(|side| side.tag_in(&association) != 0)
        {
            let place = self.tag_place(side, side.tag_in(&association));
            let mut claim = Claim { association, contested: false };
            // An INIT proves nothing, even on a path that is in use.
            let is_unanswered = association.server_tag == 0 && meta.state().is_running();
            let mut state = if is_unanswered { State::Opening } else { meta.state() };
            if let Some((old_meta, old)) =
                self.cx.read(&place)?.filter(|(meta, _)| !meta.state().is_closing())
            {
                if old.contested || old.association.id != association.id {
                    claim = Claim { contested: true, ..old };
                } else if association.server_tag == 0 {
                    claim = old;
                }
                if claim.contested || !state.is_closing() {
                    state = state.further(old_meta.state());
                }
            }
            // A closing path's stamp is when it began to close.
            let stamp = if state.is_closing() {
                meta
            } else {
                self.cx.stamp(self.frontend, backend, state)
            };
            self.put(Tags, &place, stamp, claim);
        }
        Ok(())
    }

    /// A record may have come from another service of the group, whose backends have other ids.
    fn binding(&self, meta: Meta, claim: Claim) -> Result<Binding, Stop> {
        let backend =
            self.cx.tables.counterpart(meta.backend(), self.service).ok_or(BackendNotOnNetwork)?;
        Ok(Binding { backend, association: claim.association })
    }

    fn put<K: Words, V: Words>(
        &self,
        kind: RecordKind,
        place: &Place<K, V>,
        meta: Meta,
        value: V,
    ) -> bool {
        let new_entry = NewEntry::record(self.cx, self.frontend);
        self.cx.send_queue.watch(kind, place, || place.put(meta, value, &new_entry))
    }

    fn put_path(&self, meta: Meta, association: Association) -> bool {
        let (place, new_entry) = (self.place(), NewEntry::connection(self.cx, self.frontend));
        let replaced = self
            .cx
            .send_queue
            .watch(Self::PATHS, &place, || place.swap(meta, association, &new_entry));
        replaced.map(|before| self.cx.count(before, Some(meta))).is_some()
    }

    fn id(&self) -> u64 {
        self.id_from(self.flow.source.into())
    }

    /// The id of an association that is opened from this address.
    fn id_from(&self, source: IpAddr) -> u64 {
        let shared = self.cx.send_queue.association_id(self.service, source, self.flow.ports);
        shared.unwrap_or_else(|| self.address_place(source).hash())
    }

    fn place(&self) -> Place<'a, Tagged<A>, Association> {
        self.cx.records.of().paths.place_of(self.frontend.id, &self.flow)
    }

    fn tag_place(&self, side: Side, tag: u32) -> Place<'a, (u64, u64), Claim> {
        let key = tag_key(self.service.scope, (tag, self.flow.ports.0, side == Side::Server));
        self.cx.records.tags.place(ANY_OWNER, key)
    }

    fn address_place(&self, address: IpAddr) -> Place<'a, (AnyTagged, u64), Claim> {
        let key = (AnyTagged { address, tag: self.flow.ports.0 }, self.service.scope.into());
        self.cx.records.addresses.place(ANY_OWNER, key)
    }
}

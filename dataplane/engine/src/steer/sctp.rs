//! SCTP associations, all of whose paths must reach one backend.
//!
//! A path's entry settles a packet that has the tag it expects. Any other packet is looked up by
//! its tag, and by its address where the tag is not known yet or two associations share it.

use std::net::IpAddr;

use super::{Context, Stop};
use crate::DropReason::{AmbiguousAssociation, BackendNotOnNetwork, UnknownAssociation};
use crate::address::Address;
use crate::lifetime::Signal;
use crate::records::Kind::{Addresses, Tags};
use crate::records::{self, AnyTagged, Association, Claim, Tagged};
use crate::snapshot::{Frontend, Service};
use crate::table::{ANY_OWNER, Meta, Place, State, Words};
use crate::wire::sctp::{Kind, Summary};
use crate::wire::transport::Flow;

/// The addresses of an INIT that are remembered.
pub const MOST_ADDRESSES: usize = 16;

/// Whose tag a packet carries.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Client,
    Server,
}

impl Side {
    fn tag_in(self, association: &Association) -> u32 {
        if self == Self::Client { association.client_tag } else { association.server_tag }
    }
}

/// An association and its backend in the service at hand.
#[derive(Clone, Copy)]
pub struct Member {
    pub backend: u32,
    pub association: Association,
}

impl Member {
    fn with_server_tag(self, server_tag: u32) -> Self {
        Self { association: Association { server_tag, ..self.association }, ..self }
    }
}

/// A path's entry, if it has a live one.
type Known = Option<(Meta, Association)>;

#[inline(always)]
pub fn place<'a, A: Address>(
    cx: &Context<'a>,
    frontend: u32,
    flow: &Flow<A>,
) -> Place<'a, Tagged<A>, Association> {
    cx.records.of().paths.place(frontend, Tagged::source_of(flow))
}

/// The key of a tag in a scope: the tag, the ports, and whether it is the server's.
pub fn tag_key(scope: u32, (tag, ports, is_servers): (u32, u32, bool)) -> (u64, u64) {
    (u64::from(tag) << 32 | u64::from(ports), u64::from(scope) << 1 | u64::from(is_servers))
}

pub fn tag_key_parts((first, second): (u64, u64)) -> (u32, u32, bool) {
    ((first >> 32) as u32, first as u32, second & 1 == 1)
}

/// One path from a client to a frontend, and the records that concern it.
pub struct Path<'a, A> {
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    service: &'a Service,
    flow: Flow<A>,
}

impl<'a, A: Address> Path<'a, A> {
    const PATHS: records::Kind = records::Kind::Paths(A::FAMILY);

    pub fn new(cx: &'a Context<'a>, frontend: &'a Frontend, flow: Flow<A>) -> Self {
        Self { cx, frontend, service: cx.tables.service(frontend.service), flow }
    }

    /// Steers a client's packet. `listed` are the addresses that it lists, if it is an INIT. One
    /// that `may_wait` is not placed by hash while a peer may still tell of its association.
    pub fn steer(
        &self,
        summary: Summary,
        listed: &[IpAddr],
        may_wait: bool,
    ) -> Result<(Member, Meta), Stop> {
        let path = self.read(&self.place())?;
        let side = if summary.kind == (Kind::Close { reflected: true }) {
            Side::Client
        } else {
            Side::Server
        };
        let (mut member, state) = match summary.kind {
            Kind::Init(tag) => (self.open(path, tag, listed)?, State::New),
            _ => match self.follow(path, side, summary)? {
                Some(member) => (member, State::Established),
                None if may_wait && !self.has_lost_backend(side, summary.tag) => {
                    return Err(Stop::Peers);
                }
                None => (self.guess(side, summary)?, State::New),
            },
        };
        let expected = side.tag_in(&member.association);
        let is_genuine = expected == summary.tag || expected == 0;
        if let (Kind::InitAck(tag), true) = (summary.kind, is_genuine) {
            member.association.client_tag = tag;
        }
        let signal = match summary.signal() {
            // Without the tag, nobody can close an association, here no more than at its ends.
            Signal::Close if !is_genuine => Signal::Datagram,
            signal => signal,
        };

        let meta = match path {
            Some((meta, known))
                if meta.backend() == member.backend && known.id == member.association.id =>
            {
                self.frontend.lifetime.advance(meta, signal, self.cx.second)
            }
            _ if signal == Signal::Close => {
                self.cx.stamp(self.frontend, member.backend, State::Closed)
            }
            _ => self.cx.stamp(self.frontend, member.backend, state),
        };
        if path != Some((meta, member.association)) {
            self.record(member, meta)?;
        }
        Ok((member, meta))
    }

    /// Records an association that a backend opens with this tag.
    pub fn open_from_backend(&self, backend: u32, server_tag: u32) -> Result<(Member, Meta), Stop> {
        let member = Member {
            backend,
            association: Association { client_tag: 0, server_tag, id: self.id() },
        };
        let meta = self.cx.stamp(self.frontend, backend, State::New);
        self.record(member, meta).map(|()| (member, meta))
    }

    /// The association of the path, or else the one to whose client a packet with this tag went.
    pub fn find(&self, client_tag: Option<u32>) -> Result<Option<Member>, Stop> {
        let path = self.read(&self.place())?;
        match client_tag {
            Some(tag) => self.follow(path, Side::Client, Summary { tag, kind: Kind::Other }),
            None => {
                Ok(path.map(|(meta, association)| Member { backend: meta.backend(), association }))
            }
        }
    }

    /// Notes that the backend has ended the association.
    pub fn close(&self) {
        let place = self.place();
        if let Some(entry) = place.find() {
            let closed = self.frontend.lifetime.advance(entry.meta, Signal::Close, self.cx.second);
            self.cx.outlet.watch(Self::PATHS, &place, || entry.update(closed));
        }
    }

    fn open(&self, path: Known, client_tag: u32, listed: &[IpAddr]) -> Result<Member, Stop> {
        let previous =
            if path.is_some() { path } else { self.opened_elsewhere(client_tag, listed)? };
        let fresh = Association { client_tag, server_tag: 0, id: self.id() };
        let member = match previous {
            Some((meta, known))
                if self.cx.stays(self.frontend, &self.flow, meta, Signal::Open)? =>
            {
                let is_repeat = known.client_tag == client_tag && meta.state() != State::Closed;
                Member {
                    backend: meta.backend(),
                    association: if is_repeat { known } else { fresh },
                }
            }
            _ => Member { backend: self.cx.choose(self.frontend, &self.flow)?, association: fresh },
        };

        let meta = self.cx.stamp(self.frontend, member.backend, State::Established);
        let claim = Claim { association: member.association, contested: false };
        for &address in listed {
            let place = self.address_place(address);
            match self.read(&place)? {
                Some((meta, other))
                    if other.association.id != claim.association.id
                        && self.is_open(&other.association)? =>
                {
                    self.put(Addresses, &place, meta, Claim { contested: true, ..other })
                }
                _ => self.put(Addresses, &place, meta, claim),
            };
        }
        self.put(Addresses, &self.address_place(self.flow.source.into()), meta, claim);
        Ok(member)
    }

    /// The association that an INIT on a new path repeats or restarts: one that listed this
    /// address, and has the same tag or another address in common.
    fn opened_elsewhere(&self, client_tag: u32, listed: &[IpAddr]) -> Result<Known, Stop> {
        let source = self.flow.source.into();
        let Some((_, claim @ Claim { association, contested: false })) =
            self.read(&self.address_place(source))?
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
        let current = self.read(&self.tag_place(Side::Client, association.client_tag))?;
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
        Summary { tag, kind }: Summary,
    ) -> Result<Option<Member>, Stop> {
        let own = path.map(|(meta, association)| Member { backend: meta.backend(), association });
        let learn = |member: Member| {
            if side == Side::Server { member.with_server_tag(tag) } else { member }
        };
        if own.is_some_and(|own| side.tag_in(&own.association) == tag) {
            return Ok(own);
        }
        let opening = own.filter(|own| own.association.server_tag == 0);
        if kind == Kind::CookieEcho {
            let opener = if opening.is_some() { opening } else { self.opening_by_address()? };
            if opener.is_some() {
                return Ok(opener.map(learn));
            }
        }

        let holder = self.read(&self.tag_place(side, tag))?;
        if let Some(opening) = opening
            && holder.is_none_or(|(_, claim)| claim.association.id != opening.association.id)
        {
            return Ok(Some(if kind == Kind::Probe { opening } else { learn(opening) }));
        }
        match holder {
            Some((meta, claim)) if !claim.contested => self.member(meta, claim).map(Some),
            Some(_) => match self.read(&self.address_place(self.flow.source.into()))? {
                Some((meta, claim)) if !claim.contested => {
                    self.member(meta, claim).map(learn).map(Some)
                }
                _ => own.map(Some).ok_or(AmbiguousAssociation.into()),
            },
            None if kind == Kind::CookieEcho => Ok(own.map(learn)),
            None if own.is_some() => Ok(own),
            None => self.opening_by_address(),
        }
    }

    /// Adopts an association in mid-stream, by hash.
    fn guess(&self, side: Side, Summary { tag, kind }: Summary) -> Result<Member, Stop> {
        // A wrong backend would answer ABORT. That is welcome only if the right one is gone.
        if kind == Kind::Probe
            && self.service.config.multihoming()
            && !self.has_lost_backend(side, tag)
        {
            return Err(UnknownAssociation.into());
        }
        let server_tag = if side == Side::Server { tag } else { 0 };
        let association = Association { client_tag: 0, server_tag, id: self.id() };
        Ok(Member { backend: self.cx.choose(self.frontend, &self.flow)?, association })
    }

    fn has_lost_backend(&self, side: Side, tag: u32) -> bool {
        let is_gone = |meta: Meta| self.cx.tables.backends.place(meta.backend()).is_none();
        self.place().find().is_some_and(|entry| is_gone(entry.meta))
            || self.tag_place(side, tag).find().is_some_and(|entry| is_gone(entry.meta))
    }

    /// The association that listed this address and has not yet shown its server's tag.
    fn opening_by_address(&self) -> Result<Option<Member>, Stop> {
        let Some((meta, claim)) = self.read(&self.address_place(self.flow.source.into()))? else {
            return Ok(None);
        };
        match self.read(&self.tag_place(Side::Client, claim.association.client_tag))? {
            Some((_, now)) if now.contested || now.association.server_tag == 0 => {
                self.member(meta, claim).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn is_open(&self, association: &Association) -> Result<bool, Stop> {
        let holder = self.read(&self.tag_place(Side::Client, association.client_tag))?;
        Ok(holder.is_some_and(|(meta, _)| meta.state() != State::Closed))
    }

    fn record(&self, Member { backend, association }: Member, meta: Meta) -> Result<(), Stop> {
        // Under NAT the association's leg decides: without one the packet is dropped.
        if !self.put(Self::PATHS, &self.place(), meta, association) && !self.frontend.mode.is_nat()
        {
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
            let (mut claim, mut state) = (Claim { association, contested: false }, meta.state());
            if let Some((old_meta, old)) =
                self.read(&place)?.filter(|(meta, _)| meta.state() != State::Closed)
            {
                if old.contested || old.association.id != association.id {
                    claim = Claim { contested: true, ..old };
                } else if association.server_tag == 0 {
                    claim = old;
                }
                if claim.contested || state != State::Closed {
                    state = state.max(old_meta.state());
                }
            }
            self.put(Tags, &place, self.cx.stamp(self.frontend, backend, state), claim);
        }
        Ok(())
    }

    /// A record may have come from another service of the group, whose backends have other ids.
    fn member(&self, meta: Meta, claim: Claim) -> Result<Member, Stop> {
        let backend =
            self.cx.tables.counterpart(meta.backend(), self.service).ok_or(BackendNotOnNetwork)?;
        Ok(Member { backend, association: claim.association })
    }

    fn read<K: Words, V: Words>(&self, place: &Place<K, V>) -> Result<Option<(Meta, V)>, Stop> {
        let Some(entry) = place.find() else { return Ok(None) };
        Ok(self.cx.live(entry.meta)?.map(|_| (entry.meta, entry.value)))
    }

    fn put<K: Words, V: Words>(
        &self,
        kind: records::Kind,
        place: &Place<K, V>,
        meta: Meta,
        value: V,
    ) -> bool {
        self.cx.outlet.watch(kind, place, || place.put(meta, value, self.cx))
    }

    fn id(&self) -> u64 {
        let source = self.flow.source.into();
        let shared = self.cx.outlet.association_id(self.service, source, self.flow.ports);
        shared.unwrap_or_else(|| self.address_place(source).hash())
    }

    fn place(&self) -> Place<'a, Tagged<A>, Association> {
        place(self.cx, self.frontend.id, &self.flow)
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

//! An association's legs: finds them, keeps them up, and ends them.

use std::net::IpAddr;

use sidelane_api::config::Protocol::Sctp;

use crate::DropReason::{NatPortsExhausted, NoBackend, TableFull};
use crate::conntrack::{AnyTagged, Association, Lifetime, RecordKind, Tagged, leg_key};
use crate::snapshot::Frontend;
use crate::steer::admission::NewEntry;
use crate::steer::nat::is_outdated;
use crate::steer::ports::PortSearch;
use crate::steer::sctp::ListedAddresses;
use crate::steer::{Context, Plan, Rewrite, Stop};
use crate::table::{ANY_OWNER, Entry, Meta, Place};
use crate::wire::address::{Address, family};
use crate::wire::transport::{Flow, Ports};

type LegPlace<'a> = Place<'a, (u64, u64), AnyTagged>;
pub type ReplyPlace<'a> = Place<'a, (AnyTagged, AnyTagged), (AnyTagged, u64)>;

/// At setting up an association's legs. Each but the last is lost to another worker.
const ATTEMPTS: usize = 4;

/// A way to the association's backend.
#[derive(Clone, Copy)]
pub(super) struct Leg<'a> {
    pub frontend: &'a Frontend,
    pub backend: u32,
    pub destination: IpAddr,
}

impl<'a> Leg<'a> {
    #[inline(always)]
    fn new(cx: &Context, frontend: &'a Frontend, backend: u32) -> Option<Self> {
        let destination = cx.tables.backend(backend)?.1.targets[family(frontend.vip)]?.address?;
        Some(Self { frontend, backend, destination })
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.frontend.backend_network == other.frontend.backend_network
            && family(self.destination) == family(other.destination)
    }

    pub(super) fn stamp(&self, path: Meta) -> Meta {
        path.with_owner(self.frontend.id).with_backend(self.backend)
    }
}

/// One association's translation, seen from one of its paths.
pub struct Legs<'a> {
    pub(super) cx: &'a Context<'a>,
    pub(super) own: Leg<'a>,
    pub(super) id: u64,
    /// The path's source, and the ports as the client has them.
    pub(super) client: AnyTagged,
}

impl<'a> Legs<'a> {
    /// `path` is the client's flow.
    #[inline(always)]
    pub fn new<A: Address>(
        cx: &'a Context<'a>,
        frontend: &'a Frontend,
        backend: u32,
        id: u64,
        path: &Flow<A>,
    ) -> Result<Self, Stop> {
        let client = Tagged::source_of(path).into();
        Ok(Self { cx, own: Leg::new(cx, frontend, backend).ok_or(NoBackend)?, id, client })
    }

    /// Whether the backend has opened the association.
    pub(super) fn is_egress(&self) -> bool {
        Association::is_egress(self.id)
    }

    /// A leg for each VIP of the service or group that has the port and the backend.
    pub(super) fn all(&self) -> impl Iterator<Item = Leg<'a>> {
        let is_egress = self.is_egress();
        let (cx, backend, port) = (self.cx, self.own.backend, Ports(self.client.tag).destination());
        let services =
            cx.tables.index.scope(cx.tables.service(self.own.frontend.service).scope).iter();
        let frontends = services.flat_map(move |&service| &cx.tables.service(service).frontends);
        let listens = move |frontend: &&Frontend| {
            let listener = cx.tables.index.listens(frontend.network, frontend.vip, Sctp, port);
            listener
                .map_or(is_egress && has_egress(cx, frontend), |it| it.frontend() == frontend.id)
        };
        frontends.filter(listens).filter_map(move |frontend| {
            Leg::new(
                cx,
                frontend,
                cx.tables.counterpart(backend, cx.tables.service(frontend.service))?,
            )
        })
    }

    #[inline(always)]
    pub(super) fn place(&self, leg: &Leg) -> LegPlace<'a> {
        let key = leg_key(
            self.id,
            leg.frontend.backend_network,
            family(leg.destination),
            self.client.tag,
        );
        self.cx.records.legs.place(ANY_OWNER, key)
    }

    #[inline(always)]
    pub(super) fn reply_place(&self, leg: &Leg, source: AnyTagged) -> ReplyPlace<'a> {
        let destination = AnyTagged {
            address: leg.destination,
            tag: leg.frontend.backend_network.with(Sctp as u8),
        };
        self.cx.records.leg_replies.place(ANY_OWNER, (source, destination))
    }

    /// Where the record of this path's leg is.
    #[inline(always)]
    pub fn own_place(&self) -> LegPlace<'a> {
        self.place(&self.own)
    }

    /// Where the record for that leg's replies is, if the leg is stamped as this path is.
    #[inline(always)]
    pub fn own_reply_place(&self, own: &LegPlace, path: Meta) -> Option<ReplyPlace<'a>> {
        let leg = own.find().filter(|leg| leg.meta.says(self.own.stamp(path)))?;
        Some(self.reply_place(&self.own, leg.value))
    }

    /// What a client's packet becomes, if [`Self::steer`] would find nothing to write there either:
    /// the stamp is the same, and replies already take this path.
    #[inline(always)]
    pub fn unchanged<A: Address>(&self, replies: &ReplyPlace, path: Meta) -> Option<Flow<A>> {
        let (reply, (source, _)) = (replies.find()?, replies.key());
        let takes_this_path =
            reply.meta.says(self.own.stamp(path)) && reply.value == (self.client, self.id);
        if !takes_this_path || self.has_listener(&self.own, source) {
            return None;
        }
        self.plan_from(source).ok()?.translation()
    }

    /// What the backend sees on a leg, if the association has it.
    pub(super) fn source(&self, leg: &Leg) -> Result<Option<AnyTagged>, Stop> {
        let Some(entry) = self.place(leg).find() else { return Ok(None) };
        Ok(self.is_in_use(leg, entry.meta)?.then_some(entry.value))
    }

    /// Whether a leg's record is live, and leads to the association's backend.
    pub(super) fn is_in_use(&self, leg: &Leg, meta: Meta) -> Result<bool, Stop> {
        let service = self.cx.tables.service(leg.frontend.service);
        let backend = self.cx.tables.counterpart(meta.backend(), service);
        Ok(self.cx.live(meta)?.is_some() && backend == Some(leg.backend))
    }

    /// The plan of packets on this path, if its leg exists.
    pub fn plan<A: Address>(&self) -> Result<Option<Plan<'a, A>>, Stop> {
        self.source(&self.own)?.map(|source| self.plan_from(source)).transpose()
    }

    fn plan_from<A: Address>(&self, source: AnyTagged) -> Result<Plan<'a, A>, Stop> {
        let (source, destination) =
            source.narrow().zip(A::from_ip(self.own.destination)).ok_or(NoBackend)?;
        let rewrite = Rewrite::Nat(source.flow_to(destination, Sctp));
        Ok(Plan { frontend: self.own.frontend, backend: self.own.backend, rewrite })
    }

    /// Steers a client's packet, and makes its path the one that replies take. `listed` are the
    /// addresses of an INIT, for which further legs are set up.
    pub(super) fn steer<A: Address>(
        &self,
        search: &mut PortSearch,
        path: Meta,
        listed: Option<&[IpAddr]>,
    ) -> Result<Plan<'a, A>, Stop> {
        // The association's leg gets no worse by a stray packet on a silent path, or by a path that
        // found no room to be confirmed.
        let path = match self.own_place().find().map(|leg| leg.meta) {
            Some(leg) if leg.state().is_running() && self.is_in_use(&self.own, leg)? => {
                let (state, age) = (path.state(), path.age(self.cx.second));
                match state.is_running() && age > leg.age(self.cx.second) + Lifetime::STALE {
                    true => leg,
                    false if state.is_unproven() && listed.is_none() => {
                        path.with_state(leg.state())
                    }
                    false => path,
                }
            }
            _ => path,
        };
        let known = self.source(&self.own)?.filter(|_| listed.is_none());
        let source = match known {
            Some(source) if self.activate(source, path)? => source,
            _ => {
                // Another worker may set up the legs first, or the port may have been given away.
                let bound = (0..ATTEMPTS).find_map(|_| {
                    let activate = |source| Ok(self.activate(source, path)?.then_some(source));
                    self.bind(search, path, listed)
                        .and_then(|source| source.map_or(Ok(None), activate))
                        .transpose()
                });
                bound.ok_or(NatPortsExhausted)??
            }
        };
        self.follow(path);
        self.plan_from(source)
    }

    /// Ends the translation if it is out of date, for an INIT to get a new one.
    pub(super) fn end_if_outdated(&self) -> Result<(), Stop> {
        for leg in self.all().filter(|_| !self.is_egress()) {
            if let Some(source) = self.source(&leg)?
                && is_outdated(self.cx, leg.frontend, leg.backend, self.client, source)
            {
                self.end();
            }
        }
        Ok(())
    }

    /// Removes all legs, and frees their ports.
    pub fn end(&self) {
        for leg in self.all() {
            if let Some(entry) = self.place(&leg).find().filter(Entry::remove) {
                self.release(&leg, entry.value);
            }
        }
    }

    fn release(&self, leg: &Leg, source: AnyTagged) {
        let entry = self.reply_place(leg, source).find().filter(|entry| entry.value.1 == self.id);
        entry.inspect(|entry| _ = entry.remove());
    }

    /// Gives all legs and their ports the state and stamp of a path. Those that the client doesn't
    /// use so last as long as the association, and no longer.
    pub(super) fn follow(&self, path: Meta) {
        let like_path = |meta: Meta| {
            let (own, state) = (meta.state(), path.state());
            let is_behind = own != state
                && (state.is_closing() || own.is_closing() || own.further(state) == state);
            let is_stale = meta.age(self.cx.second) > self.own.frontend.lifetime.timeout(own) / 4;
            if is_behind || is_stale {
                path.with_owner(meta.owner()).with_backend(meta.backend())
            } else {
                meta
            }
        };
        for leg in self.all() {
            let place = self.place(&leg);
            let is_in_use = |entry: &Entry<_, _>| self.is_in_use(&leg, entry.meta) == Ok(true);
            let Some(entry) = place.find().filter(is_in_use) else { continue };
            self.cx
                .send_queue
                .watch(RecordKind::Legs, &place, || entry.update(like_path(entry.meta)));
            let place = self.reply_place(&leg, entry.value);
            if let Some(entry) = place.find().filter(|entry| entry.value.1 == self.id) {
                self.cx
                    .send_queue
                    .watch(RecordKind::LegReplies, &place, || entry.update(like_path(entry.meta)));
            }
        }
    }

    /// Has replies take this path. False if the port has been given away, which ends all legs.
    pub fn activate(&self, source: AnyTagged, path: Meta) -> Result<bool, Stop> {
        if !self.reserve(&self.own, source, path, None)? {
            self.end();
            return Ok(false);
        }
        let (place, new_entry) = (self.own_place(), NewEntry::record(self.cx, self.own.frontend));
        let put = || place.put(self.own.stamp(path), source, &new_entry);
        if self.cx.send_queue.watch(RecordKind::Legs, &place, put) {
            Ok(true)
        } else {
            Err(TableFull.into())
        }
    }

    /// Whether a service would get the replies to this source.
    #[inline(always)]
    pub(super) fn has_listener(&self, leg: &Leg, source: AnyTagged) -> bool {
        let (network, port) = (leg.frontend.backend_network, Ports(source.tag).source());
        self.cx.tables.index.listens(network, source.address, Sctp, port).is_some()
    }

    /// The addresses that an INIT or INIT ACK lists to the backend: the client's on each leg.
    pub(super) fn peers(&self) -> ListedAddresses {
        let mut peers = ListedAddresses::new();
        for source in self.all().filter_map(|leg| self.source(&leg).ok().flatten()) {
            if !peers.contains(&source.address) {
                _ = peers.try_push(source.address);
            }
        }
        // One address is the packet's source, and needs no listing.
        if peers.len() == 1 { ListedAddresses::new() } else { peers }
    }

    /// The addresses that are listed to the client in place of the backend's: the VIPs of the legs
    /// on which the backend listens.
    pub(super) fn vips(&self, listed: &[IpAddr]) -> ListedAddresses {
        let mut vips = ListedAddresses::from_iter([self.own.frontend.vip]);
        for leg in self.all().filter(|leg| {
            leg.destination == self.own.destination || listed.contains(&leg.destination)
        }) {
            // The further legs of a backend's INIT are set up when the peer has listed its addresses.
            let is_coming = self.is_egress() && has_egress(self.cx, leg.frontend);
            if !vips.contains(&leg.frontend.vip)
                && (is_coming || matches!(self.source(&leg), Ok(Some(_))))
            {
                _ = vips.try_push(leg.frontend.vip);
            }
        }
        if vips.len() == 1 && listed.is_empty() { ListedAddresses::new() } else { vips }
    }
}

/// Whether backends may open associations from the frontend's VIP.
fn has_egress(cx: &Context, frontend: &Frontend) -> bool {
    let egress = cx.tables.service(frontend.service).egress.as_ref();
    frontend.protocol == Sctp
        && !frontend.is_inner()
        && egress.is_some_and(|egress| egress.sources[family(frontend.vip)].is_some())
}

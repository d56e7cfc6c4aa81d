//! SCTP under NAT.
//!
//! An association has one *leg* for each network and family on which it reaches its backend. On a
//! leg the backend knows the client by one address, whichever path a packet took, and replies take
//! the path that was last active. All legs have the same ports, as SCTP demands.

use std::net::IpAddr;

use arrayvec::ArrayVec;
use sidelane_api::config::Protocol::Sctp;

use super::admission::NewEntry;
use super::nat::{claim, is_outdated, keeps_source, reply_plan};
use super::ports::{Demand, Need, PortSearch};
use super::sctp::{ListedAddresses, MOST_ADDRESSES, SctpPath, SteeredPath, listed};
use super::{Context, Plan, Rewrite, Steered, Stop};
use crate::DropReason::{NatPortsExhausted, NoBackend, TableFull};
use crate::conntrack::{AnyTagged, Lifetime, RecordKind, Tagged, reply_key};
use crate::snapshot::{Frontend, NetworkId, Service};
use crate::table::{ANY_OWNER, Entry, Insertion, Meta, Place};
use crate::wire::address::{Address, family};
use crate::wire::sctp::{Chunk, Summary};
use crate::wire::transport::{Flow, Ports};

type LegPlace<'a> = Place<'a, (u64, u64), AnyTagged>;
type ReplyPlace<'a> = Place<'a, (AnyTagged, AnyTagged), (AnyTagged, u64)>;

/// The ports in a leg's entry for replies before the client has used that leg.
const NO_PATH: u32 = 0;
/// At setting up an association's legs. Each but the last is lost to another worker.
const ATTEMPTS: usize = 4;

/// The key of an association's leg, with the ports as the client has them.
pub fn leg_key(association: u64, network: NetworkId, family: usize, ports: u32) -> (u64, u64) {
    (association, u64::from(network.with(family as u8)) << 32 | u64::from(ports))
}

/// A way to the association's backend.
#[derive(Clone, Copy)]
struct Leg<'a> {
    frontend: &'a Frontend,
    backend: u32,
    destination: IpAddr,
}

impl<'a> Leg<'a> {
    #[inline(always)]
    fn new(cx: &Context, frontend: &'a Frontend, backend: u32) -> Option<Self> {
        let destination = cx.tables.backend(backend)?.1.targets[family(frontend.vip)]?.address?;
        Some(Self { frontend, backend, destination })
    }

    fn is_same(&self, other: &Self) -> bool {
        self.frontend.network == other.frontend.network
            && family(self.destination) == family(other.destination)
    }

    fn stamp(&self, path: Meta) -> Meta {
        path.with_owner(self.frontend.id).with_backend(self.backend)
    }
}

/// One association's translation, seen from one of its paths.
pub struct Legs<'a> {
    cx: &'a Context<'a>,
    own: Leg<'a>,
    id: u64,
    /// The path's source, and the ports as the client has them.
    client: AnyTagged,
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

    /// A leg for each VIP of the service or group that has the port and the backend.
    fn all(&self) -> impl Iterator<Item = Leg<'a>> {
        let (cx, backend, port) = (self.cx, self.own.backend, Ports(self.client.tag).destination());
        let services =
            cx.tables.index.scope(cx.tables.service(self.own.frontend.service).scope).iter();
        let frontends = services.flat_map(move |&service| &cx.tables.service(service).frontends);
        let listens = move |frontend: &&Frontend| {
            let listener = cx.tables.index.listens(frontend.network, frontend.vip, Sctp, port);
            listener.is_some_and(|listener| listener.frontend() == frontend.id)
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
    fn place(&self, leg: &Leg) -> LegPlace<'a> {
        let key = leg_key(self.id, leg.frontend.network, family(leg.destination), self.client.tag);
        self.cx.records.legs.place(ANY_OWNER, key)
    }

    #[inline(always)]
    fn reply_place(&self, leg: &Leg, source: AnyTagged) -> ReplyPlace<'a> {
        let destination =
            AnyTagged { address: leg.destination, tag: leg.frontend.network.with(Sctp as u8) };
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
    pub fn settled<A: Address>(&self, replies: &ReplyPlace, path: Meta) -> Option<Flow<A>> {
        let (reply, (source, _)) = (replies.find()?, replies.key());
        let takes_this_path =
            reply.meta.says(self.own.stamp(path)) && reply.value == (self.client, self.id);
        if !takes_this_path || self.has_listener(&self.own, source) {
            return None;
        }
        self.plan_from(source).ok()?.translation()
    }

    /// What the backend sees on a leg, if the association has it.
    fn source(&self, leg: &Leg) -> Result<Option<AnyTagged>, Stop> {
        let Some(entry) = self.place(leg).find() else { return Ok(None) };
        Ok(self.is_in_use(leg, entry.meta)?.then_some(entry.value))
    }

    /// Whether a leg's record is live, and leads to the association's backend.
    fn is_in_use(&self, leg: &Leg, meta: Meta) -> Result<bool, Stop> {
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
    fn steer<A: Address>(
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
    fn end_if_outdated(&self) -> Result<(), Stop> {
        for leg in self.all() {
            if let Some(source) = self.source(&leg)?
                && is_outdated(self.cx, leg.frontend, leg.backend, self.client, source)
            {
                self.end();
            }
        }
        Ok(())
    }

    /// Removes all legs, and frees their ports.
    fn end(&self) {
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
    fn follow(&self, path: Meta) {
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
    fn activate(&self, source: AnyTagged, path: Meta) -> Result<bool, Stop> {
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

    /// Writes a leg that was missing. False if another worker has meanwhile.
    fn add(&self, leg: &Leg, source: AnyTagged, path: Meta) -> Result<bool, Stop> {
        let (place, meta) = (self.place(leg), leg.stamp(path));
        let insert = || place.insert(meta, source, &NewEntry::record(self.cx, leg.frontend));
        self.cx.send_queue.watch(RecordKind::Legs, &place, || {
            loop {
                match place.find().map_or_else(insert, Insertion::Exists) {
                    Insertion::Done => return Ok(true),
                    Insertion::Full => return Err(TableFull.into()),
                    Insertion::Exists(entry) if self.is_in_use(leg, entry.meta)? => {
                        return Ok(entry.value == source);
                    }
                    Insertion::Exists(entry) if entry.replace(meta, source) => return Ok(true),
                    Insertion::Exists(_) | Insertion::Contended => {}
                }
            }
        })
    }

    /// Whether a service would get the replies to this source.
    #[inline(always)]
    fn has_listener(&self, leg: &Leg, source: AnyTagged) -> bool {
        let (network, port) = (leg.frontend.network, Ports(source.tag).source());
        self.cx.tables.index.listens(network, source.address, Sctp, port).is_some()
    }

    /// Takes the ports on a leg for the association's replies. Only the own leg has a path for them.
    fn reserve(
        &self,
        leg: &Leg,
        source: AnyTagged,
        path: Meta,
        demand: Option<Demand>,
    ) -> Result<bool, Stop> {
        if self.has_listener(leg, source) {
            return Ok(false);
        }
        let place = self.reply_place(leg, source);
        let client = if leg.is_same(&self.own) {
            self.client
        } else {
            AnyTagged { tag: NO_PATH, ..self.client }
        };
        let new = (leg.stamp(path), (client, self.id));
        self.cx.send_queue.watch(RecordKind::LegReplies, &place, || {
            claim(self.cx, leg.frontend, &place, new, demand, |entry| entry.value.1 == self.id)
        })
    }

    /// Sets up the missing legs, with one port that is free on all of them. `None` if another worker
    /// was first.
    fn bind(
        &self,
        search: &mut PortSearch,
        path: Meta,
        listed: Option<&[IpAddr]>,
    ) -> Result<Option<AnyTagged>, Stop> {
        let (mut wanted, mut ports) = (ArrayVec::<Leg, MOST_ADDRESSES>::new(), None);
        for leg in std::iter::once(self.own).chain(self.all()) {
            match self.source(&leg)? {
                Some(source) => ports = Some(source.tag),
                None if wanted.iter().any(|other| other.is_same(&leg)) => {}
                None if leg.is_same(&self.own) || listed.is_some() => _ = wanted.try_push(leg),
                None => {}
            }
        }
        // Workers that race for the legs meet at the first.
        wanted.sort_unstable_by_key(|leg| (leg.frontend.network, family(leg.destination)));
        let listed = listed.unwrap_or_default();
        let attempt = |choice: usize, tag: u32, demand: Demand| {
            let sources = wanted.iter().filter_map(|leg| {
                Some((leg, AnyTagged { address: self.peer(leg, choice, listed)?, tag }))
            });
            for (leg, source) in sources.clone() {
                if !self.reserve(leg, source, path, Some(demand))? {
                    return Ok(None);
                }
            }
            for (leg, source) in sources {
                if !self.add(leg, source, path)? {
                    return Ok(Some(None));
                }
            }
            self.source(&self.own).map(Some)
        };

        let choice = self.id as usize;
        if let Some(ports) = ports {
            match attempt(choice, ports, Demand::Urgent)? {
                Some(source) => return Ok(source),
                // All legs need the same port. An INIT can start again with another.
                None if path.state().is_unproven() => {
                    self.end();
                    return Ok(None);
                }
                None => {}
            }
        }
        let (service, backend) = self.cx.tables.backend(self.own.backend).ok_or(NoBackend)?;
        let (own, port) = (Ports(self.client.tag).source(), Ports(self.client.tag).destination());
        let to_target = |from| Ports::new(from, service.target_port(backend, Sctp, port)).0;
        if self.is_transparent()
            && let Some(source) = attempt(choice, to_target(own), Demand::Low)?
        {
            return Ok(source);
        }
        let sources = match self.is_transparent() {
            true => 1,
            false => self.cx.tables.networks[service.network].nat_sources(self.own.destination),
        };
        let (frontend, second) = (self.own.frontend.id, self.cx.second);
        let need = Need { frontend, backend: backend.id, port, second };
        search.find(need, sources, |choice, port, demand| attempt(choice, to_target(port), demand))
    }

    fn is_transparent(&self) -> bool {
        keeps_source(self.own.frontend.mode, self.client.address, self.own.destination)
    }

    /// The address by which the backend is to know the client on a leg, if the client can use it.
    fn peer(&self, leg: &Leg, choice: usize, listed: &[IpAddr]) -> Option<IpAddr> {
        let network = &self.cx.tables.networks[leg.frontend.network];
        let mut addresses = listed
            .iter()
            .copied()
            .chain([self.client.address])
            .filter(|&address| family(address) == family(leg.destination));
        match (self.is_transparent(), leg.is_same(&self.own)) {
            (true, true) => Some(self.client.address),
            (true, false) => {
                let routed = addresses.filter(|&address| {
                    address != self.client.address && network.route_length(address).is_some()
                });
                routed.max_by_key(|&address| network.route_length(address))
            }
            (false, _) => addresses
                .next()
                .map(|_| network.nat_source(leg.destination, choice).unwrap_or(leg.frontend.vip)),
        }
    }

    /// The addresses that an INIT or INIT ACK lists to the backend: the client's on each leg.
    fn peers(&self) -> ListedAddresses {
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
    fn vips(&self, listed: &[IpAddr]) -> ListedAddresses {
        let mut vips = ListedAddresses::from_iter([self.own.frontend.vip]);
        for leg in self.all().filter(|leg| {
            leg.destination == self.own.destination || listed.contains(&leg.destination)
        }) {
            if !vips.contains(&leg.frontend.vip) && matches!(self.source(&leg), Ok(Some(_))) {
                _ = vips.try_push(leg.frontend.vip);
            }
        }
        if vips.len() == 1 && listed.is_empty() { ListedAddresses::new() } else { vips }
    }
}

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

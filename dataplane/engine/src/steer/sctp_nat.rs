//! SCTP under NAT.
//!
//! An association has one *leg* for each network and family on which it reaches its backend. On a
//! leg the backend knows the client by one address, whichever path a packet took, and replies take
//! the path that was last active. All legs have the same ports, as SCTP demands.

use std::net::IpAddr;

use arrayvec::ArrayVec;
use sidelane_api::config::Protocol::Sctp;

use super::nat::{claim, keeps_source, reply_course};
use super::ports::PortSearch;
use super::sctp::{MOST_ADDRESSES, Path};
use super::{Context, Course, Stop};
use crate::DropReason::{NatPortsExhausted, NoBackend, TableFull};
use crate::address::{Address, family};
use crate::records::{AnyTagged, Kind, Tagged, reply_key};
use crate::snapshot::{Frontend, NetworkId, Service};
use crate::table::{ANY_OWNER, Meta, Place, State};
use crate::wire::transport::{Flow, Ports};

pub type Addresses = ArrayVec<IpAddr, MOST_ADDRESSES>;
type LegPlace<'a> = Place<'a, (u64, u64), AnyTagged>;
type ReplyPlace<'a> = Place<'a, (AnyTagged, AnyTagged), (AnyTagged, u64)>;

/// The ports in a leg's entry for replies before the client has used that leg.
const NO_PATH: u32 = 0;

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
    #[inline(always)]
    pub fn new(
        cx: &'a Context<'a>,
        frontend: &'a Frontend,
        backend: u32,
        id: u64,
        client: AnyTagged,
    ) -> Result<Self, Stop> {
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
        self.course_from(source).ok()?.translation
    }

    /// What the backend sees on a leg, if the association has it.
    fn source(&self, leg: &Leg) -> Result<Option<AnyTagged>, Stop> {
        let Some(entry) = self.place(leg).find() else { return Ok(None) };
        let backend = self
            .cx
            .tables
            .counterpart(entry.meta.backend(), self.cx.tables.service(leg.frontend.service));
        Ok(self.cx.live(entry.meta)?.filter(|_| backend == Some(leg.backend)).map(|_| entry.value))
    }

    /// The course of packets on this path, if its leg exists.
    pub fn course<A: Address>(&self) -> Result<Option<Course<'a, A>>, Stop> {
        self.source(&self.own)?.map(|source| self.course_from(source)).transpose()
    }

    fn course_from<A: Address>(&self, source: AnyTagged) -> Result<Course<'a, A>, Stop> {
        let (source, destination) =
            source.narrow().zip(A::from_ip(self.own.destination)).ok_or(NoBackend)?;
        Ok(Course::to(self.own.frontend, self.own.backend, Some(source.flow_to(destination, Sctp))))
    }

    /// Steers a client's packet, and makes its path the one that replies take. `listed` are the
    /// addresses of an INIT, for which further legs are set up.
    pub fn steer<A: Address>(
        &self,
        search: &mut PortSearch,
        path: Meta,
        listed: Option<&[IpAddr]>,
    ) -> Result<Course<'a, A>, Stop> {
        let source = match self.source(&self.own)? {
            Some(source) if listed.is_none() => source,
            _ => self.bind(search, path, listed)?,
        };
        self.activate(source, path)?;
        self.course_from(source)
    }

    fn activate(&self, source: AnyTagged, path: Meta) -> Result<(), Stop> {
        if !self.reserve(&self.own, source, path)? {
            // The port was evicted and given away. The next packet gets another.
            self.place(&self.own).find().inspect(|entry| _ = entry.remove());
            return Err(NatPortsExhausted.into());
        }
        self.record(&self.own, source, path)
    }

    fn record(&self, leg: &Leg, source: AnyTagged, path: Meta) -> Result<(), Stop> {
        let place = self.place(leg);
        if self.cx.outlet.watch(Kind::Legs, &place, || place.put(leg.stamp(path), source, self.cx))
        {
            Ok(())
        } else {
            Err(TableFull.into())
        }
    }

    /// Whether a service would get the replies to this source.
    #[inline(always)]
    fn has_listener(&self, leg: &Leg, source: AnyTagged) -> bool {
        let (network, port) = (leg.frontend.network, Ports(source.tag).source());
        self.cx.tables.index.listens(network, source.address, Sctp, port).is_some()
    }

    /// Takes the ports on a leg for the association's replies. Only the own leg has a path for them.
    fn reserve(&self, leg: &Leg, source: AnyTagged, path: Meta) -> Result<bool, Stop> {
        if self.has_listener(leg, source) {
            return Ok(false);
        }
        let place = self.reply_place(leg, source);
        let client = if leg.is_same(&self.own) {
            self.client
        } else {
            AnyTagged { tag: NO_PATH, ..self.client }
        };
        let (meta, value) = (leg.stamp(path), (client, self.id));
        self.cx.outlet.watch(Kind::LegReplies, &place, || {
            claim(self.cx, &place, meta, value, |entry| entry.value.1 == self.id)
        })
    }

    /// Sets up the missing legs, with one port that is free on all of them.
    fn bind(
        &self,
        search: &mut PortSearch,
        path: Meta,
        listed: Option<&[IpAddr]>,
    ) -> Result<AnyTagged, Stop> {
        let (mut wanted, mut ports) = (ArrayVec::<Leg, MOST_ADDRESSES>::new(), None);
        for leg in std::iter::once(self.own).chain(self.all()) {
            match self.source(&leg)? {
                Some(source) => ports = Some(source.tag),
                None if wanted.iter().any(|other| other.is_same(&leg)) => {}
                None if leg.is_same(&self.own) || listed.is_some() => _ = wanted.try_push(leg),
                None => {}
            }
        }
        let listed = listed.unwrap_or_default();
        let attempt = |choice: usize, tag: u32| {
            let mut sources = wanted.iter().filter_map(|leg| {
                Some((leg, AnyTagged { address: self.peer(leg, choice, listed)?, tag }))
            });
            for (leg, source) in sources.clone() {
                if !self.reserve(leg, source, path)? {
                    return Ok(None);
                }
            }
            // The client may take a while to try its other paths.
            let patient = self.cx.stamp(self.own.frontend, self.own.backend, State::Established);
            sources.try_for_each(|(leg, source)| self.record(leg, source, patient))?;
            self.source(&self.own)
        };

        let choice = self.id as usize;
        if let Some(ports) = ports
            && let Some(source) = attempt(choice, ports)?
        {
            return Ok(source);
        }
        let (service, backend) = self.cx.tables.backend(self.own.backend).ok_or(NoBackend)?;
        let client_ports = Ports(self.client.tag);
        let to_target = |port| {
            Ports::new(port, service.target_port(backend, Sctp, client_ports.destination())).0
        };
        if !self.is_transparent() {
            let sources =
                self.cx.tables.networks[service.network].nat_sources(self.own.destination);
            return search
                .find(backend.id, sources, |choice, port| attempt(choice, to_target(port)));
        }
        match attempt(choice, to_target(client_ports.source()))? {
            Some(source) => Ok(source),
            None => search.find(backend.id, 1, |choice, port| attempt(choice, to_target(port))),
        }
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
    pub fn peers(&self) -> Addresses {
        let mut peers = Addresses::new();
        for source in self.all().filter_map(|leg| self.source(&leg).ok().flatten()) {
            if !peers.contains(&source.address) {
                _ = peers.try_push(source.address);
            }
        }
        // One address is the packet's source, and needs no listing.
        if peers.len() == 1 { Addresses::new() } else { peers }
    }

    /// The addresses that are listed to the client in place of the backend's: the VIPs of the legs
    /// on which the backend listens.
    pub fn vips(&self, listed: &[IpAddr]) -> Addresses {
        let mut vips = Addresses::from_iter([self.own.frontend.vip]);
        for leg in self.all().filter(|leg| {
            leg.destination == self.own.destination || listed.contains(&leg.destination)
        }) {
            if !vips.contains(&leg.frontend.vip) && matches!(self.source(&leg), Ok(Some(_))) {
                _ = vips.try_push(leg.frontend.vip);
            }
        }
        if vips.len() == 1 && listed.is_empty() { Addresses::new() } else { vips }
    }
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

/// Steers a packet from a backend, if it is a reply, and gives its association's id.
pub fn from_backend<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    closes: bool,
) -> Result<Option<(Course<'a, A>, u64)>, Stop> {
    let place = place_of_reply(cx, network, flow);
    let Some(entry) = place.find() else { return Ok(None) };
    let (client, id) = entry.value;
    let client = client.narrow().filter(|client| client.tag != NO_PATH);
    let Some((frontend, client)) = cx.live(entry.meta)?.zip(client) else { return Ok(None) };
    if closes {
        let closed = cx.stamp(frontend, entry.meta.backend(), State::Closed);
        cx.outlet.watch(Kind::LegReplies, &place, || entry.update(closed));
        Path::new(cx, frontend, client.flow_to(frontend.vip(), Sctp)).close();
    }
    Ok(Some((reply_course(frontend, entry.meta.backend(), client), id)))
}

/// Sets up the association of an INIT that a backend sends from its target port, so that the peer
/// sees it come from the VIP.
pub fn open_from_backend<A: Address>(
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
    let path = Path::new(cx, frontend, client.flow_to(frontend.vip(), Sctp));
    if path.find(None)?.is_some_and(|member| member.backend != backend) {
        // Another backend has an association with this peer from the same VIP and port.
        return Err(NatPortsExhausted.into());
    }
    let (member, meta) = path.open_from_backend(backend, tag)?;
    Legs::new(cx, frontend, backend, member.association.id, client.into())?
        .activate(Tagged::source_of(&flow.reversed()).into(), meta)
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

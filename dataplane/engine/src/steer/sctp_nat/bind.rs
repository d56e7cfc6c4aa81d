//! Sets up an association's legs: picks an address on each, and one port for all.

use std::net::IpAddr;

use arrayvec::ArrayVec;
use sidelane_api::config::Protocol::Sctp;

use super::NO_PATH;
use super::legs::{Leg, Legs};
use crate::DropReason::{NoBackend, TableFull};
use crate::conntrack::{AnyTagged, Association, RecordKind};
use crate::steer::Stop;
use crate::steer::admission::NewEntry;
use crate::steer::nat::{claim, keeps_source};
use crate::steer::ports::{Demand, Need, PortSearch};
use crate::steer::sctp::MOST_ADDRESSES;
use crate::table::{Entry, Insertion, Meta};
use crate::wire::address::family;
use crate::wire::transport::Ports;

impl Legs<'_> {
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

    /// Takes the ports on a leg for the association's replies. Only the own leg has a path for them,
    /// unless the backend has dialled and so knows the peer's real addresses.
    pub(super) fn reserve(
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
        } else if self.is_egress() {
            AnyTagged { address: source.address, ..self.client }
        } else {
            AnyTagged { tag: NO_PATH, ..self.client }
        };
        let new = (leg.stamp(path), (client, self.id));
        // A backend that dials from a port has no other association there with that peer.
        let is_ours = |entry: &Entry<_, (_, u64)>| {
            let (id, has_closed) = (entry.value.1, entry.meta.state().is_closing());
            id == self.id || self.is_egress() || Association::is_egress(id) && has_closed
        };
        self.cx.send_queue.watch(RecordKind::LegReplies, &place, || {
            claim(self.cx, leg.frontend, &place, new, demand, is_ours)
        })
    }

    /// Sets up the missing legs, with one port that is free on all of them. `None` if another worker
    /// was first.
    pub(super) fn bind(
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
        wanted.sort_unstable_by_key(|leg| (leg.frontend.backend_network, family(leg.destination)));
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
            false => {
                self.cx.tables.networks[service.backend_network].nat_sources(self.own.destination)
            }
        };
        let (frontend, second) = (self.own.frontend.id, self.cx.second);
        let need = Need { frontend, backend: backend.id, port, second };
        search.find(need, sources, |choice, port, demand| attempt(choice, to_target(port), demand))
    }

    fn is_transparent(&self) -> bool {
        self.is_egress()
            || keeps_source(self.own.frontend.mode, self.client.address, self.own.destination)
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
            (false, _) => {
                let inside = &self.cx.tables.networks[leg.frontend.backend_network];
                addresses
                    .next()
                    .map(|_| inside.nat_source(leg.destination, choice).unwrap_or(leg.frontend.vip))
            }
        }
    }
}

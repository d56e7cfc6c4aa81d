//! Resolves and refreshes neighbours by ARP and NDP, and keeps the workers' copies current.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use sidelane_api::config::Mac;
use sidelane_api::messages::NeighborRow;

use super::client_cache::{ClientCache, Standing};
use crate::Time;
use crate::neighbor_table::{Claim, Event, Neighbor, NeighborTable};
use crate::snapshot::{Network, Networks, NextHop, Service, Tables};
use crate::steer::Context;
use crate::wire::{Frame, arp, ndp};

const REFRESH: Duration = Duration::from_secs(10);
/// The wait after a solicitation. It doubles `PATIENCE` times.
const RETRY: Duration = Duration::from_millis(250);
/// The unanswered solicitations after which a client is forgotten, and any MAC may be replaced.
const PATIENCE: u32 = 4;
/// Keeps a start with many backends from overrunning the transmit rings.
const SOLICITATIONS_A_TICK: usize = 128;

#[derive(Default)]
struct Entry {
    mac: Option<Mac>,
    is_static: bool,
    is_gateway: bool,
    /// The backends behind it, each with the family of its flows.
    users: BTreeSet<(u32, usize)>,
    unanswered: u32,
    last_asked: Option<Time>,
    due: Option<Time>,
}

impl Entry {
    fn is_configured(&self) -> bool {
        self.is_static || self.is_gateway || !self.users.is_empty()
    }

    fn is_reachable(&self) -> bool {
        self.mac.is_some() && self.unanswered <= 1
    }
}

#[derive(Default)]
pub struct Resolver {
    /// Whether configured neighbours are resolved before a packet needs them, and refreshed.
    is_eager: bool,
    entries: BTreeMap<Neighbor, Entry>,
    timers: BTreeSet<(Time, Neighbor)>,
    /// The entries that are there for replies and egress.
    clients: ClientCache,
}

impl Resolver {
    pub fn new(is_eager: bool) -> Self {
        Self { is_eager, ..Self::default() }
    }

    fn schedule(&mut self, neighbor: Neighbor, due: Option<Time>) {
        let Some(entry) = self.entries.get_mut(&neighbor) else { return };
        if let Some(old) = std::mem::replace(&mut entry.due, due) {
            self.timers.remove(&(old, neighbor));
        }
        self.timers.extend(due.map(|due| (due, neighbor)));
    }

    /// An address that has fallen out of use may have another MAC by now, so it is asked anew.
    fn configure(&mut self, neighbor: Neighbor, now: Time) -> &mut Entry {
        if !self.entries.entry(neighbor).or_default().is_configured() && self.is_eager {
            self.doubt(neighbor, now);
        }
        self.entries.entry(neighbor).or_default()
    }

    /// Asks at once, and everyone instead of the last known MAC.
    fn doubt(&mut self, neighbor: Neighbor, now: Time) {
        if let Some(entry) = self.entries.get_mut(&neighbor) {
            // `ask` turns to the known MAC only while no solicitation is unanswered.
            entry.unanswered = entry.mac.is_some().into();
        }
        self.schedule(neighbor, Some(now));
    }

    /// Takes in the static neighbours and gateways. Every service must be attached anew afterwards.
    pub fn set_networks(&mut self, networks: &Networks, shared: &NeighborTable, now: Time) {
        let mut were_static = Vec::new();
        for (&neighbor, entry) in &mut self.entries {
            were_static.extend(entry.is_static.then_some(neighbor));
            (entry.is_static, entry.is_gateway) = (false, false);
        }
        for network in networks.iter() {
            let configured = network.config.routes.iter().filter_map(|route| route.via);
            for address in configured.chain(network.learned().routes.gateways().iter().copied()) {
                self.configure(Neighbor { network: network.id, address }, now).is_gateway = true;
            }
            for fixed in &network.config.neighbors {
                let neighbor = Neighbor { network: network.id, address: fixed.address };
                let entry = self.configure(neighbor, now);
                (entry.is_static, entry.mac) = (true, Some(fixed.mac));
                shared.set(neighbor, entry.mac);
            }
        }
        // One that is no longer static keeps its MAC until it has been resolved.
        were_static.into_iter().for_each(|neighbor| self.schedule(neighbor, Some(now)));
    }

    fn next_hops(service: &Service) -> impl Iterator<Item = ((u32, usize), NextHop)> {
        service.backends.iter().flat_map(|backend| {
            (0..2).filter_map(|family| {
                Some(((backend.id, family), backend.targets[family]?.next_hop))
            })
        })
    }

    /// Fills in the next hops of a service's backends in `tables`, and keeps them current.
    pub fn attach(&mut self, service: &Service, tables: &Tables, now: Time) {
        for ((backend, family), next_hop) in Self::next_hops(service) {
            let mac = match next_hop {
                NextHop::Fixed(mac) => Some(mac),
                NextHop::Neighbor(address) => {
                    let entry =
                        self.configure(Neighbor { network: service.backend_network, address }, now);
                    entry.users.insert((backend, family));
                    entry.mac
                }
            };
            tables.backends.set_hop(family, backend, mac);
        }
    }

    /// Lets go of the next hops that `old` has and its successor lacks.
    pub fn detach(&mut self, old: &Service, successor: Option<&Service>) {
        let neighbors = |service| {
            Self::next_hops(service).filter_map(move |(user, next_hop)| match next_hop {
                NextHop::Neighbor(address) => {
                    Some((Neighbor { network: service.backend_network, address }, user))
                }
                NextHop::Fixed(_) => None,
            })
        };
        let kept: BTreeSet<_> = successor.into_iter().flat_map(neighbors).collect();
        for (neighbor, user) in neighbors(old).filter(|pair| !kept.contains(pair)) {
            if let Some(entry) = self.entries.get_mut(&neighbor) {
                entry.users.remove(&user);
            }
        }
    }

    /// Asks at once for all neighbours on the networks that pass the test.
    pub fn restart(&mut self, networks: &Networks, now: Time, test: impl Fn(&Network) -> bool) {
        let is_chosen = |neighbor: &&Neighbor| networks.get(neighbor.network).is_some_and(&test);
        for neighbor in self.entries.keys().filter(is_chosen).copied().collect::<Vec<_>>() {
            self.doubt(neighbor, now);
        }
    }

    pub fn tick(&mut self, cx: &Context, send: &mut dyn FnMut(usize, &[u8])) {
        let events = &cx.neighbors.events;
        for event in std::iter::from_fn(|| events.pop()).take(events.capacity()) {
            match event {
                Event::Wanted(neighbor) => self.want(cx, neighbor),
                Event::Heard(neighbor, claim) => {
                    // Where replies pass, a host that asks for our address is about to need replies.
                    if claim.asks_us
                        && !self.entries.contains_key(&neighbor)
                        && cx.tables.networks.get(neighbor.network).is_some()
                        && cx.tables.index.transit(neighbor.network).to_clients
                        && self.clients.has_room_for_volunteer()
                    {
                        self.entries.insert(neighbor, Entry::default());
                        self.clients.set(neighbor, Standing::Volunteer);
                    }
                    self.hear(cx, neighbor, claim);
                }
            }
        }
        for _ in 0..SOLICITATIONS_A_TICK {
            let Some(&(_, neighbor)) = self.timers.first().filter(|(due, _)| *due <= cx.now) else {
                break;
            };
            self.schedule(neighbor, None);
            self.ask(cx, neighbor, send);
        }
    }

    fn forget(&mut self, cx: &Context, neighbor: Neighbor) {
        self.clients.remove(neighbor);
        self.schedule(neighbor, None);
        self.entries.remove(&neighbor);
        cx.neighbors.set(neighbor, None);
    }

    fn want(&mut self, cx: &Context, neighbor: Neighbor) {
        let entry = self.entries.entry(neighbor).or_default();
        if !entry.is_configured() && !self.clients.contains(neighbor) {
            let standing = if entry.mac.is_some() { Standing::Resolved } else { Standing::Sought };
            match self.clients.next_to_give_way() {
                Some(old) if self.entries[&old].is_configured() => self.clients.remove(old),
                Some(old) => self.forget(cx, old),
                None => {}
            }
            self.clients.set(neighbor, standing);
        }
        if let Some(entry) = self.entries.get_mut(&neighbor).filter(|entry| entry.mac.is_none()) {
            if entry.due.is_none() {
                entry.unanswered = 0;
            }
            self.ask_soon(neighbor, cx.now);
        }
    }

    fn ask_soon(&mut self, neighbor: Neighbor, now: Time) {
        let Some(entry) = self.entries.get(&neighbor) else { return };
        let soonest = entry.last_asked.map_or(now, |asked| now.max(asked + RETRY));
        if entry.due.is_none_or(|due| soonest < due) {
            self.schedule(neighbor, Some(soonest));
        }
    }

    /// RFC 826's merging, and section 7.2.5 of RFC 4861.
    fn hear(&mut self, cx: &Context, neighbor: Neighbor, claim: Claim) {
        let Some(entry) = self.entries.get_mut(&neighbor).filter(|entry| !entry.is_static) else {
            return;
        };
        let Some(mac) = claim.mac.or(entry.mac) else { return };
        if entry.mac == Some(mac) {
            if !claim.confirms {
                return;
            }
        } else if entry.mac.is_none() || claim.overrides || entry.unanswered >= PATIENCE {
            entry.mac = Some(mac);
            entry.users.iter().for_each(|&(backend, family)| {
                cx.tables.backends.set_hop(family, backend, Some(mac))
            });
            cx.neighbors.set(neighbor, Some(mac));
            self.clients.resolve(neighbor);
        } else {
            // The known MAC stays for as long as it answers.
            if self.is_eager && entry.unanswered == 0 {
                self.ask_soon(neighbor, cx.now);
            }
            return;
        }
        entry.unanswered = 0;
        cx.neighbors.set_silent(neighbor, false);
        self.schedule(neighbor, self.is_eager.then(|| cx.now + REFRESH));
    }

    /// A neighbour that has stopped answering keeps its MAC: that is still the best guess.
    fn ask(&mut self, cx: &Context, neighbor: Neighbor, send: &mut dyn FnMut(usize, &[u8])) {
        let Some(entry) = self.entries.get_mut(&neighbor).filter(|entry| !entry.is_static) else {
            return;
        };
        let is_patient = entry.unanswered < PATIENCE;
        let is_needed = entry.is_configured() || (self.clients.contains(neighbor) && is_patient);
        let Some(network) = cx.tables.networks.get(neighbor.network).filter(|_| is_needed) else {
            return self.forget(cx, neighbor);
        };
        if entry.mac.is_none() {
            cx.neighbors.seek(neighbor);
        } else if !is_patient {
            cx.neighbors.set_silent(neighbor, true);
        }
        if !self.is_eager && !is_patient {
            return;
        }
        // The first try of a refresh disturbs nobody else; the next finds a changed MAC.
        let destination = entry.mac.filter(|_| entry.unanswered == 0).unwrap_or(Mac::BROADCAST);
        send(network.port, &solicitation(network, neighbor.address, destination));
        let wait = RETRY * (1 << entry.unanswered.min(PATIENCE));
        (entry.unanswered, entry.last_asked) = (entry.unanswered.saturating_add(1), Some(cx.now));
        self.schedule(neighbor, Some(cx.now + wait));
    }

    pub fn answers(&self, neighbor: Neighbor) -> bool {
        self.entries.get(&neighbor).is_some_and(|entry| entry.is_static || entry.is_reachable())
    }

    pub fn rows(&self, networks: &Networks) -> Vec<NeighborRow> {
        let row = |(neighbor, entry): (&Neighbor, &Entry)| {
            let state = match entry.mac {
                _ if entry.is_static => "static",
                _ if entry.is_reachable() => "reachable",
                Some(_) => "stale",
                None => "unresolved",
            };
            let network = networks.get(neighbor.network)?.config.name.clone();
            Some(NeighborRow {
                network,
                address: neighbor.address,
                mac: entry.mac,
                state: state.into(),
            })
        };
        self.entries
            .iter()
            .filter(|(neighbor, entry)| entry.is_configured() || self.clients.contains(**neighbor))
            .filter_map(row)
            .collect()
    }
}

/// Never sent from a VIP: a backend that has the VIP itself would ignore that.
pub fn solicitation(network: &Network, target: IpAddr, destination: Mac) -> Frame {
    let link = network.link_to(destination);
    match target {
        IpAddr::V4(target) => {
            arp::request(link, network.asker(target).unwrap_or(Ipv4Addr::UNSPECIFIED), target)
        }
        IpAddr::V6(target) => {
            ndp::solicitation(link, network.asker(target).unwrap_or(network.link_local()), target)
        }
    }
}

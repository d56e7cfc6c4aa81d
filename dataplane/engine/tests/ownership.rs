//! Runs the ownership protocol on a virtual clock, through seeded schedules of loss, delay,
//! reordering, partitions, crashes, pauses and changes of configuration.
//!
//! `SCHEDULES=100000 cargo test --release --test ownership` runs more.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use fastrand::Rng;
use sidelane_api::config::Mac;
use sidelane_engine::Time;
use sidelane_engine::election::{
    Action, AddressOffer, Election, Eligibility, Heartbeat, HeartbeatSender, Purpose, REFRESH,
    Tenure,
};

const STEP: u64 = 20;
/// When an announcement is repeated, as the announcer does it.
const REPEATS: [u64; 3] = [0, 1000, 2000];

type Offers = BTreeMap<IpAddr, AddressOffer>;

fn address(host: u8) -> IpAddr {
    IpAddr::from([192, 0, 2, host])
}

fn offers(hosts: RangeInclusive<u8>, purpose: Purpose) -> Offers {
    hosts.map(|host| (address(host), AddressOffer::new(purpose, 2))).collect()
}

struct Node {
    mac: Mac,
    /// `None` while it has crashed.
    election: Option<Election>,
    offers: Offers,
    condition: Eligibility,
    paused_until: u64,
    /// Frames pass only between nodes on the same side. The client is on side 0.
    side: u8,
    announcements: BTreeSet<(u64, IpAddr)>,
}

impl Node {
    fn tenure(&self, address: IpAddr) -> Tenure {
        let seat = self.election.as_ref().and_then(|election| election.seats().get(&address));
        seat.map_or(Tenure::None, |seat| seat.tenure)
    }

    fn is_able(&self) -> bool {
        self.election.is_some() && self.condition == Eligibility::Able
    }
}

enum Frame {
    Heartbeat { to: usize, heartbeat: Heartbeat },
    Announcement { from: usize, address: IpAddr },
}

struct World {
    seed: u64,
    rng: Rng,
    now: u64,
    /// The bids in a heartbeat.
    page: usize,
    loss: f64,
    longest_delay: u64,
    nodes: Vec<Node>,
    /// By time of arrival, then of sending.
    wire: BTreeMap<(u64, u64), Frame>,
    frames: u64,
    /// The client's ARP cache, which never expires and believes the last announcement.
    cache: BTreeMap<IpAddr, usize>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            seed,
            page: [3, 64][rng.usize(..2)],
            rng,
            now: 0,
            loss: 0.0,
            longest_delay: 0,
            nodes: Vec::new(),
            wire: BTreeMap::new(),
            frames: 0,
            cache: BTreeMap::new(),
        }
    }

    /// Two to four replicas that have settled.
    fn settled(seed: u64, offers: &Offers) -> Self {
        let mut world = Self::new(seed);
        (0..world.rng.usize(2..=4)).for_each(|_| _ = world.add(offers.clone()));
        world.run(600);
        world
    }

    fn add(&mut self, offers: Offers) -> usize {
        let [a, b, c, d] = self.rng.u32(..).to_le_bytes();
        self.nodes.push(Node {
            mac: Mac([2, self.nodes.len() as u8, a, b, c, d]),
            election: None,
            offers,
            condition: Eligibility::Able,
            paused_until: 0,
            side: 0,
            announcements: BTreeSet::new(),
        });
        self.start(self.nodes.len() - 1);
        self.nodes.len() - 1
    }

    fn start(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let own = HeartbeatSender { mac: node.mac, incarnation: self.rng.u64(..) };
        let election = node.election.insert(Election::new(own, String::new(), self.page));
        election.offer(&node.offers, Time::from_millis(self.now));
        election.start_refreshing(Time::from_millis(self.now));
        node.condition = Eligibility::Able;
    }

    fn configure(&mut self, index: usize, offers: Offers) {
        let node = &mut self.nodes[index];
        node.election.iter_mut().for_each(|it| it.offer(&offers, Time::from_millis(self.now)));
        node.offers = offers;
    }

    fn any(&mut self) -> usize {
        self.rng.usize(..self.nodes.len())
    }

    fn post(&mut self, frame: Frame) {
        if self.rng.f64() >= self.loss {
            self.frames += 1;
            self.wire.insert((self.now + self.rng.u64(..=self.longest_delay), self.frames), frame);
        }
    }

    fn step(&mut self) {
        self.now += STEP;
        let now = Time::from_millis(self.now);
        while let Some(entry) = self.wire.first_entry().filter(|entry| entry.key().0 <= self.now) {
            let ((_, number), frame) = entry.remove_entry();
            match frame {
                Frame::Announcement { from, address } => _ = self.cache.insert(address, from),
                Frame::Heartbeat { to, .. } if self.nodes[to].paused_until > self.now => {
                    self.wire.insert((self.nodes[to].paused_until, number), frame);
                }
                Frame::Heartbeat { to, heartbeat } => {
                    self.nodes[to].election.iter_mut().for_each(|it| _ = it.hear(&heartbeat, now));
                }
            }
        }
        (0..self.nodes.len()).for_each(|index| self.turn(index));
    }

    fn turn(&mut self, from: usize) {
        let (node, now) = (&mut self.nodes[from], self.now);
        let Some(election) = node.election.as_mut().filter(|_| node.paused_until <= now) else {
            return;
        };
        let mut heartbeats = Vec::new();
        election.set_condition(node.condition, Time::from_millis(now));
        election.tick(Time::from_millis(now), &mut |action| match action {
            Action::Send(heartbeat) => heartbeats.push(heartbeat),
            Action::Announce(it) => node.announcements.extend(REPEATS.map(|wait| (now + wait, it))),
            Action::Changed { .. } | Action::Lost { .. } => {}
        });
        let side = node.side;
        for heartbeat in heartbeats {
            for to in 0..self.nodes.len() {
                if to != from && self.nodes[to].side == side {
                    self.post(Frame::Heartbeat { to, heartbeat: heartbeat.clone() });
                }
            }
        }
        while let Some(&(_, address)) =
            self.nodes[from].announcements.first().filter(|it| it.0 <= now)
        {
            self.nodes[from].announcements.pop_first();
            if side == 0 && self.nodes[from].tenure(address).answers() {
                self.post(Frame::Announcement { from, address });
            }
        }
    }

    fn run(&mut self, millis: u64) {
        self.watch(millis, |_| {});
    }

    fn watch(&mut self, millis: u64, check: impl Fn(&Self)) {
        for _ in 0..millis / STEP {
            self.step();
            check(self);
        }
    }

    fn holders(&self, address: IpAddr) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&it| self.nodes[it].tenure(address).holds()).collect()
    }

    fn addresses(&self) -> BTreeSet<IpAddr> {
        let able = self.nodes.iter().filter(|node| node.is_able());
        able.flat_map(|node| node.offers.keys().copied()).collect()
    }

    /// Every address has one owner, which can serve it and to which the client sends.
    fn fault(&self) -> Option<String> {
        self.addresses().into_iter().find_map(|address| {
            let (holders, cached) = (self.holders(address), self.cache.get(&address));
            let is_right = match holders[..] {
                [only] => self.nodes[only].is_able() && cached == Some(&only),
                _ => false,
            };
            (!is_right).then(|| format!("{address} is held by {holders:?} and sent to {cached:?}"))
        })
    }

    #[track_caller]
    fn assert_sound(&self) {
        assert_eq!(self.fault(), None, "seed {} at {} ms", self.seed, self.now);
    }

    /// The client sends to a replica that is there, and somebody answers ARP.
    #[track_caller]
    fn assert_served(&self, addresses: &Offers) {
        for &address in addresses.keys() {
            let is_served = self.nodes[self.cache[&address]].election.is_some()
                && self.nodes.iter().any(|node| node.tenure(address).answers());
            assert!(is_served, "seed {}: {address} is lost at {} ms", self.seed, self.now);
        }
    }

    fn misfortune(&mut self, catalogue: &Offers) {
        let index = self.any();
        match self.rng.u8(..9) {
            0 => self.nodes[index].election = None,
            1 => self.start(index),
            2 => self.nodes[index].side = self.rng.u8(..2),
            3 => self.nodes[index].paused_until = self.now + self.rng.u64(..1200),
            4 => self.nodes[index].condition = Eligibility::Yielding,
            5 => self.nodes[index].condition = Eligibility::LinkDown,
            6 => self.nodes[index].condition = Eligibility::Able,
            7 => (self.loss, self.longest_delay) = (self.rng.f64() * 0.7, self.rng.u64(..400)),
            _ => {
                let mut offers = catalogue.clone();
                offers.retain(|_, _| self.rng.u8(..4) > 0);
                for offer in offers.values_mut() {
                    (offer.merit, offer.is_tied) = (self.rng.u8(..3), self.rng.u8(..5) == 0);
                }
                self.configure(index, offers);
            }
        }
    }
}

fn schedules(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("SCHEDULES").map_or(usual, |count| count.parse().expect("a number"))
}

fn mixed() -> Offers {
    let mut all = offers(1..=2, Purpose::Vip);
    all.extend(offers(3..=3, Purpose::FullNatVip));
    all.extend(offers(4..=5, Purpose::NatSource));
    all
}

#[test]
fn whatever_happens_one_owner_remains_and_the_client_knows_it() {
    let (catalogue, mut slow) = (mixed(), 0);
    // In 6054 the owner has never heard the replica to which the client sends.
    for seed in schedules(2000).chain([6054]) {
        let mut world = World::settled(seed, &catalogue);
        for _ in 0..world.rng.u8(1..10) {
            world.misfortune(&catalogue);
            let pause = world.rng.u64(..700);
            world.run(pause);
        }
        (world.loss, world.longest_delay) = (0.0, 0);
        world.nodes.iter_mut().for_each(|node| (node.side, node.paused_until) = (0, 0));
        world.run(2000);
        // Only the refresh helps if the last announcements were lost, or their sender never heard.
        if world.fault().is_some() {
            slow += 1;
            let is_single = |address| world.holders(address).len() == 1;
            assert!(world.addresses().into_iter().all(is_single), "seed {seed}");
            world.run(REFRESH.as_millis() as u64);
        }
        world.assert_sound();
    }
    assert!(slow * 50 <= schedules(2000).end, "{slow} schedules had to wait for the refresh");
}

#[test]
fn survivors_take_over_within_a_second_and_nothing_else_moves() {
    let vips = offers(1..=6, Purpose::Vip);
    for seed in schedules(400) {
        let mut world = World::settled(seed, &vips);
        world.longest_delay = 60;
        let phase = world.rng.u64(200..400);
        world.run(phase);
        let (before, victim) = (world.cache.clone(), world.any());
        world.nodes[victim].election = None;
        world.run(900);
        world.assert_sound();
        let stays = |(address, &owner)| owner == victim || world.cache[address] == owner;
        assert!(before.iter().all(stays), "seed {seed}");
    }
}

#[test]
fn a_healed_partition_leaves_the_owners_of_before_and_they_announce_again() {
    let catalogue = mixed();
    for seed in schedules(300) {
        let mut world = World::settled(seed, &catalogue);
        let (before, outcast) = (world.cache.clone(), world.any());
        world.nodes[outcast].side = 1;
        world.run(3000);
        assert!(catalogue.keys().all(|&it| world.holders(it).len() == 2), "seed {seed}");
        world.nodes[outcast].side = 0;
        world.run(600);
        world.assert_sound();
        assert_eq!(world.cache, before, "seed {seed}");
    }
}

#[test]
fn a_rolling_restart_leaves_no_gap_and_no_port_to_two_allocators() {
    let catalogue = mixed();
    let check = |world: &World| {
        world.assert_served(&catalogue);
        for source in [4, 5].map(address) {
            let sole = world.nodes.iter().filter(|node| node.tenure(source) == Tenure::Sole);
            assert!(sole.count() <= 1, "seed {} at {} ms", world.seed, world.now);
        }
    };
    for seed in schedules(150) {
        let mut world = World::settled(seed, &catalogue);
        for index in 0..world.nodes.len() {
            world.nodes[index].condition = Eligibility::Yielding;
            world.watch(200, check);
            assert!(catalogue.keys().all(|&it| !world.nodes[index].tenure(it).answers()));
            world.start(index);
            world.watch(600, check);
        }
        world.assert_sound();
    }
}

#[test]
fn configurations_that_differ_lose_no_address() {
    let (old, new) = (offers(1..=4, Purpose::Vip), offers(1..=8, Purpose::Vip));
    for seed in schedules(150) {
        let mut world = World::settled(seed, &old);
        for offers in [&new, &old] {
            for index in 0..world.nodes.len() {
                world.configure(index, offers.clone());
                world.watch(400, |world| world.assert_served(&old));
                world.assert_sound();
            }
        }
    }
}

#[test]
fn a_lone_replica_answers_at_once_and_ignores_unrelated_ones() {
    let mut world = World::new(1);
    world.add(offers(1..=3, Purpose::Vip));
    world.add(offers(4..=6, Purpose::Vip));
    world.watch(1000, |world| {
        for node in &world.nodes {
            assert!(node.offers.keys().all(|&address| node.tenure(address).answers()));
            assert!(!node.election.as_ref().unwrap().has_peers());
        }
    });
    world.assert_sound();
}

#[test]
fn vips_are_spread_evenly_among_the_replicas_that_serve_them_best() {
    let mut world = World::new(2);
    let vips = offers(1..=240, Purpose::Vip);
    let mut unfit = vips.clone();
    unfit.values_mut().for_each(|offer| offer.merit = 0);
    [vips.clone(), vips.clone(), vips, unfit].into_iter().for_each(|it| _ = world.add(it));
    world.run(2000);
    world.assert_sound();
    let shares = [0, 1, 2, 3].map(|it| world.cache.values().filter(|&&owner| owner == it).count());
    assert!(
        shares[..3].iter().all(|share| (55..=105).contains(share)) && shares[3] == 0,
        "{shares:?}"
    );

    (0..3).for_each(|index| world.nodes[index].election = None);
    world.run(900);
    world.assert_sound();
}

#[test]
fn every_replica_gets_a_nat_address_and_full_nat_vips_go_where_one_is() {
    for seed in schedules(200) {
        let sources = 1 + (seed % 5) as u8;
        let mut catalogue = offers(1..=sources, Purpose::NatSource);
        catalogue.extend(offers(10..=13, Purpose::FullNatVip));
        let mut world = World::settled(seed, &catalogue);
        world.run(200);
        world.assert_sound();
        let owners: BTreeSet<_> = (1..=sources).map(|host| world.cache[&address(host)]).collect();
        assert_eq!(owners.len(), world.nodes.len().min(sources.into()), "seed {seed}");
        assert!(world.cache.values().all(|owner| owners.contains(owner)), "seed {seed}");
    }
}

#[test]
fn tied_addresses_have_one_owner() {
    let mut catalogue = mixed();
    catalogue.values_mut().for_each(|offer| offer.is_tied = true);
    for seed in schedules(100) {
        let mut world = World::settled(seed, &catalogue);
        for _ in 0..2 {
            world.assert_sound();
            let owner = world.cache[&address(1)];
            assert!(world.cache.values().all(|&other| other == owner), "seed {seed}");
            world.nodes[owner].election = None;
            world.run(900);
        }
    }
}

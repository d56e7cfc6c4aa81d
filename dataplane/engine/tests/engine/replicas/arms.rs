//! The elections of several networks together, through seeded schedules of crashes, stops, dead
//! links and cuts. Two networks with VIPs stand in front of one with backends, each on a port of its
//! own. `SEED=n` runs the batch from that seed on, and `SCHEDULES=n` runs more of them.

use std::net::IpAddr;

use fastrand::Rng;
use sidelane_api::config::{Announce, Bgp, Egress, Mac, Mode, Network, Prefix, Service};
use sidelane_api::messages::{OwnerRole, OwnerRow, OwnerState};
use sidelane_engine::election::{Candidate, Effect, Fitness, HeartbeatKey, Identity};
use sidelane_engine::{Attachment, BURST, Balancer, Learned, PortInfo, Settings, Time, Worker};

use super::seeds::{self, Running};
use crate::rig::{Chain, Chains, Discovery, Family, Link, ROUTER_MAC, network, service};

const STEP_MS: u64 = 50;
/// Enough to miss a peer, rest between two rounds of asking, and ask in vain.
const SETTLING_MS: u64 = 4000;
const NODES: usize = 3;
/// The networks, and their ports, in order.
const NAMES: [&str; 3] = ["east", "west", "inside"];
const EAST: usize = 0;
const WEST: usize = 1;
const INSIDE: usize = 2;

fn gateways() -> Vec<IpAddr> {
    Family::ALL.map(|family| family.backend(254)).into()
}

fn nat_addresses(count: u8) -> Vec<IpAddr> {
    (0..count).flat_map(|number| Family::ALL.map(|family| family.backend(200 + number))).collect()
}

/// With its VIPs on `front` and its backends inside.
fn served(vip: u8, mode: Mode, front: usize) -> Service {
    let [network, backend_network] = [front, INSIDE].map(|it| Some(NAMES[it].into()));
    Service { network, backend_network, ..service(vip, mode, 0..2) }
}

fn with_egress(service: Service) -> Service {
    let to = vec![Prefix(Family::V4.client(0).ip().into())];
    Service { egress: Some(Egress { to, source: Vec::new() }), ..service }
}

fn front(service: &Service) -> usize {
    NAMES.iter().position(|&name| service.network.as_deref() == Some(name)).unwrap()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Cable {
    #[default]
    Whole,
    Down,
    /// The link stays up, and nothing passes.
    Cut,
}

struct Node {
    balancer: Balancer,
    worker: Worker<Chain>,
    /// Absent while the process is down.
    candidate: Option<Candidate>,
    is_stopping: bool,
    cables: [Cable; 3],
}

impl Node {
    fn new() -> Self {
        let ports = NAMES.map(|name| PortInfo { name: name.into(), mac: ROUTER_MAC });
        let attachment = Attachment::Ports(ports.into());
        let mut balancer =
            Balancer::new(Settings { hash_seed: 0, connections: 200, attachment }).unwrap();
        let worker = balancer.worker();
        Self { balancer, worker, candidate: None, is_stopping: false, cables: Default::default() }
    }

    fn is_on(&self, port: usize) -> bool {
        self.candidate.is_some() && self.cables[port] == Cable::Whole
    }

    fn rows(&self) -> impl Iterator<Item = OwnerRow> {
        self.candidate.iter().flat_map(Candidate::rows)
    }

    /// What it answers.
    fn receive(&mut self, port: usize, frame: &[u8], now: Time) -> Vec<Vec<u8>> {
        let mut packets = Vec::with_capacity(4 * BURST);
        if self.is_on(port) {
            packets.push(Chain::whole(frame));
            self.worker.process(now, port, &mut packets, &mut Chains);
        }
        packets.iter().map(Chain::to_vec).collect()
    }
}

/// What all replicas are given.
#[derive(Clone, Debug, Default)]
struct Plan {
    announce: [Announce; 3],
    has_sync: bool,
    learns_routes: bool,
    nat_addresses: u8,
    services: Vec<Service>,
}

struct Site {
    nodes: Vec<Node>,
    plan: Plan,
    random: Rng,
    millis: u64,
    do_next_hops_answer: bool,
}

impl Site {
    fn new() -> Self {
        let (nodes, random) = ((0..NODES).map(|_| Node::new()).collect(), Rng::with_seed(0));
        Self { nodes, plan: Plan::default(), random, millis: 0, do_next_hops_answer: true }
    }

    /// Begins anew, with so many replicas.
    fn begin(&mut self, plan: Plan, replicas: usize) {
        (self.plan, self.do_next_hops_answer) = (plan, true);
        for node in &mut self.nodes {
            (node.candidate, node.cables) = Default::default();
        }
        (0..replicas).for_each(|node| self.start(node));
        // Heartbeats of the replicas before them may still be in the queues.
        self.run(1000);
    }

    fn start(&mut self, index: usize) {
        let Self { plan, random, .. } = self;
        let bgp = r#"{"local_asn": 64512, "peers": [{"address": "10.0.0.2", "asn": 64513}]}"#;
        let mut bgp = serde_json::from_str::<serde_json::Value>(bgp).unwrap();
        bgp["learn_routes"] = plan.learns_routes.into();
        let bgp: Bgp = serde_json::from_value(bgp).unwrap();
        let mut networks = [EAST, WEST, INSIDE].map(|port| Network {
            name: NAMES[port].into(),
            port: Some(NAMES[port].into()),
            // So that the hash favours another replica on each network.
            mac: Some(Mac([2, 0, random.u8(..), random.u8(..), port as u8, index as u8])),
            addresses: [
                format!("10.0.9{index}.{}/16", 7 + port),
                format!("fd00::{index}:{}/64", 7 + port),
            ]
            .map(|address| address.parse().unwrap())
            .into(),
            announce: plan.announce[port],
            bgp: (plan.announce[port] == Announce::Bgp).then(|| bgp.clone()),
            ..network(None)
        });
        networks[INSIDE].gateway_addresses = gateways();
        networks[INSIDE].nat_addresses = nat_addresses(plan.nat_addresses);
        let key = plan.has_sync.then(|| HeartbeatKey::new(b"secret"));
        let identity = Identity { name: index.to_string(), incarnation: random.u64(..), key };
        let (node, now) = (&mut self.nodes[index], Time::from_millis(self.millis));
        (node.candidate, node.is_stopping) = (Some(node.balancer.candidate(identity)), false);
        node.balancer.replace(networks.into(), plan.services.clone(), now).unwrap();
        node.balancer.tick(now, &mut |_, _| {});
    }

    fn run(&mut self, millis: u64) {
        self.watch(millis, |_| {});
    }

    fn watch(&mut self, millis: u64, mut check: impl FnMut(&mut Self)) {
        for _ in 0..millis / STEP_MS {
            self.millis += STEP_MS;
            (0..NODES).for_each(|node| self.turn(node));
            check(self);
        }
    }

    fn turn(&mut self, from: usize) {
        let (node, now) = (&mut self.nodes[from], Time::from_millis(self.millis));
        let Some(candidate) = &mut node.candidate else { return };
        let links = node.cables.map(|cable| (cable != Cable::Down).then_some(0));
        let obstacle = node.is_stopping.then_some("it is stopping");
        let mut sent = Vec::new();
        candidate.tick(now, &Fitness { obstacle, links: &links }, &mut |effect| match effect {
            Effect::Send { port, frame } if node.cables[port] == Cable::Whole => {
                sent.push((port, frame.to_vec()));
            }
            _ => {}
        });
        for (port, frame) in sent {
            if let Some(Discovery::Question { about, from: own }) = Discovery::parse(&frame) {
                let mut answer = Discovery::Claim { address: about }.frame(ROUTER_MAC, own);
                answer[..6].copy_from_slice(&Link::parse(&frame).0.from.0);
                if self.do_next_hops_answer {
                    self.nodes[from].receive(port, &answer, now);
                }
            } else {
                for other in (0..NODES).filter(|&other| other != from) {
                    self.nodes[other].receive(port, &frame, now);
                }
            }
        }
    }

    /// The replicas that answer ARP or NDP for the address, or whose route to it the routers have.
    fn attractors(&mut self, port: usize, address: IpAddr) -> Vec<usize> {
        let (now, family) = (Time::from_millis(self.millis), Family::of(address));
        let question = Discovery::Question { about: address, from: family.router() };
        let mut frame = question.frame(ROUTER_MAC, address);
        frame[..6].copy_from_slice(&Mac::BROADCAST.0);
        let attracts = |node: &mut Node| {
            let mut speakers = node.candidate.iter().flat_map(Candidate::speakers);
            node.is_on(port)
                && speakers.any(|it| it.network.name == NAMES[port] && it.routes.contains(&address))
                || !node.receive(port, &frame, now).is_empty()
        };
        (0..NODES).filter(|&index| attracts(&mut self.nodes[index])).collect()
    }

    #[track_caller]
    fn owner(&mut self, port: usize, address: IpAddr) -> usize {
        let attractors = self.attractors(port, address);
        assert_eq!(attractors.len(), 1, "{address} is at {attractors:?}\n{}", self.describe());
        attractors[0]
    }

    fn describe(&self) -> String {
        let row = |it: OwnerRow| format!("\n  {} {} {:?}", it.address, it.state, it.reason);
        let node =
            |it: &Node| format!("{:?}{}\n", it.cables, String::from_iter(it.rows().map(row)));
        let service = |it: &Service| (it.mode, front(it), it.egress.is_some());
        let Plan { announce, has_sync, services, .. } = &self.plan;
        let services = Vec::from_iter(services.iter().map(service));
        format!("{announce:?} {has_sync} {services:?}\n")
            + &String::from_iter(self.nodes.iter().map(node))
    }

    /// Each service's traffic, in both directions, reaches only replicas that can pass it on.
    #[track_caller]
    fn assert_sound(&mut self) {
        for service in self.plan.services.clone() {
            let front = front(&service);
            let mut carriers: Vec<_> =
                gateways().iter().map(|&it| self.owner(INSIDE, it)).collect();
            for &vip in &service.vips {
                if self.plan.announce[front] == Announce::Bgp {
                    let announcers = self.attractors(front, vip);
                    assert!(!announcers.is_empty(), "nobody has {vip}\n{}", self.describe());
                    carriers.extend(announcers);
                } else {
                    carriers.push(self.owner(front, vip));
                }
            }
            let has_unshared_egress = service.egress.is_some()
                && !self.plan.has_sync
                && self.plan.announce[front] == Announce::Arp;
            if service.mode == Mode::Dnat || has_unshared_egress {
                assert!(carriers.iter().all(|&it| it == carriers[0]), "{}", self.describe());
            }
            if service.mode == Mode::FullNat {
                let sources = nat_addresses(self.plan.nat_addresses);
                let owners: Vec<_> =
                    sources.iter().map(|&it| (it, self.owner(INSIDE, it))).collect();
                // A VIP that goes with the gateways can't follow the NAT addresses too.
                if self.plan.announce[front] == Announce::Arp && !has_unshared_egress {
                    for &vip in &service.vips {
                        let wanted = (vip.is_ipv4(), self.owner(front, vip));
                        let has_source =
                            owners.iter().any(|&(it, at)| (it.is_ipv4(), at) == wanted);
                        assert!(has_source, "{vip} has no source\n{}", self.describe());
                    }
                }
                carriers.extend(owners.iter().map(|&(_, owner)| owner));
            }
            for node in carriers.into_iter().map(|index| &self.nodes[index]) {
                let passes = node.is_on(front) && node.is_on(INSIDE) && !node.is_stopping;
                assert!(passes, "{} is lost\n{}", service.name, self.describe());
            }
        }
    }

    /// One or two services on each network in front, in any modes that it allows.
    fn any_plan(&mut self) -> Plan {
        let random = &mut self.random;
        let all = [Announce::Arp, Announce::Bgp, Announce::None];
        let announce = [2, 2, 3].map(|choices| all[random.usize(..choices)]);
        let mut plan = Plan {
            announce,
            has_sync: random.bool(),
            nat_addresses: random.u8(1..=3),
            ..Plan::default()
        };
        for vip in 0..random.u8(1..=4) {
            let front = [EAST, WEST][usize::from(vip % 2)];
            let choices = if announce[front] == Announce::Bgp { 2 } else { 3 };
            let mode = [Mode::Dsr, Mode::FullNat, Mode::Dnat][random.usize(..choices)];
            let service = served(vip, mode, front);
            plan.services.push(if random.u8(..3) == 0 { with_egress(service) } else { service });
        }
        plan
    }

    fn misfortune(&mut self, index: usize) {
        let (node, port) = (&mut self.nodes[index], self.random.usize(..NAMES.len()));
        match self.random.u8(..8) {
            0 => node.candidate = None,
            1 => self.start(index),
            2 => node.is_stopping = true,
            3..5 => node.cables[port] = Cable::Down,
            5..7 => node.cables[port] = Cable::Cut,
            _ => node.cables = Default::default(),
        }
    }
}

fn plan(front: Announce, services: Vec<Service>) -> Plan {
    Plan { announce: [front, Announce::Arp, Announce::Arp], services, ..Plan::default() }
}

#[test]
fn simulation_of_two_arms_leaves_traffic_only_where_it_can_cross() {
    let mut site = Site::new();
    seeds::in_batches(60, |seeds| {
        for seed in seeds {
            let _running = Running(seed);
            site.random = Rng::with_seed(seed);
            let (plan, replicas) = (site.any_plan(), site.random.usize(2..=NODES));
            site.begin(plan, replicas);
            site.assert_sound();
            // The first replica is spared, and is as likely as any to have the addresses.
            for _ in 0..site.random.u8(1..5) {
                let (victim, pause) = (site.random.usize(1..replicas), site.random.u64(..1500));
                site.misfortune(victim);
                site.run(pause);
            }
            site.run(SETTLING_MS);
            site.assert_sound();
        }
    });
}

#[test]
fn a_rolling_restart_leaves_no_gap_on_either_arm() {
    let mut site = Site::new();
    for seed in 0..10 {
        site.random = Rng::with_seed(seed);
        let plan = site.any_plan();
        site.begin(plan, 2);
        let services = site.plan.services.iter();
        let vips = services.flat_map(|it| it.vips.iter().map(|&vip| (front(it), vip)));
        let addresses: Vec<_> = vips.chain(gateways().into_iter().map(|it| (INSIDE, it))).collect();
        let check = |site: &mut Site| {
            for &(port, address) in &addresses {
                assert!(!site.attractors(port, address).is_empty(), "{}", site.describe());
            }
        };
        for node in 0..2 {
            site.nodes[node].is_stopping = true;
            site.watch(200, check);
            assert!(!site.nodes[node].candidate.as_ref().unwrap().has_addresses_to_hand_over());
            site.assert_sound();
            site.start(node);
            site.watch(1200, check);
            site.assert_sound();
        }
    }
}

#[test]
fn services_on_one_arm_stay_where_they_are_when_the_other_is_lost() {
    let mut site = Site::new();
    let one_arm = |vip, front| {
        let service = served(vip, Mode::FullNat, front);
        Service { backend_network: service.network.clone(), ..service }
    };
    let mut services = vec![served(0, Mode::Dsr, EAST)];
    services.extend((1..5).map(|vip| one_arm(vip, [EAST, INSIDE][usize::from(vip % 2)])));
    site.begin(Plan { nat_addresses: 2, ..plan(Announce::Arp, services.clone()) }, 2);
    for (lost, kept) in [(EAST, INSIDE), (INSIDE, EAST)] {
        let others = services[1..].iter().filter(|it| front(it) == kept);
        let mut addresses: Vec<_> = others.flat_map(|it| it.vips.clone()).collect();
        addresses.extend(nat_addresses(if kept == INSIDE { 2 } else { 0 }));
        let owners =
            |site: &mut Site| Vec::from_iter(addresses.iter().map(|&it| site.owner(kept, it)));
        let before = owners(&mut site);
        site.nodes[before[0]].cables[lost] = Cable::Down;
        site.watch(1000, |site| assert_eq!(owners(site), before));
        let rows = site.nodes[before[0]].rows().filter(|row| row.network == NAMES[kept]);
        for row in rows
            .filter(|it| it.role == OwnerRole::Gateway || services[0].vips.contains(&it.address))
        {
            assert_eq!(
                (row.state, row.reason.as_deref()),
                (OwnerState::Withdrawn, Some("it has lost an arm"))
            );
        }
        site.nodes[before[0]].cables[lost] = Cable::Whole;
        site.watch(1000, |site| assert_eq!(owners(site), before));
    }
}

#[test]
fn the_last_replica_treats_a_lost_arm_as_a_lack_of_backends() {
    let mut site = Site::new();
    for (announce, attractors) in [(Announce::Arp, vec![0]), (Announce::Bgp, vec![])] {
        site.begin(plan(announce, vec![served(0, Mode::Dsr, EAST)]), 1);
        site.nodes[0].cables[INSIDE] = Cable::Down;
        site.run(1000);
        assert_eq!(site.attractors(EAST, Family::V4.vip(0).ip()), attractors);
        site.nodes[0].cables[INSIDE] = Cable::Whole;
        site.run(400);
        site.assert_sound();
    }
}

#[test]
fn replicas_that_all_seem_cut_off_never_all_withdraw_or_turn_unready() {
    let mut site = Site::new();
    let (vip, unready) = (Family::V4.vip(0).ip(), |site: &Site, node: usize| {
        site.nodes[node].candidate.as_ref().unwrap().unready(Time::from_millis(site.millis)).count()
    });
    site.begin(plan(Announce::Bgp, vec![served(0, Mode::Dsr, EAST)]), 2);
    site.nodes[1].cables[INSIDE] = Cable::Cut;
    site.run(1600);
    assert_eq!(site.attractors(EAST, vip), [0]);
    assert_eq!([0, 1].map(|node| unready(&site, node)), [0, 1]);

    site.do_next_hops_answer = false;
    let check = |site: &mut Site| assert!(!site.attractors(EAST, vip).is_empty());
    site.watch(SETTLING_MS, check);
    assert_eq!(site.attractors(EAST, vip), [0, 1]);
    assert_eq!([0, 1].map(|node| unready(&site, node)), [0, 0]);

    for _ in 0..60 {
        site.do_next_hops_answer = site.random.bool();
        site.nodes[site.random.usize(..2)].cables[INSIDE] =
            [Cable::Whole, Cable::Cut][site.random.usize(..2)];
        let pause = site.random.u64(..2000);
        site.watch(pause, check);
    }
}

#[test]
fn egress_without_sync_ties_the_vips_to_the_gateways_on_one_arm_too() {
    let mut site = Site::new();
    for _ in 0..5 {
        site.begin(plan(Announce::Arp, vec![with_egress(served(0, Mode::Dsr, INSIDE))]), 3);
        site.assert_sound();
    }
}

#[test]
fn gateways_go_to_a_replica_that_has_learned_the_routes_of_both_families() {
    let mut site = Site::new();
    let services = vec![served(0, Mode::Dsr, EAST)];
    site.begin(Plan { learns_routes: true, ..plan(Announce::Bgp, services) }, 2);
    for (informed, other) in [(0, 1), (1, 0)] {
        for partly in [[false, false], [true, false], [false, true]] {
            for (node, is_complete) in [(informed, [true, true]), (other, partly)] {
                let learned = Some(Learned { is_complete, ..Learned::default() });
                site.nodes[node].balancer.learn(
                    NAMES[EAST],
                    learned,
                    Time::from_millis(site.millis),
                );
            }
            site.run(600);
            gateways().into_iter().for_each(|it| assert_eq!(site.owner(INSIDE, it), informed));
            let candidate = site.nodes[other].candidate.as_ref().unwrap();
            let reasons = Vec::from_iter(candidate.unready(Time::from_millis(site.millis)));
            assert_eq!(reasons, ["network `east` has not learned its routes yet"]);
        }
    }
}

//! Seeded schedules of traffic and faults. `SEED=n` runs one batch of them, from that seed on, and
//! `SCHEDULES=n` runs more.

use std::ops::Range;
use std::time::Duration;

use sidelane_api::config::{Mode, Protocol, Service, Span};
use sidelane_api::messages::PeerState;

use super::cluster::{Cluster, preferring};
use super::seeds::{self, Running};
use crate::rig::{Family, Kind, Rig, Step, service};

const SCHEDULES: u64 = 2000;
const NODES: usize = 3;
const BACKENDS: u8 = 3;
const STORM_MS: u64 = 4000;
/// Shorter than a schedule, so a copy that isn't refreshed expires.
const IDLE: Duration = Duration::from_secs(4);

/// The next hop, and the addresses and ports, of what a replica sends for a packet.
type Outcome = Vec<u8>;

struct Flow {
    protocol: Protocol,
    data: Vec<u8>,
    close: Vec<u8>,
    /// The replica to which the network sends it.
    home: usize,
    /// Absent once the flow's replica has crashed, perhaps before it could tell.
    promised: Option<Outcome>,
    opened: u64,
    sent: u64,
    has_strayed: bool,
}

/// How often each thing that the schedules are meant to bring about has happened.
#[derive(Debug, Default)]
struct Coverage {
    crashes: u64,
    gaps: u64,
    conflicts: u64,
    waited: u64,
    checked: u64,
}

struct Schedule<'a> {
    cluster: &'a mut Cluster,
    coverage: &'a mut Coverage,
    family: Family,
    mode: Mode,
    protocols: Vec<Protocol>,
    flows: Vec<Flow>,
    clients: u32,
    /// The node that lacks the last backend for now, if any does.
    behind: Option<usize>,
}

impl Schedule<'_> {
    fn services(&mut self, node: usize) -> Vec<Service> {
        let backends = BACKENDS - u8::from(self.behind == Some(node));
        let mut service = service(0, self.mode, 0..backends);
        service.idle_timeout = Some(Span(IDLE));
        service.vips = vec![self.family.vip(0).ip()];
        service.ports.retain(|port| self.protocols.contains(&port.protocol));
        vec![preferring(self.cluster.random.usize(..usize::from(backends)), service)]
    }

    fn start(&mut self, node: usize) {
        self.cluster.start(node, Vec::new());
        self.reconfigure(node);
    }

    fn reconfigure(&mut self, node: usize) {
        let services = self.services(node);
        self.cluster.nodes[node].apply_as(7 + node as u8, services);
    }

    fn any_node(&mut self) -> usize {
        let up = self.cluster.up();
        up[self.cluster.random.usize(..up.len())]
    }

    /// `None` if the packet is held.
    fn send(&mut self, node: usize, frame: &[u8]) -> Option<Outcome> {
        let rig = &mut self.cluster.nodes[node].rig;
        rig.burst(Vec::new());
        let sent = rig.send(frame).pop()?;
        let flow = if self.family == Family::V4 { 26..38 } else { 22..58 };
        Some([&sent[..6], &sent[flow]].concat())
    }

    fn open(&mut self, home: usize) {
        let protocol = *self.cluster.random.choice(&self.protocols).unwrap();
        let message = Kind::new(self.mode, self.family, protocol).message(self.clients);
        self.clients += 1;
        let [open, data, close] =
            [Step::Open, Step::Data, Step::Close].map(|step| message.with(step).frame());
        let promised = self.send(home, &open);
        assert!(promised.is_some() && promised == self.send(home, &data));
        let (opened, sent) = (self.cluster.millis, self.cluster.millis);
        self.flows.push(Flow {
            protocol,
            data,
            close,
            home,
            promised,
            opened,
            sent,
            has_strayed: false,
        });
    }

    /// Every flow sends about once a second, and none may move.
    fn step(&mut self) {
        self.cluster.step();
        for index in 0..self.flows.len() {
            if self.cluster.millis - self.flows[index].sent >= 1000 {
                self.flows[index].sent = self.cluster.millis;
                self.check(index, self.flows[index].home);
            }
        }
    }

    fn run_until(&mut self, what: &str, mut condition: impl FnMut(&mut Cluster) -> bool) {
        let deadline = self.cluster.millis + 20_000;
        while !condition(self.cluster) {
            assert!(self.cluster.millis < deadline, "waited in vain for {what}\n{}", self.cluster);
            self.step();
        }
    }

    fn check(&mut self, index: usize, node: usize) {
        let outcome = self.send(node, &self.flows[index].data.clone());
        let Flow { promised, protocol, home, .. } = &self.flows[index];
        if promised.is_some() {
            assert_eq!(
                outcome, *promised,
                "a {protocol} flow of node {home} moved at node {node}\n{}",
                self.cluster
            );
            self.coverage.checked += 1;
        }
    }

    fn crash(&mut self, node: usize) {
        self.coverage.conflicts += self.cluster.nodes[node].replica().status().conflicts;
        self.cluster.crash(node);
        for index in 0..self.flows.len() {
            if self.flows[index].home == node {
                self.flows[index].home = self.any_node();
            }
        }
    }

    fn misbehave(&mut self) {
        let (node, other) = (self.any_node(), self.cluster.random.usize(..NODES));
        let (now, flow) = (self.cluster.millis, self.cluster.random.choice(0..self.flows.len()));
        match (self.cluster.random.u8(..24), flow) {
            (0..5, _) => self.open(node),
            (5, _) => self.reconfigure(node),
            (6, _) => self.cluster.reset_any(),
            // A lost segment, or a partition that may outlast the connection.
            (7 | 8, _) => self.cluster.cut(node, other, 300),
            (9, _) => {
                let longest = if self.cluster.random.u8(..) < 32 { 6000 } else { 2000 };
                let millis = self.cluster.random.u64(..longest);
                self.cluster.cut(node, other, millis);
            }
            (10, _) if self.cluster.up().len() > 1 => {
                let orphans = self.flows.iter_mut().filter(|flow| flow.home == node);
                orphans.for_each(|flow| flow.promised = None);
                self.coverage.crashes += 1;
                self.crash(node);
            }
            (11 | 12, _) if self.cluster.nodes[other].replica.is_none() => self.start(other),
            // One packet goes astray, and is placed by hash if its flow isn't known there.
            (13..16, Some(index))
                if now - self.flows[index].opened > 1000 && !self.flows[index].has_strayed =>
            {
                self.flows[index].has_strayed = true;
                self.send(node, &self.flows[index].data.clone());
            }
            (16, Some(index)) => {
                let Flow { home, close, .. } = self.flows.swap_remove(index);
                self.send(home, &close);
            }
            _ => {}
        }
    }

    fn run(&mut self) {
        (0..NODES).for_each(|node| self.start(node));
        let end = self.cluster.millis + STORM_MS;
        while self.cluster.millis < end {
            self.misbehave();
            self.step();
        }
        self.calm_down();

        // From here on every flow has a promise, which all replicas keep.
        for index in 0..self.flows.len() {
            let outcome = self.send(self.flows[index].home, &self.flows[index].data.clone());
            self.flows[index].promised.get_or_insert(outcome.expect("the flow is known"));
            (0..NODES).for_each(|node| self.check(index, node));
        }
        self.replace_one();
        self.cluster.up().into_iter().for_each(|node| self.cluster.crash(node));
    }

    /// Ends all faults, after which the tables must become the same.
    fn calm_down(&mut self) {
        if let Some(node) = self.behind.take().filter(|node| self.cluster.up().contains(node)) {
            self.coverage.waited += self.cluster.nodes[node].replica().status().waiting;
            self.reconfigure(node);
        }
        for node in 0..NODES {
            if self.cluster.nodes[node].replica.is_none() {
                self.start(node);
            }
        }
        let pairs = || (0..NODES * NODES).map(|n| (n / NODES, n % NODES)).filter(|(a, b)| a != b);
        self.run_until("the partitions to end", |cluster| {
            pairs().all(|(a, b)| !cluster.is_cut(a, b))
        });
        self.coverage.gaps +=
            pairs().filter_map(|(a, b)| self.cluster.row(a, b)).map(|row| row.gaps).sum::<u64>();
        self.cluster.window = usize::MAX;
        self.wait_for_orphans();
        let (live, start) = (self.flows.len(), self.cluster.millis);
        self.run_until("the tables to be the same", |cluster| {
            (cluster.millis - start).is_multiple_of(500)
                && cluster.agrees()
                && pairs().all(|(a, b)| {
                    cluster.row(a, b).is_some_and(|row| row.state == PeerState::Synced)
                })
                && {
                    let flows = cluster.open_flows(0);
                    flows.len() >= live && (1..NODES).all(|node| cluster.open_flows(node) == flows)
                }
        });
    }

    /// A flow whose replica crashed before it could tell is held for a while, and then placed anew.
    fn wait_for_orphans(&mut self) {
        let deadline = self.cluster.millis + 5000;
        for index in 0..self.flows.len() {
            let Flow { home, ref data, ref promised, .. } = self.flows[index];
            let (data, is_orphan) = (data.clone(), promised.is_none());
            while is_orphan && self.send(home, &data).is_none() {
                assert!(self.cluster.millis < deadline, "an orphan is held\n{}", self.cluster);
                self.step();
            }
        }
    }

    /// One replica hands over, with a flow that has just begun, and a new one takes its place.
    fn replace_one(&mut self) {
        let node = self.any_node();
        self.open(node);
        self.cluster.nodes[node].replica().hand_over();
        self.run_until("the handover", |cluster| cluster.nodes[node].replica().has_handed_over());
        self.crash(node);
        (0..self.flows.len()).for_each(|index| self.check(index, self.flows[index].home));
        self.start(node);
        self.run_until("the snapshots", |cluster| cluster.nodes[node].replica().is_loaded());
        (0..self.flows.len()).for_each(|index| self.check(index, node));
    }
}

fn run_batch(seeds: Range<u64>, coverage: &mut Coverage) {
    let mut rigs: Vec<_> = (0..NODES).map(|_| Rig::replay(48, Vec::new())).collect();
    for seed in seeds {
        let (_running, mut cluster) = (Running(seed), Cluster::new(rigs));
        let mut random = fastrand::Rng::with_seed(seed);
        cluster.step_ms = 125;
        cluster.longest_delay_ms = [0, 150, 400][random.usize(..3)];
        (cluster.queue, cluster.window) = if random.bool() { (200, 4) } else { (1 << 20, 64) };
        let mut schedule = Schedule {
            family: Family::ALL[random.usize(..2)],
            mode: [Mode::Dsr, Mode::FullNat, Mode::Dnat][random.usize(..3)],
            protocols: match random.u8(..3) {
                0 => vec![Protocol::Sctp],
                _ => vec![Protocol::Tcp, Protocol::Udp],
            },
            behind: random.bool().then(|| random.usize(..NODES)),
            flows: Vec::new(),
            clients: 0,
            cluster: &mut cluster,
            coverage,
        };
        schedule.cluster.random = random;
        schedule.run();
        rigs = cluster.nodes.into_iter().map(|node| node.rig).collect();
    }
}

#[test]
fn no_flow_moves_and_the_tables_converge_whatever_happens() {
    let mut coverage = Coverage::default();
    let is_whole = seeds::in_batches(SCHEDULES, |seeds| run_batch(seeds, &mut coverage));
    println!("{coverage:?}");
    let Coverage { crashes, gaps, conflicts, waited, checked } = coverage;
    let least = [crashes, gaps, conflicts, waited, checked].into_iter().min();
    assert!(!is_whole || least > Some(SCHEDULES / 20), "{coverage:?}");
}

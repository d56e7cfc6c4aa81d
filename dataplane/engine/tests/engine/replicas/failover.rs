//! The election and flow sync together, through seeded schedules of pauses, crashes, dead links
//! and cut connections. Clients send to whichever replica was last announced, and no connection
//! may break. `SEED=n` runs the batch from that seed on, and `SCHEDULES=n` runs more of them.
//!
//! One replica, the witness, is spared until all have caught up. A connection is excused only if
//! its replica fails before all the others that could take over know of it.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use sidelane_api::config::{Mac, Mode, Network, Protocol, Service};
use sidelane_api::messages::OwnerState;
use sidelane_engine::election::{Candidate, Effect, Fitness, HeartbeatKey, Identity};
use sidelane_engine::flowsync::Progress;

use super::cluster::{Cluster, preferring};
use super::seeds::{self, Running};
use crate::rig::{Discovery, Family, Kind, Link, Message, Rig, Step, network, service};

const SCHEDULES: u64 = 80;
const NODES: usize = 3;
const BACKENDS: u8 = 3;
const VIPS: u8 = 4;
const STORM_MS: u64 = 20_000;
const MOST_CONNECTIONS: usize = 24;
/// Of the frames that come while a replica stands still, its port keeps the first.
const RING: usize = 24;

fn mac(node: usize) -> Mac {
    Mac([2, 0, 0, 0, 2, node as u8])
}

/// What is to a replica's [`Cluster`] node as the elector thread is to the sync thread.
#[derive(Default)]
struct Elector {
    candidate: Option<Candidate>,
    ring: VecDeque<Vec<u8>>,
    link_down_until: u64,
    /// While its worker is stuck it neither hears nor is heard, and flow sync goes on.
    stuck_until: u64,
}

struct Connection {
    /// Data on each of its paths.
    paths: Vec<Message>,
    /// The backend, and the source that it sees. Absent until the connection has been opened.
    promised: Option<(Mac, SocketAddr)>,
    /// Under NAT, what the backend sends.
    reply: Option<Message>,
    due: u64,
}

#[derive(Debug, Default)]
struct Coverage {
    pauses: u64,
    crashes: u64,
    /// Of the connections of a replica that was catching up.
    cuts: u64,
    /// Packets that were checked at another replica than the one before them.
    moves: u64,
}

struct Schedule<'a> {
    cluster: Cluster,
    coverage: &'a mut Coverage,
    electors: [Elector; NODES],
    family: Family,
    mode: Mode,
    /// The neighbours' caches.
    owners: BTreeMap<IpAddr, usize>,
    witness: usize,
    /// By the client's port, each with the replica that last carried it.
    connections: BTreeMap<u16, (Connection, usize)>,
    clients: u32,
}

impl Schedule<'_> {
    fn nat_addresses(&self) -> Vec<IpAddr> {
        let count = if self.mode == Mode::FullNat { NODES as u8 } else { 0 };
        (0..count).map(|number| self.family.backend(200 + number)).collect()
    }

    /// Each replica prefers another backend, so only flow sync makes them agree.
    fn start(&mut self, node: usize) {
        let identity = Identity {
            name: node.to_string(),
            incarnation: self.cluster.random.u64(..),
            key: Some(HeartbeatKey::new(b"secret")),
        };
        let candidate = self.cluster.nodes[node].rig.balancer.candidate(identity);
        self.electors[node] = Elector { candidate: Some(candidate), ..Elector::default() };
        self.cluster.start(node, Vec::new());
        let service = Service {
            vips: (0..VIPS).map(|vip| self.family.vip(vip).ip()).collect(),
            multihoming: Some(true),
            ..preferring(node, service(0, self.mode, 0..BACKENDS))
        };
        let own = [format!("10.0.0.{}/16", 7 + node), format!("fd00::{}/64", 7 + node)];
        let network = Network {
            mac: Some(mac(node)),
            addresses: own.map(|address| address.parse().unwrap()).into(),
            nat_addresses: self.nat_addresses(),
            ..network(None)
        };
        let rig = &mut self.cluster.nodes[node].rig;
        rig.balancer.replace(vec![network], vec![service], rig.now).unwrap();
    }

    fn is_up(&self, node: usize) -> bool {
        self.electors[node].candidate.is_some()
    }

    /// One that is back before it was missed would need a state directory.
    fn may_start(&self, node: usize) -> bool {
        !self.is_up(node) && self.owners.values().all(|&owner| owner != node)
    }

    fn has_link(&self, node: usize) -> bool {
        self.is_up(node) && self.electors[node].link_down_until <= self.cluster.millis
    }

    fn is_forwarding(&self, node: usize) -> bool {
        self.has_link(node)
            && !self.cluster.is_paused(node)
            && self.electors[node].stuck_until <= self.cluster.millis
    }

    fn is_current(&self, node: usize) -> bool {
        let replica = self.cluster.nodes[node].replica.as_ref();
        self.is_forwarding(node) && replica.is_some_and(|it| it.progress() == Progress::Current)
    }

    /// Whether it is catching up, and has left all addresses to others. Two replicas that both
    /// carry traffic can't be cut off from each other without harm.
    fn defers(&self, node: usize) -> bool {
        let mut rows = self.electors[node].candidate.iter().flat_map(Candidate::rows);
        self.is_forwarding(node)
            && !self.is_current(node)
            && rows.all(|row| row.state == OwnerState::Withdrawn && !row.owners.is_empty())
    }

    /// What a replica sends for a frame at once.
    fn deliver(&mut self, node: usize, frame: Vec<u8>) -> Vec<Vec<u8>> {
        if self.is_forwarding(node) {
            return self.cluster.nodes[node].rig.send(&frame);
        }
        if self.has_link(node) && self.electors[node].ring.len() < RING {
            self.electors[node].ring.push_back(frame);
        }
        Vec::new()
    }

    /// The replica that it reaches, and what that forwards of it.
    fn send(&mut self, message: &Message) -> Option<(usize, Message)> {
        let node = *self.owners.get(&message.to.ip())?;
        // What the worker has held may come out too, and would be taken for this.
        self.release_held(node);
        let message = Message { link: Link { to: mac(node), ..message.link }, ..message.clone() };
        let sent = self.deliver(node, message.frame());
        Some((node, Message::parse(sent.first()?)))
    }

    fn release_held(&mut self, node: usize) {
        if self.is_forwarding(node) {
            let sent = self.cluster.nodes[node].rig.burst(Vec::new());
            self.observe(node, sent);
        }
    }

    /// Checks the data that a replica forwards to backends, and believes its ARP and NDP.
    fn observe(&mut self, node: usize, frames: Vec<Vec<u8>>) {
        for frame in frames {
            match Discovery::parse(&frame) {
                Some(Discovery::Claim { address }) => _ = self.owners.insert(address, node),
                Some(_) => {}
                None => self.check(node, &Message::parse(&frame)),
            }
        }
    }

    fn check(&mut self, node: usize, sent: &Message) {
        let Ok(port) = sent.payload[..].try_into().map(u16::from_be_bytes) else { return };
        let Some((connection, carrier)) = self.connections.get_mut(&port) else { return };
        let Some(promised) = connection.promised.filter(|_| sent.step == Step::Data) else {
            return;
        };
        let source = if self.mode.is_nat() { sent.from } else { promised.1 };
        assert_eq!(
            (sent.link.to, source),
            promised,
            "{:?} broke at node {node} after {} ms\n{}",
            connection.paths[0],
            self.cluster.millis,
            self.cluster
        );
        self.coverage.moves += u64::from(std::mem::replace(carrier, node) != node);
    }

    fn attend(&mut self, node: usize) {
        let (has_link, is_heard) = (self.has_link(node), self.is_forwarding(node));
        let obstacle = (has_link && !is_heard).then_some("a worker is stuck");
        let Some(candidate) = &mut self.electors[node].candidate else { return };
        let fitness = Fitness { obstacle, links: &[has_link.then_some(0)] };
        let (rig, mut heartbeats) = (&mut self.cluster.nodes[node].rig, Vec::new());
        let mut announcements = Vec::new();
        let has_news = candidate.tick(rig.now, &fitness, &mut |effect| match effect {
            Effect::Send { frame, .. } if is_heard => heartbeats.push(frame.to_vec()),
            Effect::Announce { frame, .. } if is_heard => announcements.push(frame.to_vec()),
            _ => {}
        });
        if has_news {
            rig.balancer.set_nat_sources(candidate.nat_sources());
        }
        self.observe(node, announcements);
        for frame in heartbeats {
            for other in (0..NODES).filter(|&other| other != node) {
                let sent = self.deliver(other, frame.clone());
                self.observe(other, sent);
            }
        }
    }

    /// After a pause the worker, the claimant and flow sync wake in any order.
    fn step(&mut self) {
        self.cluster.step();
        for node in 0..NODES {
            if self.cluster.is_paused(node) {
                continue;
            }
            let is_election_first = self.cluster.random.bool();
            if is_election_first {
                self.attend(node);
            }
            while self.is_forwarding(node)
                && let Some(frame) = self.electors[node].ring.pop_front()
            {
                let sent = self.deliver(node, frame);
                self.observe(node, sent);
            }
            self.release_held(node);
            if !is_election_first {
                self.attend(node);
            }
        }
        let is_due = |(_, (it, _)): &(&u16, &(Connection, usize))| it.due <= self.cluster.millis;
        let due: Vec<_> = self.connections.iter().filter(is_due).map(|(&port, _)| port).collect();
        due.into_iter().for_each(|port| self.converse(port));
    }

    /// A connection sends once a second, or falls idle for longer than a flow counts as running.
    fn converse(&mut self, port: u16) {
        let (connection, _) = self.connections.get_mut(&port).expect("it is due");
        let silence = if self.cluster.random.u8(..) < 16 { 12_000 } else { 1000 };
        connection.due = self.cluster.millis + silence;
        let (paths, reply) = (connection.paths.clone(), connection.reply.clone());
        if connection.promised.is_none() {
            return self.open(port, &paths[0]);
        }
        for path in &paths {
            if let Some((node, sent)) = self.send(path) {
                self.check(node, &sent);
            }
        }
        let owner = reply.as_ref().and_then(|reply| self.owners.get(&reply.to.ip()).copied());
        if let Some(reply) = reply.filter(|_| owner.is_some_and(|node| self.is_current(node))) {
            let client = self.send(&reply).map(|(_, sent)| sent.to);
            assert!(
                paths.iter().any(|path| Some(path.from) == client),
                "the reply to {:?} went to {client:?} at {owner:?} after {} ms\n{}",
                paths[0],
                self.cluster.millis,
                self.cluster
            );
        }
    }

    fn open(&mut self, port: u16, path: &Message) {
        let opening = Message { payload: Vec::new(), ..path.clone() };
        let Some((node, sent)) = self.send(&opening.with(Step::Open)) else { return };
        // Under NAT, a connection is told only once its backend has answered.
        if self.mode.is_nat() && path.protocol == Protocol::Tcp {
            let mut answer = sent.reply().with(Step::Open);
            answer.link.to = mac(node);
            self.deliver(node, answer.frame());
        }
        let (node, sent) = self.send(path).expect("the connection has just been opened");
        // A replica's own address can't fail over.
        if self.mode.is_nat() && !self.nat_addresses().contains(&sent.from.ip()) {
            self.connections.remove(&port);
            return;
        }
        let (connection, carrier) = self.connections.get_mut(&port).expect("it is opening");
        (connection.promised, *carrier) = (Some((sent.link.to, sent.from)), node);
        connection.reply = self.mode.is_nat().then(|| sent.reply());
    }

    fn connect(&mut self) {
        let random = &mut self.cluster.random;
        let (protocol, vip) = (*random.choice(Protocol::ALL).unwrap(), random.u8(..VIPS));
        let path = |vip, client| {
            let message =
                Kind { vip, ..Kind::new(self.mode, self.family, protocol) }.message(client);
            Message { payload: message.from.port().to_be_bytes().into(), ..message }
        };
        let mut paths = vec![path(vip, self.clients)];
        if protocol == Protocol::Sctp {
            paths.push(path((vip + 1) % VIPS, self.clients + 50_000));
        }
        self.clients += 1;
        let port = paths[0].from.port();
        self.connections
            .insert(port, (Connection { paths, promised: None, reply: None, due: 0 }, 0));
        if self.connections.len() > MOST_CONNECTIONS {
            let (_, (oldest, _)) = self.connections.pop_first().expect("there are many");
            self.send(&oldest.paths[0].with(Step::Close));
        }
    }

    /// Gives up the connections that `failing` carries and another replica has yet to hear of.
    fn excuse(&mut self, failing: usize) {
        for node in
            (0..NODES).filter(|&node| node != failing && self.is_current(node)).collect::<Vec<_>>()
        {
            let known = self.cluster.open_flows(node);
            self.connections.retain(|_, (connection, carrier)| {
                *carrier != failing
                    || connection.promised.is_none()
                    || known.iter().any(|row| row.client == connection.paths[0].from)
            });
        }
    }

    fn misbehave(&mut self) {
        let random = &mut self.cluster.random;
        let (node, other, event) = (random.usize(..NODES), random.usize(..NODES), random.u8(..160));
        let length = *random.choice(&[300, 700, 2000, 9000]).unwrap();
        let length = random.u64(length / 2..=length);
        let is_spared = node == self.witness || !self.is_forwarding(node);
        match event {
            0..24 => self.connect(),
            24..28 if self.may_start(node) => self.start(node),
            28..32 if !is_spared => {
                self.excuse(node);
                let until = self.cluster.millis + length;
                match self.cluster.random.u8(..6) {
                    0 => self.electors[node].link_down_until = until,
                    1 => self.electors[node].stuck_until = until,
                    2 => {
                        self.coverage.crashes += 1;
                        self.crash(node);
                    }
                    _ => {
                        self.coverage.pauses += 1;
                        self.cluster.pause(node, length);
                    }
                }
            }
            32..34 => self.cluster.reset_any(),
            34..100 if node != other && self.defers(node) => {
                self.coverage.cuts += 1;
                self.cluster.reset_between(node, other);
                if event < 44 {
                    self.cluster.cut(node, other, length);
                }
            }
            _ if (0..NODES).all(|node| self.is_current(node)) => self.witness = other,
            _ => {}
        }
    }

    fn crash(&mut self, node: usize) {
        self.electors[node] = Elector::default();
        self.cluster.crash(node);
    }

    fn run_until(&mut self, what: &str, condition: impl Fn(&Self) -> bool) {
        let deadline = self.cluster.millis + 40_000;
        while !condition(self) {
            assert!(self.cluster.millis < deadline, "waited in vain for {what}\n{}", self.cluster);
            self.step();
        }
    }

    fn run(&mut self) {
        let has_settled = |it: &Self| {
            let rows = |node: usize| it.electors[node].candidate.iter().flat_map(Candidate::rows);
            (0..NODES).all(|node| it.is_current(node))
                && (0..NODES).flat_map(rows).all(|row| {
                    let owner = it.owners.get(&row.address).map(|&node| mac(node));
                    row.standby.len() == NODES - 1
                        && row.owners.iter().map(|owner| owner.mac).eq(owner)
                        && row.state != OwnerState::Listening
                })
        };
        (0..NODES).for_each(|node| self.start(node));
        self.run_until("the first election", has_settled);
        let end = self.cluster.millis + STORM_MS;
        while self.cluster.millis < end {
            self.misbehave();
            self.step();
        }
        for node in 0..NODES {
            if !self.is_up(node) {
                self.run_until("its addresses to be taken", |it| it.may_start(node));
                self.start(node);
            }
        }
        self.run_until("all to have caught up", has_settled);
        for due in [0, u64::MAX] {
            self.connections.values_mut().for_each(|(connection, _)| connection.due = due);
            self.step();
        }
        self.run_until("the tables to be the same", |it| it.cluster.agrees());
        for node in 0..NODES {
            self.crash(node);
            let rig = &mut self.cluster.nodes[node].rig;
            rig.balancer.set_nat_sources(BTreeMap::new());
        }
    }
}

fn run_batch(seeds: Range<u64>, coverage: &mut Coverage) {
    let mut rigs: Vec<_> = (0..NODES).map(|_| Rig::replay(200, Vec::new())).collect();
    for seed in seeds {
        let (_running, mut cluster) = (Running(seed), Cluster::new(rigs));
        let mut random = fastrand::Rng::with_seed(seed);
        (cluster.step_ms, cluster.longest_delay_ms) = (50, [0, 50][random.usize(..2)]);
        let (family, mode) =
            (Family::ALL[random.usize(..2)], [Mode::Dsr, Mode::FullNat][random.usize(..2)]);
        cluster.random = random;
        let mut schedule = Schedule {
            cluster,
            coverage,
            electors: Default::default(),
            family,
            mode,
            owners: BTreeMap::new(),
            witness: 0,
            connections: BTreeMap::new(),
            clients: 0,
        };
        schedule.run();
        rigs = schedule.cluster.nodes.into_iter().map(|node| node.rig).collect();
    }
}

/// It takes the VIP as soon as it has caught up, 10 s after its snapshot, when a flow has just opened.
#[test]
fn a_replica_that_was_long_behind_gets_the_youngest_flows() {
    run_batch(110..111, &mut Coverage::default());
}

#[test]
fn simulation_of_election_and_sync_breaks_no_connection() {
    let mut coverage = Coverage::default();
    let is_whole = seeds::in_batches(SCHEDULES, |seeds| run_batch(seeds, &mut coverage));
    println!("{coverage:?}");
    let Coverage { pauses, crashes, cuts, moves } = coverage;
    let least = [pauses, crashes, cuts, moves].into_iter().min();
    assert!(!is_whole || least > Some(SCHEDULES / 4), "{coverage:?}");
}

//! Replicas with clocks of their own, joined by connections that the test can delay, stall and cut.

use std::collections::VecDeque;
use std::fmt;

use sidelane_api::config::{Network, Service};
use sidelane_api::messages::{ConnectionRow, PeerRow};
use sidelane_engine::flowsync::{PeerDiscovery, Replica, SessionId, SyncSettings};

use crate::rig::{Rig, network};

/// The kind of message, which follows a frame's length.
const RECORDS: u8 = 2;

pub struct Node {
    pub rig: Rig,
    /// Absent while the process is down.
    pub replica: Option<Replica>,
}

impl Node {
    pub fn replica(&mut self) -> &mut Replica {
        self.replica.as_mut().expect("it is up")
    }

    /// With own addresses that end in `host`, and so with NAT ports that no other gives out.
    pub fn apply_as(&mut self, host: u8, services: Vec<Service>) {
        let own = [format!("10.0.0.{host}/16"), format!("fd00::{host:x}/64")];
        let addresses = own.map(|address| address.parse().unwrap()).into();
        let networks = vec![Network { addresses, ..network(None) }];
        self.rig.balancer.replace(networks, services, self.rig.now).unwrap();
    }
}

/// One end of a connection, with the bytes on their way to it and when they arrive.
struct End {
    node: usize,
    /// Absent once this end has closed it, or has crashed.
    link: Option<SessionId>,
    incoming: VecDeque<(u64, Vec<u8>)>,
}

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// The first end has dialled.
    connections: Vec<[End; 2]>,
    /// By pair: until when nothing passes. As with TCP, what was sent meanwhile comes late.
    cut_until: Vec<Vec<u64>>,
    /// By node: until when it stands still.
    paused_until: Vec<u64>,
    /// Frames of records vanish, as if the receiver had lost them to any mishap.
    pub loses_records: bool,
    pub random: fastrand::Rng,
    pub millis: u64,
    pub step_ms: u64,
    pub longest_delay_ms: u64,
    /// The bytes that may wait for a peer, and the pieces that may be under way to it.
    pub queue: usize,
    pub window: usize,
}

impl Cluster {
    /// All nodes are down.
    pub fn new(rigs: impl IntoIterator<Item = Rig>) -> Self {
        let nodes: Vec<_> = rigs.into_iter().map(|rig| Node { rig, replica: None }).collect();
        Self {
            cut_until: vec![vec![0; nodes.len()]; nodes.len()],
            paused_until: vec![0; nodes.len()],
            loses_records: false,
            nodes,
            connections: Vec::new(),
            random: fastrand::Rng::with_seed(0),
            millis: 0,
            step_ms: 20,
            longest_delay_ms: 0,
            queue: 1 << 20,
            window: usize::MAX,
        }
    }

    /// Live engines, each with a key and ids of its own, which have met and have stopped hurrying.
    pub fn settled(connections: u64, services: Vec<Vec<Service>>) -> Self {
        let mut cluster = Self::new(services.iter().map(|_| Rig::live(connections, Vec::new())));
        for (node, services) in services.into_iter().enumerate() {
            // Uses up some ids, so that no two nodes give a backend the same one.
            for _ in 0..node {
                cluster.nodes[node].rig.apply(services.clone());
                cluster.nodes[node].rig.apply(Vec::new());
            }
            cluster.start(node, services);
        }
        cluster.run(6000);
        cluster
    }

    pub fn start(&mut self, node: usize, services: Vec<Service>) {
        let Node { rig, replica } = &mut self.nodes[node];
        rig.wait(self.random.u64(..100_000));
        rig.apply(services);
        // The machines disagree about the time of day by up to an hour.
        let unix_millis = 1_800_000_000_000 + self.millis + self.random.u64(..3_600_000);
        let settings =
            SyncSettings { id: self.random.u64(..), key: 7, unix_millis, queue: self.queue };
        *replica = Some(rig.balancer.replica(settings, rig.now));
    }

    /// It loses all its flows, whose ids die with their services. Its peers may not be told.
    pub fn crash(&mut self, node: usize) {
        self.nodes[node].replica = None;
        self.nodes[node].rig.worker.abandon_held();
        self.nodes[node].rig.apply(Vec::new());
        for end in self.connections.iter_mut().flatten() {
            if end.node == node {
                end.link = None;
            }
        }
        for connection in
            self.connections.iter_mut().filter(|ends| ends.iter().any(|end| end.node == node))
        {
            for end in connection {
                end.incoming.truncate(self.random.usize(..=end.incoming.len()));
            }
        }
    }

    /// Ends one connection at one end. What was on its way there is lost.
    pub fn reset_any(&mut self) {
        if let Some(index) = self.random.choice(0..self.connections.len()) {
            let end = &mut self.connections[index][self.random.usize(..2)];
            close(&mut self.nodes, end);
        }
    }

    /// Ends the connections between two nodes at the first, and with them what was on its way.
    pub fn reset_between(&mut self, node: usize, peer: usize) {
        let joined =
            self.connections.iter_mut().filter(|ends| ends.iter().any(|end| end.node == peer));
        for end in joined.flatten().filter(|end| end.node == node) {
            close(&mut self.nodes, end);
        }
    }

    pub fn pause(&mut self, node: usize, millis: u64) {
        self.paused_until[node] = self.millis + millis;
    }

    pub fn is_paused(&self, node: usize) -> bool {
        self.millis < self.paused_until[node]
    }

    pub fn cut(&mut self, a: usize, b: usize, millis: u64) {
        (self.cut_until[a][b], self.cut_until[b][a]) = (self.millis + millis, self.millis + millis);
    }

    pub fn is_cut(&self, a: usize, b: usize) -> bool {
        self.millis < self.cut_until[a][b]
    }

    pub fn up(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].replica.is_some()).collect()
    }

    pub fn run(&mut self, millis: u64) {
        (0..millis.div_ceil(self.step_ms)).for_each(|_| self.step());
    }

    pub fn run_until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = self.millis + 20_000;
        while !condition(self) {
            assert!(self.millis < deadline, "waited in vain for {what}\n{self}");
            self.step();
        }
    }

    pub fn step(&mut self) {
        self.millis += self.step_ms;
        self.nodes.iter_mut().for_each(|node| node.rig.wait(self.step_ms));
        self.dial();
        for (Node { rig, replica }, &paused_until) in self.nodes.iter_mut().zip(&self.paused_until)
        {
            if let Some(replica) = replica.as_mut().filter(|_| paused_until <= self.millis) {
                replica.set_discovery(PeerDiscovery::Done);
                while replica.tick(rig.now).is_zero() {}
            }
        }
        for index in 0..self.connections.len() {
            self.carry(index, 0);
            self.carry(index, 1);
        }
        self.connections.retain(|[a, b]| a.link.is_some() || b.link.is_some());
    }

    fn dial(&mut self) {
        for from in 0..self.nodes.len() {
            for to in 0..self.nodes.len() {
                let is_dialled =
                    |[a, b]: &[End; 2]| (a.node, b.node) == (from, to) && a.link.is_some();
                if !self.connections.iter().any(is_dialled)
                    && from != to
                    && self.nodes[from].replica.is_some()
                    && self.nodes[to].replica.is_some()
                    && !self.is_cut(from, to)
                    && !self.is_paused(from)
                    && !self.is_paused(to)
                {
                    self.connections.push([from, to].map(|node| {
                        let now = self.nodes[node].rig.now;
                        let link = Some(self.nodes[node].replica().open(now));
                        End { node, link, incoming: VecDeque::new() }
                    }));
                }
            }
        }
    }

    /// Moves bytes from one end of a connection to the other.
    fn carry(&mut self, index: usize, direction: usize) {
        let is_cut = self.is_cut(self.connections[index][0].node, self.connections[index][1].node);
        let [sender_runs, receiver_runs] = [direction, 1 - direction]
            .map(|end| !self.is_paused(self.connections[index][end].node));
        let [a, b] = &mut self.connections[index];
        let (from, to) = if direction == 0 { (a, b) } else { (b, a) };
        if let Some(link) = from.link.filter(|_| sender_runs) {
            let now = self.nodes[from.node].rig.now;
            let replica = self.nodes[from.node].replica();
            if replica.check(link, now).is_err() {
                close(&mut self.nodes, from);
            } else {
                while to.incoming.len() < self.window
                    && let Some(mut bytes) = replica.transmit(link, now).unwrap()
                {
                    if self.loses_records && bytes[4] == RECORDS {
                        continue;
                    }
                    let arrival = self.millis + self.random.u64(..=self.longest_delay_ms);
                    let rest = (self.random.u8(..) < 32).then(|| bytes.split_off(bytes.len() / 2));
                    to.incoming.push_back((arrival, bytes));
                    to.incoming.extend(rest.map(|rest| (arrival + self.longest_delay_ms, rest)));
                }
            }
        }
        let Some(link) = to.link.filter(|_| !is_cut && receiver_runs) else { return };
        let now = self.nodes[to.node].rig.now;
        while let Some((_, bytes)) = to.incoming.pop_front_if(|(at, _)| *at <= self.millis) {
            self.nodes[to.node].replica().receive(link, &bytes, now).unwrap();
        }
        if from.link.is_none() && to.incoming.is_empty() && self.random.bool() {
            close(&mut self.nodes, to);
        }
    }

    /// What `node` reports of `peer`.
    pub fn row(&self, node: usize, peer: usize) -> Option<PeerRow> {
        let ends = self.connections.iter().flat_map(|[a, b]| [(a, b), (b, a)]);
        let mut ends = ends.filter(|(own, other)| (own.node, other.node) == (node, peer));
        let Node { rig, replica } = &self.nodes[node];
        ends.find_map(|(own, other)| {
            Some(replica.as_ref()?.peer(other.link.and(own.link)?, rig.now)?.1)
        })
    }

    /// Whether all that are up have the same digest of flows.
    pub fn agrees(&self) -> bool {
        let replicas = self.nodes.iter().filter_map(|node| node.replica.as_ref());
        let digests: Vec<_> = replicas.map(|replica| replica.status().digests.flows).collect();
        digests.iter().all(|digest| *digest == digests[0])
    }

    /// A node's connections that aren't closed, without what may differ between replicas.
    pub fn open_flows(&self, node: usize) -> Vec<ConnectionRow> {
        let rows = self.nodes[node].rig.connections().into_iter();
        let plain = |row| ConnectionRow { idle_seconds: 0, state: String::new(), ..row };
        rows.filter(|row| row.state != "closed").map(plain).collect()
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (node, Node { rig, replica }) in self.nodes.iter().enumerate() {
            writeln!(out, "node {node}: {:?}", replica.as_ref().map(Replica::status))?;
            for peer in (0..self.nodes.len()).filter(|&peer| peer != node) {
                writeln!(out, "  peer {peer}: {:?}", self.row(node, peer))?;
            }
            rig.connections().iter().take(20).try_for_each(|row| writeln!(out, "  {row:?}"))?;
        }
        Ok(())
    }
}

fn close(nodes: &mut [Node], end: &mut End) {
    if let Some(link) = end.link.take() {
        let now = nodes[end.node].rig.now;
        nodes[end.node].replica().close(link, now);
    }
}

/// The service with only this backend taking new flows. Replicas that are given different ones
/// agree on a flow's backend only if they have told each other.
pub fn preferring(ready: usize, mut service: Service) -> Service {
    for (position, backend) in service.backends.iter_mut().enumerate() {
        backend.weight = Some((position == ready).into());
    }
    service
}

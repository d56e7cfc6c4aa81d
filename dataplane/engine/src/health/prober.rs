//! Sends each check's probes when they are due, and matches the answers to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sidelane_api::config::{HealthCheck, ProbeProtocol};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::history::Failure;
use super::probe::ProbePath;
use crate::Time;
use crate::neighbor_table::{Echo, Neighbor};
use crate::snapshot::Network;
use crate::steer::Context;
use crate::wire::probe::{ProbeReply, SOURCE_PORTS};

/// The longest that a new check waits for its first probe.
const LONGEST_START: Duration = Duration::from_secs(5);

/// Where to find a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckId {
    pub backend: u32,
    pub path_index: usize,
    pub serial: u64,
}

pub struct Outcome {
    pub key: CheckId,
    pub sent: Time,
    pub result: Result<(), Failure>,
}

/// It outlives its check, so that its reset is sent in any case.
struct Probe {
    key: CheckId,
    sent: Time,
    deadline: Time,
    /// Whose ARP or NDP answers it, since those have no room for a token.
    neighbor: Option<Neighbor>,
    port: usize,
    reset: Option<Vec<u8>>,
}

#[derive(Default)]
pub struct Prober {
    seed: u64,
    /// How many random numbers were drawn. It never repeats, so it gives checks their serials too.
    draws: u64,
    /// How many source ports were tried.
    source_ports: u64,
    timers: BTreeSet<(Time, CheckId)>,
    /// By token, as are the next two.
    probes: BTreeMap<u32, Probe>,
    deadlines: BTreeSet<(Time, u32)>,
    asked: BTreeSet<(Neighbor, u32)>,
}

impl Prober {
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    fn random(&mut self) -> u64 {
        self.draws += 1;
        xxh3_64_with_seed(&self.draws.to_le_bytes(), self.seed)
    }

    fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_millis(self.random() % (most.as_millis() as u64 + 1))
    }

    /// Plans a new check's first probe, and returns its serial. Checks that start together are
    /// spread over their first interval.
    pub fn start(
        &mut self,
        backend: u32,
        path_index: usize,
        check: &HealthCheck,
        now: Time,
    ) -> u64 {
        let due = now + self.up_to(check.interval().min(LONGEST_START));
        self.timers.insert((due, CheckId { backend, path_index, serial: self.draws }));
        self.draws
    }

    /// A check whose probe is due. It gets no more unless [`Self::probe`] is called for it.
    pub fn next_due(&mut self, now: Time) -> Option<CheckId> {
        self.timers.first().filter(|(due, _)| *due <= now)?;
        self.timers.pop_first().map(|(_, key)| key)
    }

    /// Sends a probe and plans the next. If none can be sent, the outcome is known at once.
    pub fn probe(
        &mut self,
        cx: &Context,
        key: CheckId,
        check: &HealthCheck,
        path: ProbePath,
        network: &Network,
        send: &mut dyn FnMut(usize, &[u8]),
    ) -> Option<Outcome> {
        let due = cx.now + check.interval() + self.up_to(check.jitter());
        self.timers.insert((due, key));
        let Ok(hop) = cx.backend_hop(network.id, key.backend, path.family) else {
            return Some(Outcome { key, sent: cx.now, result: Err(Failure::Unresolved) });
        };
        let (hop, token) = (hop.mac(), self.token());
        let frames = path.frames(network, hop, self.source_port(cx, check, network), token)?;
        send(network.port, &frames.probe);

        let neighbor = (path.protocol == ProbeProtocol::Arp)
            .then_some(Neighbor { network: network.id, address: path.destination });
        let (sent, deadline) = (cx.now, cx.now + check.timeout());
        self.asked.extend(neighbor.map(|neighbor| (neighbor, token)));
        self.deadlines.insert((deadline, token));
        let (port, reset) = (network.port, frames.reset);
        self.probes.insert(token, Probe { key, sent, deadline, neighbor, port, reset });
        None
    }

    /// Hard to guess, and never 0, which SCTP forbids as a tag.
    fn token(&mut self) -> u32 {
        loop {
            let token = self.random() as u32;
            if token != 0 && !self.probes.contains_key(&token) {
                return token;
            }
        }
    }

    /// The ports take turns. If an own address is a VIP too, those of its services are left out,
    /// since answers to them would be taken for clients.
    fn source_port(&mut self, cx: &Context, check: &HealthCheck, network: &Network) -> u16 {
        let is_free = |port| {
            let listens = |protocol| {
                let mut own = network.config.addresses.iter().map(|own| own.addr());
                own.any(|own| cx.tables.index.listens(network.id, own, protocol, port).is_some())
            };
            !check.transport().is_some_and(listens)
        };
        let count = SOURCE_PORTS.len();
        let mut turns = (0..count).map(|_| {
            self.source_ports += 1;
            SOURCE_PORTS.start() + (self.source_ports % count as u64) as u16
        });
        turns.find(|&port| is_free(port)).unwrap_or(*SOURCE_PORTS.start())
    }

    /// The probes that have been answered or have timed out. Answers come first, so that a late
    /// call fails nobody.
    pub fn collect(&mut self, cx: &Context, send: &mut dyn FnMut(usize, &[u8])) -> Vec<Outcome> {
        let (echoes, mut outcomes) = (&cx.neighbors.echoes, Vec::new());
        for echo in std::iter::from_fn(|| echoes.pop()).take(echoes.capacity()) {
            match echo {
                Echo::Probe(ProbeReply { token, is_open }) => {
                    let result = if is_open { Ok(()) } else { Err(Failure::Refusal) };
                    outcomes.extend(self.finish(token, result, send));
                }
                Echo::Neighbor(neighbor) => {
                    let askers = (neighbor, 0)..=(neighbor, u32::MAX);
                    while let Some(&(_, token)) = self.asked.range(askers.clone()).next() {
                        outcomes.extend(self.finish(token, Ok(()), send));
                    }
                }
            }
        }
        while let Some(&(_, token)) = self.deadlines.first().filter(|(due, _)| *due <= cx.now) {
            outcomes.extend(self.finish(token, Err(Failure::Silence), send));
        }
        outcomes
    }

    fn finish(
        &mut self,
        token: u32,
        result: Result<(), Failure>,
        send: &mut dyn FnMut(usize, &[u8]),
    ) -> Option<Outcome> {
        let Probe { key, sent, deadline, neighbor, port, reset } = self.probes.remove(&token)?;
        self.deadlines.remove(&(deadline, token));
        if let Some(neighbor) = neighbor {
            self.asked.remove(&(neighbor, token));
        }
        // After silence too: it may be only the answer that was lost.
        if let Some(reset) = reset.filter(|_| result != Err(Failure::Refusal)) {
            send(port, &reset);
        }
        Some(Outcome { key, sent, result })
    }
}

//! Runs a capture through the engine, with the capture's timestamps as the clock.

mod arrivals;
mod capture;
mod destination;
mod frame;
mod link;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

pub use arrivals::needs_more_than_tags;
pub use capture::CaptureFile;
use capture::CapturedFrame;
pub use destination::PcapOutput;
use frame::{ReplayFrame, ReplayPool};
use link::LinkType;
use serde::Serialize;
use sidelane_api::config::{Config, Network};
use sidelane_engine::{Attachment, BURST, Balancer, Packet, Settings, Time, Worker};

/// Housekeeping runs this long into a silence, and then at doubling intervals: timers fire in
/// their order, and a gap of days takes no time.
const FIRST_TICK: Duration = Duration::from_millis(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Engine(sidelane_engine::Error),
    #[error(transparent)]
    Write(#[from] io::Error),
}

/// Another configuration, for some time after the first packet.
pub struct TimedChange {
    pub after: Duration,
    pub config: Config,
}

#[derive(Default, Serialize)]
pub struct ReplaySummary {
    pub received: u64,
    /// Frames written, answers and the balancer's own among them.
    pub sent: u64,
    /// Those by the network that they leave by, if that was asked for or tags don't tell.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sent_by: BTreeMap<String, u64>,
    pub dropped: BTreeMap<String, u64>,
    /// Packets by `service/backend`, for the backends that got any.
    pub backends: BTreeMap<String, u64>,
    #[serde(skip)]
    pub warnings: Vec<String>,
}

/// A balancer without ports. Untagged frames are on the network `untagged`.
pub fn offline_balancer(
    config: Config,
    untagged: Option<String>,
) -> Result<Balancer, sidelane_engine::Error> {
    balancer_on(Attachment::Replay { untagged }, config)
}

fn balancer_on(attachment: Attachment, config: Config) -> Result<Balancer, sidelane_engine::Error> {
    let mut balancer = Balancer::new(Settings {
        hash_seed: config.hash_seed(),
        connections: config.connections(),
        attachment,
    })?;
    balancer.stand_at(config.topology);
    balancer.replace(config.networks, config.services, Time::from_millis(0))?;
    Ok(balancer)
}

/// Packets that deserve a warning.
#[derive(Default)]
struct Oddities {
    snapped: u64,
    foreign: u64,
    unplaced: u64,
    outputs: u64,
}

pub struct Replay {
    balancer: Balancer,
    worker: Worker<ReplayFrame>,
    /// The networks that are the engine's ports. Empty if it has one port, and goes by tags.
    ports: Vec<String>,
    networks: Vec<Network>,
    untagged: Option<String>,
    /// With two arms, what a balancer has sent would look like a client on the backends' network.
    skips_output: bool,
    changes: VecDeque<TimedChange>,
    burst: Vec<ReplayFrame>,
    /// The first packet's timestamp.
    origin: Option<Duration>,
    /// The engine's clock. It stands still while timestamps go backwards.
    elapsed: Duration,
    summary: ReplaySummary,
}

impl Replay {
    /// With `by_network`, each frame is sent by its network, whether or not its tag tells that.
    pub fn new(
        config: Config,
        mut changes: Vec<TimedChange>,
        untagged: Option<String>,
        by_network: bool,
    ) -> Result<Self, sidelane_engine::Error> {
        changes.sort_by_key(|change| change.after);
        let stages = || std::iter::once(&config).chain(changes.iter().map(|change| &change.config));
        let mut ports = Vec::new();
        if by_network || stages().any(needs_more_than_tags) {
            for network in stages().flat_map(|stage| &stage.networks) {
                if !ports.contains(&network.name) {
                    ports.push(network.name.clone());
                }
            }
        }
        let attachment = match ports.is_empty() {
            true => Attachment::Replay { untagged: untagged.clone() },
            false => Attachment::ReplayByNetwork(ports.clone()),
        };
        let (networks, skips_output) =
            (config.networks.clone(), stages().any(arrivals::has_two_arms));
        let mut balancer = balancer_on(attachment, config)?;
        Ok(Self {
            worker: balancer.worker(),
            balancer,
            ports,
            networks,
            untagged,
            skips_output,
            changes: changes.into(),
            burst: Vec::with_capacity(4 * BURST),
            origin: None,
            elapsed: Duration::ZERO,
            summary: ReplaySummary::default(),
        })
    }

    /// The networks by which frames are sent, if they are told apart.
    pub fn interfaces(&self) -> &[String] {
        &self.ports
    }

    pub fn run(
        mut self,
        capture: &mut CaptureFile,
        out: &mut PcapOutput,
    ) -> Result<ReplaySummary, Error> {
        let mut odd = Oddities::default();
        while let Some(record) = capture.next_record().unwrap_or_else(|error| {
            let packets = self.summary.received;
            self.warn(format!("{error}; the {packets} whole packets before that were replayed"));
            None
        }) {
            if record.is_output && self.skips_output {
                odd.outputs += 1;
                continue;
            }
            self.summary.received += 1;
            odd.snapped += u64::from(record.missing > 0);
            self.advance_to(record.time, out)?;
            let port = self.port_of(&record, &mut odd);
            let Some(frame) = record.frame else {
                odd.foreign += 1;
                continue;
            };
            self.burst.push(ReplayFrame::new(frame, record.missing));
            self.worker.process(self.now(), port, &mut self.burst, &mut ReplayPool);
            self.send_burst(record.time, port, out)?;
            self.keep_house(record.time, out)?;
        }
        Ok(self.conclude(odd))
    }

    /// A frame of no network gets a port that has none.
    fn port_of(&self, record: &CapturedFrame, odd: &mut Oddities) -> usize {
        if self.ports.is_empty() {
            return 0;
        }
        let found = arrivals::candidates(&self.networks, self.untagged.as_deref(), record);
        odd.unplaced += u64::from(found.len() > 1);
        let is_its = |name: &String| matches!(found[..], [only] if only.name == *name);
        self.ports.iter().position(is_its).unwrap_or(self.ports.len())
    }

    fn now(&self) -> Time {
        Time::from_duration(self.elapsed)
    }

    fn warn(&mut self, warning: String) {
        self.summary.warnings.push(warning);
    }

    fn advance_to(&mut self, time: Duration, out: &mut PcapOutput) -> Result<(), Error> {
        let origin = *self.origin.get_or_insert(time);
        let goal = time.saturating_sub(origin);
        while let Some(change) = self.changes.pop_front_if(|change| change.after <= goal) {
            self.wait_until(change.after, origin, out)?;
            self.apply(change.config)?;
        }
        Ok(self.wait_until(goal, origin, out)?)
    }

    fn wait_until(
        &mut self,
        goal: Duration,
        origin: Duration,
        out: &mut PcapOutput,
    ) -> io::Result<()> {
        let mut step = FIRST_TICK;
        while goal.saturating_sub(self.elapsed) >= FIRST_TICK {
            self.elapsed = goal.min(self.elapsed + step);
            self.keep_house(origin + self.elapsed, out)?;
            step *= 2;
        }
        self.elapsed = self.elapsed.max(goal);
        Ok(())
    }

    fn keep_house(&mut self, time: Duration, out: &mut PcapOutput) -> io::Result<()> {
        let now = self.now();
        let mut generated = Vec::new();
        self.balancer.tick(now, &mut |port, frame| generated.push((port, frame.to_vec())));
        for (port, frame) in generated {
            self.send(time, port, &ReplayFrame::new(frame, 0), out)?;
        }
        for port in 0..self.ports.len().max(1) {
            // One call gives back no more than a burst holds.
            loop {
                self.worker.resume(now, port, &mut self.burst, &mut ReplayPool);
                if self.burst.is_empty() {
                    break;
                }
                self.send_burst(time, port, out)?;
            }
        }
        Ok(())
    }

    /// Sends what the worker has made of packets from `port`.
    fn send_burst(&mut self, time: Duration, port: usize, out: &mut PcapOutput) -> io::Result<()> {
        let mut burst = std::mem::take(&mut self.burst);
        for (index, frame) in burst.drain(..).enumerate() {
            self.send(time, self.worker.exit(index).unwrap_or(port), &frame, out)?;
        }
        self.burst = burst;
        Ok(())
    }

    fn send(
        &mut self,
        time: Duration,
        port: usize,
        frame: &ReplayFrame,
        out: &mut PcapOutput,
    ) -> io::Result<()> {
        self.summary.sent += 1;
        if let Some(network) = self.ports.get(port) {
            *self.summary.sent_by.entry(network.clone()).or_default() += 1;
        }
        out.write(time, port, &frame.known_bytes(), frame.length())
    }

    /// Counters leave with their backend or network, so what the change takes is kept here.
    fn apply(&mut self, config: Config) -> Result<(), Error> {
        let (backends, drops) = (self.backend_counts(), self.drop_counts());
        let now = self.now();
        self.networks.clone_from(&config.networks);
        self.balancer.replace(config.networks, config.services, now).map_err(Error::Engine)?;
        let (kept_backends, kept_drops) = (self.backend_counts(), self.drop_counts());
        add(&mut self.summary.backends, backends, &kept_backends);
        add(&mut self.summary.dropped, drops, &kept_drops);
        Ok(())
    }

    fn backend_counts(&self) -> Counts {
        let rows = self.balancer.backends().into_iter();
        sum(rows.map(|row| (format!("{}/{}", row.service, row.name), row.packets)))
    }

    fn drop_counts(&self) -> Counts {
        sum(self.balancer.drops().into_iter().map(|row| (row.reason, row.packets)))
    }

    fn conclude(mut self, odd: Oddities) -> ReplaySummary {
        let Oddities { snapped, foreign, unplaced, outputs } = odd;
        self.worker.abandon_held();
        let (backends, mut drops) = (self.backend_counts(), self.drop_counts());
        drops.insert("unsupported_link_type".into(), foreign);
        add(&mut self.summary.backends, backends, &Counts::new());
        add(&mut self.summary.dropped, drops, &Counts::new());

        let received = self.summary.received;
        if snapped > 0 {
            self.warn(format!(
                "the snap length truncated {snapped} of {received} packets, so they are as short \
                 in the output, or dropped if a header was cut; capture with `tcpdump -s 0`"
            ));
        }
        if foreign > 0 {
            let links = LinkType::SUPPORTED;
            self.warn(format!("{foreign} packets have a link type other than {links}"));
        }
        if unplaced > 0 {
            self.warn(format!(
                "{unplaced} packets could be on several networks, and were dropped; give each \
                 network the `mac` that its frames are sent to, or name one with --network"
            ));
        }
        if outputs > 0 {
            self.warn(format!("{outputs} frames that a balancer had sent were left out"));
        }
        if let Some(change) = self.changes.front() {
            self.warn(format!(
                "it ends {:?} after its first packet, so the change at {:?} was not applied",
                self.elapsed, change.after
            ));
        }
        self.summary
    }
}

type Counts = BTreeMap<String, u64>;

fn sum(counts: impl Iterator<Item = (String, u64)>) -> Counts {
    let mut sums = Counts::new();
    for (name, count) in counts {
        *sums.entry(name).or_default() += count;
    }
    sums
}

/// Adds to `total` by how much `counts` exceed `except`.
fn add(total: &mut Counts, counts: Counts, except: &Counts) {
    for (name, count) in counts {
        let excess = count.saturating_sub(except.get(&name).copied().unwrap_or(0));
        if excess > 0 {
            *total.entry(name).or_default() += excess;
        }
    }
}

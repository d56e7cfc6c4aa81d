//! Runs a capture through the engine, with the capture's timestamps as the clock.

mod capture;
mod destination;
mod frame;
mod link;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::Duration;

pub use capture::CaptureFile;
pub use destination::PcapOutput;
use frame::{ReplayFrame, ReplayPool};
use link::LinkType;
use serde::Serialize;
use sidelane_api::config::Config;
use sidelane_engine::{Attachment, BURST, Balancer, Packet, Settings, Time, Worker};

/// The one port of a replay.
const PORT: usize = 0;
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
    let mut balancer = Balancer::new(Settings {
        hash_seed: config.hash_seed(),
        connections: config.connections(),
        attachment: Attachment::Replay { untagged },
    })?;
    balancer.stand_at(config.topology);
    balancer.replace(config.networks, config.services, Time::from_millis(0))?;
    Ok(balancer)
}

pub struct Replay {
    balancer: Balancer,
    worker: Worker<ReplayFrame>,
    changes: VecDeque<TimedChange>,
    burst: Vec<ReplayFrame>,
    /// The first packet's timestamp.
    origin: Option<Duration>,
    /// The engine's clock. It stands still while timestamps go backwards.
    elapsed: Duration,
    summary: ReplaySummary,
}

impl Replay {
    pub fn new(
        config: Config,
        mut changes: Vec<TimedChange>,
        untagged: Option<String>,
    ) -> Result<Self, sidelane_engine::Error> {
        let mut balancer = offline_balancer(config, untagged)?;
        changes.sort_by_key(|change| change.after);
        Ok(Self {
            worker: balancer.worker(),
            balancer,
            changes: changes.into(),
            burst: Vec::with_capacity(4 * BURST),
            origin: None,
            elapsed: Duration::ZERO,
            summary: ReplaySummary::default(),
        })
    }

    pub fn run(
        mut self,
        capture: &mut CaptureFile,
        out: &mut PcapOutput,
    ) -> Result<ReplaySummary, Error> {
        let (mut snapped, mut foreign) = (0, 0);
        while let Some(record) = capture.next_record().unwrap_or_else(|error| {
            let packets = self.summary.received;
            self.warn(format!("{error}; the {packets} whole packets before that were replayed"));
            None
        }) {
            self.summary.received += 1;
            snapped += u64::from(record.missing > 0);
            self.advance_to(record.time, out)?;
            let Some(frame) = record.frame else {
                foreign += 1;
                continue;
            };
            self.burst.push(ReplayFrame::new(frame, record.missing));
            self.worker.process(self.now(), PORT, &mut self.burst, &mut ReplayPool);
            self.send_burst(record.time, out)?;
            self.keep_house(record.time, out)?;
        }
        Ok(self.conclude(snapped, foreign))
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
        self.balancer
            .tick(now, &mut |_, frame| self.burst.push(ReplayFrame::new(frame.to_vec(), 0)));
        self.send_burst(time, out)?;
        // One call gives back no more than a burst holds.
        loop {
            self.worker.resume(now, PORT, &mut self.burst, &mut ReplayPool);
            if self.burst.is_empty() {
                return Ok(());
            }
            self.send_burst(time, out)?;
        }
    }

    fn send_burst(&mut self, time: Duration, out: &mut PcapOutput) -> io::Result<()> {
        for frame in self.burst.drain(..) {
            out.write(time, &frame.known_bytes(), frame.length())?;
            self.summary.sent += 1;
        }
        Ok(())
    }

    /// Counters leave with their backend or network, so what the change takes is kept here.
    fn apply(&mut self, config: Config) -> Result<(), Error> {
        let (backends, drops) = (self.backend_counts(), self.drop_counts());
        let now = self.now();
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

    fn conclude(mut self, snapped: u64, foreign: u64) -> ReplaySummary {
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

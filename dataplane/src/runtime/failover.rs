//! The thread that attracts traffic or keeps it away: heartbeats, announcements,
//! and the frames of BGP and BFD. It never waits long for the balancer's lock.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sidelane_api::config::Config;
use sidelane_api::messages::OwnerRow;
use sidelane_api::validate::Problem;
use sidelane_engine::election::{
    Candidate, Effect, Fitness, HeartbeatKey, Identity, NatSources, Resets,
};
use sidelane_engine::{Balancer, Time};

use super::Dataplane;
use super::inject::InjectQueue;
use crate::bgp;
use crate::host::random;

const INTERVAL: Duration = Duration::from_millis(5);
/// Below the silence after which peers count as gone, so that a replica that has gone deaf
/// yields before it could conclude that it is alone.
const STUCK: Duration = Duration::from_millis(400);
/// How long after a worker runs again its frames for BIRD are taken to be old ones.
const BACKLOG: Duration = Duration::from_millis(50);

pub struct Failover {
    candidate: Mutex<Candidate>,
    is_leaving: AtomicBool,
    is_stuck: AtomicBool,
    pub bgp: Arc<bgp::BirdHandle>,
}

impl Failover {
    pub fn new(config: &Config, balancer: &mut Balancer) -> Result<Self, Problem> {
        let secret = config.sync.as_ref().map(|sync| sync.secret()).transpose()?;
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = Identity {
            name: name.trim().into(),
            incarnation: random::word(),
            key: secret.as_deref().map(HeartbeatKey::new),
        };
        Ok(Self {
            candidate: Mutex::new(balancer.candidate(identity)),
            is_leaving: false.into(),
            is_stuck: false.into(),
            bgp: Arc::default(),
        })
    }

    pub fn withdraw(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    /// Whether it still holds an address that another replica would take.
    pub fn has_addresses_to_hand_over(&self) -> bool {
        self.candidate.lock().has_addresses_to_hand_over()
    }

    /// Why its arms or gateways keep it from taking over.
    pub fn unready(&self, now: Time) -> Vec<String> {
        self.candidate.lock().unready(now).collect()
    }

    pub fn owners(&self) -> Vec<OwnerRow> {
        let mut rows = self.candidate.lock().rows();
        self.bgp.mark_unannounced(&mut rows);
        rows
    }
}

impl Dataplane {
    /// Why it wants no traffic, apart from its links and its peers' flows.
    pub(super) fn obstacle(&self) -> Option<&'static str> {
        if self.failover.is_leaving.load(Relaxed) {
            Some("it is stopping")
        } else {
            self.failover.is_stuck.load(Relaxed).then_some("a worker is stuck")
        }
    }

    /// The cores of the workers that haven't been round their loop for this long.
    pub fn stuck_workers(&self, patience: Duration) -> Vec<u32> {
        let now = self.clock.cycles();
        let stuck = self.workers.iter().filter(|(_, load)| {
            let stall = now.saturating_sub(load.last_turn.load(Relaxed));
            self.clock.seconds(stall) > patience.as_secs_f64()
        });
        stuck.map(|&(core, _)| core).collect()
    }
}

/// Looks out for stuck workers.
struct StallWatch {
    last_look: Instant,
    /// When the whole process has stood still, the workers get time to show that they run again.
    awake_since: Instant,
    /// What a worker finds in its queue after it was stuck may be of sessions that have ended.
    backlog_until: Instant,
}

impl StallWatch {
    fn look(&mut self, dataplane: &Dataplane) {
        let (now, is_stuck) = (Instant::now(), &dataplane.failover.is_stuck);
        if now - std::mem::replace(&mut self.last_look, now) > STUCK / 2 {
            self.awake_since = now;
        }
        match (is_stuck.load(Relaxed), dataplane.stuck_workers(STUCK).first()) {
            (false, Some(core)) if now - self.awake_since > STUCK => {
                is_stuck.store(true, Relaxed);
                tracing::warn!(core, "a worker is stuck; giving up the VIPs");
            }
            (true, None) => {
                is_stuck.store(false, Relaxed);
                self.backlog_until = now + BACKLOG;
                tracing::info!("all workers run again");
            }
            _ => {}
        }
    }
}

/// Runs until the sender of `stop` is dropped.
pub fn run(dataplane: &Dataplane, inject_queues: &[Arc<InjectQueue>], stop: &Receiver<()>) {
    let (failover, ports) = (&dataplane.failover, &dataplane.ports.facts);
    // What finds no room is said again, like what the link loses.
    let inject = |port: usize| dataplane.ports.is_open(port).then(|| &inject_queues[port]);
    let send = |port, frame: &[u8]| {
        _ = inject(port).map(|inject| inject.push_urgent(frame, dataplane.clock.now()))
    };
    let resets =
        |port: usize| if ports[port].is_kernel_interface { Resets::Drop } else { Resets::Pass };
    let (mut wanted_sources, mut sources) = (NatSources::new(), NatSources::new());
    let start = Instant::now();
    let mut watch = StallWatch { last_look: start, awake_since: start, backlog_until: start };
    loop {
        watch.look(dataplane);
        let link = |port| dataplane.ports.is_open(port).then(|| ports[port].link.ups());
        let links: Vec<_> = (0..ports.len()).map(link).collect();
        let obstacle = dataplane.obstacle();

        let mut candidate = failover.candidate.lock();
        let fitness = Fitness { obstacle, links: &links };
        let has_news =
            candidate.tick(dataplane.clock.now(), &fitness, &mut |effect| match effect {
                Effect::Send { port, frame } => send(port, frame),
                Effect::Announce { port, frame } => {
                    _ = inject(port).map(|inject| inject.push(frame))
                }
                Effect::ToKernel { .. } if Instant::now() < watch.backlog_until => {}
                Effect::ToKernel { network, frame } => failover.bgp.write(network, frame),
                news => log(news),
            });
        failover.bgp.read(|network, frame| {
            candidate.relay(network, frame, resets).inspect(|(port, frame)| send(*port, frame));
        });
        if has_news {
            wanted_sources = candidate.nat_sources();
            failover.bgp.want(candidate.speakers());
        }
        drop(candidate);

        if wanted_sources != sources
            && let Some(mut balancer) = dataplane.balancer.try_lock_for(INTERVAL)
        {
            sources.clone_from(&wanted_sources);
            balancer.set_nat_sources(sources.clone());
        }
        if stop.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

fn log(effect: Effect) {
    match effect {
        Effect::Joined { network, name, mac } => {
            tracing::info!(network, replica = name, %mac, "hearing a replica");
        }
        Effect::Lost { network, name, mac } => {
            tracing::info!(network, replica = name, %mac, "a replica has fallen silent");
        }
        Effect::Stranger { network, mac, cause } => {
            tracing::warn!(network, %mac, "ignoring another balancer: {cause}");
        }
        Effect::Moved { network, taken, given_up } => {
            for (verb, addresses) in [("took", taken), ("gave up", given_up)] {
                if !addresses.is_empty() {
                    tracing::info!(network, "{verb} {}", abridged(addresses));
                }
            }
        }
        Effect::Send { .. } | Effect::Announce { .. } | Effect::ToKernel { .. } => {}
    }
}

fn abridged(addresses: &[IpAddr]) -> String {
    let first: Vec<_> = addresses.iter().take(4).map(IpAddr::to_string).collect();
    match addresses.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

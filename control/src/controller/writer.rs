//! Decides which Service is planned next, and carries out plans, several Services at a time.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use super::throttle::PlanThrottle;
use crate::cluster::api::Error;
use crate::cluster::queue::{NAMES_AT_ONCE, Queue, next_pause};
use crate::index::Index;
use crate::model::Name;
use crate::model::slice::Origin;
use crate::model::write::Write;

/// How long the watches get to show us our own writes.
const ECHO: Duration = Duration::from_secs(5);
/// How often the waits are looked through.
const TICK: Duration = Duration::from_millis(100);

pub struct Writer {
    client: kube::Client,
    pub queue: Queue,
    writing: HashSet<Name>,
    tasks: JoinSet<Outcome>,
    waiting: HashMap<Name, Wait>,
    /// The latest pause of each Service whose writes fail.
    pauses: HashMap<Name, Duration>,
    throttle: PlanThrottle,
    next_tick: Instant,
}

/// A plan made before the index shows the last one's writes would only repeat them.
struct Wait {
    stale: Vec<Version>,
    failed: bool,
    until: Instant,
}

struct Outcome {
    service: Name,
    stale: Vec<Version>,
    failed: bool,
}

/// An object as the index had it when it was written.
#[derive(PartialEq)]
enum Version {
    Service(Name, Option<String>),
    Slice(Name, Option<String>),
}

impl Version {
    fn of_service(name: &Name, index: &Index) -> Self {
        Self::Service(name.clone(), index.services.get(name).map(|it| it.version.clone()))
    }

    fn of_slice(name: &Name, index: &Index) -> Self {
        Self::Slice(name.clone(), index.slices.get(name).map(|it| it.version().to_owned()))
    }

    fn before(write: &Write, index: &Index) -> Option<Self> {
        match write {
            Write::Slice(slice) => Some(Self::of_slice(&Name::of(&slice.metadata), index)),
            Write::DeleteSlice { name, .. } => Some(Self::of_slice(name, index)),
            Write::ServiceStatus { name, .. } => Some(Self::of_service(name, index)),
            // What shows of this is the end of its mirror.
            Write::DeleteEndpoints(name) => {
                let mirror = index.slices_from(name, Origin::SelectedMirror).next()?;
                Some(Self::of_slice(&mirror.name(), index))
            }
            _ => None,
        }
    }

    fn is_still_in(&self, index: &Index) -> bool {
        match self {
            Self::Service(name, _) => *self == Self::of_service(name, index),
            Self::Slice(name, _) => *self == Self::of_slice(name, index),
        }
    }
}

impl Writer {
    pub fn new(client: kube::Client) -> Self {
        let (queue, writing, tasks, waiting, pauses, throttle) = Default::default();
        Self { client, queue, writing, tasks, waiting, pauses, throttle, next_tick: Instant::now() }
    }

    /// The Services that are queued, being written, or waiting: to see their writes, to try again,
    /// or for the end of a cooldown.
    pub fn backlog(&self) -> usize {
        let throttled = self.throttle.put_off().filter(|name| !self.waiting.contains_key(name));
        let begun = self.writing.iter().chain(self.waiting.keys()).chain(throttled);
        self.queue.len() + begun.filter(|name| !self.queue.contains(name)).count()
    }

    /// A Service that is passed over here is queued again when its writes, wait or cooldown end.
    pub fn next_service(&mut self, index: &Index) -> Option<Name> {
        while self.writing.len() < NAMES_AT_ONCE {
            let name = self.queue.pop()?;
            let waits = self.waiting.get(&name).is_some_and(|wait| {
                wait.failed || wait.stale.iter().any(|version| version.is_still_in(index))
            });
            if !waits
                && !self.writing.contains(&name)
                && !self.throttle.puts_off(&name, Instant::now())
            {
                self.waiting.remove(&name);
                return Some(name);
            }
        }
        None
    }

    /// `cost` is how long it took to plan the writes.
    pub fn start(&mut self, service: Name, writes: Vec<Write>, cost: Duration, index: &Index) {
        self.throttle.planned(&service, cost, Instant::now());
        if writes.is_empty() {
            self.pauses.remove(&service);
            return;
        }
        let writes = writes.into_iter().map(|it| (Version::before(&it, index), it)).collect();
        self.writing.insert(service.clone());
        self.tasks.spawn(carry_out(self.client.clone(), service, writes));
    }

    /// Waits until a plan has been carried out or a wait may have ended. Cancel-safe.
    pub async fn progress(&mut self) {
        tokio::select! {
            Some(outcome) = self.tasks.join_next() => self.finish(outcome.expect("writing cannot panic")),
            () = sleep_until(self.next_tick), if !self.waiting.is_empty() || !self.throttle.is_empty() => {
                let now = Instant::now();
                self.next_tick = now + TICK;
                let over = self.waiting.extract_if(|_, wait| wait.until <= now);
                let over: Vec<_> = over.map(|(name, _)| name).chain(self.throttle.end(now)).collect();
                self.queue.extend(over);
            }
            else => std::future::pending().await,
        }
    }

    fn finish(&mut self, Outcome { service, stale, failed }: Outcome) {
        self.writing.remove(&service);
        let mut wait = ECHO;
        if failed {
            wait = next_pause(self.pauses.get(&service).copied());
            self.pauses.insert(service.clone(), wait);
        }
        self.waiting.insert(service.clone(), Wait { stale, failed, until: Instant::now() + wait });
        self.queue.extend([service]);
    }
}

async fn carry_out(
    client: kube::Client,
    service: Name,
    writes: Vec<(Option<Version>, Write)>,
) -> Outcome {
    let mut outcome = Outcome { service, stale: Vec::new(), failed: false };
    for (before, write) in writes {
        // A slice is deleted only once its endpoints are safe in their new ones.
        if outcome.failed && matches!(write, Write::DeleteSlice { .. }) {
            continue;
        }
        match write.send(&client).await {
            Ok(()) => outcome.stale.extend(before),
            Err(error) => {
                match error {
                    Error::Other(_) => warn!("cannot write for {}: {error}", outcome.service),
                    _ => debug!("planning {} again: {error}", outcome.service),
                }
                outcome.failed |= write.event().is_none();
            }
        }
    }
    outcome
}

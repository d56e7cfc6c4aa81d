//! Health checks. They follow the published services, and publish again those whose backends
//! have gone down or come back.

mod history;
mod path;
mod prober;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use prober::{Key, Outcome, Prober};
use sidelane_api::config::HealthCheck;
use sidelane_api::messages::BackendHealth;
use verdicts::{Check, Member, Roster};

use crate::Balancer;
use crate::Time;
use crate::snapshot::{Backend, Service, Tables};
use crate::steer::Context;

/// Keeps the probes, and the answers that they bring, within the rings.
const PROBES_A_TICK: usize = 256;
/// A service is judged this long after it has news, so that many failures make one new table.
const REVIEW: Duration = Duration::from_millis(25);
/// News that nobody takes gives way to newer.
const MOST_NEWS: usize = 1024;

/// Something for the log.
#[derive(Clone, Debug, PartialEq)]
pub enum HealthNews {
    Fails { service: String, backend: String, trouble: String },
    Recovers { service: String, backend: String },
    FailsOpen { service: String },
    NoLongerFailsOpen { service: String },
}

#[derive(Default)]
pub struct Monitor {
    prober: Prober,
    /// Of the snapshot that `rosters` follow.
    generation: u64,
    /// By the service's id.
    rosters: BTreeMap<u32, Roster>,
    news: VecDeque<HealthNews>,
}

impl Monitor {
    pub fn new(seed: u64) -> Self {
        Self { prober: Prober::new(seed), ..Self::default() }
    }

    /// Returns the services that were judged, each with its backends that are down.
    fn tick(
        &mut self,
        cx: &Context,
        send: &mut dyn FnMut(usize, &[u8]),
    ) -> Vec<(String, BTreeSet<String>)> {
        let mut has_news = self.generation != cx.tables.generation;
        self.follow(cx.tables, cx.now);
        let mut outcomes = self.prober.collect(cx, send);
        for _ in 0..PROBES_A_TICK {
            let Some(key) = self.prober.next_due(cx.now) else { break };
            let Some((service, _)) = cx.tables.backend(key.backend) else { continue };
            let Some((settings, check, _)) = find(&mut self.rosters, cx.tables, key) else {
                continue;
            };
            let network = &cx.tables.networks[service.network];
            outcomes.extend(self.prober.probe(cx, key, settings, check.path, network, send));
        }
        for Outcome { key, sent, result } in outcomes {
            if let Some((settings, check, review)) = find(&mut self.rosters, cx.tables, key) {
                check.record.note(settings, sent, result);
                review.get_or_insert(cx.now + REVIEW);
            }
        }
        let mut judged = Vec::new();
        for roster in self.rosters.values_mut() {
            if roster.review.take_if(|due| *due <= cx.now).is_some() {
                has_news |= judge(roster, &mut self.news);
                judged.push((roster.service.config.name.clone(), roster.down()));
            }
        }
        if has_news {
            let unhealthy = self.rosters.values().filter(|roster| roster.is_unhealthy());
            let names = unhealthy.map(|roster| roster.service.config.name.clone());
            cx.neighbors.exchange.set_unhealthy(names.collect());
        }
        self.news.drain(..self.news.len().saturating_sub(MOST_NEWS));
        judged
    }

    fn follow(&mut self, tables: &Tables, now: Time) {
        if std::mem::replace(&mut self.generation, tables.generation) == tables.generation {
            return;
        }
        let mut before = std::mem::take(&mut self.rosters);
        for service in tables.services.iter().flatten() {
            let Some(check) = &service.config.health_check else { continue };
            let roster = match before.remove(&service.id) {
                Some(same) if Arc::ptr_eq(&same.service, service) => same,
                old => {
                    let network = &tables.networks[service.network];
                    let start = |backend, place| self.prober.start(backend, place, check, now);
                    Roster::new(service.clone(), check.clone(), network, old, start)
                }
            };
            self.rosters.insert(service.id, roster);
        }
    }
}

/// A check that still exists, with its service's settings and time of review.
fn find<'a>(
    rosters: &'a mut BTreeMap<u32, Roster>,
    tables: &Tables,
    key: Key,
) -> Option<(&'a HealthCheck, &'a mut Check, &'a mut Option<Time>)> {
    let (service, position) = tables.backends.position(key.backend)?;
    let Roster { check: settings, members, review, .. } = rosters.get_mut(&service)?;
    let check = members[position].checks.get_mut(key.place)?.as_mut()?;
    (check.serial == key.serial).then_some((settings, check, review))
}

/// Returns whether any backend has failed or recovered.
fn judge(roster: &mut Roster, news: &mut VecDeque<HealthNews>) -> bool {
    let failed_open = roster.fails_open;
    let changed = roster.judge();
    let name = || roster.service.config.name.clone();
    news.extend(changed.iter().map(|&position| {
        let (service, backend) = (name(), roster.service.backends[position].name.clone());
        match &roster.members[position] {
            member if member.has_failed => HealthNews::Fails {
                service,
                backend,
                trouble: member.trouble().unwrap_or_default(),
            },
            _ => HealthNews::Recovers { service, backend },
        }
    }));
    match (failed_open, roster.fails_open) {
        (false, true) => news.push_back(HealthNews::FailsOpen { service: name() }),
        (true, false) => news.push_back(HealthNews::NoLongerFailsOpen { service: name() }),
        _ => {}
    }
    !changed.is_empty()
}

impl Balancer {
    pub(crate) fn check_health(&mut self, now: Time, send: &mut dyn FnMut(usize, &[u8])) {
        let has_changed = self.health.generation != self.tables().generation;
        let cx = Context::new(self.publisher.current(), &self.shared, &self.counters[0], now);
        let judged = self.health.tick(&cx, &mut |port, frame| {
            cx.counters.generated.add(1);
            send(port, frame);
        });
        let (known, mut changed) = (&mut self.compiler.down, Vec::new());
        if has_changed {
            let is_checked = |service: &Arc<Service>| service.config.health_check.is_some();
            known.retain(|name, _| self.services.get(name).is_some_and(is_checked));
        }
        for (name, down) in judged {
            let known = known.entry(name.clone()).or_default();
            if *known != down {
                *known = down;
                changed.push(name);
            }
        }
        self.republish(changed);
    }

    /// Takes what health checks have found since the last call.
    pub fn health_news(&mut self) -> impl Iterator<Item = HealthNews> {
        self.health.news.drain(..)
    }

    /// `None` if the service has no health check.
    pub(crate) fn health_of(&self, service: &Service, backend: &Backend) -> Option<BackendHealth> {
        service.config.health_check.as_ref()?;
        let roster = self.health.rosters.get(&service.id);
        let member =
            roster.and_then(|roster| Some(&roster.members[roster.position(&backend.name)?]));
        Some(BackendHealth {
            state: member.map(Member::health).unwrap_or_default(),
            down: backend.is_down,
            trouble: member.and_then(Member::trouble),
        })
    }

    /// What to add to a sentence about the service's choice of backends.
    pub(crate) fn health_remark(&self, service: &Service) -> String {
        match service.backends.iter().filter(|backend| backend.is_down).count() {
            0 if self.fails_open(service) => {
                "; all backends fail the health check, so the service fails open".into()
            }
            0 => String::new(),
            down => format!("; the health check has taken out {down}"),
        }
    }

    /// Whether all of a service's backends fail their checks, so that all of them are used.
    pub(crate) fn fails_open(&self, service: &Service) -> bool {
        self.health.rosters.get(&service.id).is_some_and(|roster| roster.fails_open)
    }
}

//! Health checks. In come snapshots, the time, and the answers that workers have queued. Out go
//! probes and verdicts.

mod history;
mod probe;
mod prober;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use prober::{CheckId, Outcome, Prober};
use sidelane_api::config::HealthCheck;
use sidelane_api::messages::BackendHealth;
use verdicts::{Check, CheckedBackend, CheckedService};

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

/// What one tick has found.
pub struct Verdicts {
    /// The services that were judged, each with its backends that are to get no new flows.
    pub down: Vec<(String, BTreeSet<String>)>,
    /// All services of which fewer backends than `min_ready` pass, if they may have changed.
    pub unhealthy: Option<BTreeSet<String>>,
}

#[derive(Default)]
pub struct HealthMonitor {
    prober: Prober,
    /// Of the snapshot that `services` follow.
    generation: u64,
    /// By the service's id.
    services: BTreeMap<u32, CheckedService>,
    news: VecDeque<HealthNews>,
}

impl HealthMonitor {
    pub fn new(seed: u64) -> Self {
        Self { prober: Prober::new(seed), ..Self::default() }
    }

    pub fn tick(&mut self, cx: &Context, send: &mut dyn FnMut(usize, &[u8])) -> Verdicts {
        let mut has_news = self.generation != cx.tables.generation;
        self.follow(cx.tables, cx.now);
        let mut outcomes = self.prober.collect(cx, send);
        for _ in 0..PROBES_A_TICK {
            let Some(key) = self.prober.next_due(cx.now) else { break };
            let Some((service, _)) = cx.tables.backend(key.backend) else { continue };
            let Some((settings, check, _)) = find(&mut self.services, cx.tables, key) else {
                continue;
            };
            let network = &cx.tables.networks[service.backend_network];
            outcomes.extend(self.prober.probe(cx, key, settings, check.path, network, send));
        }
        for Outcome { key, sent, result } in outcomes {
            if let Some((settings, check, review)) = find(&mut self.services, cx.tables, key) {
                check.history.note(settings, sent, result);
                review.get_or_insert(cx.now + REVIEW);
            }
        }
        let mut judged = Vec::new();
        for checked in self.services.values_mut() {
            if checked.review.take_if(|due| *due <= cx.now).is_some() {
                has_news |= judge(checked, &mut self.news);
                judged.push((checked.service.config.name.clone(), checked.down()));
            }
        }
        let unhealthy = has_news.then(|| {
            let unhealthy = self.services.values().filter(|checked| checked.is_unhealthy());
            unhealthy.map(|checked| checked.service.config.name.clone()).collect()
        });
        self.news.drain(..self.news.len().saturating_sub(MOST_NEWS));
        Verdicts { down: judged, unhealthy }
    }

    /// Takes what health checks have found since the last call.
    pub fn take_news(&mut self) -> impl Iterator<Item = HealthNews> {
        self.news.drain(..)
    }

    /// `None` if the service has no health check.
    pub fn health_of(&self, service: &Service, backend: &Backend) -> Option<BackendHealth> {
        service.config.health_check.as_ref()?;
        let checked = self.services.get(&service.id);
        let member =
            checked.and_then(|checked| Some(&checked.members[checked.position(&backend.name)?]));
        Some(BackendHealth {
            state: member.map(CheckedBackend::health).unwrap_or_default(),
            down: backend.is_down,
            trouble: member.and_then(CheckedBackend::trouble),
        })
    }

    /// Whether all of a service's backends fail their checks, so that all of them are used.
    pub fn fails_open(&self, service: &Service) -> bool {
        self.services.get(&service.id).is_some_and(|checked| checked.fails_open)
    }

    fn follow(&mut self, tables: &Tables, now: Time) {
        if std::mem::replace(&mut self.generation, tables.generation) == tables.generation {
            return;
        }
        let mut before = std::mem::take(&mut self.services);
        for service in tables.services.iter().flatten() {
            let Some(check) = &service.config.health_check else { continue };
            let checked = match before.remove(&service.id) {
                Some(same) if Arc::ptr_eq(&same.service, service) => same,
                old => {
                    let network = &tables.networks[service.backend_network];
                    let start =
                        |backend, path_index| self.prober.start(backend, path_index, check, now);
                    CheckedService::new(service.clone(), check.clone(), network, old, start)
                }
            };
            self.services.insert(service.id, checked);
        }
    }
}

/// A check that still exists, with its service's settings and time of review.
fn find<'a>(
    services: &'a mut BTreeMap<u32, CheckedService>,
    tables: &Tables,
    key: CheckId,
) -> Option<(&'a HealthCheck, &'a mut Check, &'a mut Option<Time>)> {
    let (service, position) = tables.backends.position(key.backend)?;
    let CheckedService { check: settings, members, review, .. } = services.get_mut(&service)?;
    let check = members[position].checks.get_mut(key.path_index)?.as_mut()?;
    (check.serial == key.serial).then_some((settings, check, review))
}

/// Returns whether any backend has failed or recovered.
fn judge(checked: &mut CheckedService, news: &mut VecDeque<HealthNews>) -> bool {
    let failed_open = checked.fails_open;
    let changed = checked.judge();
    let name = || checked.service.config.name.clone();
    news.extend(changed.iter().map(|&position| {
        let (service, backend) = (name(), checked.service.backends[position].name.clone());
        match &checked.members[position] {
            member if member.has_failed => HealthNews::Fails {
                service,
                backend,
                trouble: member.trouble().unwrap_or_default(),
            },
            _ => HealthNews::Recovers { service, backend },
        }
    }));
    match (failed_open, checked.fails_open) {
        (false, true) => news.push_back(HealthNews::FailsOpen { service: name() }),
        (true, false) => news.push_back(HealthNews::NoLongerFailsOpen { service: name() }),
        _ => {}
    }
    !changed.is_empty()
}

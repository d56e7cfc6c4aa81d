//! The backends of one checked service, and which of them to take out.

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelane_api::config::HealthCheck;
use sidelane_api::messages::Health;

use super::history::History;
use super::probe::ProbePath;
use crate::Time;
use crate::snapshot::{Backend, Network, Service};

pub struct Check {
    /// Tells it from an earlier check in the same position, whose timer or probe may be left.
    pub serial: u64,
    pub path: ProbePath,
    pub history: History,
}

pub struct CheckedBackend {
    /// As [`ProbePath::all`] orders them.
    pub checks: Vec<Option<Check>>,
    /// The verdict that was last logged.
    pub has_failed: bool,
}

impl CheckedBackend {
    fn histories(&self) -> impl Iterator<Item = &History> {
        self.checks.iter().flatten().map(|check| &check.history)
    }

    fn is_at_fault(&self) -> bool {
        self.histories().any(|history| history.is_at_fault)
    }

    fn is_failing(&self) -> bool {
        self.is_at_fault() || self.has_checks() && self.histories().all(History::is_failing)
    }

    fn has_checks(&self) -> bool {
        self.histories().next().is_some()
    }

    pub fn health(&self) -> Health {
        if self.has_failed {
            Health::Failing
        } else if self.histories().any(|history| history.health == Health::Passing) {
            Health::Passing
        } else {
            Health::Unknown
        }
    }

    /// What is wrong on each path on which something is.
    pub fn trouble(&self) -> Option<String> {
        if !self.has_checks() {
            return Some("it is behind a router, where ARP and NDP can't reach it".into());
        }
        let failing = self.checks.iter().flatten().filter(|check| check.history.is_failing());
        let line = |check: &Check| Some(format!("{}: {}", check.path, check.history.last_failure?));
        Some(failing.filter_map(line).collect::<Vec<_>>().join(", ")).filter(|it| !it.is_empty())
    }
}

pub struct CheckedService {
    pub service: Arc<Service>,
    pub check: HealthCheck,
    /// In the order of the service's backends.
    pub members: Vec<CheckedBackend>,
    pub fails_open: bool,
    /// When to judge again, if anything has been learned since the last time.
    pub review: Option<Time>,
}

impl CheckedService {
    /// Keeps what `old` knew of the paths that are the same. `start` gives a new check its serial,
    /// for a backend's id and a position among its paths.
    pub fn new(
        service: Arc<Service>,
        check: HealthCheck,
        network: &Network,
        mut old: Option<Self>,
        mut start: impl FnMut(u32, usize) -> u64,
    ) -> Self {
        let is_retimed = old.as_ref().is_some_and(|old| old.check != check);
        let member = |backend: &Backend| {
            let before = old.as_mut().and_then(|old| {
                let position = old.position(&backend.name)?;
                (old.service.backends[position].id == backend.id)
                    .then(|| &mut old.members[position])
            });
            let has_failed = before.as_ref().is_some_and(|before| before.has_failed);
            let mut known = before.map(|it| std::mem::take(&mut it.checks)).unwrap_or_default();
            let paths = ProbePath::all(&service, &check, backend, network).into_iter().enumerate();
            let checks = paths.map(|(path_index, path)| {
                let path = path?;
                let is_same = |it: &Option<Check>| it.as_ref().is_some_and(|it| it.path == path);
                let at = known.iter().position(is_same);
                let kept = at.and_then(|at| known[at].take());
                let serial = kept.as_ref().filter(|_| at == Some(path_index) && !is_retimed);
                let serial = serial.map_or_else(|| start(backend.id, path_index), |it| it.serial);
                Some(Check { serial, path, history: kept.map(|it| it.history).unwrap_or_default() })
            });
            CheckedBackend { checks: checks.collect(), has_failed }
        };
        let members = service.backends.iter().map(member).collect();
        let fails_open = old.is_some_and(|old| old.fails_open);
        Self { service, check, members, fails_open, review: Some(Time::default()) }
    }

    pub fn position(&self, backend: &str) -> Option<usize> {
        self.service.backends.binary_search_by(|each| each.name.as_str().cmp(backend)).ok()
    }

    /// Brings the verdicts up to date, and returns the positions of those that have changed.
    pub fn judge(&mut self) -> Vec<usize> {
        let paths = self.members.first().map_or(0, |member| member.checks.len());
        (0..paths).for_each(|path_index| self.find_fault(path_index));

        let mut changed = Vec::new();
        for (position, member) in self.members.iter_mut().enumerate() {
            let is_failing = member.is_failing();
            if std::mem::replace(&mut member.has_failed, is_failing) != is_failing {
                changed.push(position);
            }
        }
        let config = &self.service.config;
        let members = self.service.backends.iter().zip(&self.members);
        let mut takers = members.filter(|(backend, _)| backend.has_weight(config)).peekable();
        self.fails_open = takers.peek().is_some() && takers.all(|(_, member)| member.has_failed);
        if self.fails_open {
            // When they come back one by one, the first must not get the flows of all the others.
            self.checks().for_each(|check| check.history.is_at_fault = false);
        }
        changed
    }

    /// A backend is at fault only if another answered on the same path while it did not. If none
    /// did, the fault may be our link's, or the check's.
    fn find_fault(&mut self, path_index: usize) {
        let answers =
            |member: &CheckedBackend| member.checks[path_index].as_ref()?.history.answers();
        let Some(witness) = self.members.iter().filter_map(answers).min_by_key(|run| run.first)
        else {
            return;
        };
        for check in self.members.iter_mut().filter_map(|member| member.checks[path_index].as_mut())
        {
            let history = &mut check.history;
            history.is_at_fault |= history.failures().is_some_and(|run| run.overlaps(witness));
        }
    }

    fn checks(&mut self) -> impl Iterator<Item = &mut Check> {
        self.members.iter_mut().flat_map(|member| member.checks.iter_mut().flatten())
    }

    /// Whether fewer backends than `min_ready` pass. One counts until it has failed, as it takes
    /// flows until then. One without a weight counts only if none has any.
    pub fn is_unhealthy(&self) -> bool {
        let config = &self.service.config;
        let has_weight = |backend: &Backend| backend.has_weight(config);
        let any_has_weight = self.service.backends.iter().any(has_weight);
        let members = self.service.backends.iter().zip(&self.members);
        let ready =
            members.filter(|(backend, it)| has_weight(backend) == any_has_weight && !it.has_failed);
        ready.count() < self.check.min_ready() as usize
    }

    /// The names of the backends that are to get no new flows.
    pub fn down(&self) -> BTreeSet<String> {
        let members = self.service.backends.iter().zip(&self.members);
        members.filter(|(_, it)| it.is_at_fault()).map(|(it, _)| it.name.clone()).collect()
    }
}

//! Validates a change, and reduces it to what differs from the running configuration.

use std::collections::BTreeSet;
use std::fmt::Display;

use sidelane_api::config;
use sidelane_api::key;
use sidelane_api::messages::{ClientChanges, ServiceChanges};
use sidelane_api::validate::{self, KeyPath, Problem};

use super::ids::{IdRegistry, Inheritance};
use super::{Attachment, Author, Change, Compiler, Drains, FreeMemory, RunningConfig, clients};

/// Why a change or a question is refused.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Problem>),
    #[error("{0}")]
    Memory(String),
}

impl Error {
    pub(crate) fn invalid(key: &str, cause: impl Display, remedy: impl Display) -> Self {
        Self::Invalid(vec![Problem::new(key, cause, remedy)])
    }
}

/// Only what differs from the running configuration. With new networks, that is every service.
#[derive(Default)]
pub struct Request {
    pub(super) networks: Option<Vec<config::Network>>,
    pub(super) clients: Vec<ClientChanges>,
    pub(super) put: Vec<config::Service>,
    pub(super) delete: Vec<String>,
    /// All that there are afterwards.
    pub(super) drains: Drains,
    pub(super) drains_kept: usize,
}

impl Compiler {
    /// Checks a whole configuration, and makes of its services what [`Self::replace`] would.
    /// Returns the number of drains that it keeps.
    pub fn preview(
        &self,
        networks: &[config::Network],
        services: &mut [config::Service],
        author: Author,
    ) -> Result<usize, Error> {
        self.check(networks, services)?;
        Ok(self.drains.impose(services, author).1)
    }

    /// Replaces all networks and services.
    pub fn replace(
        &self,
        base: &RunningConfig,
        mut networks: Vec<config::Network>,
        mut services: Vec<config::Service>,
        author: Author,
    ) -> Result<Request, Error> {
        self.check(&networks, &services)?;
        let (drains, drains_kept) = self.drains.impose(&mut services, author);
        let kept: BTreeSet<_> = services.iter().map(|service| &service.name).collect();
        let delete = base.services.keys().filter(|it| !kept.contains(it)).cloned().collect();
        let clients = clients::take_from(&mut networks, &base.tables);
        let networks = Some(networks).filter(|networks| **networks != *base.networks);
        if networks.is_none() {
            services.retain(|service| !base.has(service));
        }
        Ok(Request { networks, clients, put: services, delete, drains, drains_kept })
    }

    /// Adds, replaces and removes single services.
    pub fn change(
        &self,
        base: &RunningConfig,
        changes: ServiceChanges,
        author: Author,
    ) -> Result<Request, Error> {
        let ServiceChanges { mut put, mut delete } = changes;
        let mut problems = validate::services("put", &base.networks, &put);
        // Changes of backends, which are most, can't make services conflict.
        let same_front = |new: &config::Service| {
            base.service(&new.name).is_some_and(|old| validate::same_front(old, new))
        };
        let names: BTreeSet<_> = put.iter().map(|service| service.name.clone()).collect();
        if names.len() < put.len() || !put.iter().all(same_front) {
            let touched: BTreeSet<_> = names.iter().chain(&delete).collect();
            let untouched: Vec<_> =
                base.services().filter(|service| !touched.contains(&service.name)).collect();
            let conflicts =
                validate::conflicts(&base.networks, untouched.iter().copied().chain(&put));
            problems.extend(
                conflicts.into_iter().map(|problem| in_terms_of_put(problem, untouched.len())),
            );
        }
        refuse(problems)?;

        put.retain(|service| !base.has(service));
        delete.retain(|name| base.services.contains_key(name) && !names.contains(name));
        delete.sort_unstable();
        delete.dedup();
        let mut drains = self.drains.clone();
        delete.iter().for_each(|name| drains.forget(name));
        for service in &put {
            match author {
                Author::Agent => drains.forget(&service.name),
                _ => drains.follow(base.service(&service.name), service),
            }
        }
        Ok(Request { put, delete, drains, ..Request::default() })
    }

    /// Adds, moves and removes single clients of a network.
    pub fn change_clients(
        &self,
        base: &RunningConfig,
        changes: ClientChanges,
    ) -> Result<Request, Error> {
        if base.tables.networks.named(&changes.network).is_none() {
            let cause = format_args!("there is no network `{}`", changes.network);
            return Err(Error::invalid("network", cause, "name one that the balancer has"));
        }
        refuse(validate::clients("put", &changes.put))?;
        let clients = Vec::from_iter(clients::news_in(changes, &base.tables));
        Ok(Request { clients, drains: self.drains.clone(), ..Request::default() })
    }

    /// Builds what an earlier process had, with its ids. Whether it fits the ports is not checked.
    pub fn restore(
        &mut self,
        base: &RunningConfig,
        mut networks: Vec<config::Network>,
        put: Vec<config::Service>,
        drains: Drains,
        ids: Inheritance,
    ) -> Result<Change, Error> {
        let mut problems = validate::networks(&networks);
        problems.extend(validate::services("services", &networks, &put));
        problems.extend(validate::conflicts(&networks, put.iter()));
        refuse(problems)?;
        self.ids = IdRegistry::inheriting(ids).ok_or_else(|| {
            Error::invalid("", "an id is out of range or given twice", "start afresh")
        })?;
        let clients = clients::take_from(&mut networks, &base.tables);
        let request =
            Request { networks: Some(networks), clients, put, drains, ..Request::default() };
        let change = self.build(base, request, FreeMemory::UNLIMITED, |_| 0);
        self.ids.forget_inheritance();
        change
    }

    fn check(
        &self,
        networks: &[config::Network],
        services: &[config::Service],
    ) -> Result<(), Error> {
        let mut problems = validate::networks(networks);
        match &self.attachment {
            Attachment::Ports(ports) => {
                let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
                problems.extend(validate::attachments(&names, networks));
            }
            Attachment::Replay { untagged: Some(name) }
                if networks.iter().all(|network| &network.name != name) =>
            {
                let cause = format_args!("there is no network `{name}`");
                problems.push(Problem::new("--network", cause, "name one of the configuration's"));
            }
            Attachment::Replay { .. } | Attachment::ReplayByNetwork(_) => {}
        }
        problems.extend(validate::services("services", networks, services));
        problems.extend(validate::conflicts(networks, services.iter()));
        refuse(problems)
    }
}

/// Rewrites the key of a conflict that was found in a list of `untouched` services and the new ones.
fn in_terms_of_put(problem: Problem, untouched: usize) -> Problem {
    let key = problem.key.item_of(key!(services)).and_then(|(index, rest)| {
        Some(KeyPath::from(rest).under(key!(put[index.checked_sub(untouched)?])))
    });
    Problem { key: key.unwrap_or_else(|| "put".into()), ..problem }
}

fn refuse(problems: Vec<Problem>) -> Result<(), Error> {
    if problems.is_empty() { Ok(()) } else { Err(Error::Invalid(validate::abridged(problems))) }
}

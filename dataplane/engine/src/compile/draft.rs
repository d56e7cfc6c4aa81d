//! A change, from its request until it is compiled and saved. That may take seconds, so it happens
//! apart from the balancer, which goes on with its housekeeping. Everything that can fail comes
//! before anything changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelane_api::config;
use sidelane_api::key;
use sidelane_api::messages::{Applied, ClientChanges, ServiceChanges};
use sidelane_api::validate::{self, KeyPath, Problem};

use super::build::Request;
use super::{Author, Change, Compiler, Drains, InForce, Room};
use crate::Time;
use crate::conntrack::RecordKind;
use crate::steer::Shared;
use crate::{Attachment, Balancer, Error, Store};

/// It has what only changes need, on loan. So there is one at a time, for one change, and it goes
/// back through [`Balancer::commit`] whatever becomes of that.
#[must_use]
pub struct Draft {
    pub base: InForce,
    pub room: Room,
    pub(crate) attachment: Attachment,
    pub(crate) shared: Arc<Shared>,
    /// No entry names an id that was retired up to this generation.
    pub(crate) swept: u64,
    pub(crate) kinds: Vec<RecordKind>,
    pub(crate) compiler: Compiler,
    pub(crate) store: Option<Box<dyn Store>>,
    pub(crate) drains: Drains,
    pub(crate) drains_kept: usize,
    pub(crate) change: Option<Change>,
}

impl Balancer {
    pub fn draft(&mut self) -> Draft {
        Draft {
            base: self.in_force(),
            room: Room::UNLIMITED,
            attachment: self.attachment.clone(),
            shared: self.shared.clone(),
            swept: self.swept,
            kinds: self.sweeper.kinds.clone(),
            compiler: self.compiler.lend(),
            store: self.store.take(),
            drains: std::mem::take(&mut self.drains),
            drains_kept: 0,
            change: None,
        }
    }

    /// Replaces all networks and services, or changes nothing.
    pub fn replace(
        &mut self,
        networks: Vec<config::Network>,
        services: Vec<config::Service>,
        now: Time,
    ) -> Result<Applied, Error> {
        self.at_once(now, |draft| draft.replace(networks, services, Author::Agent))
    }

    /// Adds, replaces and removes single services, or changes nothing.
    pub fn change(&mut self, changes: ServiceChanges, now: Time) -> Result<Applied, Error> {
        self.at_once(now, |draft| draft.change(changes, Author::Agent))
    }

    pub(crate) fn at_once(
        &mut self,
        now: Time,
        write: impl FnOnce(&mut Draft) -> Result<(), Error>,
    ) -> Result<Applied, Error> {
        let mut draft = self.draft();
        let outcome = write(&mut draft);
        let applied = self.commit(draft, now);
        while !self.settle(now) {}
        outcome.map(|()| applied)
    }
}

impl Draft {
    pub fn drains(&self) -> &Drains {
        &self.drains
    }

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
        &mut self,
        mut networks: Vec<config::Network>,
        mut services: Vec<config::Service>,
        author: Author,
    ) -> Result<(), Error> {
        self.check(&networks, &services)?;
        let (drains, drains_kept) = self.drains.impose(&mut services, author);
        let kept: BTreeSet<_> = services.iter().map(|service| &service.name).collect();
        let delete = self.base.services.keys().filter(|it| !kept.contains(it)).cloned().collect();
        let clients = self.take_clients(&mut networks);
        let networks = Some(networks).filter(|networks| **networks != *self.base.networks);
        if networks.is_none() {
            services.retain(|service| self.is_news(service));
        }
        self.drains_kept = drains_kept;
        self.build(Request { networks, clients, put: services, delete, drains })
    }

    /// Adds, replaces and removes single services.
    pub fn change(&mut self, changes: ServiceChanges, author: Author) -> Result<(), Error> {
        let (ServiceChanges { mut put, mut delete }, base) = (changes, &self.base);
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

        put.retain(|service| self.is_news(service));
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
        self.build(Request { put, delete, drains, ..Request::default() })
    }

    /// Adds, moves and removes single clients of a network.
    pub fn change_clients(&mut self, changes: ClientChanges) -> Result<(), Error> {
        if self.base.tables.networks.named(&changes.network).is_none() {
            let cause = format_args!("there is no network `{}`", changes.network);
            return Err(Error::invalid("network", cause, "name one that the balancer has"));
        }
        refuse(validate::clients("put", &changes.put))?;
        let (clients, drains) = (Vec::from_iter(self.news_in(changes)), self.drains.clone());
        self.build(Request { clients, drains, ..Request::default() })
    }

    /// Builds what an earlier process had.
    pub(crate) fn restore(
        &mut self,
        mut networks: Vec<config::Network>,
        put: Vec<config::Service>,
        drains: Drains,
    ) -> Result<(), Error> {
        let clients = self.take_clients(&mut networks);
        self.build(Request { networks: Some(networks), clients, put, delete: Vec::new(), drains })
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
            Attachment::Replay { .. } => {}
        }
        problems.extend(validate::services("services", networks, services));
        problems.extend(validate::conflicts(networks, services.iter()));
        refuse(problems)
    }

    pub(crate) fn is_news(&self, service: &config::Service) -> bool {
        self.base.service(&service.name) != Some(service)
    }
}

/// Rewrites the key of a conflict that was found in a list of `untouched` services and the new ones.
fn in_terms_of_put(problem: Problem, untouched: usize) -> Problem {
    let key = problem.key.item_of(key!(services)).and_then(|(index, rest)| {
        Some(KeyPath::from(rest).under(key!(put[index.checked_sub(untouched)?])))
    });
    Problem { key: key.unwrap_or_else(|| "put".into()), ..problem }
}

pub(crate) fn refuse(problems: Vec<Problem>) -> Result<(), Error> {
    if problems.is_empty() { Ok(()) } else { Err(Error::Invalid(validate::abridged(problems))) }
}

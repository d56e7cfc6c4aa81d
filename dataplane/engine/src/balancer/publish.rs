//! Turns a change into the next snapshot. Everything that can fail comes before anything changes.

use std::collections::BTreeSet;
use std::sync::Arc;

use sidelane_api::config::{self, Mac, Protocol};
use sidelane_api::messages::{Applied, ClientChanges, ServiceChanges};
use sidelane_api::validate::{self, Problem};

use super::{Attachment, Balancer, Error};
use crate::address::family;
use crate::records::Kind;
use crate::snapshot::{Index, Network, NetworkId, Networks, Service, Tables, set_by_id};
use crate::{DropReason, Time};

/// The source of frames in replay, for networks that name no MAC.
const REPLAY_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

impl Balancer {
    /// Replaces all networks and services, or changes nothing.
    pub fn replace(
        &mut self,
        mut networks: Vec<config::Network>,
        mut services: Vec<config::Service>,
        now: Time,
    ) -> Result<Applied, Error> {
        let mut problems = validate::networks(&networks);
        match &self.attachment {
            Attachment::Ports(ports) => {
                let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
                problems.extend(validate::attachments(&names, &networks));
            }
            Attachment::Replay { untagged: Some(name) }
                if networks.iter().all(|network| &network.name != name) =>
            {
                let cause = format_args!("there is no network `{name}`");
                problems.push(Problem::new("--network", cause, "name one of the configuration's"));
            }
            Attachment::Replay { .. } => {}
        }
        problems.extend(check_each(&networks, &services, "services"));
        problems.extend(validate::conflicts(&networks, services.iter()));
        refuse(problems)?;

        let kept: BTreeSet<_> = services.iter().map(|service| &service.name).collect();
        let delete = self.services.keys().filter(|name| !kept.contains(name)).cloned().collect();
        let clients = self.take_clients(&mut networks);
        let networks = Some(networks).filter(|networks| *networks != self.networks);
        if networks.is_none() {
            services.retain(|service| self.is_news(service));
        }
        self.publish(networks, clients, ServiceChanges { put: services, delete }, now)
    }

    /// Adds, replaces and removes single services, or changes nothing.
    pub fn change(&mut self, mut changes: ServiceChanges, now: Time) -> Result<Applied, Error> {
        let mut problems = check_each(&self.networks, &changes.put, "put");
        // Changes of backends, which are most, can't make services conflict.
        let same_front = |new: &config::Service| {
            self.services.get(&new.name).is_some_and(|old| validate::same_front(&old.config, new))
        };
        let put: BTreeSet<_> = changes.put.iter().map(|service| service.name.clone()).collect();
        if put.len() < changes.put.len() || !changes.put.iter().all(same_front) {
            let touched: BTreeSet<_> = put.iter().chain(&changes.delete).collect();
            let untouched: Vec<_> =
                self.service_configs().filter(|service| !touched.contains(&service.name)).collect();
            let conflicts =
                validate::conflicts(&self.networks, untouched.iter().copied().chain(&changes.put));
            problems.extend(
                conflicts.into_iter().map(|problem| in_terms_of_put(problem, untouched.len())),
            );
        }
        refuse(problems)?;

        changes.put.retain(|service| self.is_news(service));
        changes.delete.retain(|name| self.services.contains_key(name) && !put.contains(name));
        self.publish(None, Vec::new(), changes, now)
    }

    /// Compiles services again, because something besides their configuration has changed.
    pub(super) fn republish(&mut self, names: &[String], now: Time) {
        let put = names.iter().map(|name| self.services[name].config.clone()).collect();
        let before = self.tables().generation;
        // It can fail only for want of spare ids, and the next change then makes up for it.
        let _ = self.publish(None, Vec::new(), ServiceChanges { put, delete: Vec::new() }, now);
        self.republished += self.tables().generation - before;
    }

    /// Counts the changes to the configuration, by which an agent notices those of others.
    pub(super) fn generation(&self) -> u64 {
        self.tables().generation - self.republished
    }

    fn is_news(&self, service: &config::Service) -> bool {
        self.services.get(&service.name).is_none_or(|old| old.config != *service)
    }

    /// With new networks, every service must be among the changes.
    pub(super) fn publish(
        &mut self,
        networks: Option<Vec<config::Network>>,
        clients: Vec<ClientChanges>,
        changes: ServiceChanges,
        now: Time,
    ) -> Result<Applied, Error> {
        if networks.is_none()
            && clients.is_empty()
            && changes.put.is_empty()
            && changes.delete.is_empty()
        {
            return Ok(Applied { generation: self.generation(), ..Applied::default() });
        }
        self.check_ids(networks.as_deref().unwrap_or_default(), &changes.put)?;

        let mut next = Tables {
            generation: self.tables().generation + 1,
            changed: now.second(),
            ..self.tables().clone()
        };
        let has_new_networks = networks.is_some();
        let mut fronts_changed = has_new_networks;
        if let Some(networks) = networks {
            let compiled = self.compile_networks(&networks, next.generation);
            next.networks = Arc::new(self.with_nat_sources(compiled));
            self.resolver.set_networks(&next.networks, &self.shared.neighbors, now);
            let old = &self.publisher.current().get().networks;
            self.resolver.restart(&next.networks, now, |new| {
                old.get(new.id).is_some_and(|old| old.link_differs(new))
            });
            self.networks = networks;
        }
        let put = changes.put.iter().map(|service| &service.name);
        let touched = put.chain(&changes.delete).cloned().collect();
        self.place_clients(&mut next, clients);
        let (built_before, mut services_changed) = (self.compiler.maglevs_built, 0);
        for name in &changes.delete {
            let Some(old) = self.services.remove(name) else { continue };
            self.remove_backends(&mut next, &old, None);
            self.compiler.retire(&old, None, next.generation);
            next.services[old.id as usize] = None;
            (fronts_changed, services_changed) = (true, services_changed + 1);
        }
        for config in changes.put {
            services_changed += usize::from(self.is_news(&config));
            let old = self.services.remove(&config.name);
            let network = config
                .network_in(&self.networks)
                .and_then(|network| next.networks.named(&network.name));
            let service = Arc::new(self.compiler.service(
                config,
                network.expect("it was validated"),
                old.as_deref(),
            ));
            fronts_changed |= old.as_ref().is_none_or(|old| !old.has_front_of(&service));
            // Unless backends come, go or move, workers keep the arrays that are in their caches.
            if has_new_networks || old.as_ref().is_none_or(|old| !old.has_backends_of(&service)) {
                let departed = old.as_ref().map_or([0, 0], |old| self.departed(old, &service));
                set_by_id(&mut self.departed_traffic, service.id, departed);
                old.iter().for_each(|old| self.remove_backends(&mut next, old, Some(&service)));
                self.add_backends(&mut next, &service, now);
            }
            old.inspect(|old| self.compiler.retire(old, Some(&service), next.generation));
            self.install(&mut next, service);
        }
        if fronts_changed {
            self.reindex(&mut next, now);
        }

        let tables_built = self.compiler.maglevs_built - built_before;
        self.save(&next, has_new_networks, touched);
        self.publisher.publish(next);
        let applied = Applied { generation: self.generation(), services_changed, tables_built };
        self.publisher.reclaim();
        Ok(applied)
    }

    fn reindex(&mut self, next: &mut Tables, now: Time) {
        next.index =
            Arc::new(Index::new(&next.networks, self.services.values().map(|service| &**service)));
        let is_alone = self.shared.neighbors.exchange.is_alone();
        next.claims = Arc::new(next.claims.succeed(&next.networks, &next.index, is_alone));
        if self.is_live() {
            let old = self.publisher.current().get();
            self.announcer.plan(next, now, |network, address| {
                !old.index.role(network, address).is_claimed
                    || old.networks[network].link_differs(&next.networks[network])
            });
        }
    }

    /// Assumes that nothing in the change can keep its id.
    fn check_ids(
        &self,
        networks: &[config::Network],
        services: &[config::Service],
    ) -> Result<(), Error> {
        let registry = &self.compiler.registry;
        let frontends = |service: &config::Service| {
            service.vips.len() * service.ports.len().min(Protocol::ALL.len())
        };
        let needs = [
            ("networks", networks.len(), &registry.networks),
            ("services", services.len(), &registry.services),
            (
                "VIPs, counted for each protocol,",
                services.iter().map(frontends).sum(),
                &registry.frontends,
            ),
            (
                "backends",
                services.iter().map(|service| service.backends.len()).sum(),
                &registry.backends,
            ),
        ];
        match needs.into_iter().find(|(_, needed, ids)| *needed > ids.available()) {
            Some((what, needed, ids)) => Err(Error::invalid(
                "",
                format_args!(
                    "{needed} {what} are more than the {} for which there is room",
                    ids.available()
                ),
                "spread the services over more balancers, or if many were just removed, try again in a minute",
            )),
            None => Ok(()),
        }
    }

    fn compile_networks(&mut self, configs: &[config::Network], generation: u64) -> Networks {
        let old = self.tables().networks.clone();
        for gone in old.iter().filter(|old| configs.iter().all(|new| new.name != old.config.name)) {
            self.compiler.registry.networks.retire(gone.id.0.into(), generation);
        }
        let mut networks = Networks::default();
        for config in configs {
            let id = old
                .named(&config.name)
                .map_or_else(|| self.new_network_id(&config.name), |old| old.id);
            match &self.attachment {
                Attachment::Ports(ports) => {
                    let port = ports
                        .iter()
                        .position(|port| Some(&port.name) == config.port.as_ref())
                        .unwrap_or(0);
                    let network = Network::new(
                        id,
                        config,
                        port,
                        config.mac.unwrap_or(ports[port].mac),
                        false,
                    );
                    networks.add(network, [config.vlan.unwrap_or(0)].into_iter());
                }
                Attachment::Replay { untagged } => {
                    // Of networks that only their ports tell apart, a capture can reach the named one.
                    let is_named = untagged.as_ref() == Some(&config.name);
                    let is_alone =
                        configs.iter().filter(|other| other.vlan == config.vlan).count() == 1;
                    let tagged = config.vlan.filter(|_| is_named || is_alone);
                    let takes_untagged =
                        is_named || (untagged.is_none() && config.vlan.is_none() && is_alone);
                    let network =
                        Network::new(id, config, 0, config.mac.unwrap_or(REPLAY_MAC), true);
                    networks.add(network, tagged.into_iter().chain(takes_untagged.then_some(0)));
                }
            }
        }
        networks
    }

    fn new_network_id(&mut self, name: &str) -> NetworkId {
        let id = NetworkId(self.compiler.registry.new_network(name) as u16);
        let inherited = DropReason::ALL.iter().map(|&reason| self.raw_drops(id, reason)).collect();
        set_by_id(&mut self.inherited_drops, id.0.into(), inherited);
        id
    }

    fn remove_backends(&mut self, next: &mut Tables, old: &Service, successor: Option<&Service>) {
        self.resolver.detach(old, successor);
        let backends = Arc::make_mut(&mut next.backends);
        old.backends.iter().for_each(|backend| backends.remove(backend));
    }

    fn add_backends(&mut self, next: &mut Tables, service: &Service, now: Time) {
        let backends = Arc::make_mut(&mut next.backends);
        for (position, backend) in service.backends.iter().enumerate() {
            if self.tables().backends.place(backend.id).is_none() {
                let inherited = self.raw_traffic(backend.id);
                set_by_id(&mut self.inherited_traffic, backend.id, inherited);
            }
            backends.insert(service.id, position, backend);
        }
        self.resolver.attach(service, next, now);
    }

    fn install(&mut self, next: &mut Tables, service: Arc<Service>) {
        for frontend in &service.frontends {
            self.activate(Kind::Fragments(family(frontend.vip)));
            if service.config.affinity.is_some() {
                self.activate(Kind::Affinity(family(frontend.vip)));
            }
            if service.config.tracking() {
                for kind in Kind::tracking(family(frontend.vip), frontend.protocol, frontend.mode) {
                    self.activate(kind);
                }
            }
        }
        set_by_id(&mut next.services, service.id, Some(service.clone()));
        self.services.insert(service.config.name.clone(), service);
    }

    /// A table costs memory and sweeping only once a service needs it.
    fn activate(&mut self, kind: Kind) {
        if !self.sweeper.kinds.contains(&kind) {
            self.sweeper.kinds.push(kind);
            if !self.keep_table(kind) && kind.is_hot() && self.is_live() {
                self.shared.records.table(kind).populate();
            }
        }
    }
}

pub(super) fn check_each(
    networks: &[config::Network],
    services: &[config::Service],
    key: &str,
) -> Vec<Problem> {
    let check = |(index, service)| {
        validate::service(networks, service)
            .into_iter()
            .map(move |problem| problem.under(format_args!("{key}[{index}]")))
    };
    services.iter().enumerate().flat_map(check).collect()
}

/// Rewrites the key of a conflict that was found in a list of `untouched` services and the new ones.
fn in_terms_of_put(problem: Problem, untouched: usize) -> Problem {
    let parts = problem.key.strip_prefix("services[").and_then(|rest| rest.split_once(']'));
    let key = parts.and_then(|(index, rest)| {
        Some(format!("put[{}]{rest}", index.parse::<usize>().ok()?.checked_sub(untouched)?))
    });
    Problem { key: key.unwrap_or_else(|| "put".into()), ..problem }
}

pub(super) fn refuse(problems: Vec<Problem>) -> Result<(), Error> {
    if problems.is_empty() { Ok(()) } else { Err(Error::Invalid(problems)) }
}

//! Makes the next snapshot of what has been compiled. Housekeeping waits meanwhile, so all that is
//! slow is done before, in a draft, or afterwards in slices.

use std::collections::VecDeque;
use std::sync::Arc;

use sidelane_api::config;
use sidelane_api::messages::Applied;

use super::Change;
use crate::conntrack::Lifetime;
use crate::neighbor::Resolver;
use crate::snapshot::{Index, Networks, Service, Tables, set_by_id};
use crate::{Balancer, Draft};
use crate::{DropReason, Time};

/// A slice ends with the service that reaches one of these.
const BACKENDS_A_SLICE: usize = 4096;
const MAGLEVS_A_SLICE: usize = 16;

/// A service as it was and as it is.
pub type Succession = (Option<Arc<Service>>, Option<Arc<Service>>);

impl Balancer {
    /// Puts the draft's change in force, if it has one. Then call [`Self::settle`].
    pub fn commit(&mut self, draft: Draft, now: Time) -> Applied {
        let Draft { base, kinds, compiler, store, drains, drains_kept, change, .. } = draft;
        // Health checks may have changed the index, and the verdicts, while it was compiled.
        let is_index_current = Arc::ptr_eq(&base.tables.index, &self.tables().index);
        let new_index = change.as_ref().map(|change| change.tables.index.clone());
        let new_index = new_index.filter(|index| !Arc::ptr_eq(index, &base.tables.index));
        for name in change.iter().flat_map(|change| &change.put).map(|it| &it.config.name) {
            if compiler.down_of(name) != self.compiler.down_of(name) {
                self.outdated.insert(name.clone());
            }
        }
        drop(base);
        self.compiler.take_back(compiler);
        (self.sweeper.kinds, self.store, self.drains) = (kinds, store, drains);
        let mut applied = Applied { drains_kept, ..Applied::default() };
        if let Some(Change { networks, tables, put, delete, services_changed, tables_built }) =
            change
        {
            // What is left over names ids that this change may take away.
            while !self.settle(now) {}
            let mut next = Tables { clients: tables.clients, ..self.successor(now) };
            let has_new_networks = networks.is_some();
            if let Some(configs) = networks {
                self.set_networks(&mut next, configs, Arc::unwrap_or_clone(tables.networks), now);
            }
            let mut fronts_changed = has_new_networks || !delete.is_empty();
            delete.iter().for_each(|name| self.remove(&mut next, name));
            for service in put {
                fronts_changed |= self.install(&mut next, service, has_new_networks);
            }
            if fronts_changed {
                self.reindex(&mut next, new_index.filter(|_| is_index_current), now);
            }
            self.publish(next, now);
            (applied.services_changed, applied.tables_built) = (services_changed, tables_built);
        }
        Applied { generation: self.generation(), ..applied }
    }

    /// Gives a slice of the changed backends their next hops, and returns whether all have them.
    /// Until then their packets take the slower way through the table of neighbours.
    pub fn settle(&mut self, now: Time) -> bool {
        let current = self.publisher.current().get();
        attach_slice(&mut self.unattached, &mut self.resolver, current, now);
        self.unattached.is_empty()
    }

    /// Has services compiled again, because something besides their configuration has changed.
    pub(crate) fn republish(&mut self, names: Vec<String>) {
        self.outdated.extend(names);
    }

    /// Does a slice of that. It takes no new ids, so it needn't wait for a draft.
    pub(crate) fn renew_outdated(&mut self, now: Time) {
        if self.outdated.is_empty() {
            return;
        }
        let (mut next, mut fronts_changed) = (self.successor(now), false);
        let (mut backends, enough) = (0, self.compiler.maglevs_built + MAGLEVS_A_SLICE);
        while backends < BACKENDS_A_SLICE
            && self.compiler.maglevs_built < enough
            && let Some(name) = self.outdated.pop_first()
        {
            let Some(old) = self.services.get(&name).cloned() else { continue };
            let network = &next.networks[old.network];
            let service = self.compiler.service(old.config.clone(), network, Some(&old));
            backends += service.backends.len();
            fronts_changed |= self.install(&mut next, Arc::new(service), false);
        }
        if fronts_changed {
            self.reindex(&mut next, None, now);
        }
        self.publish(next, now);
        self.republished += 1;
    }

    /// Counts the changes to the configuration, by which an agent notices those of others.
    pub(crate) fn generation(&self) -> u64 {
        self.tables().generation - self.republished
    }

    fn successor(&self, now: Time) -> Tables {
        let current = self.tables();
        Tables { generation: current.generation + 1, changed: now.second(), ..current.clone() }
    }

    fn publish(&mut self, mut next: Tables, now: Time) {
        if next.outdates_translations_of(self.tables()) {
            next.recheck_nat_until = next.changed + u64::from(Lifetime::STALE);
        }
        attach_slice(&mut self.unattached, &mut self.resolver, &next, now);
        self.publisher.publish(next);
        self.publisher.reclaim();
    }

    fn set_networks(
        &mut self,
        next: &mut Tables,
        configs: Arc<[config::Network]>,
        networks: Networks,
        now: Time,
    ) {
        let old = self.tables().networks.clone();
        for gone in old.iter().filter(|old| networks.get(old.id).is_none()) {
            self.compiler.registry.networks.retire(gone.id.0.into(), next.generation);
        }
        for id in networks.iter().map(|new| new.id).filter(|&id| old.get(id).is_none()) {
            let inherited = DropReason::ALL.iter().map(|&it| self.raw_drops(id, it)).collect();
            set_by_id(&mut self.inherited_drops, id.0.into(), inherited);
        }
        next.networks = Arc::new(self.with_nat_sources(networks));
        self.resolver.set_networks(&next.networks, &self.shared.neighbors, now);
        self.resolver.restart(&next.networks, now, |new| {
            old.get(new.id).is_some_and(|old| old.link_differs(new))
        });
        self.networks = configs;
    }

    fn remove(&mut self, next: &mut Tables, name: &str) {
        let Some(old) = Arc::make_mut(&mut self.services).remove(name) else { return };
        self.compiler.retire(&old, None, next.generation);
        next.services[old.id as usize] = None;
        self.swap_backends(next, (Some(old), None));
    }

    /// Returns whether flows find or treat the service otherwise than before.
    fn install(
        &mut self,
        next: &mut Tables,
        service: Arc<Service>,
        has_new_networks: bool,
    ) -> bool {
        service.frontends.iter().for_each(|frontend| self.shared.room.enrol(frontend));
        let name = service.config.name.clone();
        let old = Arc::make_mut(&mut self.services).insert(name, service.clone());
        set_by_id(&mut next.services, service.id, Some(service.clone()));
        old.iter().for_each(|old| self.compiler.retire(old, Some(&service), next.generation));
        let has_new_front = old.as_ref().is_none_or(|old| !old.has_front_of(&service));
        // Unless backends come, go or move, workers keep the arrays that are in their caches.
        if has_new_networks || old.as_ref().is_none_or(|old| !old.has_backends_of(&service)) {
            let departed = old.as_ref().map_or([0, 0], |old| self.departed(old, &service));
            set_by_id(&mut self.departed_traffic, service.id, departed);
            self.swap_backends(next, (old, Some(service)));
        }
        has_new_front
    }

    fn swap_backends(&mut self, next: &mut Tables, (old, new): Succession) {
        let backends = Arc::make_mut(&mut next.backends);
        old.iter().flat_map(|old| &old.backends).for_each(|backend| backends.remove(backend));
        if let Some(new) = &new {
            for (position, backend) in new.backends.iter().enumerate() {
                if self.tables().backends.position(backend.id).is_none() {
                    let inherited = self.raw_traffic(backend.id);
                    set_by_id(&mut self.inherited_traffic, backend.id, inherited);
                }
                backends.insert(new.id, position, backend);
            }
        }
        self.unattached.push_back((old, new));
    }

    fn reindex(&mut self, next: &mut Tables, built: Option<Arc<Index>>, now: Time) {
        let services = self.services.values().map(|service| &**service);
        next.index = built.unwrap_or_else(|| Arc::new(Index::new(&next.networks, services)));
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
}

fn attach_slice(
    unattached: &mut VecDeque<Succession>,
    resolver: &mut Resolver,
    tables: &Tables,
    now: Time,
) {
    let mut backends = 0;
    while backends < BACKENDS_A_SLICE
        && let Some((old, new)) = unattached.pop_front()
    {
        old.iter().for_each(|old| resolver.detach(old, new.as_deref()));
        new.iter().for_each(|new| resolver.attach(new, tables, now));
        backends += old.iter().chain(&new).map(|service| service.backends.len()).sum::<usize>();
    }
}

//! Works out the writes that one Service needs. It has memory, but no I/O and no clock.

use std::collections::{BTreeSet, HashMap, HashSet};

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use sidelane_api::config::Mode;

use super::networks::Networks;
use crate::compute::allocation::VipAllocator;
use crate::compute::members::resolve;
use crate::compute::status::Status;
use crate::compute::{events, slices};
use crate::index::Index;
use crate::model::write::Write;
use crate::model::{Name, family};

/// An Event's write is not repeated sooner, whether it has failed or has yet to show in the watch.
const EVENT_PAUSE: SignedDuration = SignedDuration::from_secs(10);

#[derive(Default)]
pub struct Planner {
    pub allocator: VipAllocator,
    pub networks: Networks,
    /// The Services that could be forwarded, and that no balancer serves.
    pub unserved: HashSet<Name>,
    /// Services that were refused an address.
    wanting: HashSet<Name>,
    /// The Services to plan again, and when.
    alarms: BTreeSet<(Timestamp, Name)>,
    /// Each Service's Events that are being created (`true`) or deleted, and since when.
    sent: HashMap<Name, HashMap<(Name, bool), Timestamp>>,
}

impl Planner {
    pub fn new(index: &mut Index) -> Self {
        let mut planner = Self::default();
        planner.networks.update_addressing(index, &planner.allocator);
        planner.allocator = VipAllocator::load(index);
        planner
    }

    /// Takes in what has changed, and gives the Services to plan.
    pub fn due(&mut self, index: &mut Index, now: Timestamp) -> BTreeSet<Name> {
        let mut services = BTreeSet::new();
        loop {
            let mut dirty = index.take_dirty();
            services.append(&mut dirty.services);
            let is_pooled = |&it| index.networks.iter().any(|network| network.pools.contain(it));
            if !self.wanting.is_empty() && dirty.addresses.iter().any(is_pooled) {
                services.extend(self.wanting.drain());
            }
            self.networks.due.extend(dirty.statuses);
            self.networks.due.extend(self.allocator.take_changed());
            if !(dirty.networks || dirty.addressing || self.networks.addressing_is_stale) {
                break;
            }
            self.networks.update_addressing(index, &self.allocator);
        }
        while self.alarms.first().is_some_and(|(time, _)| *time <= now) {
            services.extend(self.alarms.pop_first().map(|(_, name)| name));
        }
        services
    }

    /// Whether [`Self::due`] has more to give though nothing else has changed.
    pub fn has_more(&self, now: Timestamp) -> bool {
        self.networks.addressing_is_stale
            || self.alarms.first().is_some_and(|(time, _)| *time <= now)
    }

    /// The writes that one Service needs, in order.
    pub fn plan(&mut self, index: &Index, name: &Name, now: Timestamp) -> Vec<Write> {
        let service = index.services.get(name);
        self.wanting.remove(name);
        self.unserved.remove(name);
        let mut terms_changed = false;
        let (mut writes, status) = match service.and_then(|service| resolve(index, service)) {
            // The garbage collector is removing its slices, and would fight over new ones.
            Some(resolved) if resolved.service.deleted => return Vec::new(),
            Some(resolved) => {
                let before = self.allocator.terms(name);
                let allocation = self.allocator.allocate(index, resolved.service, resolved.spec);
                terms_changed = !before.is_empty() && before != self.allocator.terms(name);
                if !allocation.warnings.is_empty() {
                    self.wanting.insert(name.clone());
                }
                let network = resolved.access.network().map(|network| &network.name);
                if let Some(network) = network.filter(|_| resolved.mode() == Mode::FullNat) {
                    self.networks.need_nat(network, resolved.vips().into_iter().map(family));
                }
                let coverage = network.and_then(|network| self.networks.coverage.get(network));
                let status = Status::of(index, &resolved, allocation, coverage);
                (slices::update(index, &resolved), status)
            }
            None => (slices::remove(index, name), Status::default()),
        };
        self.unserved.extend(status.is_unserved().then(|| name.clone()));
        let patch = service.and_then(|service| status.patch(service, now));
        let freed =
            patch.is_none() && self.allocator.release(name, service.and_then(|it| it.grant()));
        if freed || terms_changed {
            self.alarms.extend(self.wanting.drain().map(|name| (now, name)));
            self.networks.addressing_is_stale |= self.networks.lack_nat();
        }
        writes.extend(patch);
        let (warnings, later) = service.map(|it| status.for_events(it, now)).unwrap_or_default();
        self.alarms.extend(later.map(|time| (time, name.clone())));
        writes.extend(self.unsent(name, events::update(index, name, &warnings, now), now));
        writes
    }

    fn unsent(&mut self, service: &Name, mut writes: Vec<Write>, now: Timestamp) -> Vec<Write> {
        let before = self.sent.remove(service).unwrap_or_default();
        let mut sent = HashMap::new();
        writes.retain(|write| {
            let Some(key) = write.event() else { return true };
            let recent = before.get(&key).copied().filter(|&time| now < time + EVENT_PAUSE);
            sent.insert(key, recent.unwrap_or(now));
            recent.is_none()
        });
        if let Some(&earliest) = sent.values().min() {
            self.alarms.insert((earliest + EVENT_PAUSE, service.clone()));
            self.sent.insert(service.clone(), sent);
        }
        writes
    }
}

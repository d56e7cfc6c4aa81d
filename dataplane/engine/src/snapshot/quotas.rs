//! The services that share each quota, and how many flows they have together.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::Service;
use crate::Time;
use crate::conntrack::Occupancy;

#[derive(Default)]
pub struct Quotas {
    quotas: Vec<Quota>,
    /// By service id: a position in `quotas`.
    positions: FxHashMap<u32, usize>,
}

/// Its services' accounts are added up once in a millisecond, so that a new flow costs the same
/// however many they are.
#[derive(Default)]
pub struct Quota {
    services: Vec<u32>,
    /// The millisecond of the last sum, plus 1.
    summed: AtomicU64,
    /// That sum, and the flows that were admitted since.
    flows: AtomicU64,
}

impl Quotas {
    pub fn new(services: &[&Service]) -> Self {
        let (mut all, mut named) = (Self::default(), FxHashMap::default());
        for service in services {
            let Some(quota) = &service.config.quota else { continue };
            let position = *named.entry((service.network, &quota.name)).or_insert(all.quotas.len());
            all.quotas.resize_with(named.len(), Quota::default);
            all.quotas[position].services.push(service.id);
            all.positions.insert(service.id, position);
        }
        all
    }

    pub fn of(&self, service: u32) -> Option<&Quota> {
        Some(&self.quotas[*self.positions.get(&service)?])
    }
}

impl Quota {
    pub fn flows(&self, room: &Occupancy, now: Time) -> u64 {
        if self.summed.fetch_max(now.as_millis() + 1, Relaxed) <= now.as_millis() {
            self.flows.store(self.services.iter().map(|&id| room.flows_of(id)).sum(), Relaxed);
        }
        self.flows.load(Relaxed)
    }

    pub fn count_flow(&self) {
        self.flows.fetch_add(1, Relaxed);
    }
}

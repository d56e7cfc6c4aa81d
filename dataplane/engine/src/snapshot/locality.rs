//! A service's backends by where they stand, for one rule of its `locality`.

use rustc_hash::FxHashMap;

use super::BackendPool;
use super::rendezvous::{self, Lot};

pub struct BackendsByLocation {
    /// Where the balancer itself stands.
    pub here: Option<String>,
    /// Whether a ready backend stands there.
    pub is_ready_here: bool,
    /// By the value of the rule's key. A place where none takes new flows is left out.
    pub locals: FxHashMap<String, LocalBackends>,
}

/// The backends of one place that take new flows.
pub struct LocalBackends {
    /// In ascending order.
    pub ids: Box<[u32]>,
    pub picker: Picker,
}

pub enum Picker {
    /// One for each of the ids. A Maglev table for every node would take 64 KB each.
    Lots(Box<[Lot]>),
    Tables(Box<BackendPool>),
}

impl BackendsByLocation {
    pub fn pools(&self) -> impl Iterator<Item = &BackendPool> {
        self.locals.values().filter_map(|locals| match &locals.picker {
            Picker::Lots(_) => None,
            Picker::Tables(pool) => Some(&**pool),
        })
    }

    /// Without the Maglev tables, which may be shared.
    pub fn bytes(&self) -> usize {
        let of_place = |(value, locals): (&String, &LocalBackends)| {
            value.len() + locals.ids.len() * (size_of::<u32>() + size_of::<Lot>())
        };
        self.locals.capacity() * size_of::<(String, LocalBackends)>()
            + self.locals.iter().map(of_place).sum::<usize>()
    }
}

impl LocalBackends {
    pub fn contains(&self, backend: u32) -> bool {
        self.ids.binary_search(&backend).is_ok()
    }

    pub fn pick(&self, hash: u64) -> Option<u32> {
        match &self.picker {
            Picker::Lots(lots) => rendezvous::winner(lots, hash).map(|at| self.ids[at]),
            Picker::Tables(pool) => pool.pick(hash),
        }
    }
}

//! The small ids by which entries name networks, services, frontends and backends.

use std::collections::{BTreeSet, VecDeque};

use crate::snapshot::NetworkId;
use crate::table::Meta;

/// Ids from 1 up to a limit. One that is given up stays out of use until no entry can name it.
pub struct Ids {
    limit: u32,
    /// The first id that has never been used.
    next: u32,
    /// The lowest is taken first, which keeps the arrays by id short.
    free: BTreeSet<u32>,
    /// Each with the generation of the first snapshot that lacks it.
    retired: VecDeque<(u64, u32)>,
}

impl Ids {
    fn new(limit: u32) -> Self {
        Self { limit, next: 1, free: BTreeSet::new(), retired: VecDeque::new() }
    }

    pub fn available(&self) -> usize {
        (self.limit - self.next) as usize + self.free.len()
    }

    /// An unused id. One must be [`Self::available`].
    pub fn take(&mut self) -> u32 {
        self.free.pop_first().unwrap_or_else(|| {
            assert!(self.next < self.limit, "ids are counted before a change is made");
            self.next += 1;
            self.next - 1
        })
    }

    pub fn retire(&mut self, id: u32, generation: u64) {
        self.retired.push_back((generation, id));
    }

    fn release(&mut self, generation: u64) {
        while let Some((_, id)) = self.retired.pop_front_if(|(retired, _)| *retired <= generation) {
            self.free.insert(id);
        }
    }
}

pub struct Registry {
    pub networks: Ids,
    pub services: Ids,
    pub frontends: Ids,
    pub backends: Ids,
}

impl Registry {
    pub fn new() -> Self {
        Self {
            networks: Ids::new(NetworkId::LIMIT),
            services: Ids::new(Meta::OWNERS),
            frontends: Ids::new(Meta::OWNERS),
            backends: Ids::new(Meta::BACKENDS),
        }
    }

    /// Frees the ids that were retired up to `generation`. No worker may have an older snapshot,
    /// and every table must have been swept since none had.
    pub fn release(&mut self, generation: u64) {
        for ids in [&mut self.networks, &mut self.services, &mut self.frontends, &mut self.backends]
        {
            ids.release(generation);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_reused_only_after_its_release() {
        let mut ids = Ids::new(5);
        let [first, second] = [ids.take(), ids.take()];
        ids.retire(first, 7);
        ids.retire(second, 8);
        ids.release(6);
        assert_eq!((ids.take(), ids.available()), (3, 1));
        ids.release(7);
        assert_eq!([ids.take(), ids.take()], [first, 4]);
        assert_eq!(ids.available(), 0);
    }
}

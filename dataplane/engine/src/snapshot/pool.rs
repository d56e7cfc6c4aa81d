//! The backends that take a service's new flows, and the tables that choose among them.

use std::sync::Arc;

use super::maglev::Maglev;

pub enum BackendPool {
    Empty,
    Flat(Members),
    /// One table chooses a group and the group's own a backend, so a change within a group moves
    /// no flow to another.
    Grouped {
        maglev: Arc<Maglev>,
        groups: Box<[Members]>,
    },
}

/// The ids of one or more backends, as `maglev` numbers them.
pub struct Members {
    pub ids: Vec<u32>,
    pub maglev: Arc<Maglev>,
}

impl Members {
    #[inline(always)]
    fn pick(&self, hash: u64) -> u32 {
        self.ids[self.maglev.member(hash)]
    }
}

impl BackendPool {
    /// The backend for a flow's hash.
    #[inline(always)]
    pub fn pick(&self, hash: u64) -> Option<u32> {
        match self {
            Self::Empty => None,
            Self::Flat(members) => Some(members.pick(hash)),
            // A table reads the upper half of a hash. The group gets the lower one, so that the two
            // choices are independent, and a service with one group hashes like one with none.
            Self::Grouped { maglev, groups } => Some(groups[maglev.member(hash << 32)].pick(hash)),
        }
    }

    pub fn count(&self) -> usize {
        self.members().iter().map(|members| members.ids.len()).sum()
    }

    pub fn maglevs(&self) -> impl Iterator<Item = &Arc<Maglev>> {
        let of_groups = match self {
            Self::Grouped { maglev, .. } => Some(maglev),
            _ => None,
        };
        self.members().iter().map(|members| &members.maglev).chain(of_groups)
    }

    fn members(&self) -> &[Members] {
        match self {
            Self::Empty => &[],
            Self::Flat(members) => std::slice::from_ref(members),
            Self::Grouped { groups, .. } => groups,
        }
    }
}

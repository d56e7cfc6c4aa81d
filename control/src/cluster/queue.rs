//! What the writers share: the order in which names are planned, and the pauses after failures.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use crate::model::Name;

/// How many names have their writes under way at one time.
pub const NAMES_AT_ONCE: usize = 16;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);

/// The pause after a failure, given the pause after the one before.
pub fn next_pause(last: Option<Duration>) -> Duration {
    last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last * 2))
}

/// First in, first out. A name that is queued already keeps its place.
#[derive(Default)]
pub struct Queue {
    order: VecDeque<Name>,
    members: HashSet<Name>,
}

impl Queue {
    pub fn extend(&mut self, names: impl IntoIterator<Item = Name>) {
        self.order.extend(names.into_iter().filter(|name| self.members.insert(name.clone())));
    }

    pub fn pop(&mut self) -> Option<Name> {
        let name = self.order.pop_front()?;
        self.members.remove(&name);
        Some(name)
    }

    pub fn contains(&self, name: &Name) -> bool {
        self.members.contains(name)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }
}

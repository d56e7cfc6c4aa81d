//! Which pods to set up next. Pure.

use std::collections::{BTreeSet, HashMap};

use crate::model::Name;

/// How many pods may be under way for another to start, by its urgency. So there is always room
/// for a new pod, however slowly the others are done.
const ROOM: [usize; 3] = [16, 8, 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The pod is new or has changed, and may be waiting to take traffic.
    Pod,
    /// A Service has changed.
    Service,
    /// Nothing has changed, as far as we know.
    Audit,
}

#[derive(Default)]
pub struct Queue {
    /// In order of urgency, and then of arrival.
    waiting: BTreeSet<(Urgency, u64, Name)>,
    places: HashMap<Name, (Urgency, u64)>,
    arrivals: u64,
    running: BTreeSet<Name>,
}

impl Queue {
    pub fn push(&mut self, pod: &Name, urgency: Urgency) {
        match self.places.get(pod) {
            Some(&(former, _)) if former <= urgency => return,
            Some(&(former, arrival)) => _ = self.waiting.remove(&(former, arrival, pod.clone())),
            None => {}
        }
        self.arrivals += 1;
        self.places.insert(pod.clone(), (urgency, self.arrivals));
        self.waiting.insert((urgency, self.arrivals, pod.clone()));
    }

    /// A pod is not given again before it is finished.
    pub fn start(&mut self) -> Option<Name> {
        let next = self.waiting.iter().find(|(.., pod)| !self.running.contains(pod));
        let next = next.filter(|(urgency, ..)| self.running.len() < ROOM[*urgency as usize]);
        let (.., pod) = self.waiting.take(&next?.clone())?;
        self.places.remove(&pod);
        self.running.insert(pod.clone());
        Some(pod)
    }

    pub fn finish(&mut self, pod: &Name) {
        self.running.remove(pod);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_pod_starts_at_once_however_many_others_are_due() {
        for urgency in [Urgency::Audit, Urgency::Service] {
            let mut queue = Queue::default();
            (0..250).for_each(|number| queue.push(&Name::new("a", &number.to_string()), urgency));
            assert_eq!(std::iter::from_fn(|| queue.start()).count(), ROOM[urgency as usize]);
            let new = Name::new("z", "new");
            queue.push(&new, urgency);
            queue.push(&new, Urgency::Pod);
            queue.push(&new, urgency);
            assert_eq!((queue.start(), queue.start()), (Some(new), None));
        }
    }

    #[test]
    fn a_pod_that_changes_while_it_is_set_up_is_done_again_afterwards() {
        let (mut queue, pod) = (Queue::default(), Name::new("a", "b"));
        queue.push(&pod, Urgency::Audit);
        assert_eq!(queue.start(), Some(pod.clone()));
        queue.push(&pod, Urgency::Pod);
        assert_eq!(queue.start(), None);
        queue.finish(&pod);
        assert_eq!((queue.start(), queue.start()), (Some(pod), None));
    }
}

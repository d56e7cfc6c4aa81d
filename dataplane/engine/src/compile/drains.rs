//! The backends that an operator has drained. A whole configuration that knows nothing of a drain
//! must not send traffic to a server that is being worked on.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::{Deserialize, Serialize};
use sidelane_api::config::{Backend, BackendState, Service};

/// Who asks for a change.
#[derive(Clone, Copy, PartialEq)]
pub enum Author {
    /// The balancer's own file. It takes over the drains that it has too, and can then lift them.
    File,
    Operator,
    /// A program that knows the state of every backend, and has the last word on it.
    Agent,
}

/// Backends by service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drains(BTreeMap<String, BTreeSet<String>>);

impl Drains {
    /// Drains these backends in a whole configuration. Returns the drains that remain, and how
    /// many backends the configuration would have made ready.
    pub(super) fn impose(&self, services: &mut [Service], author: Author) -> (Self, usize) {
        let (mut remaining, mut kept) = (Self::default(), 0);
        for service in services.iter_mut().filter(|_| author != Author::Agent) {
            let Some(drained) = self.0.get(&service.name) else { continue };
            for backend in service.backends.iter_mut().filter(|it| drained.contains(&it.identity()))
            {
                if !is_draining(backend) || author == Author::Operator {
                    remaining.0.entry(service.name.clone()).or_default().insert(backend.identity());
                }
                if backend.state == BackendState::Ready {
                    (kept, backend.state) = (kept + 1, BackendState::Draining);
                }
            }
        }
        (remaining, kept)
    }

    /// Notes the drains that an operator begins and lifts by replacing one service.
    pub(crate) fn follow(&mut self, old: Option<&Service>, new: &Service) {
        let known = self.0.remove(&new.name).unwrap_or_default();
        let before: HashSet<_> = old.into_iter().flat_map(draining).collect();
        let drained: BTreeSet<_> =
            draining(new).filter(|name| known.contains(name) || !before.contains(name)).collect();
        if !drained.is_empty() {
            self.0.insert(new.name.clone(), drained);
        }
    }

    pub(super) fn forget(&mut self, service: &str) {
        self.0.remove(service);
    }

    /// Each as its service and its backend.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().flat_map(|(service, all)| all.iter().map(move |it| (&**service, &**it)))
    }
}

fn is_draining(backend: &Backend) -> bool {
    backend.state == BackendState::Draining
}

fn draining(service: &Service) -> impl Iterator<Item = String> {
    service.backends.iter().filter(|backend| is_draining(backend)).map(Backend::identity)
}

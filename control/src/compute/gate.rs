//! Keeps a new pod at its readiness gate while a Service that selects it could not use it, so that
//! a rollout of such pods stalls.

use super::members::{Access, resolve_among};
use crate::index::Index;
use crate::model::configured::Line;
use crate::model::pod::{Phase, Pod};

/// A line of the pod's condition for each such Service. A pod that has passed the gate is not
/// called back: a mistake in a new Service must not take the pods from an old one.
pub fn waits(index: &Index, pod: &Pod) -> Vec<Line> {
    if !pod.is_at_the_gate() || pod.phase == Phase::Ended {
        return Vec::new();
    }
    let wait = |name| {
        let resolved = resolve_among(index, index.services.get(&name)?, |_| vec![pod])?;
        // No pod could join a Service that names no network, or one that it may not use.
        let has_network = match resolved.access {
            Access::Granted(_) => true,
            Access::Unlisted => !resolved.spec.network.name.is_empty(),
            Access::Denied => false,
        };
        let why = resolved.warnings.iter().rfind(|warning| warning.pod.is_some());
        let why =
            why.map_or("it is not on the network yet; wait for it to start", |it| &it.message);
        (has_network && resolved.members.is_empty())
            .then(|| Line::Waiting { service: name.name.to_string(), why: why.into() })
    };
    index.selecting(pod).into_iter().filter_map(wait).collect()
}

//! This cluster's slices in the broker, and the conditions of its ServiceExports.

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::merge::merge;
use super::objects::ClustersetSlice;
use super::sources::{self, Source};
use super::view::View;
use super::writer::{ApplyTarget, Step, slice_steps};
use crate::model::condition::Condition;
use crate::model::{Name, keys};

/// The writes that the broker needs for one name.
pub fn publish(view: &View, name: &Name, namespace: &str) -> Vec<Step> {
    // Without the lease, slices under our id may be another cluster's.
    if view.renewal != Some(Ok(())) || !view.published.listed {
        return Vec::new();
    }
    let mut wanted = Vec::new();
    if let Some(Ok(source)) = sources::own(view, name) {
        let stem = format!("{}-{}", name.name, name.namespace);
        for exported in &source.slices {
            let mut slice = source.copy(exported, name, namespace, &stem);
            let labels = slice.metadata.labels.get_or_insert_default();
            labels.insert(keys::SOURCE_NAMESPACE.into(), name.namespace.to_string());
            wanted.push(slice);
        }
    }
    slice_steps(wanted, published(view, name).map(|it| &it.slice))
}

/// `failure` is why the last write to the broker failed, if it did.
pub fn status(
    view: &View,
    name: &Name,
    sources: &[Source],
    failure: Option<&str>,
    now: Timestamp,
) -> Option<Step> {
    let export = view.exports.get(name)?;
    let conditions = match sources::own(view, name)? {
        Ok(own) => vec![
            Condition::new("Valid", true, "Valid", "the Service can be exported"),
            readiness(view, name, &own, failure)?,
            conflict(sources),
        ],
        Err((reason, message)) => vec![
            Condition::new("Valid", false, reason, message),
            Condition::new("Ready", false, "Failed", "the export is not valid"),
        ],
    };
    let mut conditions: Vec<_> =
        conditions.iter().map(|it| export.status.updated(it, &export.metadata, now)).collect();
    // Older definitions of the API have no `observedGeneration`.
    let full = json!({"status": {"conditions": conditions}});
    for condition in conditions.iter_mut().filter_map(|it| it.as_object_mut()) {
        condition.remove("observedGeneration");
    }
    let plain = json!({"status": {"conditions": conditions}});
    let seen = export.metadata.resource_version.clone();
    let forms = vec![full, plain];
    Some(Step::Apply { target: ApplyTarget::ExportStatus, name: name.clone(), seen, forms })
}

fn published<'a>(
    view: &'a View,
    name: &Name,
) -> impl Iterator<Item = &'a ClustersetSlice> + use<'a> {
    view.published
        .about(name)
        .filter(|it| it.slice.label(keys::SOURCE_CLUSTER) == Some(&view.cluster))
}

/// `None` while a new leader has not heard from the broker: the last one's verdict stands.
fn readiness(view: &View, name: &Name, own: &Source, failure: Option<&str>) -> Option<Condition> {
    let trouble = view.renewal.as_ref()?.as_ref().err().map(String::as_str);
    let known = view.exports.get(name).is_some_and(|it| !it.status.conditions.is_empty());
    Some(match trouble.or(failure) {
        Some(trouble) => Condition::new("Ready", false, "Failed", trouble),
        None if known && !view.published.listed => return None,
        // Endpoints on their way do not count, or every pod's change would rewrite this twice.
        None if published(view, name).any(|it| it.info.as_ref() == Some(&own.info)) => {
            Condition::new("Ready", true, "Exported", "the endpoints are in the broker")
        }
        None => {
            Condition::new("Ready", false, "Pending", "the endpoints are not in the broker yet")
        }
    })
}

fn conflict(sources: &[Source]) -> Condition {
    let conflicts = merge(sources).map(|merged| merged.conflicts).unwrap_or_default();
    if conflicts.is_empty() {
        return Condition::new("Conflict", false, "NoConflicts", "all clusters' exports agree");
    }
    let (reasons, messages): (Vec<_>, Vec<_>) = conflicts.into_iter().unzip();
    Condition::new("Conflict", true, &reasons.join(","), messages.join("\n"))
}

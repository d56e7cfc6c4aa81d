//! Carries out plans on one API server, several names at a time, and repeats those that fail.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tracing::{debug, warn};

use super::objects::{ServiceExport, ServiceImport};
use crate::cluster::api::{self, Error};
use crate::cluster::queue::{NAMES_AT_ONCE, Queue, next_pause};
use crate::model::Name;
use crate::model::slice::Slice;
use crate::model::write::Write;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ApplyTarget {
    Service,
    Import,
    ImportStatus,
    ExportStatus,
}

pub enum Step {
    Slice(Write),
    /// A server-side apply, which leaves users' annotations and others' conditions as they are.
    /// `forms` after the first are for older definitions of the kind, which lack some fields.
    Apply {
        target: ApplyTarget,
        name: Name,
        seen: Option<String>,
        forms: Vec<Value>,
    },
    /// Each with the version to delete.
    DeleteService(Name, String),
    DeleteImport(Name, String),
}

/// The steps from the slices that are ours to those that are wanted. Deletions come last, so that
/// an endpoint which moves between slices is never absent.
pub fn slice_steps<'a>(
    wanted: Vec<EndpointSlice>,
    ours: impl Iterator<Item = &'a Slice>,
) -> Vec<Step> {
    let mut ours: BTreeMap<_, _> = ours.map(|slice| (slice.name(), slice)).collect();
    let mut writes = Vec::new();
    for mut slice in wanted {
        if let Some(Slice { object: old, .. }) = ours.remove(&Name::of(&slice.metadata)) {
            // What users' tools add to a slice stays.
            let mut annotations = old.metadata.annotations.clone().unwrap_or_default();
            annotations.extend(slice.metadata.annotations.into_iter().flatten());
            slice.metadata.annotations = Some(annotations);
            let (new, known) = (&slice.metadata, &old.metadata);
            if (&new.labels, &new.annotations, &new.owner_references)
                == (&known.labels, &known.annotations, &known.owner_references)
                && slice.endpoints == old.endpoints
                && slice.ports.iter().flatten().eq(old.ports.iter().flatten())
            {
                continue;
            }
            slice.metadata.resource_version = known.resource_version.clone();
        }
        writes.push(Write::Slice(Box::new(slice)));
    }
    writes.into_iter().chain(ours.into_values().map(Slice::deletion)).map(Step::Slice).collect()
}

pub struct Writer {
    client: kube::Client,
    pub queue: Queue,
    /// The names that are being written or are pausing, and whether each must be planned again.
    busy: HashMap<Name, bool>,
    writing: JoinSet<(Name, LastPlan)>,
    pausing: JoinSet<Name>,
    last_plans: HashMap<Name, LastPlan>,
}

/// What is kept of one name's last plan.
#[derive(Clone, Default)]
struct LastPlan {
    /// What was applied to each object, and the version that this gave. While both are the same,
    /// there is nothing to do, whatever the API server has added or left out.
    applied: HashMap<(ApplyTarget, Name), (Value, Option<String>)>,
    /// The pause before the next attempt, if this one failed.
    pause: Option<Duration>,
    failure: Option<String>,
}

impl Writer {
    pub fn new(client: kube::Client) -> Self {
        let (queue, busy, writing, pausing, last_plans) = Default::default();
        Self { client, queue, busy, writing, pausing, last_plans }
    }

    pub fn failure(&self, name: &Name) -> Option<&str> {
        self.last_plans.get(name)?.failure.as_deref()
    }

    /// Plans the names that are due, and starts writing.
    pub fn start(&mut self, plan: impl Fn(&Name) -> Vec<Step>) {
        while self.writing.len() < NAMES_AT_ONCE
            && let Some(name) = self.queue.pop()
        {
            if let Some(again) = self.busy.get_mut(&name) {
                *again = true;
                continue;
            }
            let (steps, client) = (plan(&name), self.client.clone());
            if steps.is_empty() && !self.last_plans.contains_key(&name) {
                continue;
            }
            let last = self.last_plans.get(&name).cloned().unwrap_or_default();
            self.busy.insert(name.clone(), false);
            self.writing.spawn(async move {
                let last = carry_out(&client, &name, steps, last).await;
                (name, last)
            });
        }
    }

    /// Waits until a plan or a pause ends, and gives the name if its failure changed. Cancel-safe.
    pub async fn progress(&mut self) -> Option<Name> {
        tokio::select! {
            Some(done) = self.writing.join_next() => {
                let (name, last) = done.expect("writing cannot panic");
                let changed = self.failure(&name) != last.failure.as_deref();
                self.finish(name.clone(), last);
                changed.then_some(name)
            }
            Some(Ok(name)) = self.pausing.join_next() => {
                self.busy.remove(&name);
                self.queue.extend([name]);
                None
            }
            else => std::future::pending().await,
        }
    }

    fn finish(&mut self, name: Name, last: LastPlan) {
        if let Some(pause) = last.pause {
            let name = name.clone();
            self.pausing.spawn(async move {
                tokio::time::sleep(pause).await;
                name
            });
        } else if self.busy.remove(&name) == Some(true) {
            self.queue.extend([name.clone()]);
        }
        if last.pause.is_none() && last.applied.is_empty() {
            self.last_plans.remove(&name);
        } else {
            self.last_plans.insert(name, last);
        }
    }
}

async fn carry_out(
    client: &kube::Client,
    subject: &Name,
    steps: Vec<Step>,
    mut old: LastPlan,
) -> LastPlan {
    let mut new = LastPlan::default();
    for step in steps {
        let outcome = match step {
            Step::Slice(Write::DeleteSlice { .. }) if new.pause.is_some() => continue,
            Step::Slice(write) => write.send(client).await,
            Step::DeleteService(name, version) => {
                api::delete::<Service>(client, &name, Some(&version)).await
            }
            Step::DeleteImport(name, version) => {
                api::delete::<ServiceImport>(client, &name, Some(&version)).await
            }
            Step::Apply { target, name, seen, forms } => {
                let key = (target, name);
                let version = match old.applied.remove(&key) {
                    Some((body, version)) if body == forms[0] && version == seen => Ok(version),
                    _ => apply(client, target, &key.1, seen.is_some(), &forms).await,
                };
                version.map(|version| drop(new.applied.insert(key, (forms[0].clone(), version))))
            }
        };
        let Err(error) = outcome else { continue };
        new.pause = Some(next_pause(old.pause));
        match error {
            Error::Other(cause) => {
                warn!("cannot write for {subject}: {cause}");
                new.failure = Some(cause);
            }
            _ => debug!("planning {subject} again: {error}"),
        }
    }
    new
}

/// Gives the object's new version.
async fn apply(
    client: &kube::Client,
    target: ApplyTarget,
    name: &Name,
    exists: bool,
    forms: &[Value],
) -> Result<Option<String>, Error> {
    let resource = match target {
        ApplyTarget::Service => ApiResource::erase::<Service>(&()),
        ApplyTarget::Import | ApplyTarget::ImportStatus => ApiResource::erase::<ServiceImport>(&()),
        ApplyTarget::ExportStatus => ApiResource::erase::<ServiceExport>(&()),
    };
    let objects = Api::<DynamicObject>::namespaced_with(client.clone(), &name.namespace, &resource);
    // An object that somebody else has just made is not taken from them.
    let params = &PatchParams { force: exists, ..api::patch_params() };
    let is_unfit =
        |cause: &str| ["not declared in schema", "spec.ips"].iter().any(|it| cause.contains(it));
    let (name, mut forms) = (&*name.name, forms.iter().peekable());
    loop {
        let mut body = forms.next().expect("a step has a form").clone();
        body["apiVersion"] = json!(resource.api_version);
        body["kind"] = json!(resource.kind);
        body["metadata"]["name"] = json!(name);
        let patch = &Patch::Apply(body);
        let answer = match target {
            ApplyTarget::Service | ApplyTarget::Import => {
                api::write(objects.patch(name, params, patch)).await
            }
            _ => api::write(objects.patch_status(name, params, patch)).await,
        };
        match answer {
            Err(Error::Other(cause)) if is_unfit(&cause) && forms.peek().is_some() => {}
            answer => return Ok(answer?.metadata.resource_version),
        }
    }
}

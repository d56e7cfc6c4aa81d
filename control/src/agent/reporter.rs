//! Tells the controller what this balancer serves, in a Lease of its own.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::Patch;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::bindings::NetworkBindings;
use super::pusher::Health;
use super::table::Table;
use crate::cluster::api::{self, Error};
use crate::cluster::lease;
use crate::index::Index;
use crate::model::report::{NetworkReport, Refusal, Report, TERM};
use crate::model::{Name, digest, keys};

/// Changes within this time are reported together.
const PAUSE: Duration = Duration::from_millis(250);
/// In bytes, for the messages of refusals and for their Services' names. Annotations hold 256 KiB.
const ROOM_FOR_MESSAGES: usize = 30_000;
const ROOM_FOR_NAMES: usize = 180_000;
const UNTOLD: &str = "a balancer cannot serve it; ask the administrator to see its agent's log";

pub fn report(table: &Table, bindings: &NetworkBindings, health: &Health) -> Report {
    let (mut for_messages, mut for_names) = (ROOM_FOR_MESSAGES, ROOM_FOR_NAMES);
    let fits = |room: &mut usize, text: &str| {
        room.checked_sub(text.len() + 4).map(|it| *room = it).is_some()
    };
    let mut groups = BTreeMap::<_, Vec<String>>::new();
    for (service, network, warning) in table.troubles() {
        let whole = table.services.get(service).is_none_or(|it| it.backends.is_empty());
        let mut key = (network, warning.message.as_str(), whole);
        if !groups.contains_key(&key) && !fits(&mut for_messages, key.1) {
            key.1 = UNTOLD;
        }
        let name = service.to_string();
        if fits(&mut for_names, &name) {
            groups.entry(key).or_default().push(name);
        }
    }
    let mut networks = BTreeMap::new();
    for (name, binding) in bindings {
        let outage = health.outage(binding.port.as_deref());
        let refusals = groups.extract_if(.., |(network, ..), _| network == name);
        let refusal = |((_, message, whole), services): ((_, &str, _), _)| Refusal {
            message: message.into(),
            whole,
            services,
        };
        let report = NetworkReport {
            serving: outage.is_none() && table.networks.iter().any(|it| it.name == *name),
            addresses: binding.addresses.clone(),
            misfit: table.refused.get(name).map(|warning| warning.message.clone()),
            outage,
            refusals: refusals.map(refusal).collect(),
        };
        networks.insert(name.clone(), report);
    }
    Report { shares_flows: health.shares_flows, networks }
}

/// A report, and the UID of our pod if that can own the Lease.
pub type OwnedReport = (Report, Option<String>);

#[derive(Clone)]
pub struct Reporter {
    client: kube::Client,
    fallback: Option<&'static str>,
    name: Name,
    /// The pod's name, or else the machine's.
    holder: String,
}

impl Reporter {
    /// An agent that restarts takes the same Lease again.
    pub fn new(client: kube::Client, namespace: Option<String>, socket: &Path) -> Self {
        let (namespace, fallback) = lease::home(namespace);
        let holder = std::env::var("POD_NAME").unwrap_or_else(|_| lease::host_name());
        let name =
            format!("sidelane-report-{:016x}", digest(&[&holder, &socket.to_string_lossy()]));
        Self { client, fallback, name: Name::new(&namespace, &name), holder }
    }

    pub fn own_pod(&self, index: &Index) -> Option<String> {
        index.pods.get(&Name::new(&self.name.namespace, &self.holder)).map(|pod| pod.uid.clone())
    }

    /// Writes each new report, and renews the last. Forwarding never waits for this.
    pub async fn run(&mut self, mut reports: watch::Receiver<OwnedReport>) {
        let _ = reports.changed().await;
        let mut has_failed = false;
        loop {
            let lease = Patch::Apply(self.lease(&reports.borrow_and_update()));
            let leases = api::within::<Lease>(&self.client, &self.name.namespace);
            match api::write(leases.patch(&self.name.name, &api::patch_params().force(), &lease))
                .await
            {
                Err(Error::NotFound) if let Some(fallback) = self.fallback.take() => {
                    self.name.namespace = fallback.into();
                    continue;
                }
                Err(error) if !has_failed => {
                    has_failed = true;
                    warn!(
                        "cannot report: {error}; apply deploy/rbac.yaml, or set --lease-namespace"
                    );
                }
                outcome => has_failed = outcome.is_err(),
            }
            sleep(PAUSE).await;
            let _ = timeout(if has_failed { TERM / 16 } else { TERM / 4 }, reports.changed()).await;
        }
    }

    /// If this fails, the report runs out.
    pub async fn withdraw(&self) {
        let _ =
            timeout(Duration::from_secs(2), api::delete::<Lease>(&self.client, &self.name, None))
                .await;
    }

    fn lease(&self, (report, pod): &OwnedReport) -> Value {
        let owner =
            |uid| json!({"apiVersion": "v1", "kind": "Pod", "name": self.holder, "uid": uid});
        json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {
                "name": &*self.name.name,
                "labels": {keys::REPORT: ""},
                "annotations": {keys::REPORT: json!(report).to_string()},
                "ownerReferences": Vec::from_iter(pod.as_ref().map(owner)),
            },
            "spec": {
                "holderIdentity": self.holder,
                "leaseDurationSeconds": TERM.as_secs(),
                "renewTime": format!("{:.6}", k8s_openapi::jiff::Timestamp::now()),
            },
        })
    }
}

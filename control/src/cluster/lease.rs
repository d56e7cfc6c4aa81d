//! A Lease, by which controllers elect their leader and a cluster shows the broker that it lives.
//!
//! Addresses are handed out from the leader's memory, so a leader that cannot renew must stop
//! before another starts. The lease crates do not step down while the API server is out of
//! reach, and compare the clocks of different machines; this measures on its own clock only.

use std::time::Duration;

use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::write::{Error, request};
use crate::model::{Labels, Name};
use crate::probes;

pub const ELECTION: &str = "sidelane-controller";
const OWN_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// The namespace of the roles' Leases: as given, or else the pod's own. With it, where to go if it
/// does not exist.
pub fn home(given: Option<String>) -> (String, Option<&'static str>) {
    match given.or_else(|| std::fs::read_to_string(OWN_NAMESPACE).ok()) {
        Some(namespace) => (namespace.trim().into(), None),
        None => ("sidelane-system".into(), Some("default")),
    }
}

pub fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

pub fn path(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
}

pub struct Lease {
    client: kube::Client,
    namespace: String,
    name: String,
    labels: Labels,
    /// Written at each renewal.
    pub annotations: Labels,
    /// Where to go if `namespace` does not exist.
    fallback: Option<&'static str>,
    identity: String,
    duration: Duration,
    /// The version last seen, and since when.
    seen: Option<(Value, Instant)>,
    /// The reference by which Kubernetes deletes the lease along with our service account.
    owner: Option<Value>,
}

impl Lease {
    pub fn new(
        client: kube::Client,
        name: Name,
        labels: Labels,
        identity: String,
        duration: Duration,
    ) -> Self {
        let (namespace, name) = (name.namespace.to_string(), name.name.to_string());
        let (annotations, fallback, seen, owner) = Default::default();
        Self {
            client,
            namespace,
            name,
            labels,
            annotations,
            fallback,
            identity,
            duration,
            seen,
            owner,
        }
    }

    /// The lease of the controllers' election, by default in the pod's own namespace.
    pub fn election(client: kube::Client, namespace: Option<String>, duration: Duration) -> Self {
        let (namespace, fallback) = home(namespace);
        let name = Name::new(&namespace, ELECTION);
        let started = Timestamp::now().as_nanosecond();
        let identity = format!("{}-{}-{started:x}", host_name(), std::process::id());
        Self { fallback, ..Self::new(client, name, Labels::new(), identity, duration) }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Waits until we lead, and gives the time from which the lease counts.
    pub async fn acquire(&mut self) -> Instant {
        info!("waiting for the lease {}/{}", self.namespace, self.name);
        loop {
            let asked = Instant::now();
            probes::beat(self.duration);
            if self.owner.is_none() {
                self.owner = self.own_account().await;
            }
            match self.claim().await {
                Ok(true) => return asked,
                Ok(false) | Err(Error::Conflict) => probes::set_ready(),
                Err(Error::NotFound) if let Some(fallback) = self.fallback.take() => {
                    info!("there is no namespace {}; using {fallback}", self.namespace);
                    self.namespace = fallback.into();
                    continue;
                }
                Err(error) => warn!(
                    "cannot take the lease: {error}; apply deploy/rbac.yaml, or set --lease-namespace"
                ),
            }
            sleep(self.duration / 8).await;
        }
    }

    /// Renews the lease, and returns when we may no longer act as the leader.
    pub async fn hold(&mut self, mut renewed: Instant) {
        loop {
            probes::beat(self.duration);
            let (pause, deadline) = (self.duration / 8, renewed + self.duration * 2 / 3);
            let renewal = async {
                sleep(pause).await;
                (Instant::now(), self.claim().await)
            };
            match timeout_at(deadline, renewal).await {
                Ok((asked, Ok(true))) => renewed = asked,
                Ok((_, Err(error))) => warn!("cannot renew the lease: {error}"),
                Ok((_, Ok(false))) | Err(_) => return,
            }
        }
    }

    /// Lets a standby take over at once. If this fails, the lease runs out.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.call(Method::GET, None).await?;
            if lease["spec"]["holderIdentity"] == self.identity {
                lease["spec"]["holderIdentity"] = "".into();
                self.call(Method::PUT, Some(&lease)).await?;
            }
            Ok::<_, Error>(())
        };
        let _ = timeout(Duration::from_secs(2), release).await;
    }

    /// Takes or renews the lease, unless another holds it.
    pub async fn claim(&mut self) -> Result<bool, Error> {
        let (method, mut lease) = match self.call(Method::GET, None).await {
            Ok(lease) => (Method::PUT, lease),
            Err(Error::NotFound) => {
                (Method::POST, json!({"metadata": {"name": self.name, "labels": self.labels}}))
            }
            Err(error) => return Err(error),
        };
        let version = &lease["metadata"]["resourceVersion"];
        self.seen.take_if(|(seen, _)| seen != version);
        let unchanged =
            self.seen.get_or_insert_with(|| (version.clone(), Instant::now())).1.elapsed();
        let spec = &mut lease["spec"];
        let now = format!("{:.6}", Timestamp::now());
        let holder = spec["holderIdentity"].as_str().unwrap_or_default();
        if holder != self.identity {
            let term = Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(0));
            if !holder.is_empty() && unchanged < term {
                return Ok(false);
            }
            spec["holderIdentity"] = self.identity.as_str().into();
            spec["acquireTime"] = now.as_str().into();
            spec["leaseTransitions"] =
                spec["leaseTransitions"].as_u64().map_or(0, |n| n + 1).into();
        }
        spec["renewTime"] = now.into();
        spec["leaseDurationSeconds"] = self.duration.as_secs().into();
        if !self.annotations.is_empty() {
            lease["metadata"]["annotations"] = json!(self.annotations);
        }
        if let Some(owner) = &self.owner {
            lease["metadata"]["ownerReferences"] = json!([owner]);
        }
        self.call(method, Some(&lease)).await.map(|_| true)
    }

    /// `None` unless we run as a service account of the lease's namespace.
    async fn own_account(&self) -> Option<Value> {
        let path = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
        let review: Value =
            request(&self.client, Method::POST, path, "application/json", Some(&json!({})))
                .await
                .ok()?;
        let user = &review["status"]["userInfo"];
        let prefix = format!("system:serviceaccount:{}:", self.namespace);
        let (name, uid) =
            (user["username"].as_str()?.strip_prefix(&prefix)?, user["uid"].as_str()?);
        Some(json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": uid}))
    }

    async fn call(&self, method: Method, body: Option<&Value>) -> Result<Value, Error> {
        let leases = path(&self.namespace);
        let path = if method == Method::POST { leases } else { format!("{leases}/{}", self.name) };
        request(&self.client, method, &path, "application/json", body).await
    }
}

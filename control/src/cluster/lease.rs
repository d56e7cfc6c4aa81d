//! A Lease, by which controllers elect their leader and a cluster shows the broker that it lives.
//!
//! Addresses are handed out from the leader's memory, so a leader that cannot renew must stop
//! before another starts. The lease crates do not step down while the API server is out of
//! reach, and compare the clocks of different machines; this measures on its own clock only.

use std::time::Duration;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::api::{self, Error, post_params};
use crate::model::{Labels, Name, lease_term};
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

pub struct Lease {
    client: kube::Client,
    name: Name,
    labels: Labels,
    /// Written at each renewal.
    pub annotations: Labels,
    /// Where to go if `namespace` does not exist.
    fallback: Option<&'static str>,
    identity: String,
    duration: Duration,
    /// The version last seen, and since when.
    seen: Option<(Option<String>, Instant)>,
    /// The reference by which Kubernetes deletes the lease along with our service account.
    owner: Option<OwnerReference>,
}

impl Lease {
    pub fn new(
        client: kube::Client,
        name: Name,
        labels: Labels,
        identity: String,
        duration: Duration,
    ) -> Self {
        let (annotations, fallback, seen, owner) = Default::default();
        Self { client, name, labels, annotations, fallback, identity, duration, seen, owner }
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
        &self.name.namespace
    }

    /// Waits until we lead, and gives the time from which the lease counts.
    pub async fn acquire(&mut self) -> Instant {
        info!("waiting for the lease {}", self.name);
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
                    info!("there is no namespace {}; using {fallback}", self.name.namespace);
                    self.name.namespace = fallback.into();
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
            let leases = self.leases();
            let mut lease = api::read(leases.get(&self.name.name)).await?;
            let holder = &mut lease.spec.get_or_insert_default().holder_identity;
            if holder.as_ref() == Some(&self.identity) {
                *holder = Some(String::new());
                api::write(leases.replace(&self.name.name, &post_params(), &lease)).await?;
            }
            Ok::<_, Error>(())
        };
        let _ = timeout(Duration::from_secs(2), release).await;
    }

    /// Takes or renews the lease, unless another holds it.
    pub async fn claim(&mut self) -> Result<bool, Error> {
        let leases = self.leases();
        let mut lease =
            api::found(api::read(leases.get(&self.name.name)).await)?.unwrap_or_else(|| {
                let metadata =
                    ObjectMeta { labels: Some(self.labels.clone()), ..self.name.metadata() };
                coordination::Lease { metadata, spec: None }
            });
        let version = lease.metadata.resource_version.clone();
        self.seen.take_if(|(seen, _)| *seen != version);
        let unchanged =
            self.seen.get_or_insert_with(|| (version.clone(), Instant::now())).1.elapsed();
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        let holder = spec.holder_identity.as_deref().unwrap_or_default();
        if holder != self.identity {
            if !holder.is_empty() && unchanged < lease_term(spec).unwrap_or_default() {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = self.duration.as_secs().try_into().ok();
        if !self.annotations.is_empty() {
            lease.metadata.annotations = Some(self.annotations.clone());
        }
        if let Some(owner) = &self.owner {
            lease.metadata.owner_references = Some(vec![owner.clone()]);
        }
        match version {
            Some(_) => api::write(leases.replace(&self.name.name, &post_params(), &lease)).await?,
            None => api::write(leases.create(&post_params(), &lease)).await?,
        };
        Ok(true)
    }

    /// `None` unless we run as a service account of the lease's namespace.
    async fn own_account(&self) -> Option<OwnerReference> {
        let reviews = Api::<SelfSubjectReview>::all(self.client.clone());
        let review = api::write(reviews.create(&post_params(), &Default::default())).await.ok()?;
        let user = review.status?.user_info?;
        let prefix = format!("system:serviceaccount:{}:", self.name.namespace);
        Some(OwnerReference {
            api_version: "v1".into(),
            kind: "ServiceAccount".into(),
            name: user.username?.strip_prefix(&prefix)?.into(),
            uid: user.uid?,
            ..OwnerReference::default()
        })
    }

    fn leases(&self) -> Api<coordination::Lease> {
        api::within(&self.client, &self.name.namespace)
    }
}

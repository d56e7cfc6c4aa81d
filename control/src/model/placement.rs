//! What a Service asks about where its traffic goes, in our annotations and in Kubernetes' fields.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::ServiceSpec;
use sidelane_api::config::{Locality, LocalityPolicy, UnknownClient};

use super::{Reason, Warning, keys};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    /// The annotations.
    pub policy: Option<LocalityPolicy>,
    pub key: Option<String>,
    pub rehome: bool,
    /// Whether `internalTrafficPolicy` and `externalTrafficPolicy` are `Local`.
    internal_local: bool,
    external_local: bool,
    /// The labels that `trafficDistribution` prefers, the nearest first.
    distribution: &'static [&'static str],
}

impl Placement {
    /// Reads Kubernetes' fields, once the annotations are in.
    pub fn read_fields(&mut self, spec: &ServiceSpec, warnings: &mut Vec<Warning>) {
        let mut tell = |cause: &str, remedy: &str| {
            warnings.push(Warning::new(Reason::NotHonoured, cause, remedy));
        };
        self.internal_local = spec.internal_traffic_policy.as_deref() == Some("Local");
        self.external_local = spec.external_traffic_policy.as_deref() == Some("Local");
        self.distribution = match spec.traffic_distribution.as_deref() {
            None => &[],
            Some("PreferClose" | "PreferSameZone") => &[keys::ZONE],
            Some("PreferSameNode") => &[keys::HOSTNAME, keys::ZONE],
            Some(other) => {
                let cause =
                    format!("spec.trafficDistribution: {other} is not known to this release");
                tell(&cause, "use PreferSameZone or PreferSameNode");
                &[]
            }
        };
        // An outsider can't be told from a pod that the agent has yet to hear of.
        if self.external_local && self.policy == Some(LocalityPolicy::Require) {
            self.external_local = false;
            tell(
                "spec.externalTrafficPolicy: Local has no effect, since sidelane.io/locality: \
                 require refuses every client that is not a known pod",
                "use internalTrafficPolicy: Local instead of the annotation, or remove the policy",
            );
        }
        if self.key.is_some() && self.policy.is_none() {
            let cause = "sidelane.io/topology-key has no effect without sidelane.io/locality";
            tell(cause, "set that to prefer or require");
        }
        if self.rehome && self.labels().next().is_none() {
            let cause = "sidelane.io/rehome has no effect, since no backend is preferred";
            tell(cause, "set sidelane.io/locality or spec.trafficDistribution");
        }
    }

    fn own_key(&self) -> &str {
        self.key.as_deref().unwrap_or(keys::HOSTNAME)
    }

    /// The labels of nodes that the rules may ask for.
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        let hostname = (self.internal_local || self.external_local).then_some(keys::HOSTNAME);
        let own = self.policy.map(|_| self.own_key());
        hostname.into_iter().chain(own).chain(self.distribution.iter().copied())
    }

    /// The dataplane's rules. As in Kubernetes, a policy of `Local` comes before any preference.
    pub fn rules(&self, vips: &[IpAddr], cluster_ips: &[IpAddr]) -> Vec<Locality> {
        let rule = |policy, key: &str| Locality {
            policy,
            key: key.into(),
            rehome: self.rehome,
            ..Locality::default()
        };
        let local = |some: Vec<IpAddr>| {
            let vips = if some == vips { Vec::new() } else { some.clone() };
            let rule = Locality { vips, ..rule(LocalityPolicy::Require, keys::HOSTNAME) };
            (!some.is_empty()).then_some(rule)
        };
        let (internal, external) = vips.iter().partition(|vip| cluster_ips.contains(vip));
        let for_outsiders =
            |rule| Locality { unknown: UnknownClient::Here, external: true, ..rule };
        let mut rules = Vec::new();
        rules.extend(local(internal).filter(|_| self.internal_local));
        rules.extend(local(external).filter(|_| self.external_local).map(for_outsiders));
        rules.extend(self.policy.map(|policy| rule(policy, self.own_key())));
        rules.extend(self.distribution.iter().map(|key| rule(LocalityPolicy::Prefer, key)));
        rules
    }
}

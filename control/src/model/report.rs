//! What an agent says of its balancer, as JSON in an annotation of a Lease of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use ipnet::IpNet;
use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use super::{keys, lease_term};

/// How long a report counts unless it is renewed.
pub const TERM: Duration = Duration::from_secs(20);

/// Other releases read it, so fields may only be added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// Whether its flows can outlive it.
    pub shares_flows: bool,
    /// By the ServiceNetwork's name.
    pub networks: BTreeMap<String, NetworkReport>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkReport {
    pub serving: bool,
    pub addresses: Vec<IpNet>,
    /// What in the network's settings does not fit this balancer.
    pub misfit: Option<String>,
    /// What keeps it from forwarding just now, as while it starts.
    pub outage: Option<String>,
    pub refusals: Vec<Refusal>,
}

/// Services that one balancer does not serve in full, for one cause.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Refusal {
    pub message: String,
    /// Whether nothing of them is served.
    pub whole: bool,
    /// As `namespace/name`.
    pub services: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Balancer {
    pub name: String,
    /// The Lease's, which changes at each renewal.
    pub version: String,
    pub term: Duration,
    pub report: Report,
}

impl Balancer {
    pub fn serves(&self, networks: [&str; 2]) -> bool {
        networks.iter().all(|&name| self.report.networks.get(name).is_some_and(|it| it.serving))
    }
}

impl From<Lease> for Balancer {
    fn from(Lease { metadata, spec }: Lease) -> Self {
        let spec = spec.unwrap_or_default();
        let text = metadata.annotations.as_ref().and_then(|all| all.get(keys::REPORT));
        Self {
            term: lease_term(&spec).unwrap_or(TERM),
            name: spec.holder_identity.unwrap_or_default(),
            report: text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
        }
    }
}

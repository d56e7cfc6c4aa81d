//! The few fields that we read of pods, nodes, namespaces, attachments and ServiceNetworks.
//!
//! Whole pods would take several times as long to parse, and every pod of the cluster passes here.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, Time};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

macro_rules! resource {
    ($type:ident, $group:literal, $version:literal, $plural:literal) => {
        impl kube::Resource for $type {
            type DynamicType = ();
            type Scope = kube::core::DynamicResourceScope;

            fn kind(_: &()) -> std::borrow::Cow<'_, str> {
                stringify!($type).into()
            }
            fn group(_: &()) -> std::borrow::Cow<'_, str> {
                $group.into()
            }
            fn version(_: &()) -> std::borrow::Cow<'_, str> {
                $version.into()
            }
            fn plural(_: &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }
            fn meta(&self) -> &ObjectMeta {
                &self.metadata
            }
            fn meta_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use resource;

resource!(Pod, "", "v1", "pods");
resource!(Node, "", "v1", "nodes");
resource!(Namespace, "", "v1", "namespaces");
resource!(AttachmentDefinition, "k8s.cni.cncf.io", "v1", "network-attachment-definitions");
resource!(ServiceNetwork, "sidelane.io", "v1alpha1", "servicenetworks");

/// Skips `managedFields`, the larger part of most objects.
fn lean<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Lean {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        generation: Option<i64>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }
    let lean = Lean::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: lean.name,
        namespace: lean.namespace,
        uid: lean.uid,
        resource_version: lean.resource_version,
        generation: lean.generation,
        creation_timestamp: lean.creation_timestamp,
        deletion_timestamp: lean.deletion_timestamp,
        labels: lean.labels,
        annotations: lean.annotations,
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Deserialize)]
pub struct Node {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Namespace {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
}

#[derive(Clone, Debug, Deserialize)]
pub struct AttachmentDefinition {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Pod {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: PodSpec,
    #[serde(default)]
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub service_account_name: Option<String>,
    pub hostname: Option<String>,
    pub subdomain: Option<String>,
    pub host_network: bool,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub readiness_gates: Vec<ReadinessGate>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub ports: Vec<ContainerPort>,
    pub restart_policy: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: Option<String>,
    pub container_port: u16,
    pub protocol: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadinessGate {
    pub condition_type: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<PodIp>,
    pub conditions: Vec<PodCondition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodIp {
    pub ip: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodCondition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct ServiceNetwork {
    #[serde(deserialize_with = "lean")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: ServiceNetworkSpec,
    #[serde(default)]
    pub status: Value,
}

/// Addresses stay text here: one that does not parse must not fail the list of all networks.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceNetworkSpec {
    pub attachments: Vec<String>,
    pub vip_pools: Vec<String>,
    pub restricted_pools: Vec<RestrictedPool>,
    pub pod_subnets: Vec<String>,
    pub namespaces: Option<Vec<String>>,
    pub namespace_selector: Option<LabelSelector>,
    pub nat_pools: Vec<String>,
    pub backend_networks: Vec<String>,
    pub gateway_addresses: Vec<String>,
    pub quota: Quota,
    pub routes: Vec<Route>,
    pub announce: Option<String>,
    pub bgp: Option<Bgp>,
    pub vlan: Option<u16>,
    pub mtu: Option<u16>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RestrictedPool {
    pub addresses: Vec<String>,
    pub namespaces: Option<Vec<String>>,
    pub on_request: bool,
}

/// What each namespace may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Quota {
    pub vips: Option<usize>,
    pub connections: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Route {
    pub to: String,
    pub via: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Bgp {
    #[serde(rename = "localASN")]
    pub local_asn: u32,
    pub peers: Vec<BgpPeer>,
    pub hold_time_seconds: Option<u64>,
    pub bfd_interval_milliseconds: Option<u64>,
    pub graceful_restart: Option<bool>,
    pub restart_time_seconds: Option<u64>,
    pub communities: Vec<String>,
    pub med: Option<u32>,
    pub prepend: Option<u8>,
    pub learn_routes: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BgpPeer {
    pub address: String,
    pub asn: u32,
    pub bfd: bool,
    pub password_secret: Option<String>,
}

//! What we keep of each object that bears on exports and imports.

use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta};
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tracing::warn;

use super::export_info::{self, ExportInfo, Port};
use crate::model::condition::Condition;
use crate::model::objects::resource;
use crate::model::service::{Selection, Service};
use crate::model::slice::{Origin, Slice};
use crate::model::write::seconds;
use crate::model::{Labels, keys, label, lease_term};

pub const API_VERSION: &str = "multicluster.x-k8s.io/v1alpha1";

resource!(ServiceExport, "multicluster.x-k8s.io", "v1alpha1", "serviceexports");
resource!(ServiceImport, "multicluster.x-k8s.io", "v1alpha1", "serviceimports");

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ServiceExport {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: ExportSpec,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExportSpec {
    pub exported_labels: Labels,
    pub exported_annotations: Labels,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ServiceImport {
    pub metadata: ObjectMeta,
    /// Absent in one that a user made, to hold its annotations until there is an export.
    pub spec: Option<IgnoredAny>,
    #[serde(default)]
    pub status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Status {
    pub conditions: Vec<KnownCondition>,
}

impl Status {
    /// A condition as it is written over this status. While it holds as before, its time stays.
    pub fn updated(&self, new: &Condition, metadata: &ObjectMeta, now: Timestamp) -> Value {
        let status = new.status();
        let same = self.conditions.iter().find(|it| it.r#type == new.kind && it.status == status);
        let since = same.and_then(|it| it.last_transition_time.clone());
        json!({
            "type": new.kind, "status": status, "reason": new.reason, "message": new.message,
            "lastTransitionTime": since.unwrap_or_else(|| seconds(now)),
            "observedGeneration": metadata.generation.unwrap_or_default(),
        })
    }
}

/// Early definitions of the API require no other field, and other controllers may write them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KnownCondition {
    pub r#type: String,
    pub status: String,
    pub last_transition_time: Option<String>,
}

#[derive(PartialEq)]
pub struct Namespace {
    pub uid: String,
    pub deleted: bool,
}

impl From<core::Namespace> for Namespace {
    fn from(core::Namespace { metadata, .. }: core::Namespace) -> Self {
        Self {
            uid: metadata.uid.unwrap_or_default(),
            deleted: metadata.deletion_timestamp.is_some(),
        }
    }
}

/// A Service that may be exported, or that stands for an import.
#[derive(PartialEq)]
pub struct LocalService {
    pub version: String,
    /// The import that we made it for.
    pub import: Option<String>,
    pub external_name: bool,
    /// What an export of it would say.
    pub info: ExportInfo,
    /// Whose slices hold its endpoints.
    pub origins: &'static [Origin],
    pub dual_stack: bool,
    pub vips: Vec<IpAddr>,
    pub validity: Option<meta::Condition>,
}

impl From<core::Service> for LocalService {
    fn from(object: core::Service) -> Self {
        let import = label(&object.metadata, keys::IMPORT).map(str::to_owned);
        let spec = object.spec.clone().unwrap_or_default();
        let service = Service::from(object);
        let mut ports: Vec<_> = spec.ports.into_iter().flatten().map(port).collect();
        ports.sort();
        let properties = [
            ("sessionAffinity", json!(spec.session_affinity)),
            ("sessionAffinityConfig", json!(spec.session_affinity_config)),
            ("internalTrafficPolicy", json!(spec.internal_traffic_policy)),
            ("trafficDistribution", json!(spec.traffic_distribution)),
        ];
        let properties = properties.into_iter().filter(|(_, value)| !value.is_null());
        Self {
            import,
            external_name: spec.type_.as_deref() == Some("ExternalName"),
            info: ExportInfo {
                version: export_info::VERSION,
                headless: spec.cluster_ip.as_deref() == Some("None"),
                ports,
                properties: properties.map(|(key, value)| (key.into(), value)).collect(),
                ..ExportInfo::default()
            },
            // On a secondary network, the primary addresses that Kubernetes adds are not its own.
            origins: match service.spec.as_ref().map(|spec| &spec.selection) {
                None => &[Origin::Selected, Origin::SelectedMirror, Origin::HandWritten],
                Some(Selection::HandWritten) => &[Origin::HandWritten],
                Some(_) => &[Origin::Ours],
            },
            dual_stack: spec.ip_family_policy.is_some_and(|policy| policy != "SingleStack"),
            vips: service.ingress_addresses().collect(),
            validity: service.condition(keys::VALID).cloned(),
            version: service.version,
        }
    }
}

fn port(port: core::ServicePort) -> Port {
    Port {
        name: port.name.unwrap_or_default(),
        protocol: port.protocol.unwrap_or("TCP".into()),
        port: port.port,
        app_protocol: port.app_protocol,
    }
}

/// A slice, with the `ExportInfo` that it carries if it is an exported or imported one.
#[derive(PartialEq)]
pub struct ClustersetSlice {
    pub slice: Slice,
    pub info: Option<ExportInfo>,
}

impl From<EndpointSlice> for ClustersetSlice {
    fn from(object: EndpointSlice) -> Self {
        let slice = Slice::from(object);
        let text =
            slice.object.metadata.annotations.as_ref().and_then(|all| all.get(keys::EXPORT_INFO));
        let info = text.and_then(|text| ExportInfo::parse(text));
        if info.is_none() && slice.origin == Origin::Exported {
            warn!(
                "the broker's slice {} is left out, since its {} cannot be read; \
                 run the same release in all clusters",
                slice.name(),
                keys::EXPORT_INFO
            );
        }
        Self { slice, info }
    }
}

/// A cluster's lease in the broker.
#[derive(Clone, Default, PartialEq)]
pub struct Lease {
    pub cluster: String,
    /// By that cluster's clock.
    pub renewed: Timestamp,
    pub term: Option<Duration>,
    /// The [`super::inventory`] of the slices that it means to have in the broker.
    pub inventory: Option<String>,
}

impl From<coordination::Lease> for Lease {
    fn from(coordination::Lease { metadata, spec }: coordination::Lease) -> Self {
        let spec = spec.unwrap_or_default();
        Self {
            cluster: label(&metadata, keys::SOURCE_CLUSTER).unwrap_or_default().into(),
            term: lease_term(&spec),
            renewed: spec.renew_time.map(|time| time.0).unwrap_or_default(),
            inventory: metadata.annotations.and_then(|mut all| all.remove(keys::INVENTORY)),
        }
    }
}

//! Which clusters export a name, and with which endpoints.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::export_info::ExportInfo;
use super::objects::ClustersetSlice;
use super::peers::Liveness;
use super::view::View;
use crate::model::slice::Origin;
use crate::model::{IpFamily, Labels, Name, digest, keys, label};

/// One cluster's export.
pub struct Source<'a> {
    pub cluster: &'a str,
    pub info: ExportInfo,
    pub manager: &'a str,
    /// A dropped cluster has no endpoints here, but it keeps the import and its VIP in being.
    pub dropped: bool,
    pub slices: Vec<ExportedSlice<'a>>,
}

/// One of the exported Service's slices. Each is copied as it is, so a change is a small write.
pub struct ExportedSlice<'a> {
    /// Ends the name of each of its copies.
    pub id: String,
    /// `None` carries the `ExportInfo` of a Service that has no slices.
    pub slice: Option<&'a EndpointSlice>,
}

/// The slices of another cluster's export.
#[derive(Default)]
struct Copies<'a> {
    /// In the broker.
    published: Vec<&'a ClustersetSlice>,
    /// In this cluster. They stand in while the broker may have lost its own.
    imported: Vec<&'a ClustersetSlice>,
}

/// Why a ServiceExport is not valid: a reason and a message.
pub type Invalid = (&'static str, String);

/// All exports of a name, the oldest first.
pub fn of<'a>(view: &'a View, name: &Name) -> Vec<Source<'a>> {
    let mut copies = BTreeMap::<&str, Copies>::new();
    let remote_cluster = |copy: &'a ClustersetSlice| {
        let cluster = copy.slice.label(keys::SOURCE_CLUSTER).unwrap_or_default();
        (cluster != view.cluster && copy.info.is_some()).then_some(cluster)
    };
    for copy in view.published.about(name) {
        if let Some(cluster) = remote_cluster(copy) {
            copies.entry(cluster).or_default().published.push(copy);
        }
    }
    for copy in view.slices.about(name).filter(|it| it.slice.origin == Origin::Imported) {
        if let Some(cluster) = remote_cluster(copy) {
            copies.entry(cluster).or_default().imported.push(copy);
        }
    }
    let remote = copies.into_iter().filter_map(|(cluster, Copies { published, imported })| {
        let liveness = view.peers.liveness(cluster);
        let dropped =
            liveness == Liveness::Dead || liveness == Liveness::Unproven && imported.is_empty();
        // A cluster publishes its slices again one by one, so each is judged by itself.
        let ids: BTreeSet<_> = published.iter().map(|copy| slice_id(copy)).collect();
        let stands_in = |copy: &&ClustersetSlice| {
            let id = slice_id(copy);
            !dropped && !ids.contains(&id) && !view.trusts_absence(cluster, &id)
        };
        let copies: Vec<_> =
            published.iter().copied().chain(imported.into_iter().filter(stands_in)).collect();
        let first = copies.first()?;
        let exported = |copy: &&'a ClustersetSlice| ExportedSlice {
            id: slice_id(copy),
            slice: Some(&copy.slice.object),
        };
        Some(Source {
            cluster,
            info: first.info.clone()?,
            manager: first.slice.label(keys::MANAGED_BY).unwrap_or(keys::OUR_MANAGER),
            dropped,
            slices: copies.iter().filter(|_| !dropped).map(exported).collect(),
        })
    });
    // Our own endpoints do not pass through the broker, so they stay fresh while it is down.
    let mut sources: Vec<_> = remote.chain(own(view, name).and_then(Result::ok)).collect();
    sources.sort_by_key(|source| (source.info.created, source.cluster));
    sources
}

/// This cluster's export, if it has a ServiceExport of that name.
pub fn own<'a>(view: &'a View, name: &Name) -> Option<Result<Source<'a>, Invalid>> {
    let export = view.exports.get(name).filter(|it| it.metadata.deletion_timestamp.is_none())?;
    let invalid = |reason, message: &str| Some(Err((reason, message.into())));
    let Some(service) = view.services.get(name) else {
        return invalid("NoService", &format!("there is no Service {name}; create it"));
    };
    if service.external_name {
        let message = "type ExternalName has no endpoints; create that Service in each cluster";
        return invalid("InvalidServiceType", message);
    }
    if let Some(import) = &service.import {
        let message = format!("the Service stands for an import; export {import} instead");
        return invalid("InvalidServiceType", &message);
    }
    let manager = label(&export.metadata, keys::MANAGED_BY).filter(|name| !name.is_empty());
    let manager = manager.unwrap_or(keys::OUR_MANAGER);
    // Kubernetes would delete slices under these names as strays of its own.
    if [keys::SLICE_CONTROLLER, keys::MIRRORING_CONTROLLER].contains(&manager) {
        let key = keys::MANAGED_BY;
        let message =
            format!("{manager} would take over the slices; give {key} a value of your own");
        return invalid("InvalidManager", &message);
    }
    let id = |slice: &str, family: &str| {
        format!("{:016x}", digest(&[&view.cluster, &name.namespace, &name.name, slice, family]))
    };
    let slices = view.slices.about(name).map(|it| &it.slice);
    let mut slices: Vec<_> = slices
        .filter(|it| service.origins.contains(&it.origin) && it.object.address_type != "FQDN")
        .map(|it| ExportedSlice {
            id: id(&it.name().name, &it.object.address_type),
            slice: Some(&it.object),
        })
        .collect();
    if slices.is_empty() {
        slices.push(ExportedSlice { id: id("", ""), slice: None });
    }
    let info = ExportInfo {
        created: export.metadata.creation_timestamp.as_ref().map(|it| it.0).unwrap_or_default(),
        labels: export.spec.exported_labels.clone(),
        annotations: export.spec.exported_annotations.clone(),
        ..service.info.clone()
    };
    Some(Ok(Source { cluster: &view.cluster, info, manager, dropped: false, slices }))
}

pub fn slice_id(copy: &ClustersetSlice) -> String {
    copy.slice.name().name.rsplit('-').next().unwrap_or_default().into()
}

impl Source<'_> {
    /// A copy of one slice, with the labels that it has wherever it is.
    pub fn copy(
        &self,
        exported: &ExportedSlice,
        service: &Name,
        namespace: &str,
        stem: &str,
    ) -> EndpointSlice {
        let labels = [
            (keys::EXPORTED_NAME, &*service.name),
            (keys::SOURCE_CLUSTER, self.cluster),
            (keys::MANAGED_BY, self.manager),
            (keys::OWNER, &*service.name),
        ];
        // Hints steer one cluster's kube-proxy, and mean nothing in another.
        let unhinted = |endpoint: &Endpoint| Endpoint { hints: None, ..endpoint.clone() };
        EndpointSlice {
            metadata: ObjectMeta {
                name: Some(format!("{stem}-{}-{}", self.cluster, exported.id)),
                namespace: Some(namespace.into()),
                labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
                annotations: Some(Labels::from([(keys::EXPORT_INFO.into(), self.info.to_json())])),
                ..ObjectMeta::default()
            },
            address_type: exported.slice.map_or("IPv4", |slice| &slice.address_type).into(),
            ports: exported.slice.and_then(|slice| slice.ports.clone()),
            endpoints: exported.slice.iter().flat_map(|it| &it.endpoints).map(unhinted).collect(),
        }
    }

    /// The address families in which it has endpoints.
    pub fn families(&self) -> Vec<IpFamily> {
        let slices = || self.slices.iter().filter_map(|exported| exported.slice);
        let has = |family: &IpFamily| {
            slices().any(|it| it.address_type.parse() == Ok(*family) && !it.endpoints.is_empty())
        };
        IpFamily::BOTH.into_iter().filter(has).collect()
    }
}

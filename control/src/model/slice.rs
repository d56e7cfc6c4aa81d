//! An EndpointSlice, and a node or a namespace.

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use super::objects;
use super::write::Write;
use super::{Labels, Name, import, keys};

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub service: Option<Name>,
    pub origin: Origin,
    pub object: EndpointSlice,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Ours,
    /// A member put it in the broker, which may be this cluster.
    Exported,
    /// Our copy of one cluster's export. It counts for the Service that has the import's VIP.
    Imported,
    /// Kubernetes made it from `spec.selector`, so it holds primary addresses.
    Selected,
    /// It mirrors an Endpoints object that Kubernetes made from a `spec.selector` since removed.
    SelectedMirror,
    /// Somebody wrote it, or the Endpoints object that it mirrors.
    HandWritten,
}

impl Slice {
    pub fn name(&self) -> Name {
        Name::of(&self.object.metadata)
    }

    pub fn version(&self) -> &str {
        self.object.metadata.resource_version.as_deref().unwrap_or_default()
    }

    /// It holds only for this version.
    pub fn deletion(&self) -> Write {
        Write::DeleteSlice { name: self.name(), version: self.version().into() }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        super::label(&self.object.metadata, key)
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.object.endpoints
    }
}

impl From<EndpointSlice> for Slice {
    fn from(mut object: EndpointSlice) -> Self {
        object.metadata.managed_fields = None;
        let label = |key| super::label(&object.metadata, key);
        // Kubernetes' endpoints name their pods by UID, which people never do. Its label outlasts
        // an edit by hand, so that decides only where there are no endpoints.
        let endpoints = &object.endpoints;
        let has_uid = |each: &Endpoint| each.target_ref.as_ref().is_some_and(|it| it.uid.is_some());
        let labelled = label("endpoints.kubernetes.io/managed-by") == Some("endpoint-controller");
        let selected = endpoints.iter().all(has_uid) && (labelled || !endpoints.is_empty());
        let is_copy = label(keys::OWNER).and(label(keys::SOURCE_CLUSTER)).is_some();
        let origin = match label(keys::MANAGED_BY) {
            _ if is_copy && label(keys::SOURCE_NAMESPACE).is_some() => Origin::Exported,
            _ if is_copy => Origin::Imported,
            _ if label(keys::OWNER).is_some() => Origin::Ours,
            Some(keys::OUR_MANAGER) => Origin::Ours,
            Some(keys::SLICE_CONTROLLER) => Origin::Selected,
            Some(keys::MIRRORING_CONTROLLER) if selected => Origin::SelectedMirror,
            _ => Origin::HandWritten,
        };
        let namespace = object.metadata.namespace.as_deref().unwrap_or_default();
        let service = label(keys::OWNER).or(label(keys::SERVICE_NAME));
        let service =
            service.map(|name| Name::new(namespace, name)).and_then(|name| match origin {
                Origin::Exported => None,
                Origin::Imported => Some(import::vip_service(&name)),
                _ => Some(name),
            });
        Self { service, origin, object }
    }
}

/// Its labels are all that we keep of a node or a namespace.
impl From<objects::Node> for Labels {
    fn from(object: objects::Node) -> Self {
        object.metadata.labels.unwrap_or_default()
    }
}

impl From<objects::Namespace> for Labels {
    fn from(object: objects::Namespace) -> Self {
        object.metadata.labels.unwrap_or_default()
    }
}

//! Carries out a [`Write`].

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Endpoints, Event, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::{PartialObjectMeta, Patch};
use serde_json::json;

use super::api::{Error, delete, patch_params, patch_status, post_params, within, write};
use crate::model::write::Write;
use crate::model::{Name, objects};

impl Write {
    pub async fn send(&self, client: &kube::Client) -> Result<(), Error> {
        let (posting, patching) = (&post_params(), &patch_params());
        match self {
            Self::Slice(slice) => {
                let Name { namespace, name } = Name::of(&slice.metadata);
                let slices = within::<EndpointSlice>(client, &namespace);
                match slice.metadata.resource_version {
                    Some(_) => write(slices.replace(&name, posting, slice)).await.map(drop),
                    None => write(slices.create(posting, slice)).await.map(drop),
                }
            }
            Self::DeleteSlice { name, version } => {
                delete::<EndpointSlice>(client, name, Some(version)).await
            }
            Self::DeleteEndpoints(name) => {
                delete::<PartialObjectMeta<Endpoints>>(client, name, None).await
            }
            Self::DeleteEvent(name) => delete::<Event>(client, name, None).await,
            Self::DeleteLease { name, version } => {
                delete::<Lease>(client, name, Some(version)).await
            }
            Self::NetworkStatus(name, status) => {
                let steps = json!([{"op": "add", "path": "/status", "value": status}]);
                let patch =
                    Patch::<()>::Json(serde_json::from_value(steps).expect("it is a patch"));
                let networks = Api::<objects::ServiceNetwork>::all(client.clone());
                write(networks.patch_status(name, patching, &patch)).await.map(drop)
            }
            Self::ServiceStatus { name, version, status } => {
                let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
                patch_status::<Service>(client, name, &Patch::Merge(patch)).await
            }
            Self::PodCondition { name, uid, condition } => {
                let patch =
                    json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}});
                patch_status::<objects::Pod>(client, name, &Patch::Strategic(patch)).await
            }
            Self::Event(event) => {
                let events = within::<Event>(client, &Name::of(&event.metadata).namespace);
                match write(events.create(posting, event)).await {
                    // It has been told already.
                    Err(Error::Conflict) => Ok(()),
                    written => written.map(drop),
                }
            }
        }
    }
}

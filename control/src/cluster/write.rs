//! Carries out writes.

use std::time::Duration;

use http::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};

use crate::metrics::METRICS;
use crate::model::Name;
use crate::model::write::Write;

const PATIENCE: Duration = Duration::from_secs(15);
const JSON: &str = "application/json";
pub const MERGE: &str = "application/merge-patch+json";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The object is no longer what the write was based on.
    #[error("the object has changed meanwhile")]
    Conflict,
    #[error("the object or its namespace does not exist")]
    NotFound,
    #[error("{0}")]
    Other(String),
}

impl Write {
    pub async fn send(&self, client: &kube::Client) -> Result<(), Error> {
        const SLICES: &str = "/apis/discovery.k8s.io/v1";
        let path = |api: &str, plural: &str, name: &Name| {
            format!("{api}/namespaces/{}/{plural}/{}", name.namespace, name.name)
        };
        let (method, path, content, body) = match self {
            Self::Slice(slice) => {
                let name = Name::of(&slice.metadata);
                if slice.metadata.resource_version.is_some() {
                    (Method::PUT, path(SLICES, "endpointslices", &name), JSON, json!(slice))
                } else {
                    let path = format!("{SLICES}/namespaces/{}/endpointslices", name.namespace);
                    (Method::POST, path, JSON, json!(slice))
                }
            }
            Self::DeleteSlice { name, version } => {
                return delete(client, &path(SLICES, "endpointslices", name), Some(version)).await;
            }
            Self::DeleteEndpoints(name) => {
                return delete(client, &path("/api/v1", "endpoints", name), None).await;
            }
            Self::DeleteEvent(name) => {
                return delete(client, &path("/api/v1", "events", name), None).await;
            }
            Self::DeleteLease { name, version } => {
                let path = path("/apis/coordination.k8s.io/v1", "leases", name);
                return delete(client, &path, Some(version)).await;
            }
            Self::NetworkStatus(name, status) => (
                Method::PATCH,
                format!("/apis/sidelane.io/v1alpha1/servicenetworks/{name}/status"),
                "application/json-patch+json",
                json!([{"op": "add", "path": "/status", "value": status}]),
            ),
            Self::ServiceStatus { name, version, status } => (
                Method::PATCH,
                path("/api/v1", "services", name) + "/status",
                MERGE,
                json!({"metadata": {"resourceVersion": version}, "status": status}),
            ),
            Self::PodCondition { name, uid, condition } => (
                Method::PATCH,
                path("/api/v1", "pods", name) + "/status",
                "application/strategic-merge-patch+json",
                json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}}),
            ),
            Self::Event(event) => {
                let namespace = event["metadata"]["namespace"].as_str().unwrap_or_default();
                let path = format!("/api/v1/namespaces/{namespace}/events");
                (Method::POST, path, JSON, event.clone())
            }
        };
        match request::<IgnoredAny>(client, method, &path, content, Some(&body)).await {
            // It has been told already.
            Err(Error::Conflict) if matches!(self, Self::Event(_)) => Ok(()),
            written => written.map(drop),
        }
    }
}

/// Deletes an object, or only this version of it. One that is gone already is no failure.
pub async fn delete(client: &kube::Client, path: &str, version: Option<&str>) -> Result<(), Error> {
    let options = version.map_or(json!({}), |it| json!({"preconditions": {"resourceVersion": it}}));
    match request::<IgnoredAny>(client, Method::DELETE, path, JSON, Some(&options)).await {
        Err(Error::NotFound) => Ok(()),
        deleted => deleted.map(drop),
    }
}

pub async fn request<Answer: DeserializeOwned>(
    client: &kube::Client,
    method: Method,
    path: &str,
    content_type: &str,
    body: Option<&Value>,
) -> Result<Answer, Error> {
    let failed = |cause: &dyn std::fmt::Display| Error::Other(format!("{method} {path}: {cause}"));
    let request = http::Request::builder()
        .method(&method)
        .uri(format!("{path}{}fieldManager=sidelane", if path.contains('?') { '&' } else { '?' }))
        .header(http::header::CONTENT_TYPE, content_type)
        .body(body.map(|body| body.to_string().into_bytes()).unwrap_or_default())
        .map_err(|error| failed(&error))?;
    let outcome = match tokio::time::timeout(PATIENCE, client.request(request)).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(match status.code {
            404 => Error::NotFound,
            409 => Error::Conflict,
            _ => failed(&status.message),
        }),
        Ok(Err(error)) => Err(failed(&error)),
        Err(_) => Err(failed(&"the API server did not answer in time")),
    };
    if method != Method::GET {
        let result = match &outcome {
            Ok(_) => "done",
            Err(Error::Conflict | Error::NotFound) => "outdated",
            Err(Error::Other(_)) => "failed",
        };
        METRICS.writes(result).inc();
    }
    outcome
}

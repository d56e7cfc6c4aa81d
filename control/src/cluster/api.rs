//! What every request through [`kube::Api`] gets: a time limit, our field manager, errors that
//! callers can tell apart, and a count.

use std::fmt::Debug;
use std::time::Duration;

use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::NamespaceScope;
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::metrics::METRICS;
use crate::model::Name;

const PATIENCE: Duration = Duration::from_secs(15);
const FIELD_MANAGER: &str = "sidelane";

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

/// The objects of one kind in a namespace.
pub fn within<K>(client: &Client, namespace: &str) -> Api<K>
where
    K: Resource<DynamicType = (), Scope: NamespaceScope>,
{
    Api::all(client.clone()).constrain(namespace)
}

pub fn post_params() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() }
}

pub fn patch_params() -> PatchParams {
    PatchParams::apply(FIELD_MANAGER)
}

pub async fn read<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(PATIENCE, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(match status.code {
            404 => Error::NotFound,
            409 => Error::Conflict,
            _ => Error::Other(status.message),
        }),
        Ok(Err(error)) => Err(Error::Other(format!("a request to the API server failed: {error}"))),
        Err(_) => Err(Error::Other("the API server did not answer in time".into())),
    }
}

pub async fn write<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    let outcome = read(request).await;
    let result = match &outcome {
        Ok(_) => "done",
        Err(Error::Conflict | Error::NotFound) => "outdated",
        Err(Error::Other(_)) => "failed",
    };
    METRICS.writes(result).inc();
    outcome
}

/// `None` if there is no such object.
pub fn found<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(Error::NotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Deletes an object, or only this version of it. One that is gone already is no failure.
pub async fn delete<K>(client: &Client, name: &Name, version: Option<&str>) -> Result<(), Error>
where
    K: Resource<DynamicType = (), Scope: NamespaceScope> + Clone + Debug + DeserializeOwned,
{
    let only = |it: &str| Preconditions { resource_version: Some(it.into()), uid: None };
    let params = DeleteParams { preconditions: version.map(only), ..DeleteParams::default() };
    found(write(within::<K>(client, &name.namespace).delete(&name.name, &params)).await).map(drop)
}

pub async fn patch_status<K>(
    client: &Client,
    name: &Name,
    patch: &Patch<Value>,
) -> Result<(), Error>
where
    K: Resource<DynamicType = (), Scope: NamespaceScope> + Clone + Debug + DeserializeOwned,
{
    let objects = within::<K>(client, &name.namespace);
    write(objects.patch_status(&name.name, &patch_params(), patch)).await.map(drop)
}

//! What each route does. `docs/reference/socket.md` is the reference.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, patch, post, put};
use axum::{Json, Router, middleware};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sidelane_api::config::Service;
use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::{ConnectionRow, ServiceChanges};
use sidelane_api::validate::Problem;
use sidelane_api::{load, routes};
use sidelane_engine::Cursor;

use super::operator::{self, CheckedFilter, SentBy};
use super::refusal::Refusal;
use super::{capture, peers};
use crate::host::memory;
use crate::runtime::{ConfigManager, Dataplane};

pub type DataplaneState = State<Arc<Dataplane>>;
pub type RawBody = Result<Bytes, BytesRejection>;
pub type Answer = Result<Response, Refusal>;

pub fn router(dataplane: Arc<Dataplane>) -> Router {
    Router::new()
        .route(routes::STATUS, get(status))
        .route(routes::CONFIG, get(config).put(apply))
        .route(routes::PREVIEW, post(preview))
        .route(routes::SERVICES, get(services).patch(change))
        .route(routes::SERVICE, put(put_service).delete(delete_service))
        .route(routes::CLIENTS, patch(change_clients))
        .route(routes::PORTS, get(ports))
        .route(routes::BACKENDS, get(backends))
        .route(routes::NEIGHBORS, get(neighbors))
        .route(routes::OWNERS, get(owners))
        .route(routes::BGP, get(bgp))
        .route(routes::DROPS, get(drops))
        .route(routes::CONNECTIONS, get(connections).delete(operator::flush))
        .route(routes::PEERS, get(peers::list).put(peers::set))
        .route(routes::CAPTURE, post(capture::capture))
        .merge(operator::router())
        .route(routes::EXPLAIN, post(explain))
        .fallback(|method, uri| no_route(StatusCode::NOT_FOUND, method, uri))
        .method_not_allowed_fallback(|method, uri| {
            no_route(StatusCode::METHOD_NOT_ALLOWED, method, uri)
        })
        .layer(DefaultBodyLimit::disable())
        .layer(middleware::map_request_with_state(dataplane.clone(), operator::notice_agent))
        .with_state(dataplane)
}

async fn no_route(status: StatusCode, method: Method, uri: Uri) -> Refusal {
    Refusal::new(
        status,
        format!("{method} {} is not a route; see docs/reference/socket.md", uri.path()),
    )
}

/// Making a long listing, or waiting for the balancer, must not hold up the thread that takes signals.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the process")
}

pub async fn answer<T: Serialize>(
    State(dataplane): DataplaneState,
    work: impl FnOnce(&Dataplane) -> Result<T, Refusal> + Send + 'static,
) -> Answer {
    aside(move || Ok(Json(work(&dataplane)?).into_response())).await
}

/// Answers a change. Changes wait for each other, and nothing else waits for them.
async fn compile<T: Serialize>(
    State(dataplane): DataplaneState,
    work: impl FnOnce(&mut ConfigManager) -> Result<T, Refusal> + Send + 'static,
) -> Answer {
    dataplane.changes.run(|manager| Ok(Json(work(manager)?).into_response())).await
}

pub fn read<T: DeserializeOwned>(body: RawBody) -> Result<T, Refusal> {
    let body = body?;
    Ok(load::body_within(&body, memory::room().heap())?)
}

/// `?network=NAME`, checked to exist.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkFilter {
    network: Option<String>,
}

impl FromRequestParts<Arc<Dataplane>> for NetworkFilter {
    type Rejection = Refusal;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<Dataplane>,
    ) -> Result<Self, Refusal> {
        let Query(filter) = Query::<Self>::try_from_uri(&parts.uri)?;
        if filter.network.is_some() {
            let names = ConnectionFilter { network: filter.network.clone(), ..Default::default() };
            let dataplane = state.clone();
            aside(move || operator::check_names(&dataplane, &names)).await?;
        }
        Ok(filter)
    }
}

async fn list<T: Serialize + 'static>(
    shared: DataplaneState,
    filter: NetworkFilter,
    rows: fn(&Dataplane) -> Vec<T>,
    is_in: fn(&T, &str) -> bool,
) -> Answer {
    answer(shared, move |dataplane| {
        let mut rows = rows(dataplane);
        if let Some(network) = &filter.network {
            rows.retain(|row| is_in(row, network));
        }
        Ok(rows)
    })
    .await
}

async fn status(shared: DataplaneState) -> Answer {
    answer(shared, |dataplane| Ok(dataplane.status())).await
}

async fn config(shared: DataplaneState) -> Answer {
    answer(shared, |dataplane| Ok(dataplane.config())).await
}

async fn apply(shared: DataplaneState, SentBy(author): SentBy, body: RawBody) -> Answer {
    compile(shared, move |manager| Ok(manager.apply(read(body)?, author)?)).await
}

async fn preview(shared: DataplaneState, SentBy(author): SentBy, body: RawBody) -> Answer {
    compile(shared, move |manager| Ok(manager.preview(read(body)?, author)?)).await
}

async fn change(shared: DataplaneState, SentBy(author): SentBy, body: RawBody) -> Answer {
    compile(shared, move |manager| Ok(manager.change(read(body)?, author)?)).await
}

async fn change_clients(shared: DataplaneState, body: RawBody) -> Answer {
    compile(shared, |manager| Ok(manager.change_clients(read(body)?)?)).await
}

type Name = Result<Path<String>, axum::extract::rejection::PathRejection>;

async fn put_service(
    shared: DataplaneState,
    SentBy(author): SentBy,
    name: Name,
    body: RawBody,
) -> Answer {
    compile(shared, move |manager| {
        let (Path(name), service) = (name?, read::<Service>(body)?);
        if service.name != name {
            let cause = format!("the body names `{}` but the path names `{name}`", service.name);
            return Err(Refusal::invalid(vec![Problem::new("name", cause, "make them agree")]));
        }
        Ok(manager.change(ServiceChanges { put: vec![service], delete: Vec::new() }, author)?)
    })
    .await
}

async fn delete_service(shared: DataplaneState, SentBy(author): SentBy, name: Name) -> Answer {
    compile(shared, move |manager| {
        let Path(name) = name?;
        if manager.dataplane.running_config().service(&name).is_none() {
            return Err(Refusal::unknown("service", &name));
        }
        Ok(manager.change(ServiceChanges { put: Vec::new(), delete: vec![name] }, author)?)
    })
    .await
}

async fn ports(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, Dataplane::port_rows, |row, name| row.networks.iter().any(|n| n == name))
        .await
}

async fn services(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, |d| d.balancer.lock().services(), |row, name| row.network == name).await
}

async fn backends(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, |d| d.balancer.lock().backends(), |row, name| row.network == name).await
}

async fn neighbors(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, |d| d.balancer.lock().neighbors(), |row, name| row.network == name).await
}

async fn owners(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, |d| d.failover.owners(), |row, name| row.network == name).await
}

async fn bgp(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    list(shared, filter, |d| d.failover.bgp.rows(), |row, name| row.network == name).await
}

async fn drops(shared: DataplaneState, filter: NetworkFilter) -> Answer {
    let rows = |dataplane: &Dataplane| dataplane.balancer.lock().drops();
    list(shared, filter, rows, |row, name| row.network.as_deref() == Some(name)).await
}

async fn explain(shared: DataplaneState, body: RawBody) -> Answer {
    answer(shared, |dataplane| {
        let query = read(body)?;
        Ok(dataplane.balancer.lock().explain(&query, dataplane.clock.now())?)
    })
    .await
}

/// Reads the table a slice at a time, as fast as the client takes it: memory stays small, and the
/// lock is never held for long.
async fn connections(
    State(dataplane): DataplaneState,
    CheckedFilter(filter): CheckedFilter,
) -> Response {
    let chunks = futures_util::stream::unfold(Cursor::default(), move |mut cursor| {
        let (dataplane, filter) = (dataplane.clone(), filter.clone());
        aside(move || {
            loop {
                let mut rows =
                    dataplane.balancer.lock().connections(&mut cursor, dataplane.clock.now())?;
                rows.retain(|row| filter.admits(row));
                if !rows.is_empty() {
                    return Some((lines(&rows), cursor));
                }
            }
        })
    });
    ([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(chunks)).into_response()
}

fn lines(rows: &[ConnectionRow]) -> serde_json::Result<Vec<u8>> {
    let mut text = Vec::new();
    for row in rows {
        serde_json::to_writer(&mut text, row)?;
        text.push(b'\n');
    }
    Ok(text)
}

//! What each route does. `docs/reference/socket.md` is the reference.

use std::slice::from_ref;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, patch, post, put};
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
    let ports = listing(Dataplane::port_rows, |row| &row.networks);
    let services = listing(|d| d.balancer.lock().services(), |row| from_ref(&row.network));
    let backends = listing(|d| d.balancer.lock().backends(), |row| from_ref(&row.network));
    let neighbors = listing(|d| d.balancer.lock().neighbors(), |row| from_ref(&row.network));
    let owners = listing(|d| d.failover.owners(), |row| from_ref(&row.network));
    let bgp = listing(|d| d.failover.bgp.rows(), |row| from_ref(&row.network));
    let ways = listing(|d| d.balancer.lock().routes(), |row| from_ref(&row.network));
    let drops = listing(|d| d.balancer.lock().drops(), |row| row.network.as_slice());
    Router::new()
        .route(routes::STATUS, report(Dataplane::status))
        .route(routes::CONFIG, report(Dataplane::config).put(apply))
        .route(routes::PREVIEW, post(preview))
        .route(routes::SERVICES, services.patch(change))
        .route(routes::SERVICE, put(put_service).delete(delete_service))
        .route(routes::CLIENTS, patch(change_clients))
        .route(routes::PORTS, ports)
        .route(routes::BACKENDS, backends)
        .route(routes::NEIGHBORS, neighbors)
        .route(routes::OWNERS, owners)
        .route(routes::BGP, bgp)
        .route(routes::ROUTES, ways)
        .route(routes::DROPS, drops)
        .route(routes::CONNECTIONS, get(connections).delete(operator::flush))
        .route(routes::PEERS, get(peers::list).put(peers::set))
        .route(routes::CAPTURE, post(capture::capture))
        .route(routes::TABLES, report(|d| d.balancer.lock().fill(d.clock.now())))
        .route(routes::COUNTERS, get(operator::counters).delete(operator::clear))
        .route(routes::FORWARDING, put(operator::set_forwarding))
        .route(routes::REVISIONS, report(|d| d.revisions.list()).post(operator::note_revision))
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

/// Answers a GET with what `make` gives.
fn report<T: Serialize + 'static>(make: fn(&Dataplane) -> T) -> MethodRouter<Arc<Dataplane>> {
    get(move |shared: DataplaneState| answer(shared, move |dataplane| Ok(make(dataplane))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OneNetwork {
    network: Option<String>,
}

/// Answers a GET with `rows`, or with those on `?network=NAME`, which must exist.
fn listing<T: Serialize + 'static>(
    rows: fn(&Dataplane) -> Vec<T>,
    networks_of: fn(&T) -> &[String],
) -> MethodRouter<Arc<Dataplane>> {
    get(move |shared: DataplaneState, uri: Uri| {
        answer(shared, move |dataplane| {
            let Query(OneNetwork { network }) = Query::try_from_uri(&uri)?;
            let Some(name) = network else { return Ok(rows(dataplane)) };
            let filter = ConnectionFilter { network: Some(name.clone()), ..Default::default() };
            operator::check_names(dataplane, &filter)?;
            let mut rows = rows(dataplane);
            rows.retain(|row| networks_of(row).contains(&name));
            Ok(rows)
        })
    })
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

//! The routes that the shell and `top` need.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri, header};
use serde::Deserialize;
use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::{CounterSet, Flushed, ForwardingSwitch, Revision, Switched};
use sidelane_api::routes;
use sidelane_engine::Author;

use super::refusal::Refusal;
use super::routes::{Answer, DataplaneState, RawBody, answer, aside, read};
use crate::runtime::Dataplane;

pub async fn notice_agent(State(dataplane): DataplaneState, request: Request) -> Request {
    if is_agent(request.headers()) {
        dataplane.has_agent.store(true, Relaxed);
    }
    request
}

fn is_agent(headers: &HeaderMap) -> bool {
    headers.get(header::USER_AGENT).is_some_and(|name| name == routes::AGENT)
}

/// Who has sent a change.
pub struct SentBy(pub Author);

impl<S: Sync> FromRequestParts<S> for SentBy {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(if is_agent(&parts.headers) { Author::Agent } else { Author::Operator }))
    }
}

/// A filter whose names exist, so that a slip isn't taken for "no such connections".
pub struct CheckedFilter(pub ConnectionFilter);

impl FromRequestParts<Arc<Dataplane>> for CheckedFilter {
    type Rejection = Refusal;

    async fn from_request_parts(
        parts: &mut Parts,
        state: &Arc<Dataplane>,
    ) -> Result<Self, Refusal> {
        let (Query(filter), dataplane) = (Query::try_from_uri(&parts.uri)?, state.clone());
        aside(move || check_names(&dataplane, &filter).map(|()| Self(filter))).await
    }
}

pub fn check_names(dataplane: &Dataplane, filter: &ConnectionFilter) -> Result<(), Refusal> {
    let check = |kind, wanted: &Option<String>, exists: &dyn Fn(&str) -> bool| match wanted {
        Some(name) if !exists(name) => Err(Refusal::unknown(kind, name)),
        _ => Ok(()),
    };
    let balancer = dataplane.balancer.lock();
    let services = || {
        balancer.service_configs().filter(|it| filter.service.iter().all(|name| *name == it.name))
    };
    check("network", &filter.network, &|name| {
        balancer.networks().iter().any(|it| it.name == name)
    })?;
    check("service", &filter.service, &|_| services().next().is_some())?;
    check("backend", &filter.backend, &|name| {
        services().flat_map(|service| &service.backends).any(|backend| backend.identity() == name)
    })
}

pub async fn flush(shared: DataplaneState, CheckedFilter(filter): CheckedFilter) -> Answer {
    answer(shared, move |dataplane| Ok(Flushed { connections: dataplane.flush(&filter) })).await
}

type Set = Result<Path<CounterSet>, PathRejection>;

pub async fn counters(shared: DataplaneState, set: Set) -> Answer {
    answer(shared, |dataplane| Ok(dataplane.counters(set?.0))).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OnePort {
    port: Option<String>,
}

pub async fn clear(shared: DataplaneState, set: Set, uri: Uri) -> Answer {
    answer(shared, move |dataplane| {
        let (Path(set), Query(OnePort { port })) = (set?, Query::try_from_uri(&uri)?);
        let ports = dataplane.port_rows();
        if let Some(name) = port.as_ref().filter(|&name| ports.iter().all(|it| it.name != *name)) {
            return Err(Refusal::unknown("port", name));
        }
        dataplane.clear_counters(set, port.as_deref());
        Ok(dataplane.counters(set))
    })
    .await
}

pub async fn set_forwarding(shared: DataplaneState, body: RawBody) -> Answer {
    answer(shared, |dataplane| {
        let ForwardingSwitch { running } = read(body)?;
        Ok(Switched { changed: dataplane.set_forwarding(running) })
    })
    .await
}

pub async fn note_revision(shared: DataplaneState, body: RawBody) -> Answer {
    answer(shared, |dataplane| {
        let revision: Revision = read(body)?;
        dataplane.revisions.note(revision.clone());
        Ok(revision)
    })
    .await
}

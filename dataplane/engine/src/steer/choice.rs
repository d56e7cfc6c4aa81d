//! Chooses a backend for a new flow of a service with `locality` or `affinity`, and says when an
//! open flow must choose again.
//!
//! Locality narrows the candidates, affinity holds a client to one of them, and the hash picks
//! where neither has decided.

use std::net::IpAddr;

use sidelane_api::config::{Locality, LocalityPolicy, Protocol, UnknownClient};

use super::{Context, Stop, affinity};
use crate::DropReason::NoBackend;
use crate::conntrack::{Signal, may_reopen};
use crate::snapshot::{Frontend, LocalBackends, Service, Tables};
use crate::table::Meta;
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// What one rule of a service's `locality` makes of a client.
#[derive(Clone, Copy)]
pub struct LocalityMatch<'a> {
    pub rule: &'a Locality,
    /// The client's value of the rule's key.
    pub location: Option<&'a str>,
    /// Whether `clients` gave the location, and it isn't taken to be the balancer's own.
    pub is_known: bool,
    pub locals: Option<&'a LocalBackends>,
}

impl LocalityMatch<'_> {
    /// Whether the later rules and the other backends are out of the question.
    pub fn is_final(&self) -> bool {
        self.locals.is_some() || self.rule.policy == LocalityPolicy::Require
    }
}

/// What each rule that applies at a VIP makes of a client, in order.
pub fn locality_matches<'a>(
    tables: &'a Tables,
    service: &'a Service,
    frontend: &Frontend,
    client: IpAddr,
) -> impl Iterator<Item = LocalityMatch<'a>> + use<'a> {
    let (clients, vip) = (tables.clients(frontend.network), frontend.vip);
    let rules = service.config.locality.iter().zip(&service.locality);
    rules.filter(move |(rule, _)| rule.covers(vip)).filter_map(move |(rule, by_location)| {
        let known = clients.and_then(|clients| clients.label(client, &rule.key));
        let location =
            known.or(by_location.here.as_deref().filter(|_| rule.unknown == UnknownClient::Here));
        let locals = location.and_then(|location| by_location.locals.get(location));
        let is_known = known.is_some();
        (!(rule.external && is_known)).then_some(LocalityMatch { rule, location, is_known, locals })
    })
}

/// What a new flow gets, and why.
pub struct Choice<'a> {
    /// The rule that narrowed the candidates.
    pub locality: Option<LocalityMatch<'a>>,
    /// The client's affinity record, whether or not its backend is a candidate.
    pub record: Option<Meta>,
    /// Whether that record decided.
    pub is_remembered: bool,
    pub backend: Option<u32>,
}

/// Changes nothing.
pub fn decide<'a, A: Address>(
    cx: &Context<'a>,
    frontend: &Frontend,
    flow: &Flow<A>,
) -> Result<Choice<'a>, Stop> {
    let service = cx.tables.service(frontend.service);
    let matched = locality_matches(cx.tables, service, frontend, flow.source.into())
        .find(LocalityMatch::is_final);
    let record = match service.config.affinity {
        Some(_) => affinity::recall(cx, service.id, flow.source)?,
        None => None,
    };
    let remembered = record.map(Meta::backend).filter(|&id| is_candidate(cx, matched, id));
    let backend = remembered.or_else(|| match matched {
        Some(matched) => matched.locals?.pick(service.hash(flow)),
        None => service.choose(flow),
    });
    Ok(Choice { locality: matched, record, is_remembered: remembered.is_some(), backend })
}

fn is_candidate(cx: &Context, matched: Option<LocalityMatch>, id: u32) -> bool {
    match matched {
        Some(matched) => matched.locals.is_some_and(|locals| locals.contains(id)),
        None => cx.tables.backend(id).is_some_and(|(_, backend)| backend.takes_new_flows),
    }
}

#[cold]
#[inline(never)]
pub fn choose<A: Address>(cx: &Context, frontend: &Frontend, flow: Flow<A>) -> Result<u32, Stop> {
    let backend = decide(cx, frontend, &flow)?.backend.ok_or(NoBackend)?;
    note(cx, frontend, &flow, backend);
    Ok(backend)
}

/// Starts the client's affinity anew, if the service has any.
fn note<A: Address>(cx: &Context, frontend: &Frontend, flow: &Flow<A>, backend: u32) {
    if cx.tables.service(frontend.service).config.affinity.is_some() {
        affinity::remember(cx, frontend.service, flow.source, backend);
    }
}

/// Whether a packet leaves the backend of its live entry.
#[cold]
#[inline(never)]
pub fn moves<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: Flow<A>,
    meta: Meta,
    signal: Signal,
) -> Result<bool, Stop> {
    if signal != Signal::Open {
        return Ok(must_come_home(cx, frontend, flow.source.into(), meta));
    }
    if !may_reopen(meta, cx.second) {
        return Ok(is_astray(cx, frontend, flow.source.into(), meta.backend()));
    }
    // A new connection from a port that was used before.
    let choice = decide(cx, frontend, &flow)?;
    let stays = match choice.is_remembered {
        true => choice.backend == Some(meta.backend()),
        false => is_candidate(cx, choice.locality, meta.backend()),
    };
    if stays {
        note(cx, frontend, &flow, meta.backend());
    }
    Ok(!stays)
}

/// Whether this is a UDP flow that has gone astray. Only an entry that may be older than the
/// snapshot is looked into.
#[cold]
#[inline(never)]
pub fn must_come_home(cx: &Context, frontend: &Frontend, client: IpAddr, meta: Meta) -> bool {
    frontend.protocol == Protocol::Udp
        && cx.may_predate_snapshot(meta)
        && is_astray(cx, frontend, client, meta.backend())
}

/// Whether `require` forbids the backend, as when the client's address has passed to a pod on
/// another node, or `rehome` has a nearer one.
fn is_astray(cx: &Context, frontend: &Frontend, client: IpAddr, backend: u32) -> bool {
    let Some((service, backend)) = cx.tables.backend(backend) else { return false };
    let topology = &service.config.backends[backend.position].topology;
    for matched in locality_matches(cx.tables, service, frontend, client) {
        let LocalityMatch { rule, location, is_known, locals } = matched;
        if location.is_some() && location == topology.get(&rule.key).map(String::as_str) {
            return false;
        }
        // A stranger's flow may have begun on a replica that stands elsewhere.
        let is_forbidden = rule.policy == LocalityPolicy::Require && is_known;
        if is_forbidden || rule.rehome && frontend.protocol == Protocol::Udp && locals.is_some() {
            return true;
        }
    }
    false
}

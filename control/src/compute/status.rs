//! A Service's conditions and `status.loadBalancer`, and what its Events should say.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::LoadBalancerIngress;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::json;
use sidelane_api::config::{BackendState, Mode};

use super::allocation::Allocation;
use super::coverage::Coverage;
use super::members::Resolved;
use super::{forwarding, slices};
use crate::index::Index;
use crate::model::condition::Condition;
use crate::model::record::{Grant, Record};
use crate::model::service::{Selection, Service};
use crate::model::write::Write;
use crate::model::{Reason, Warning, keys};

/// The reason of `Ready` for a Service that no balancer could take.
pub const NOT_FORWARDED: &str = "NotForwarded";
/// Pods come after their Service, so their lack is no mistake until it has lasted this long.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
/// A mistake in a Deployment of a thousand pods needs no thousand Events.
const WARNINGS_PER_REASON: usize = 8;
/// With the limit on a warning's length, this keeps a message within the API's 32 KiB.
const WARNINGS: usize = 30;

/// What the controller has to say about a Service. The default, nothing, is for one not ours.
#[derive(Default)]
pub struct Status {
    conditions: Vec<Condition>,
    ingress: Option<Vec<IpAddr>>,
    /// Whether `status.loadBalancer` stays as it is, though it is not ours to fill.
    keeps_ingress: bool,
    /// Its own mistakes, and what the balancers have against it.
    warnings: Vec<Warning>,
    /// Why it has no endpoint that takes traffic.
    lack: Option<Warning>,
}

impl Status {
    pub fn of(
        index: &Index,
        resolved: &Resolved,
        allocation: Allocation,
        coverage: Option<&Coverage>,
    ) -> Self {
        let (service, forwards) = (resolved.service, resolved.spec.forwarding.is_some());
        let mut mistakes = resolved.warnings.clone();
        mistakes.extend(allocation.warnings.into_iter().chain(slices::strangers(index, resolved)));
        let forwarded = forwarding::ideal_service(resolved, &mut mistakes);
        let mut warnings = gravest(mistakes);
        let valid = validity(keys::VALID, &warnings);

        let coverage = coverage.filter(|_| forwarded.is_some());
        let outage = coverage.and_then(|it| it.outage(service));
        warnings
            .extend(coverage.iter().flat_map(|it| it.warnings(service)).chain(&outage).cloned());
        let is_nat = forwarded.as_ref().is_some_and(|it| it.mode == Mode::FullNat);
        warnings.extend(coverage.filter(|_| is_nat).and_then(|it| it.common.lacks_nat.clone()));

        let is_refused = forwards && forwarded.is_none();
        let set_up =
            forwarded.is_none_or(|it| it.backends.iter().any(|it| it.state == BackendState::Ready));
        let lack = lack(index, resolved, set_up).filter(|_| !is_refused);
        // No message holds a count, or every change of a pod would rewrite the Service too.
        let why = lack.as_ref().or(outage.as_ref());
        let (reason, message) = match why {
            _ if is_refused => {
                (NOT_FORWARDED, "see the condition sidelane.io/Valid for the remedy")
            }
            Some(why) if why.reason == Reason::NoPodSelected => {
                (Reason::NoReadyEndpoints.as_ref(), &*why.message)
            }
            Some(why) => (why.reason.as_ref(), &*why.message),
            None => ("EndpointsReady", "an endpoint on the network is ready"),
        };
        let ready = Condition::new(keys::READY, !is_refused && why.is_none(), reason, message);

        let mut conditions = vec![valid, ready];
        let sentence =
            |it: &Grant| Condition::new(keys::GRANTED, true, Grant::REASON, it.to_string());
        conditions.extend(allocation.grant.as_ref().map(sentence));
        let keeps_ingress = allocation.grant.is_some() && !forwards;
        if forwards || resolved.spec.misspelt_proxy {
            let record = Record::new(allocation.grant, resolved.kept_mode());
            conditions.push(Condition::new(keys::RECORD, true, "Recorded", record.to_json()));
        }
        Self {
            conditions,
            ingress: allocation.ingress,
            keeps_ingress,
            warnings: gravest(warnings),
            lack,
        }
    }

    /// What `uninstall` leaves: no claim, and the record, by which a later installation gives the
    /// Service the same addresses and mode.
    pub fn uninstalled(service: &Service) -> Self {
        let Record { grant, kept_mode, .. } = service.record.clone();
        let record =
            (grant.is_some() || kept_mode.is_some()).then(|| Record::new(grant, kept_mode));
        let kept =
            record.map(|it| Condition::new(keys::RECORD, false, "Uninstalled", it.to_json()));
        Self { conditions: Vec::from_iter(kept), ..Self::default() }
    }

    pub fn is_unserved(&self) -> bool {
        self.warnings.iter().any(|warning| warning.reason == Reason::NotServed)
    }

    /// What its Events should say now, and when that changes by itself.
    pub fn for_events(
        &self,
        service: &Service,
        now: Timestamp,
    ) -> (Vec<Warning>, Option<Timestamp>) {
        let unready = service.condition(keys::READY).filter(|it| it.status == "False");
        let due = unready.and_then(|it| it.last_transition_time.0.checked_add(GRACE).ok());
        let due = due.filter(|_| self.lack.is_some());
        let lack = self.lack.iter().filter(|_| due.is_some_and(|due| due <= now));
        let all = self.warnings.iter().chain(&service.stray).chain(lack);
        (all.cloned().collect(), due.filter(|&due| now < due))
    }

    /// `None` if the Service has this status already.
    pub fn patch(&self, service: &Service, now: Timestamp) -> Option<Write> {
        let ours =
            self.conditions.iter().map(|it| it.over(&service.conditions, service.generation, now));
        let others = service.conditions.iter().filter(|it| !keys::CONDITIONS.contains(&&*it.type_));
        let conditions: Vec<_> = others.cloned().chain(ours).collect();
        let same_conditions = conditions.len() == service.conditions.len()
            && conditions.iter().all(|condition| service.conditions.contains(condition));

        let ingress: Vec<_> = match &self.ingress {
            Some(addresses) => addresses.iter().map(ingress).collect(),
            // It is not ours to fill, or no longer: take out only what we put there.
            None => {
                let grant = service.grant().filter(|_| !self.keeps_ingress);
                let granted: Vec<_> =
                    grant.iter().flat_map(|it| &it.addresses).map(ingress).collect();
                service.ingress.iter().filter(|it| !granted.contains(it)).cloned().collect()
            }
        };
        (!same_conditions || ingress != service.ingress).then(|| Write::ServiceStatus {
            name: service.name.clone(),
            version: service.version.clone(),
            status: json!({
                "conditions": conditions,
                "loadBalancer": {"ingress": Some(ingress).filter(|list| !list.is_empty())},
            }),
        })
    }
}

/// `Proxy` keeps kube-proxy from capturing the address on the primary network.
fn ingress(address: &IpAddr) -> LoadBalancerIngress {
    LoadBalancerIngress {
        ip: Some(address.to_string()),
        ip_mode: Some("Proxy".into()),
        ..LoadBalancerIngress::default()
    }
}

/// Puts warnings in order, and leaves out repeats and the excess.
pub fn gravest(mut warnings: Vec<Warning>) -> Vec<Warning> {
    warnings.sort();
    warnings.dedup();
    let by_reason = warnings.chunk_by(|one, other| one.reason == other.reason);
    by_reason
        .flat_map(|alike| alike.iter().take(WARNINGS_PER_REASON))
        .take(WARNINGS)
        .cloned()
        .collect()
}

/// `mistakes` are the gravest first.
pub fn validity(kind: &'static str, mistakes: &[Warning]) -> Condition {
    let lines: Vec<_> = mistakes.iter().map(|warning| warning.message.as_str()).collect();
    match mistakes.first() {
        Some(first) => Condition::new(kind, false, first.reason.as_ref(), lines.join("\n")),
        None => Condition::new(kind, true, "Valid", "every setting is honoured"),
    }
}

/// `set_up` is whether a backend takes new flows, where the Service is forwarded.
fn lack(index: &Index, resolved: &Resolved, set_up: bool) -> Option<Warning> {
    if resolved.members.iter().any(|member| resolved.is_ready(member)) {
        let cause = "no ready pod is set up for the mode";
        return (!set_up)
            .then(|| Warning::new(Reason::AwaitingSetup, cause, "check that the node role runs"));
    }
    let namespace = &resolved.service.name.namespace;
    Some(match &resolved.spec.selection {
        Selection::Pods(selector) if index.select(namespace, selector).is_empty() => Warning::new(
            Reason::NoPodSelected,
            format_args!("the selector {selector} matches no pod in namespace {namespace}"),
            "correct it or the pods' labels, or start the pods",
        ),
        _ => Warning::new(
            Reason::NoReadyEndpoints,
            "no endpoint on the network is ready",
            "check the selector and the pods",
        ),
    })
}

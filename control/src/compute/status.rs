//! A Service's conditions, `status.loadBalancer` and Events.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::LoadBalancerIngress;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Time};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use sidelane_api::config::BackendState;

use super::allocation::Allocation;
use super::forwarding;
use super::members::Resolved;
use crate::cluster::write::Write;
use crate::model::condition::Condition;
use crate::model::grant::Grant;
use crate::model::service::Service;
use crate::model::{Notice, keys};

/// A mistake in a Deployment of a thousand pods needs no thousand Events.
const NOTICES_PER_REASON: usize = 8;
/// With the limit on a notice's length, this keeps a message within the API's 32 KiB.
const NOTICES: usize = 30;

/// What the controller has to say about a Service. The default, nothing, is for one not ours.
#[derive(Default)]
pub struct Status {
    conditions: Vec<Condition>,
    ingress: Option<Vec<IpAddr>>,
    notices: Vec<Notice>,
}

impl Status {
    pub fn of(resolved: &Resolved, allocation: Allocation, mut notices: Vec<Notice>) -> Self {
        notices.extend(resolved.notices.iter().cloned().chain(allocation.notices));
        let ready = readiness(resolved, &mut notices);
        let notices = digest(notices);
        let lines: Vec<_> = notices.iter().map(|notice| notice.message.as_str()).collect();
        let valid = match notices.first() {
            Some(gravest) => {
                Condition::new(keys::VALID, false, gravest.reason.as_str(), lines.join("\n"))
            }
            None => Condition::new(keys::VALID, true, "Valid", "every setting is honoured"),
        };
        let mut conditions = vec![valid, ready];
        let grant = allocation
            .grant
            .map(|it| Condition::new(keys::GRANTED, true, Grant::REASON, it.to_string()));
        conditions.extend(grant);
        Self { conditions, ingress: allocation.ingress, notices }
    }

    /// Events for the notices that the Service's condition does not show yet.
    pub fn events(&self, service: &Service, now: Timestamp) -> Vec<Write> {
        let shown = service.condition(keys::VALID).map_or("", |valid| &valid.message);
        let new = self.notices.iter().filter(|it| !shown.lines().any(|line| line == it.message));
        new.flat_map(|notice| Write::events(service, notice, "controller", now)).collect()
    }

    /// `None` if the Service has this status already.
    pub fn patch(&self, service: &Service, now: Timestamp) -> Option<Write> {
        let is_ours =
            |it: &&meta::Condition| [keys::VALID, keys::READY, keys::GRANTED].contains(&&*it.type_);
        let ours = self.conditions.iter().map(|new| {
            let unchanged = service.condition(new.kind).filter(|old| old.status == new.status());
            meta::Condition {
                type_: new.kind.into(),
                status: new.status().into(),
                reason: new.reason.clone(),
                message: new.message.clone(),
                observed_generation: service.generation,
                last_transition_time: unchanged
                    .map_or(Time(now), |it| it.last_transition_time.clone()),
            }
        });
        let others = service.conditions.iter().filter(|it| !is_ours(it)).cloned();
        let conditions: Vec<_> = others.chain(ours).collect();
        let same_conditions = conditions.len() == service.conditions.len()
            && conditions.iter().all(|condition| service.conditions.contains(condition));

        let ingress: Vec<_> = match &self.ingress {
            Some(addresses) => addresses.iter().map(ingress).collect(),
            // It is not ours to fill, or no longer: take out only what we put there.
            None => {
                let granted = service.grant().map(|grant| grant.addresses).unwrap_or_default();
                let granted: Vec<_> = granted.iter().map(ingress).collect();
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

/// Puts notices in order, and leaves out repeats and the excess.
pub fn digest(mut notices: Vec<Notice>) -> Vec<Notice> {
    notices.sort();
    notices.dedup();
    let by_reason = notices.chunk_by(|one, other| one.reason == other.reason);
    by_reason
        .flat_map(|alike| alike.iter().take(NOTICES_PER_REASON))
        .take(NOTICES)
        .cloned()
        .collect()
}

/// No message holds a count, or every change of a pod would rewrite the Service too.
fn readiness(resolved: &Resolved, notices: &mut Vec<Notice>) -> Condition {
    let unready = |reason, message: &str| Condition::new(keys::READY, false, reason, message);
    let any_ready = resolved.members.iter().any(|member| resolved.is_ready(member));
    let mut set_up = any_ready;
    if resolved.spec.forwarding.is_some() {
        let Some(service) = forwarding::ideal_service(resolved, notices) else {
            return unready("NotForwarded", "see the condition sidelane.io/Valid for the remedy");
        };
        set_up = service.backends.iter().any(|backend| backend.state == BackendState::Ready);
    }
    if !any_ready {
        let message = "no endpoint on the network is ready; check the selector and the pods";
        unready("NoReadyEndpoints", message)
    } else if !set_up {
        let message = "no ready pod is set up for the mode; check that the node role runs";
        unready("AwaitingSetup", message)
    } else {
        Condition::new(keys::READY, true, "EndpointsReady", "an endpoint on the network is ready")
    }
}

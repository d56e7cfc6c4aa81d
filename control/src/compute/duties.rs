//! What each of a node's pods must be set up for, as a backend and as a client.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use sidelane_api::config::{Announce, Mode, PortRange, Protocol, Route};

use super::members::resolve;
use super::{forwarding, gate};
use crate::index::Index;
use crate::model::configured::Configured;
use crate::model::network_status::Attachment;
use crate::model::pod::{Phase, Pod, SetupBy};
use crate::model::service::Service;
use crate::model::{Name, has_family, keys};
use crate::setup::{Duty, Role};

/// What one Service means for a node's pods.
#[derive(PartialEq)]
pub struct Offer {
    service: Name,
    network: String,
    vips: Vec<IpAddr>,
    mode: Mode,
    routes: Arc<[Route]>,
    announced: bool,
    backends: Vec<Backend>,
}

#[derive(PartialEq)]
struct Backend {
    pod: Name,
    attachment: Attachment,
    addresses: Vec<IpAddr>,
    ports: Vec<(Protocol, PortRange)>,
}

/// One VIP that a pod is to be a backend of.
#[derive(Clone, Copy)]
struct Post<'a> {
    offer: &'a Offer,
    backend: &'a Backend,
    vip: IpAddr,
}

#[derive(Default, PartialEq)]
pub struct Assignment {
    pub duties: Vec<Duty>,
    /// A backend's duties come first. Each has here, at the same position, its Service and its
    /// line in the pod's condition.
    pub lines: Vec<(Arc<str>, String)>,
    pub refusals: BTreeSet<String>,
}

pub fn offer(index: &Index, service: &Service) -> Option<Offer> {
    let resolved = resolve(index, service)?;
    let network = resolved.access.network()?;
    // A Service that no balancer would take must not change any pod.
    forwarding::ideal_service(&resolved, &mut Vec::new())?;
    let mode = resolved.mode();
    let backends = resolved.members.iter().filter_map(|member| {
        let (pod, attachment) = member.pod?;
        let ports = resolved.spec.ports.iter().zip(&member.ports);
        (mode != Mode::FullNat && pod.setup_by(attachment) == SetupBy::Node).then(|| Backend {
            pod: pod.name.clone(),
            attachment: attachment.clone(),
            addresses: member.addresses.clone(),
            ports: ports
                .filter_map(|(port, own)| Some((port.protocol, PortRange::single((*own)?))))
                .collect(),
        })
    });
    Some(Offer {
        service: service.name.clone(),
        network: network.name.clone(),
        vips: resolved.vips(),
        mode,
        routes: network.routes.as_slice().into(),
        announced: network.announce == Announce::Arp,
        backends: backends.collect(),
    })
}

/// `offers` are those of the oldest Services first.
pub fn assign(index: &Index, pod: &Pod, offers: &[&Offer]) -> Assignment {
    let mut assignment = Assignment::default();
    assignment.refusals.extend(gate::waits(index, pod));
    // A pod on the host's network has the node's own namespace, which is not ours to change.
    if pod.host_network || pod.phase == Phase::Ended {
        return assignment;
    }
    // A balancer's interfaces are its dataplane's.
    if pod.labels.contains_key(keys::BALANCER) {
        return assignment;
    }
    let mut networks = assignment.add_backend_duties(pod, offers);
    for attachment in pod.attachments().iter().filter(|attachment| attachment.kernel) {
        let (Some(network), Some(interface)) =
            (index.network_of(&attachment.network), &attachment.interface)
        else {
            continue;
        };
        for offer in offers.iter().filter(|offer| offer.network == network.name) {
            for &vip in &offer.vips {
                // One address has one route, and none if it is the pod's own.
                if has_family(attachment.addresses.iter().copied(), vip)
                    && networks.insert(vip, &offer.network).is_none()
                {
                    assignment.duties.push(offer.duty(
                        interface,
                        vip,
                        Role::Client { announced: offer.announced },
                    ));
                }
            }
        }
    }
    assignment
}

impl Offer {
    fn duty(&self, interface: &str, vip: IpAddr, role: Role) -> Duty {
        Duty { interface: interface.into(), vip, role, routes: self.routes.clone() }
    }
}

impl Assignment {
    /// Gives the network of each VIP that becomes the pod's own address.
    fn add_backend_duties<'a>(
        &mut self,
        pod: &Pod,
        offers: &[&'a Offer],
    ) -> HashMap<IpAddr, &'a str> {
        let mut posts = Vec::new();
        for &offer in offers {
            for backend in offer.backends.iter().filter(|backend| backend.pod == pod.name) {
                posts.extend(offer.vips.iter().map(|&vip| Post { offer, backend, vip }));
            }
        }
        // What is set up already has flows, so it keeps a contested VIP.
        posts.sort_by_key(|&Post { offer, backend, vip }| {
            let configured = pod.configured.as_ref();
            !configured.is_some_and(|it| it.covers(offer.mode, vip, &backend.attachment))
        });
        let mut networks = HashMap::<IpAddr, &str>::new();
        let mut left_out = BTreeSet::new();
        for &Post { offer, vip, .. } in posts.iter().filter(|post| post.offer.mode != Mode::Dnat) {
            let (first, second) = (*networks.entry(vip).or_insert(&offer.network), &offer.network);
            if first != second {
                let why = format!(
                    "it would get the VIP {vip} from two networks, {first} and {second}; \
                     give one of the Services another VIP, or use mode full-nat"
                );
                self.refusals.insert(Configured::refusal_line(&offer.service.name, &why));
                left_out.insert(&offer.service);
            }
        }
        posts.retain(|post| !left_out.contains(&post.offer.service));
        posts.sort_by_key(|post| (&post.offer.service, post.vip));
        networks.retain(|vip, _| posts.iter().any(|post| post.vip == *vip));
        for Post { offer, backend, vip } in posts {
            let service = &offer.service.name;
            let Some(interface) = &backend.attachment.interface else {
                let why =
                    format!("it has no kernel interface; set {} to self", keys::BACKEND_SETUP);
                self.refusals.insert(Configured::refusal_line(service, &why));
                continue;
            };
            let addresses = backend.addresses.clone();
            if offer.mode.is_tunnel()
                || addresses.is_empty()
                || has_family(addresses.iter().copied(), vip)
            {
                let role =
                    Role::Backend { mode: offer.mode, addresses, ports: backend.ports.clone() };
                self.duties.push(offer.duty(interface, vip, role));
                let line = Configured::done_line(offer.mode, vip, &backend.attachment);
                self.lines.push((service.clone(), line));
            }
        }
        networks
    }
}

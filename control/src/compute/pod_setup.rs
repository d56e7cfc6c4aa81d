//! What each of a node's pods must be set up for, as a backend and as a client.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use sidelane_api::config::{Announce, Egress, Mode, PortRange, Protocol, Route};

use super::forwarding;
use super::members::{Access, resolve, resolve_among};
use crate::index::Index;
use crate::model::configured::Line;
use crate::model::multus::Attachment;
use crate::model::network::ServiceNetwork;
use crate::model::pod::{Phase, Pod, SetupBy};
use crate::model::service::Service;
use crate::model::{Name, has_family, keys};
use crate::setup::{Transit, VipRole, VipSetup};

/// What one Service means for a node's pods.
#[derive(PartialEq)]
pub struct ServiceSetup {
    name: Name,
    /// Those that are the sources of its egress come first.
    vips: Vec<IpAddr>,
    mode: Mode,
    /// How its backends are routed.
    behind: Side,
    /// How pods reach it, on each network where they can. The first is that of its VIPs.
    fronts: Vec<Side>,
    backends: Vec<Backend>,
}

/// A Service as pods see it on one of its networks.
#[derive(PartialEq)]
struct Side {
    network: String,
    routes: Arc<[Route]>,
    announced: bool,
    transit: Arc<Transit>,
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
struct BackendVip<'a> {
    service: &'a ServiceSetup,
    backend: &'a Backend,
    vip: IpAddr,
    precedence: usize,
}

#[derive(Default, PartialEq)]
pub struct PodSetup {
    pub vips: Vec<VipSetup>,
    /// Those that it is a backend of come first. Each has here, at the same position, its Service
    /// and its line in the pod's condition.
    pub lines: Vec<(Arc<str>, Line)>,
    pub refusals: BTreeSet<Line>,
}

pub fn service_setup(index: &Index, service: &Service) -> Option<ServiceSetup> {
    let resolved = resolve(index, service)?;
    let (arms, settings) = (resolved.arms?, service.forwarding()?);
    // A Service that no balancer would take must not change any pod.
    forwarding::ideal_service(&resolved, &mut Vec::new())?;
    let (mode, gateways) = (resolved.mode(), &arms.pods.gateway_addresses);
    let mut vips = resolved.vips();
    if arms.are_two() && mode != Mode::FullNat {
        vips.retain(|&vip| has_family(gateways.iter().copied(), vip));
    }
    let egress = forwarding::egress::of(&resolved, &vips, gateways, &mut Vec::new());
    let Egress { to: peers, source } = egress.unwrap_or_default();
    vips.sort_by_key(|vip| !source.contains(vip));
    let needs_setup = mode != Mode::FullNat || !peers.is_empty();
    let backends = resolved.members.iter().filter_map(|member| {
        let (pod, attachment) = member.pod?;
        let ports = resolved.spec.ports.iter().zip(&member.ports);
        (needs_setup && pod.setup_by(attachment) == SetupBy::Node).then(|| Backend {
            pod: pod.name.clone(),
            attachment: attachment.clone(),
            addresses: member.addresses.clone(),
            ports: ports
                .filter_map(|(port, own)| Some((port.protocol, PortRange::single((*own)?))))
                .chain(settings.port_ranges.iter().copied())
                .collect(),
        })
    });
    let through_gateways = || Transit {
        gateways: gateways.clone(),
        far_side: arms.are_two().then(|| prefixes(arms.vips)),
        ..Transit::default()
    };
    let transit = Transit {
        egress: peers.iter().map(|peer| Route { to: peer.0, via: None }).collect(),
        cluster_ips: settings.cluster_ips.clone(),
        ..through_gateways()
    };
    let mut fronts = vec![Side::of(arms.vips, Transit::default())];
    fronts.extend(arms.are_two().then(|| Side::of(arms.pods, through_gateways())));
    Some(ServiceSetup {
        name: service.name.clone(),
        vips,
        mode,
        behind: Side::of(arms.pods, transit),
        fronts,
        backends: backends.collect(),
    })
}

/// Where a network's clients are known to be.
fn prefixes(network: &ServiceNetwork) -> Vec<IpNet> {
    let subnets = network.believed().unwrap_or_default().iter().flat_map(|it| it.prefixes());
    network.routes.iter().map(|route| route.to).chain(subnets).collect()
}

/// `services` are those of the oldest Services first.
pub fn for_pod(index: &Index, pod: &Pod, services: &[&ServiceSetup]) -> PodSetup {
    let mut wanted = PodSetup::default();
    wanted.refusals.extend(waits_at_the_gate(index, pod));
    // A pod on the host's network has the node's own namespace, which is not ours to change.
    // A balancer's interfaces are its dataplane's.
    if pod.host_network || pod.phase == Phase::Ended || pod.labels.contains_key(keys::BALANCER) {
        return wanted;
    }
    let mut placed = wanted.add_backend_vips(pod, services);
    // A pod that is on both of a Service's networks needs no gateway.
    for arm in 0..2 {
        for attachment in pod.attachments().iter().filter(|attachment| attachment.kernel) {
            let (Some(network), Some(interface)) =
                (index.network_of(&attachment.network), &attachment.interface)
            else {
                continue;
            };
            let sides = services.iter().filter_map(|it| Some((it, it.fronts.get(arm)?)));
            for (service, side) in sides.filter(|(_, side)| side.network == network.name) {
                for &vip in &service.vips {
                    // One address has one route, and none if it is the pod's own.
                    if has_family(attachment.addresses.iter().copied(), vip) && placed.insert(vip) {
                        let role = VipRole::Client { announced: side.announced };
                        wanted.vips.push(side.setup(interface, vip, role));
                    }
                }
            }
        }
    }
    wanted
}

/// Keeps a new pod at its readiness gate while a Service that selects it could not use it, so that
/// a rollout of such pods stalls.
///
/// A line of the pod's condition for each such Service. A pod that has passed the gate is not
/// called back: a mistake in a new Service must not take the pods from an old one.
pub fn waits_at_the_gate(index: &Index, pod: &Pod) -> Vec<Line> {
    if !pod.is_at_the_gate() || pod.phase == Phase::Ended {
        return Vec::new();
    }
    let wait = |name| {
        let resolved = resolve_among(index, index.services.get(&name)?, |_| vec![pod])?;
        // No pod could join a Service that names no network, or one that it may not use.
        let has_network = match resolved.access {
            Access::Granted(_) => true,
            Access::Unlisted => !resolved.spec.network.name.is_empty(),
            Access::Denied => false,
        };
        let why = resolved.warnings.iter().rfind(|warning| warning.pod.is_some());
        let why =
            why.map_or("it is not on the network yet; wait for it to start", |it| &it.message);
        (has_network && resolved.members.is_empty())
            .then(|| Line::Waiting { service: name.name.to_string(), why: why.into() })
    };
    index.selecting(pod).into_iter().filter_map(wait).collect()
}

impl ServiceSetup {
    /// Which networks its VIPs come by, in words.
    fn origin(&self) -> String {
        match (&self.fronts[0].network, &self.behind.network) {
            (vips, pods) if vips == pods => pods.clone(),
            (vips, pods) => format!("{vips} through {pods}"),
        }
    }
}

impl Side {
    fn of(network: &ServiceNetwork, transit: Transit) -> Self {
        Self {
            network: network.name.clone(),
            routes: network.routes.as_slice().into(),
            announced: network.announce == Announce::Arp,
            transit: transit.into(),
        }
    }

    fn setup(&self, interface: &str, vip: IpAddr, role: VipRole) -> VipSetup {
        let (routes, transit) = (self.routes.clone(), self.transit.clone());
        VipSetup { interface: interface.into(), vip, role, routes, transit, precedence: 0 }
    }
}

impl PodSetup {
    /// Gives the VIPs that become the pod's own addresses.
    fn add_backend_vips(&mut self, pod: &Pod, services: &[&ServiceSetup]) -> HashSet<IpAddr> {
        let mut vips = Vec::new();
        for &service in services {
            for backend in service.backends.iter().filter(|backend| backend.pod == pod.name) {
                for &vip in &service.vips {
                    vips.push(BackendVip { service, backend, vip, precedence: vips.len() });
                }
            }
        }
        // What is set up already has flows, so it keeps a contested VIP.
        vips.sort_by_key(|&BackendVip { service, backend, vip, .. }| {
            let configured = pod.configured.as_ref();
            !configured.is_some_and(|it| it.covers(service.mode, vip, &backend.attachment))
        });
        let mut networks = HashMap::<IpAddr, String>::new();
        let mut left_out = BTreeSet::new();
        for &BackendVip { service, vip, .. } in vips.iter().filter(|it| !it.service.mode.is_nat()) {
            let second = service.origin();
            let first = networks.entry(vip).or_insert_with(|| second.clone());
            if *first != second {
                let why = format!(
                    "it would get the VIP {vip} from two networks, {first} and {second}; \
                     give one of the Services another VIP, or use mode full-nat"
                );
                self.refusals.insert(Line::left_out(&service.name.name, &why));
                left_out.insert(&service.name);
            }
        }
        vips.retain(|it| !left_out.contains(&it.service.name));
        vips.sort_by_key(|it| (&it.service.name, it.vip));
        networks.retain(|vip, _| vips.iter().any(|it| it.vip == *vip));
        for BackendVip { service, backend, vip, precedence } in vips {
            let name = &service.name.name;
            let Some(interface) = &backend.attachment.interface else {
                let why =
                    format!("it has no kernel interface; set {} to self", keys::BACKEND_SETUP);
                self.refusals.insert(Line::left_out(name, &why));
                continue;
            };
            let addresses = backend.addresses.clone();
            if service.mode.is_tunnel()
                || addresses.is_empty()
                || has_family(addresses.iter().copied(), vip)
            {
                let role = VipRole::Backend {
                    mode: service.mode,
                    addresses,
                    ports: backend.ports.clone(),
                };
                self.vips
                    .push(VipSetup { precedence, ..service.behind.setup(interface, vip, role) });
                let line = Line::set_up(service.mode, vip, &backend.attachment);
                self.lines.push((name.clone(), line));
            }
        }
        networks.into_keys().collect()
    }
}

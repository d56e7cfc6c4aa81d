//! Which of a Service's ports, VIPs and members one balancer can forward, and why not the others.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::{self, Backend, BackendState, Mode, PortRange, Protocol};

use crate::compute::members::{Member, Resolved};
use crate::model::pod::{Phase, SetupBy};
use crate::model::{Reason, Warning, family, has_family, joined, keys};

pub struct Servable {
    pub ports: Vec<config::ServicePort>,
    pub vips: Vec<IpAddr>,
    pub backends: Vec<Backend>,
}

/// `None` if the mode cannot serve one of the ports, or no VIP is left. `network` is the backends'.
pub fn choose(
    resolved: &Resolved,
    vip_network: &config::Network,
    network: &config::Network,
    mode: Mode,
    warnings: &mut Vec<Warning>,
) -> Option<Servable> {
    let mut builder = Builder { resolved, network, mode, warnings };
    let ports = builder.ports()?;
    let offered = builder.vips_with_a_source(vip_network);
    let candidates: Vec<_> =
        resolved.members.iter().filter_map(|member| builder.candidate(member, &offered)).collect();
    let vips = builder.served(&offered, &candidates);
    if vips.is_empty() {
        return None;
    }
    let backends = builder.backends(candidates, &vips);
    Some(Servable { ports, vips, backends })
}

struct Builder<'a> {
    resolved: &'a Resolved<'a>,
    network: &'a config::Network,
    mode: Mode,
    warnings: &'a mut Vec<Warning>,
}

struct Candidate<'a> {
    member: &'a Member<'a>,
    backend: Backend,
    /// The VIPs that it can take now.
    vips: Vec<IpAddr>,
}

impl<'a> Builder<'a> {
    fn ports(&mut self) -> Option<Vec<config::ServicePort>> {
        let spec = self.resolved.spec;
        let ports = spec.ports.iter().map(|port| {
            let target_port = spec.shared_target(port).filter(|&target| target != port.port);
            if let Some(target) = target_port.filter(|_| !self.mode.is_nat()) {
                self.warnings.push(self.keeps_the_port("the targetPort", port.port, target));
                return None;
            }
            let range = PortRange::single(port.port);
            Some(config::ServicePort { protocol: port.protocol, port: range, target_port })
        });
        let range =
            |&(protocol, port)| Some(config::ServicePort { protocol, port, target_port: None });
        ports.chain(spec.port_ranges().iter().map(range)).collect()
    }

    fn keeps_the_port(&self, what: &str, port: u16, target: u16) -> Warning {
        Warning::new(
            Reason::PortMismatch,
            format_args!("{what} is {target}, but mode {} cannot change port {port}", self.mode),
            format_args!("make them equal, or set {} to full-nat or dnat", keys::MODE),
        )
    }

    fn own_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.network.addresses.iter().map(IpNet::addr)
    }

    fn lacks_source(&self, like: IpAddr) -> Warning {
        let (mode, family, network) = (self.mode, family(like), &self.network.name);
        let pools = if mode == Mode::FullNat { ", or the ServiceNetwork natPools" } else { "" };
        Warning::new(
            Reason::BalancerCannotServe,
            format_args!("mode {mode} needs the balancer to have an {family} address on {network}"),
            format_args!("give its agent --address {network}=ADDRESS/LENGTH{pools}"),
        )
    }

    fn vips_with_a_source(&mut self, vip_network: &config::Network) -> Vec<IpAddr> {
        let mut vips = self.resolved.vips();
        let sources = || self.own_addresses().chain(self.network.nat_addresses.iter().copied());
        let lacks = |vip: &mut IpAddr| self.mode == Mode::FullNat && !has_family(sources(), *vip);
        let lacking: Vec<_> =
            vips.extract_if(.., lacks).map(|vip| self.lacks_source(vip)).collect();
        self.warnings.extend(lacking);
        let (gateways, network) = (&self.network.gateway_addresses, &self.network.name);
        let crosses_back = self.resolved.has_two_arms() && self.mode != Mode::FullNat;
        let lacks = |vip: &mut IpAddr| crosses_back && !has_family(gateways.iter().copied(), *vip);
        self.warnings.extend(vips.extract_if(.., lacks).map(|vip| {
            let (mode, family) = (self.mode, family(vip));
            Warning::new(
                Reason::BalancerCannotServe,
                format_args!(
                    "with two arms, mode {mode} needs an {family} gateway address on {network}"
                ),
                "ask the administrator to add one to its gatewayAddresses, or use mode full-nat",
            )
        }));
        let (by_bgp, network) = (vip_network.bgp.is_some(), &vip_network.name);
        let next_hops = || vip_network.addresses.iter().map(IpNet::addr);
        let lacks = |vip: &mut IpAddr| by_bgp && !has_family(next_hops(), *vip);
        let unrouted = |vip| {
            let family = family(vip);
            let cause =
                format_args!("{vip} is not served: its BGP route needs an {family} next hop");
            let remedy =
                format_args!("give the balancer's agent --address {network}=ADDRESS/LENGTH");
            Warning::new(Reason::BalancerCannotServe, cause, remedy)
        };
        let lacking: Vec<_> = vips.extract_if(.., lacks).map(unrouted).collect();
        self.warnings.extend(lacking);
        vips
    }

    fn candidate(&mut self, member: &'a Member<'a>, offered: &[IpAddr]) -> Option<Candidate<'a>> {
        // Only a backend has egress, and a pod may have to reach its peers before it gets ready.
        let settings = self.resolved.spec.forwarding.as_ref();
        let has_egress = settings.is_some_and(|it| it.options.egress.is_some());
        let (state, weight) =
            self.standing(member).or(has_egress.then_some((BackendState::Down, None)))?;
        let mode = self.mode;
        let mut addresses = member.addresses.clone();
        if mode.is_tunnel() {
            addresses.retain(|&address| has_family(self.own_addresses(), address));
            if let (Some(&far_end), true) = (member.addresses.first(), addresses.is_empty()) {
                self.warnings.push(self.lacks_source(far_end));
                return None;
            }
        }
        let by_cluster = settings.is_some_and(|it| it.cluster_weights.is_some());
        let backend = Backend {
            name: Some(member.name.clone()),
            addresses,
            // In the other modes a backend may be behind a router, whose MAC is then the one.
            mac: member.mac.filter(|_| mode == Mode::Dsr),
            weight,
            group: member.cluster.clone().filter(|_| by_cluster),
            state,
            target_ports: self.target_ports(member)?,
            topology: member.topology.clone(),
        };
        let mut vips: Vec<_> =
            offered.iter().copied().filter(|&vip| self.reaches(&backend, vip)).collect();
        if let (Some(&vip), true) = (offered.first(), vips.is_empty()) {
            self.lacks_address(member, vip);
        }
        if let Some((pod, attachment)) = member.pod
            && mode != Mode::FullNat
            && pod.setup_by(attachment) == SetupBy::Node
        {
            let configured = pod.configured.as_ref()?;
            if let Some(why) = configured.refusal(&self.resolved.service.name.name) {
                let (cause, remedy) =
                    why.split_once("; ").unwrap_or((why, "see the node role's log"));
                let cause = format_args!("pod {} is left out: {cause}", pod.name.name);
                self.tell(member, Warning::new(Reason::BackendLeftOut, cause, remedy));
            }
            vips.retain(|&vip| configured.covers(mode, vip, attachment));
        }
        (!vips.is_empty()).then_some(Candidate { member, backend, vips })
    }

    /// A member's state and weight, or `None` if its flows should move elsewhere.
    fn standing(&self, member: &Member) -> Option<(BackendState, Option<u16>)> {
        let spec = self.resolved.spec;
        let pod = member.pod.map(|(pod, _)| pod);
        let weight = pod.and_then(|pod| pod.settings.weight);
        let serving = member.serving || spec.publish_not_ready && pod.is_some();
        // A failed probe must not break connections. UDP has none, and its flows must move on.
        let keeps_flows = || {
            pod.is_none_or(|pod| pod.phase == Phase::Running)
                && (member.terminating || !spec.serves(Protocol::Udp))
        };
        match (serving, member.terminating) {
            (true, false) => Some((BackendState::Ready, weight)),
            (true, true) => Some((BackendState::Draining, weight)),
            (false, _) => keeps_flows().then_some((BackendState::Draining, Some(0))),
        }
    }

    fn target_ports(&mut self, member: &Member) -> Option<BTreeMap<u16, u16>> {
        let spec = self.resolved.spec;
        let ports = || spec.ports.iter().zip(&member.ports);
        let mut targets = BTreeMap::new();
        for (port, own) in ports() {
            let shared = spec.shared_target(port).unwrap_or(port.port);
            let Some(own) = own.filter(|&own| own != shared) else { continue };
            let name = &member.name;
            let warning = if !self.mode.is_nat() {
                self.keeps_the_port(&format!("the port of {name}"), port.port, own)
            } else if ports().any(|(twin, its)| twin.port == port.port && *its != Some(own)) {
                Warning::new(
                    Reason::PortMismatch,
                    format_args!("{name} maps port {} differently for two protocols", port.port),
                    "use one number for both, or give the targetPorts as numbers",
                )
            } else {
                targets.insert(port.port, own);
                continue;
            };
            self.tell(member, warning);
            return None;
        }
        Some(targets)
    }

    fn reaches(&self, backend: &Backend, vip: IpAddr) -> bool {
        backend.mac.is_some()
            || self.mode.is_tunnel() && !backend.addresses.is_empty()
            || has_family(backend.addresses.iter().copied(), vip)
    }

    /// The VIPs to serve. A backend gets new flows only if it can take all of them, so beyond the
    /// VIP that most can take, one is withheld if it would cost more than half of the backends.
    fn served(&mut self, offered: &[IpAddr], candidates: &[Candidate]) -> Vec<IpAddr> {
        let takers =
            |vip, among: &[&Candidate]| among.iter().filter(|it| it.vips.contains(&vip)).count();
        // A pod that takes no traffic has no say while another does.
        let is_ready = |it: &Candidate| it.backend.state == BackendState::Ready;
        let any_ready = candidates.iter().any(is_ready);
        let mut complete: Vec<_> =
            candidates.iter().filter(|it| is_ready(it) || !any_ready).collect();
        let mut popular = offered.to_vec();
        popular.sort_by_cached_key(|&vip| std::cmp::Reverse(takers(vip, &complete)));
        let mut withheld = Vec::new();
        for (rank, vip) in popular.into_iter().enumerate() {
            if rank == 0 || 2 * takers(vip, &complete) >= complete.len() {
                complete.retain(|candidate| candidate.vips.contains(&vip));
            } else {
                withheld.push(vip);
            }
        }
        // The node role soon catches up with a new VIP, but a missing family is a mistake.
        let foreign = |vip: &&IpAddr| {
            complete.iter().any(|it| !has_family(it.member.addresses.iter().copied(), **vip))
        };
        let foreign: Vec<_> = withheld.iter().filter(foreign).collect();
        if !foreign.is_empty() {
            self.warnings.push(Warning::new(
                Reason::NotHonoured,
                format_args!("{} is not served: the backends lack that family", joined(foreign)),
                "give the pods addresses of that family, or use the Service's other addresses",
            ));
        }
        offered.iter().copied().filter(|vip| !withheld.contains(vip)).collect()
    }

    fn backends(&mut self, candidates: Vec<Candidate>, vips: &[IpAddr]) -> Vec<Backend> {
        let has_all_ports = |it: &Candidate| it.member.ports.iter().all(Option::is_some);
        let ready = |it: &&Candidate| it.backend.state == BackendState::Ready;
        let some_have_all_ports = candidates.iter().filter(ready).any(has_all_ports);
        let mut backends = Vec::with_capacity(candidates.len());
        for mut candidate in candidates {
            if let Some(&vip) = vips.iter().find(|&&vip| !self.reaches(&candidate.backend, vip)) {
                self.lacks_address(candidate.member, vip);
                continue;
            }
            // One that can take only a part of the traffic keeps its flows and gets no new ones.
            let is_partial = vips.iter().any(|vip| !candidate.vips.contains(vip))
                || some_have_all_ports && !has_all_ports(&candidate);
            if is_partial && candidate.backend.state != BackendState::Down {
                candidate.backend.state = BackendState::Draining;
                candidate.backend.weight = Some(0);
            }
            backends.push(candidate.backend);
        }
        backends
    }

    fn lacks_address(&mut self, member: &Member, vip: IpAddr) {
        let (name, family, mode) = (&member.name, family(vip), self.mode);
        let cause =
            format_args!("{name} has no {family} address, which mode {mode} needs for {vip}");
        let remedy =
            format_args!("give it one; a DPDK application names its own in {}", keys::ADDRESSES);
        self.tell(member, Warning::new(Reason::BackendLeftOut, cause, remedy));
    }

    fn tell(&mut self, member: &Member, warning: Warning) {
        self.warnings.push(match member.pod {
            Some((pod, _)) => warning.about(pod),
            None => warning,
        });
    }
}

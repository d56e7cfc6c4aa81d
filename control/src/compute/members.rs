//! Finds a Service's network and endpoints. Every role starts from this.

use std::net::IpAddr;

use sidelane_api::config::{Mac, Mode, Protocol, Topology};

use super::arms::Arms;
use super::trust::{self, EndpointSource};
use super::{hand_written, pod_addresses};
use crate::index::Index;
use crate::index::addresses::Key;
use crate::model::multus::Attachment;
use crate::model::network::ServiceNetwork;
use crate::model::pod::{Phase, Pod, SetupBy};
use crate::model::selector::Selector;
use crate::model::service::{Port, Selection, Service, Spec, Target};
use crate::model::{Reason, Warning, keys, protocol_name};

pub struct Resolved<'a> {
    pub service: &'a Service,
    pub spec: &'a Spec,
    pub access: Access<'a>,
    /// Present if it may use the networks of both its pods and its VIPs.
    pub arms: Option<Arms<'a>>,
    pub members: Vec<Member<'a>>,
    pub warnings: Vec<Warning>,
}

/// What a Service may do with the ServiceNetwork of its attachment.
#[derive(Clone, Copy)]
pub enum Access<'a> {
    Granted(&'a ServiceNetwork),
    Denied,
    /// No ServiceNetwork lists the attachment. Slices need none.
    Unlisted,
}

/// One interface of a pod, or one hand-written endpoint.
pub struct Member<'a> {
    pub name: String,
    pub pod: Option<(&'a Pod, &'a Attachment)>,
    /// Where an imported endpoint is.
    pub cluster: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
    /// Its own port for each of the Service's, where it has one.
    pub ports: Vec<Option<u16>>,
    pub serving: bool,
    pub terminating: bool,
    /// Where it stands, by the labels that the Service asks for.
    pub topology: Topology,
}

impl<'a> Access<'a> {
    pub fn of(index: &'a Index, service: &Service, spec: &Spec) -> Self {
        match index.network_of(&spec.network) {
            Some(network) if index.admits(network, &service.name.namespace) => {
                Self::Granted(network)
            }
            Some(_) => Self::Denied,
            None => Self::Unlisted,
        }
    }

    pub fn network(self) -> Option<&'a ServiceNetwork> {
        match self {
            Self::Granted(network) => Some(network),
            _ => None,
        }
    }
}

/// `None` if the Service is not ours.
pub fn resolve<'a>(index: &'a Index, service: &'a Service) -> Option<Resolved<'a>> {
    resolve_among(index, service, |selector| index.select(&service.name.namespace, selector))
}

/// The same, where `select` gives the pods that the Service's selector picks.
pub fn resolve_among<'a>(
    index: &'a Index,
    service: &'a Service,
    select: impl FnOnce(&Selector) -> Vec<&'a Pod>,
) -> Option<Resolved<'a>> {
    let spec = service.spec.as_deref()?;
    let access = Access::of(index, service, spec);
    let warnings = spec.warnings.clone();
    let mut resolved =
        Resolved { service, spec, access, arms: None, members: Vec::new(), warnings };
    let (namespace, attachment) = (&service.name.namespace, &spec.network);
    match access {
        Access::Denied => {
            let network = &index.network_of(attachment)?.name;
            resolved.warnings.push(Warning::new(
                Reason::NetworkNotGranted,
                format_args!("namespace {namespace} may not use ServiceNetwork {network}"),
                "ask the administrator to add it to that network's spec.namespaces or namespaceSelector",
            ));
            return Some(resolved);
        }
        // The Service's own warnings say that it names none.
        Access::Unlisted if attachment.name.is_empty() => {}
        Access::Unlisted if spec.forwarding.is_some() => resolved.warnings.push(Warning::new(
            Reason::UnknownNetwork,
            format_args!("no ServiceNetwork lists the network {attachment}, so nothing forwards"),
            "correct the name, or ask the administrator to add it to a ServiceNetwork's attachments",
        )),
        Access::Granted(network) => match Arms::behind(index, spec, network) {
            Ok(arms) => {
                let used = arms.each().filter(|_| spec.forwarding.is_some());
                resolved.warnings.extend(used.flat_map(|it| &it.warnings).cloned());
                resolved.arms = Some(arms);
            }
            Err(warning) => resolved.warnings.push(warning),
        },
        Access::Unlisted => {}
    }
    match &spec.selection {
        Selection::Pods(selector) => {
            let alike = access.network().into_iter().flat_map(|network| {
                network.attachments.iter().filter(move |name| index.belongs_to(name, network))
            });
            let networks: Vec<_> = alike.chain([attachment]).collect();
            let pods = select(selector);
            resolved.members.reserve(pods.len());
            for pod in pods {
                resolved.add_pod(index, pod, |each| networks.contains(&&each.network));
            }
        }
        Selection::HandWritten => hand_written::add(&mut resolved, index),
        Selection::Nothing => {}
    }
    Some(resolved)
}

impl<'a> Resolved<'a> {
    /// The cluster IPs and the granted addresses, if we forward this Service.
    pub fn vips(&self) -> Vec<IpAddr> {
        let (Some(settings), Some(arms)) = (&self.spec.forwarding, self.arms) else {
            return Vec::new();
        };
        let grant = self.service.grant().filter(|grant| grant.network == arms.vips.name);
        let granted = grant.into_iter().flat_map(|grant| &grant.addresses);
        let granted = granted.filter(|vip| !settings.cluster_ips.contains(vip));
        settings.cluster_ips.iter().chain(granted).copied().collect()
    }

    pub fn has_two_arms(&self) -> bool {
        self.arms.is_some_and(Arms::are_two)
    }

    /// The mode that was asked for, or else dsr unless something may have to be translated. No
    /// pod changes it, since a change of mode breaks every connection.
    pub fn mode(&self) -> Mode {
        let asked = self.spec.forwarding.as_ref().and_then(|settings| settings.mode);
        let translates = || match self.spec.selection {
            Selection::HandWritten => self.members.iter().any(|it| self.has_other_ports(it)),
            _ => {
                self.needs_sctp_rewritten()
                    || self.spec.ports.iter().any(|port| port.target != Target::Number(port.port))
            }
        };
        let default = || if translates() { Mode::FullNat } else { Mode::Dsr };
        asked.or_else(|| self.kept_mode()).unwrap_or_else(default)
    }

    /// The default mode that is recorded, or is to be, where it does not follow from the spec alone.
    pub fn kept_mode(&self) -> Option<Mode> {
        let (spec, record) = (self.spec, &self.service.record);
        let is_named = |port: &Port| matches!(port.target, Target::Named(_));
        let (has_names, needs_nat) = (spec.ports.iter().any(is_named), self.needs_sctp_rewritten());
        let applies = spec.selection != Selection::HandWritten
            && spec.forwarding.as_ref().is_none_or(|settings| settings.mode.is_none())
            && (has_names || needs_nat)
            && spec.ports.iter().all(|it| is_named(it) || it.target == Target::Number(it.port));
        if !applies || record.kept_mode.is_some() {
            return record.kept_mode.filter(|_| applies);
        }
        let has_members = !self.members.is_empty();
        if record.is_inherited {
            // Release 0.1 gave dsr to SCTP, and to named target ports if all pods agreed.
            let all_agree =
                || has_members && !self.members.iter().any(|it| self.has_other_ports(it));
            return (!has_names || all_agree()).then_some(Mode::Dsr);
        }
        // Pods that set themselves up hold the VIP, and bind it. The first ones decide for good.
        let holds_vip =
            |it: &Member| it.pod.is_some_and(|(pod, by)| pod.setup_by(by) == SetupBy::Itself);
        let first = || if self.members.iter().all(holds_vip) { Mode::Dsr } else { Mode::FullNat };
        (has_members && !has_names).then(first)
    }

    /// An SCTP server that binds every address tells its clients of them all, unless NAT replaces
    /// them. Without tracking there can be no NAT.
    fn needs_sctp_rewritten(&self) -> bool {
        self.spec.serves(Protocol::Sctp)
            && self.spec.forwarding.as_ref().is_some_and(|settings| settings.options.tracking())
    }

    fn has_other_ports(&self, member: &Member) -> bool {
        let mut ports = self.spec.ports.iter().zip(&member.ports);
        ports.any(|(port, own)| own.is_some_and(|own| own != port.port))
    }

    /// Whether a slice lists a member as ready.
    pub fn is_ready(&self, member: &Member) -> bool {
        self.spec.publish_not_ready || member.serving && !member.terminating
    }

    fn add_pod(&mut self, index: &Index, pod: &'a Pod, on_network: impl Fn(&Attachment) -> bool) {
        let starting = pod.phase == Phase::Starting && pod.attachments.is_none();
        if pod.phase == Phase::Ended || starting {
            return;
        }
        let (spec, name) = (self.spec, &pod.name.name);
        if let Some(Err(cause)) = &pod.attachments {
            let cause = format_args!("the network-status of pod {name} cannot be read: {cause}");
            let remedy = "check the CNI plugin that reported it, and recreate the pod";
            return self.tell(pod, Warning::new(Reason::InvalidNetworkStatus, cause, remedy));
        }
        let chosen = |it: &&Attachment| spec.interface.is_none() || it.interface == spec.interface;
        let mut attachments =
            pod.attachments().iter().filter(|it| on_network(it)).filter(chosen).peekable();
        if attachments.peek().is_none() {
            let by = spec.interface.as_ref().map(|it| format!(" by {it}")).unwrap_or_default();
            return self.tell(pod, Warning::new(
                Reason::PodNotAttached,
                format_args!("pod {name} is not attached to the network {}{by}", spec.network),
                format_args!(
                    "add the network to the pod's {}, or correct the Service's network or selector",
                    keys::NETWORK_REQUESTS
                ),
            ));
        }
        for (key, expected) in &pod.settings.unreadable {
            let cause = format_args!("the annotation {key} of pod {name} cannot be read");
            let remedy = format_args!("give {expected}");
            self.tell(pod, Warning::new(Reason::InvalidAnnotation, cause, remedy));
        }
        let ports = self.ports_of(pod);
        if !ports.is_empty() && ports.iter().all(Option::is_none) {
            return;
        }
        let first = self.members.len();
        for (position, attachment) in attachments.enumerate() {
            let Some((addresses, mac)) = self.identify(index, pod, attachment) else { continue };
            let siblings = &self.members[first..];
            if siblings.iter().any(|other| other.addresses == addresses && other.mac == mac) {
                continue;
            }
            // The first interface goes by the pod's name, which association groups match on.
            self.members.push(Member {
                name: match position {
                    0 => name.to_string(),
                    _ => format!("{name}/{}", position + 1),
                },
                pod: Some((pod, attachment)),
                cluster: None,
                addresses,
                mac,
                ports: ports.clone(),
                serving: pod.ready,
                terminating: pod.terminating,
                topology: pod_addresses::topology(index, pod.node.as_deref(), spec.node_labels()),
            });
        }
    }

    /// The addresses and the MAC that an interface is reached by, if it has either.
    fn identify(
        &mut self,
        index: &Index,
        pod: &Pod,
        attachment: &Attachment,
    ) -> Option<(Vec<IpAddr>, Option<Mac>)> {
        let name = &pod.name.name;
        let mut addresses = pod.addresses_on(attachment).to_vec();
        let mut mac = attachment.mac.or(pod.settings.mac);
        if let Some(network) = self.access.network() {
            let (source, mut objections) = (EndpointSource::Pod(&pod.name), Vec::new());
            // One annotation lists the addresses of all of a pod's networks.
            if attachment.addresses.is_empty() && addresses.iter().any(|&it| network.believes(it)) {
                addresses.retain(|&address| network.believes(address));
            }
            addresses.retain(|&address| {
                let objection = trust::objection(index, network, address, source, name);
                objection.map(|it| objections.push(it)).is_none()
            });
            let is_taken =
                |it: &mut Mac| trust::taken_as(index, network, Key::Mac(*it), source).is_some();
            // Under ipvlan a node's pods all have one MAC, and only dsr sends to it.
            if let Some(mac) = mac.take_if(is_taken)
                && (addresses.is_empty()
                    || self.spec.forwarding.is_some() && self.mode() == Mode::Dsr)
            {
                objections.push(Warning::new(
                    Reason::AddressNotBelieved,
                    format_args!("{mac} of {name} is in use by a pod of another namespace"),
                    "give the pod a MAC of its own",
                ));
            }
            let is_refused = !objections.is_empty() && addresses.is_empty();
            objections.into_iter().for_each(|warning| self.tell(pod, warning));
            if is_refused {
                return None;
            }
        }
        addresses.retain(|address| !pod.primary_addresses.contains(address));
        if addresses.is_empty() && (mac.is_none() || self.spec.forwarding.is_none()) {
            let cause =
                format_args!("pod {name} has no address on the network {}", attachment.network);
            let remedy = format_args!(
                "give the network IPAM, or the pod the annotation {}",
                keys::ADDRESSES
            );
            self.tell(pod, Warning::new(Reason::BackendLeftOut, cause, remedy));
            return None;
        }
        Some((addresses, mac))
    }

    fn ports_of(&mut self, pod: &Pod) -> Vec<Option<u16>> {
        let spec = self.spec;
        let ports = spec.ports.iter().map(|port| match &port.target {
            Target::Number(number) => Some(*number),
            Target::Named(target) => pod.named_port(target, port.protocol).or_else(|| {
                let (name, protocol) = (&pod.name.name, protocol_name(port.protocol));
                let cause = format_args!("pod {name} has no {protocol} port named {target}");
                let remedy = "name that port in one of its containers, or correct the targetPort";
                self.tell(pod, Warning::new(Reason::PortMismatch, cause, remedy));
                None
            }),
        });
        ports.collect()
    }

    /// Notes a mistake in a pod, unless that is terminating and so past mending.
    fn tell(&mut self, pod: &Pod, warning: Warning) {
        if !pod.terminating {
            self.warnings.push(warning.about(pod));
        }
    }
}

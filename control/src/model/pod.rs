//! A pod.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use sidelane_api::config::{Mac, Protocol};

use super::configured::Configured;
use super::multus::{self, Attachment};
use super::objects;
use super::{Labels, Name, is_routable, items, keys, parse_address, protocol};

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: Name,
    pub uid: String,
    pub created: Option<Timestamp>,
    pub revision: Revision,
    pub labels: Labels,
    pub node: Option<String>,
    pub service_account: String,
    /// Its hostname and subdomain.
    pub dns_name: Option<(String, String)>,
    pub phase: Phase,
    pub ready: bool,
    pub terminating: bool,
    pub host_network: bool,
    pub primary_addresses: Vec<IpAddr>,
    pub named_ports: Vec<NamedPort>,
    /// `None` until Multus has written the status. The error says why that cannot be read.
    pub attachments: Option<Result<Vec<Attachment>, String>>,
    pub settings: PodSettings,
    pub configured: Option<Configured>,
    /// Whether its readiness waits for the condition `sidelane.io/configured`.
    pub gated: bool,
}

/// The resource version, which orders pods of one second. A new one alone is no change.
#[derive(Clone, Copy, Debug)]
pub struct Revision(pub u64);

impl PartialEq for Revision {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Starting,
    Running,
    Ended,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedPort {
    name: String,
    protocol: Protocol,
    number: u16,
}

/// Who prepares a backend for its mode.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum SetupBy {
    Node,
    #[strum(serialize = "self")]
    Itself,
}

/// Our annotations on a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodSettings {
    pub weight: Option<u16>,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
    pub setup_by: Option<SetupBy>,
    /// The key of each annotation that could not be read, and what it should be.
    pub unreadable: Vec<(&'static str, &'static str)>,
}

impl Pod {
    pub fn attachments(&self) -> &[Attachment] {
        match &self.attachments {
            Some(Ok(attachments)) => attachments,
            _ => &[],
        }
    }

    /// The addresses that the network's plugin reported, or else those of the pod's annotation.
    pub fn addresses_on<'a>(&'a self, attachment: &'a Attachment) -> &'a [IpAddr] {
        if attachment.addresses.is_empty() {
            &self.settings.addresses
        } else {
            &attachment.addresses
        }
    }

    /// Whether it has the readiness gate, and has not passed it.
    pub fn is_at_the_gate(&self) -> bool {
        self.gated && !self.configured.as_ref().is_some_and(Configured::holds)
    }

    pub fn setup_by(&self, attachment: &Attachment) -> SetupBy {
        let default = if attachment.kernel { SetupBy::Node } else { SetupBy::Itself };
        self.settings.setup_by.unwrap_or(default)
    }

    pub fn named_port(&self, name: &str, protocol: Protocol) -> Option<u16> {
        let is_meant = |port: &&NamedPort| port.name == name && port.protocol == protocol;
        self.named_ports.iter().find(is_meant).map(|port| port.number)
    }
}

impl PodSettings {
    fn read(annotations: &Labels) -> Self {
        let mut settings = Self::default();
        settings.weight =
            settings.field(annotations, keys::WEIGHT, "a number from 0 to 65535", |text| {
                text.parse().ok()
            });
        settings.mac = settings.field(annotations, keys::MAC, "a unicast MAC address", |text| {
            text.parse().ok().filter(|mac: &Mac| mac.is_unicast())
        });
        let addresses = |text: &str| {
            items(text).map(|item| parse_address(item).filter(|&ip| is_routable(ip))).collect()
        };
        settings.addresses = settings
            .field(annotations, keys::ADDRESSES, "addresses, separated by commas", addresses)
            .unwrap_or_default();
        let setup_by = |text: &str| text.parse().ok();
        settings.setup_by =
            settings.field(annotations, keys::BACKEND_SETUP, "`node` or `self`", setup_by);
        let unbuilt = "the pod no such annotation, since this release does not steer by TEID";
        settings.field(annotations, keys::TEIDS, unbuilt, |_| None::<()>);
        settings
    }

    fn field<T>(
        &mut self,
        annotations: &Labels,
        key: &'static str,
        expected: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = parse(annotations.get(key)?.trim());
        if value.is_none() {
            self.unreadable.push((key, expected));
        }
        value
    }
}

impl From<objects::Pod> for Pod {
    fn from(objects::Pod { metadata, spec, status }: objects::Pod) -> Self {
        let name = Name::of(&metadata);
        let annotations = metadata.annotations.unwrap_or_default();
        let condition = |kind| status.conditions.iter().find(|each| each.r#type == kind);
        let sidecars = spec.init_containers.into_iter().filter(|it| it.restart_policy.is_some());
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|each| each.ports);
        let named_ports = ports.filter_map(|port| {
            let protocol = protocol(port.protocol.as_deref());
            Some(NamedPort { name: port.name?, protocol, number: port.container_port })
        });
        Self {
            uid: metadata.uid.unwrap_or_default(),
            created: metadata.creation_timestamp.map(|time| time.0),
            revision: Revision(
                metadata.resource_version.and_then(|it| it.parse().ok()).unwrap_or(0),
            ),
            labels: metadata.labels.unwrap_or_default(),
            node: spec.node_name,
            service_account: spec.service_account_name.unwrap_or_else(|| "default".into()),
            dns_name: spec.hostname.zip(spec.subdomain),
            phase: match status.phase.as_str() {
                "Running" | "Unknown" => Phase::Running,
                "Succeeded" | "Failed" => Phase::Ended,
                _ => Phase::Starting,
            },
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            terminating: metadata.deletion_timestamp.is_some(),
            host_network: spec.host_network,
            primary_addresses: status.pod_ips.iter().filter_map(|it| it.ip.parse().ok()).collect(),
            named_ports: named_ports.collect(),
            attachments: multus::read(&annotations, &name.namespace, |attachment, _| attachment),
            settings: PodSettings::read(&annotations),
            configured: condition(keys::CONFIGURED).map(Configured::read),
            gated: spec.readiness_gates.iter().any(|gate| gate.condition_type == keys::CONFIGURED),
            name,
        }
    }
}

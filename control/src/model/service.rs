//! A Service, in our form, multus-service's or DANM's.

use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::jiff::Timestamp;
use sidelane_api::config::{PortRange, Protocol};

use super::record::{Grant, Record};
use super::selector::{Selector, is_word};
use super::settings::{Settings, families, is_unknown};
use super::{IpFamily, Labels, Name, Reason, Warning, is_near_miss, keys, protocol};

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: Name,
    pub uid: String,
    pub version: String,
    pub generation: Option<i64>,
    pub created: Option<Timestamp>,
    pub deleted: bool,
    pub conditions: Vec<Condition>,
    pub ingress: Vec<core::LoadBalancerIngress>,
    pub record: Record,
    /// Why it gets no VIP, though it has our class or proxy name and we take it for another's.
    pub stray: Option<Warning>,
    /// Present if the Service is ours.
    pub spec: Option<Box<Spec>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    pub labels: Labels,
    /// The network attachment. Its name is empty if the Service gives none.
    pub network: Name,
    pub interface: Option<String>,
    pub selection: Selection,
    /// Whether it has `spec.selector`, from which Kubernetes writes slices too.
    pub kubernetes_selects: bool,
    pub ports: Vec<Port>,
    pub headless: bool,
    pub publish_not_ready: bool,
    /// The one family that its slices are limited to.
    pub only_family: Option<IpFamily>,
    /// Present if forwarding is our job.
    pub forwarding: Option<Settings>,
    /// Whether its proxy name is a slip for ours.
    pub misspelt_proxy: bool,
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Pods(Selector),
    HandWritten,
    /// The selector is a mistake, so it picks nothing.
    Nothing,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub target: Target,
    pub app_protocol: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Number(u16),
    Named(String),
}

/// Whose annotations a Service carries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AnnotationStyle {
    Sidelane,
    Multus,
    Danm,
    /// A ServiceImport's, on the Service that we made for its VIP.
    Import,
}

impl Service {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }

    pub fn grant(&self) -> Option<&Grant> {
        self.record.grant.as_ref()
    }

    pub fn forwarding(&self) -> Option<&Settings> {
        self.spec.as_ref()?.forwarding.as_ref()
    }

    pub fn ingress_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.ingress.iter().filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
    }

    pub fn selector(&self) -> Option<&Selector> {
        match &self.spec.as_ref()?.selection {
            Selection::Pods(selector) => Some(selector),
            _ => None,
        }
    }

    /// Orders Services that want the same thing: the oldest first.
    pub fn seniority(&self) -> (Option<Timestamp>, &Name) {
        (self.created, &self.name)
    }
}

impl From<core::Service> for Service {
    fn from(core::Service { metadata, spec, status }: core::Service) -> Self {
        let name = Name::of(&metadata);
        let status = status.unwrap_or_default();
        let (labels, written) = (metadata.labels.unwrap_or_default(), spec.unwrap_or_default());
        let proxy = labels.get(keys::PROXY_NAME).cloned();
        let spec = Spec::read(&name, labels, &metadata.annotations.unwrap_or_default(), &written);
        let conditions = status.conditions.unwrap_or_default();
        Self {
            name,
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            generation: metadata.generation,
            created: metadata.creation_timestamp.map(|time| time.0),
            deleted: metadata.deletion_timestamp.is_some(),
            record: Record::read(&conditions),
            stray: stray(spec.as_ref(), proxy.as_deref(), has_our_class(&written)),
            conditions,
            ingress: status.load_balancer.and_then(|status| status.ingress).unwrap_or_default(),
            spec: spec.map(Box::new),
        }
    }
}

fn has_our_class(spec: &core::ServiceSpec) -> bool {
    spec.load_balancer_class.as_deref() == Some(keys::OUR_CLASS)
}

fn stray(spec: Option<&Spec>, proxy: Option<&str>, our_class: bool) -> Option<Warning> {
    match (spec, proxy) {
        (None, _) if our_class || proxy == Some(keys::OUR_PROXY) => Some(Warning::new(
            Reason::UnknownNetwork,
            "the Service has sidelane's class or proxy name but names no network, so nothing serves it",
            format_args!("name the network in {}", keys::NETWORK),
        )),
        (Some(spec), Some(proxy))
            if our_class && spec.forwarding.is_none() && !spec.misspelt_proxy =>
        {
            Some(other_proxy(proxy))
        }
        _ => None,
    }
}

fn other_proxy(proxy: &str) -> Warning {
    Warning::new(
        Reason::MissingProxyName,
        format_args!(
            "the proxy name is `{proxy}`, so sidelane neither forwards it nor gives it a VIP"
        ),
        format_args!("set the label {} to {}", keys::PROXY_NAME, keys::OUR_PROXY),
    )
}

impl Spec {
    /// The labels of nodes by which its backends are chosen.
    pub fn node_labels(&self) -> impl Iterator<Item = &str> {
        self.forwarding.iter().flat_map(|settings| settings.placement.labels())
    }

    pub fn vip_network(&self) -> Option<&str> {
        self.forwarding.as_ref()?.vip_network.as_deref()
    }

    pub fn port_ranges(&self) -> &[(Protocol, PortRange)] {
        self.forwarding.as_ref().map_or(&[], |settings| &settings.port_ranges)
    }

    /// What it takes of each of its VIPs.
    pub fn all_ports(&self) -> impl Iterator<Item = (Protocol, PortRange)> {
        let single = self.ports.iter().map(|it| (it.protocol, PortRange::single(it.port)));
        single.chain(self.port_ranges().iter().copied())
    }

    pub fn serves(&self, protocol: Protocol) -> bool {
        self.all_ports().any(|(its, _)| its == protocol)
    }

    /// The target port that all backends have. A named one is each pod's own, and hand-written
    /// endpoints bring theirs.
    pub fn shared_target(&self, port: &Port) -> Option<u16> {
        match port.target {
            Target::Number(target) if self.selection != Selection::HandWritten => Some(target),
            _ => None,
        }
    }

    fn read(
        name: &Name,
        labels: Labels,
        annotations: &Labels,
        spec: &core::ServiceSpec,
    ) -> Option<Self> {
        let styles = [
            (keys::NETWORK, AnnotationStyle::Sidelane),
            (keys::MULTUS_NETWORK, AnnotationStyle::Multus),
        ];
        let mut styles =
            styles.into_iter().chain(keys::DANM_NETWORKS.map(|key| (key, AnnotationStyle::Danm)));
        let named =
            styles.find_map(|(key, style)| Some((key, style, annotations.get(key)?.as_str())));
        let proxy = labels.get(keys::PROXY_NAME).map(String::as_str);
        let misspelt_proxy = proxy.filter(|proxy| is_near_miss(proxy, keys::OUR_PROXY));
        // kube-proxy leaves such a Service alone too, so nobody else would tell of the slip.
        let is_meant =
            proxy == Some(keys::OUR_PROXY) || misspelt_proxy.is_some() || has_our_class(spec);
        let misspelt = annotations.keys().find(|key| is_unknown(key)).filter(|_| is_meant);
        let (key, style, written) =
            named.or(misspelt.map(|key| (key.as_str(), AnnotationStyle::Sidelane, "")))?;
        let style = if labels.contains_key(keys::IMPORT) { AnnotationStyle::Import } else { style };
        let network = Name::parse(written, &name.namespace);
        let mut warnings = Vec::from_iter(misspelt_proxy.map(other_proxy));
        let mut selection = match style {
            AnnotationStyle::Import => Selection::HandWritten,
            _ => selection(annotations, spec, &mut warnings),
        };
        if named.is_none() {
            selection = Selection::Nothing;
            warnings.push(Warning::new(
                Reason::UnknownNetwork,
                format_args!("the Service names no network, and {key} is not a known annotation"),
                format_args!("name the network in {}", keys::NETWORK),
            ));
        } else if !is_word(&network.namespace, 63) || !is_word(&network.name, 253) {
            selection = Selection::Nothing;
            warnings.push(Warning::new(
                Reason::UnknownNetwork,
                format_args!("`{written}` in {key} is not a network's name"),
                "name one NetworkAttachmentDefinition, as name or namespace/name",
            ));
        }
        let external_name = spec.type_.as_deref() == Some("ExternalName");
        if external_name {
            selection = Selection::Nothing;
            let cause = "type ExternalName is an alias in DNS and has no endpoints";
            warnings.push(Warning::new(Reason::NotHonoured, cause, "use type ClusterIP"));
        }

        let headless = spec.cluster_ip.as_deref() == Some("None");
        let kubernetes_selects = spec.selector.as_ref().is_some_and(|labels| !labels.is_empty());
        if headless && kubernetes_selects {
            warnings.push(Warning::new(
                Reason::PrimaryAddressesInDNS,
                "Kubernetes publishes the primary addresses of the pods that spec.selector picks, \
                 so DNS will mix them with the secondary ones",
                format_args!(
                    "remove spec.selector and put it in the annotation {}",
                    keys::SELECTOR
                ),
            ));
        }
        let ours = match proxy {
            None | Some(keys::OUR_PROXY) => true,
            Some(keys::MULTUS_PROXY) => annotations.contains_key(keys::MULTUS_NETWORK),
            Some(_) => false,
        };
        let forwards = ours && !headless && !external_name;
        let settings = Settings::read(style, proxy, annotations, spec, forwards, &mut warnings);
        // With `spec.selector`, the families are the primary network's whatever the user wants.
        let single = spec.ip_family_policy.as_deref() == Some("SingleStack");
        Some(Self {
            network,
            interface: annotations.get(keys::INTERFACE).map(|name| name.trim().to_owned()),
            selection,
            kubernetes_selects,
            ports: spec.ports.iter().flatten().map(port).collect(),
            headless,
            publish_not_ready: spec.publish_not_ready_addresses == Some(true),
            only_family: families(spec)
                .next()
                .filter(|_| headless && single && !kubernetes_selects),
            forwarding: forwards.then_some(settings),
            misspelt_proxy: misspelt_proxy.is_some(),
            labels,
            warnings,
        })
    }
}

fn selection(
    annotations: &Labels,
    spec: &core::ServiceSpec,
    warnings: &mut Vec<Warning>,
) -> Selection {
    let keys = [keys::SELECTOR, keys::DANM_SELECTOR];
    let Some((key, text)) = keys.into_iter().find_map(|key| annotations.get_key_value(key)) else {
        return match spec.selector.clone().filter(|labels| !labels.is_empty()) {
            Some(labels) => Selection::Pods(Selector::from_labels(labels)),
            None => Selection::HandWritten,
        };
    };
    warnings.push(match Selector::parse(text) {
        Ok(selector) if !selector.is_empty() => return Selection::Pods(selector),
        Ok(_) => Warning::new(
            Reason::EmptySelector,
            format_args!("the selector in {key} is empty, so it picks no pod"),
            "write one like app=amf, or remove the annotation and write the endpoints by hand",
        ),
        Err(cause) => Warning::new(
            Reason::InvalidSelector,
            format_args!("the selector in {key} cannot be read: {cause}"),
            "write it as for kubectl, like app=amf,tier in (a,b)",
        ),
    });
    Selection::Nothing
}

fn port(port: &core::ServicePort) -> Port {
    // The API server keeps port numbers within 16 bits.
    let number = port.port as u16;
    Port {
        name: port.name.clone().unwrap_or_default(),
        protocol: protocol(port.protocol.as_deref()),
        port: number,
        target: match &port.target_port {
            Some(IntOrString::String(name)) => Target::Named(name.clone()),
            Some(IntOrString::Int(target @ 1..)) => Target::Number(*target as u16),
            _ => Target::Number(number),
        },
        app_protocol: port.app_protocol.clone(),
    }
}

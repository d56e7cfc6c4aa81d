//! How a Service wants to be forwarded.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ServiceSpec;
use sidelane_api::config::{self, HealthCheck, Limits, Mode, PortRange, Protocol, Span};
use sidelane_api::load;
use sidelane_api::validate::Problem;
use strum::{EnumString, VariantNames};

use super::placement::Placement;
use super::selector::{label_key, unquoted};
use super::service::AnnotationStyle;
use super::{
    IpFamily, Labels, Reason, Warning, access, import, is_near_miss, items, keys, protocol,
};

/// As in Kubernetes.
const DEFAULT_AFFINITY: Duration = Duration::from_secs(3 * 60 * 60);

/// What may follow our prefix in a Service's annotation.
#[derive(Clone, Copy, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub(super) enum Annotation {
    Network,
    Selector,
    Interface,
    VipNetwork,
    Vips,
    PortRanges,
    Egress,
    Limits,
    Mode,
    Hash,
    Tracking,
    Multihoming,
    AssociationGroup,
    IdleTimeout,
    Locality,
    TopologyKey,
    Rehome,
    HealthCheck,
    ClusterWeights,
}

/// Whether an annotation has our prefix and no meaning on a Service, or nearly has our prefix.
pub fn is_unknown(key: &str) -> bool {
    key.strip_prefix(keys::PREFIX)
        .map_or_else(|| meant_word(key).is_some(), |it| !Annotation::VARIANTS.contains(&it))
}

/// The word of an annotation whose prefix is a slip for ours.
fn meant_word(key: &str) -> Option<&str> {
    let (prefix, word) = key.split_once('/')?;
    let is_slip = prefix == keys::OUR_PROXY || is_near_miss(prefix, keys::OUR_MANAGER);
    (is_slip && Annotation::VARIANTS.contains(&word)).then_some(word)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// The ServiceNetwork that it names for its VIPs.
    pub vip_network: Option<String>,
    /// Its ports beyond those of `spec.ports`.
    pub port_ranges: Vec<(Protocol, PortRange)>,
    /// Present if `status.loadBalancer` is ours to fill.
    pub load_balancer: Option<VipRequest>,
    /// `None` leaves the choice to the target ports.
    pub mode: Option<Mode>,
    pub placement: Placement,
    /// The options that go to the dataplane as they are.
    pub options: config::Service,
    /// Whether a mistake makes any forwarding a guess, or unsafe.
    pub halted: bool,
    /// Whether its endpoints are an import's.
    pub imported: bool,
    /// Without these, all clusters' endpoints are equals.
    pub cluster_weights: Option<BTreeMap<String, u16>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VipRequest {
    /// Any address of each of these families.
    Any(Vec<IpFamily>),
    Exactly(Vec<IpAddr>),
}

impl Settings {
    /// Reads the settings. If forwarding is not our job, they are checked and no more.
    pub fn read(
        style: AnnotationStyle,
        proxy: Option<&str>,
        annotations: &Labels,
        spec: &ServiceSpec,
        forwards: bool,
        warnings: &mut Vec<Warning>,
    ) -> Self {
        let addresses = |list: &Option<Vec<String>>| {
            list.iter().flatten().filter_map(|text| text.parse().ok()).collect()
        };
        let mut settings = Self {
            cluster_ips: addresses(&spec.cluster_ips),
            external_ips: addresses(&spec.external_ips),
            mode: matches!(style, AnnotationStyle::Multus | AnnotationStyle::Import)
                .then_some(Mode::FullNat),
            imported: style == AnnotationStyle::Import,
            ..Self::default()
        };
        for (key, text) in annotations {
            if let Some(word) = key.strip_prefix(keys::PREFIX) {
                warnings.extend(settings.annotation(key, word, unquoted(text), forwards).err());
            } else if let Some(word) = meant_word(key) {
                let cause = format_args!("the annotation {key} has no effect");
                let remedy = format_args!("write {}{word}", keys::PREFIX);
                warnings.push(Warning::new(Reason::InvalidAnnotation, cause, remedy));
            }
        }
        if settings.imported {
            settings.read_import(annotations, warnings);
        }
        if !forwards {
            return settings;
        }
        if proxy.is_none() && style != AnnotationStyle::Danm {
            warnings.push(Warning::new(
                Reason::MissingProxyName,
                "kube-proxy also forwards this Service, on the primary network",
                format_args!("add the label {}: {}", keys::PROXY_NAME, keys::OUR_PROXY),
            ));
        }
        settings.load_balancer = vip_request(proxy, annotations, spec, warnings);
        settings.placement.read_fields(spec, warnings);
        settings.read_affinity(spec, warnings);
        for port in spec.ports.iter().flatten() {
            let protocol = protocol(port.protocol.as_deref());
            access::cut_out(&mut settings.port_ranges, protocol, port.port as u16);
        }
        match access::allow(annotations, spec) {
            Ok(allow) => settings.options.allow = allow,
            // Forwarding without the filter would let in those whom the user meant to keep out.
            Err(warning) => {
                settings.halted = true;
                warnings.push(warning);
            }
        }
        refuse_fields(annotations, spec, warnings);
        settings
    }

    pub fn asks_for(&self, address: IpAddr) -> bool {
        self.external_ips.contains(&address)
            || matches!(&self.load_balancer, Some(VipRequest::Exactly(all)) if all.contains(&address))
    }

    fn read_import(&mut self, annotations: &Labels, warnings: &mut Vec<Warning>) {
        let weights = annotations.get(keys::CLUSTER_WEIGHTS);
        self.cluster_weights = weights.map(|text| import::weights(text, warnings));
        if self.mode == Some(Mode::Dsr) {
            self.halted = true;
            warnings.push(Warning::new(
                Reason::InvalidAnnotation,
                "mode dsr reaches only the balancer's own link, so nothing is forwarded",
                "give an import a tunnel or NAT mode",
            ));
        }
    }

    fn annotation(
        &mut self,
        key: &str,
        word: &str,
        text: &str,
        forwards: bool,
    ) -> Result<(), Warning> {
        fn value<T: FromStr<Err: Display>>(key: &str, text: &str) -> Result<T, Warning> {
            text.to_lowercase().parse().map_err(|why| access::unreadable(key, why))
        }
        let switch = || match text.to_lowercase().as_str() {
            "true" => Ok(true),
            "false" => Ok(false),
            _ => Err(Warning::new(
                Reason::InvalidAnnotation,
                format_args!("the annotation {key} is `{text}`"),
                "use true or false",
            )),
        };
        let annotation = word.parse().map_err(|_| {
            let cause = format_args!("{key} is not an annotation of a Service");
            let remedy = format!("use one of {}", Annotation::VARIANTS.join(", "));
            Warning::new(Reason::InvalidAnnotation, cause, remedy)
        })?;
        let misplaced = |here: &str, remedy: &str| {
            let cause = format_args!("{key} has no effect on {here}");
            Err(Warning::new(Reason::NotHonoured, cause, remedy))
        };
        let options = &mut self.options;
        match annotation {
            Annotation::Selector | Annotation::Interface | Annotation::Egress if self.imported => {
                return misplaced("an import", "put it on the exported Service");
            }
            Annotation::ClusterWeights if self.imported => {}
            Annotation::ClusterWeights => {
                return misplaced("a Service", "put it on the ServiceImport");
            }
            Annotation::Network | Annotation::Selector | Annotation::Interface => return Ok(()),
            Annotation::Vips => {}
            Annotation::VipNetwork => self.vip_network = Some(text.to_owned()),
            Annotation::PortRanges => access::port_ranges(key, text, &mut self.port_ranges)?,
            Annotation::Egress => access::egress(key, text, &mut options.egress)?,
            Annotation::Limits => options.limits = Some(limits(key, text)?),
            Annotation::Mode => {
                self.mode = Some(value(key, text).inspect_err(|_| self.halted = true)?)
            }
            Annotation::Hash => options.hash = value(key, text)?,
            Annotation::Tracking => options.tracking = Some(switch()?),
            Annotation::Multihoming => options.multihoming = Some(switch()?),
            Annotation::AssociationGroup => options.association_group = Some(text.to_owned()),
            Annotation::HealthCheck => options.health_check = Some(health_check(key, text)?),
            // Without its rule, the Service would send clients to other nodes' backends.
            Annotation::Locality => {
                self.placement.policy = Some(value(key, text).inspect_err(|_| self.halted = true)?);
            }
            Annotation::TopologyKey if label_key(text).is_ok() => {
                self.placement.key = Some(text.to_owned())
            }
            Annotation::TopologyKey => {
                self.halted = true;
                return Err(Warning::new(
                    Reason::InvalidAnnotation,
                    format_args!("`{text}` in {key} is not the key of a label"),
                    format_args!("name one label of nodes, like {}", keys::ZONE),
                ));
            }
            Annotation::Rehome => self.placement.rehome = switch()?,
            Annotation::IdleTimeout => options.idle_timeout = Some(value(key, text)?),
        }
        if forwards {
            return Ok(());
        }
        let remedy = "remove it, or give the Service a cluster IP and the proxy name sidelane";
        misplaced("a Service that is headless or another proxy's", remedy)
    }

    fn read_affinity(&mut self, spec: &ServiceSpec, warnings: &mut Vec<Warning>) {
        if spec.session_affinity.as_deref() != Some("ClientIP") {
            return;
        }
        if !self.options.tracking() {
            let cause = "spec.sessionAffinity has no effect with sidelane.io/tracking: false";
            let remedy = "remove one of the two; sidelane.io/hash: source needs no tracking";
            return warnings.push(Warning::new(Reason::NotHonoured, cause, remedy));
        }
        let config = spec.session_affinity_config.as_ref();
        let seconds = config.and_then(|it| it.client_ip.as_ref()?.timeout_seconds);
        let timeout = seconds.map(|seconds| Duration::from_secs(seconds.unsigned_abs().into()));
        self.options.affinity = Some(Span(timeout.unwrap_or(DEFAULT_AFFINITY)));
    }
}

fn refuse_fields(annotations: &Labels, spec: &ServiceSpec, warnings: &mut Vec<Warning>) {
    for key in ["service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints"]
    {
        if annotations.get(key).is_some_and(|mode| !mode.eq_ignore_ascii_case("disabled")) {
            let remedy = "use spec.trafficDistribution: PreferSameZone instead";
            warnings.push(not_honoured(format_args!("the annotation {key}"), remedy));
        }
    }
    if spec.type_.as_deref() == Some("NodePort") {
        warnings.push(Warning::new(
            Reason::NodePortsIgnored,
            "the type is NodePort, but node ports are ignored on a secondary network",
            "use the cluster IP, or type LoadBalancer for a VIP from a pool",
        ));
    }
}

/// Reads the configuration's mapping, or a protocol alone.
fn health_check(key: &str, text: &str) -> Result<HealthCheck, Warning> {
    if !text.contains([':', '{']) {
        let protocol =
            text.parse().map_err(|why| refusal(key, why, "or write {protocol: tcp, port: 80}"));
        return Ok(HealthCheck { protocol: protocol?, ..HealthCheck::default() });
    }
    load::body(text.as_bytes()).map_err(|error| {
        let (cause, remedy) = first_problem(&error);
        refusal(key, cause, &remedy)
    })
}

/// A slip leaves the Service forwarded, since its connections matter more than its limits.
fn limits(key: &str, text: &str) -> Result<Limits, Warning> {
    let limits = match load::body::<Limits>(text.as_bytes()) {
        Ok(Limits { connections: Some(0), .. } | Limits { new_per_second: Some(0), .. }) => {
            Err(("0 would refuse every flow".into(), "give 1 or more".into()))
        }
        read => read.map_err(|error| first_problem(&error)),
    };
    limits.map_err(|(cause, remedy)| {
        let cause = format_args!("the annotation {key} is refused, so no limit applies: {cause}");
        Warning::new(Reason::InvalidAnnotation, cause, remedy)
    })
}

/// Its cause and its remedy.
fn first_problem(error: &load::Error) -> (String, String) {
    let Problem { key, cause, remedy } = &error.problems()[0].problem;
    (format!("{key}: {cause}").trim_start_matches(": ").into(), remedy.clone())
}

fn refusal(key: &str, cause: impl Display, remedy: &str) -> Warning {
    let cause = format_args!("the annotation {key} cannot be read: {cause}");
    Warning::new(Reason::InvalidAnnotation, cause, remedy)
}

pub(super) fn families(spec: &ServiceSpec) -> impl Iterator<Item = IpFamily> {
    spec.ip_families.iter().flatten().filter_map(|name| name.parse().ok())
}

fn not_honoured(what: impl Display, remedy: &str) -> Warning {
    let cause = format_args!("{what} is not honoured by this release");
    Warning::new(Reason::NotHonoured, cause, remedy)
}

fn vip_request(
    proxy: Option<&str>,
    annotations: &Labels,
    spec: &ServiceSpec,
    warnings: &mut Vec<Warning>,
) -> Option<VipRequest> {
    let mut keys = std::iter::once(keys::VIPS).chain(keys::METALLB_VIPS);
    let field = spec.load_balancer_ip.as_ref().map(|ip| ("spec.loadBalancerIP", ip));
    let asked = keys.find_map(|key| Some((key, annotations.get(key)?))).or(field);
    let asked = asked.filter(|(_, list)| items(list).next().is_some());
    let remedy = format!("use type LoadBalancer with loadBalancerClass {}", keys::OUR_CLASS);
    if spec.type_.as_deref() != Some("LoadBalancer") {
        if let Some((key, _)) = asked {
            let cause = format_args!("{key} is not honoured, since the type is not LoadBalancer");
            warnings.push(Warning::new(Reason::NotHonoured, cause, remedy));
        }
        return None;
    }
    let class = spec.load_balancer_class.as_deref();
    if !class.map_or(proxy == Some(keys::OUR_PROXY), |class| class == keys::OUR_CLASS) {
        let cause = "it gets no VIP from a pool, since its loadBalancerClass is not sidelane's";
        warnings.push(Warning::new(Reason::NotHonoured, cause, remedy));
        return None;
    }
    let Some((key, list)) = asked else {
        return Some(VipRequest::Any(families(spec).collect()));
    };
    let mut addresses = Vec::new();
    for item in items(list) {
        match item.parse::<IpAddr>() {
            Ok(address) if addresses.contains(&address) => {}
            Ok(address) => addresses.push(address),
            Err(_) => warnings.push(Warning::new(
                Reason::InvalidAnnotation,
                format_args!("`{item}` in {key} is not an address"),
                "write addresses without a prefix length, separated by commas",
            )),
        }
    }
    Some(VipRequest::Exactly(addresses))
}

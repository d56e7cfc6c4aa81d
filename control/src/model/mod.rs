//! What we keep of each watched object, read and checked once as it arrives.

pub mod access;
pub mod addressing;
mod bgp;
pub mod condition;
pub mod configured;
pub mod event;
pub mod import;
pub mod ipam;
pub mod keys;
pub mod multus;
pub mod network;
pub mod objects;
pub mod placement;
pub mod pod;
pub mod pools;
pub mod primary;
pub mod range;
pub mod record;
#[cfg(test)]
mod reference;
pub mod report;
pub mod selector;
pub mod service;
pub mod settings;
pub mod slice;
mod userspace;
mod warning;
pub mod write;

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::LeaseSpec;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;
use sidelane_api::config::Protocol;
pub use warning::{Reason, Warning};

/// Labels or annotations.
pub type Labels = BTreeMap<String, String>;

/// An object's name. The namespace of a cluster-scoped object is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(meta: &ObjectMeta) -> Self {
        let (namespace, name) = (meta.namespace.as_deref(), meta.name.as_deref());
        Self::new(namespace.unwrap_or_default(), name.unwrap_or_default())
    }

    pub fn metadata(&self) -> ObjectMeta {
        let (namespace, name) = (Some(self.namespace.to_string()), Some(self.name.to_string()));
        ObjectMeta { namespace, name, ..ObjectMeta::default() }
    }

    pub fn reference(&self, kind: &str, uid: &str) -> ObjectReference {
        let (namespace, name) = (Some(self.namespace.to_string()), Some(self.name.to_string()));
        let (kind, uid) = (Some(kind.into()), Some(uid.into()));
        ObjectReference { kind, namespace, name, uid, ..ObjectReference::default() }
    }

    /// Reads `namespace/name`, or a bare name that stands in `namespace`.
    pub fn parse(text: &str, namespace: &str) -> Self {
        let (namespace, name) = text.split_once('/').unwrap_or((namespace, text));
        Self::new(namespace.trim(), name.trim())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.labels.as_ref()?.get(key).map(String::as_str)
}

/// A hash that is the same in every process and release, for names that we derive.
pub fn digest(parts: &[&str]) -> u64 {
    parts.iter().fold(0, |seed, part| xxhash_rust::xxh3::xxh3_64_with_seed(part.as_bytes(), seed))
}

/// Whether `text` is a slip of the pen for `meant`.
pub fn is_near_miss(text: &str, meant: &str) -> bool {
    text != meant
        && text.len().abs_diff(meant.len()) <= 3
        && strsim::osa_distance(&text.to_lowercase(), meant) <= 2
}

/// Spelt as in the API.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

impl IpFamily {
    pub const BOTH: [Self; 2] = [Self::IPv4, Self::IPv6];
}

pub fn family(address: IpAddr) -> IpFamily {
    if address.is_ipv4() { IpFamily::IPv4 } else { IpFamily::IPv6 }
}

pub fn has_family(addresses: impl IntoIterator<Item = IpAddr>, like: IpAddr) -> bool {
    addresses.into_iter().any(|address| address.is_ipv4() == like.is_ipv4())
}

/// Whether the API server takes this as an endpoint. One that it refuses fails a whole slice.
pub fn is_routable(address: IpAddr) -> bool {
    let special = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(special || address.is_unspecified() || address.is_loopback() || address.is_multicast())
}

/// Reads an address, with or without a prefix length.
pub fn parse_address(text: &str) -> Option<IpAddr> {
    let address = text.split('/').next()?.trim().parse::<IpAddr>().ok()?;
    Some(address.to_canonical())
}

/// The items of a list in an annotation: `a,b` or `["a", "b"]`.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c.is_whitespace() || ",[]\"'".contains(c)).filter(|item| !item.is_empty())
}

pub fn joined(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A port's protocol as the API gives it, where absence means TCP.
pub fn protocol(text: Option<&str>) -> Protocol {
    text.and_then(|text| text.parse().ok()).unwrap_or(Protocol::Tcp)
}

pub fn protocol_name(protocol: Protocol) -> String {
    protocol.as_str().to_uppercase()
}

/// How long a Lease counts unless it is renewed.
pub fn lease_term(spec: &LeaseSpec) -> Option<Duration> {
    Some(Duration::from_secs(spec.lease_duration_seconds?.try_into().ok()?))
}

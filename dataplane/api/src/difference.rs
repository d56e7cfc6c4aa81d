//! How two configurations' networks and services differ.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{Config, Network, Service};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    /// As in `services[web].backends[red].weight`.
    pub key: String,
    /// `null` for what is added.
    pub old: Value,
    /// `null` for what is removed.
    pub new: Value,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { key, old: Value::Null, new } => write!(f, "+ {key}: {new}"),
            Self { key, old, new: Value::Null } => write!(f, "- {key}: {old}"),
            Self { key, old, new } => write!(f, "~ {key}: {old} -> {new}"),
        }
    }
}

/// Whether both mean the same, in whatever order.
pub fn is_none(old: &Config, new: &Config) -> bool {
    between("", old, new).is_empty()
}

pub fn of_networks(old: &[Network], new: &[Network]) -> Vec<Difference> {
    if old == new { Vec::new() } else { between("networks", old, new) }
}

/// Only the services that differ cost more than a comparison, and only when they are asked for.
pub fn of_services<'a>(
    old: impl Iterator<Item = &'a Service>,
    new: impl Iterator<Item = &'a Service>,
) -> impl Iterator<Item = Difference> {
    let mut pairs = BTreeMap::<_, [Option<&Service>; 2]>::new();
    for (side, service) in old.map(|it| (0, it)).chain(new.map(|it| (1, it))) {
        pairs.entry(&service.name).or_default()[side] = Some(service);
    }
    let changed = pairs.into_iter().filter(|(_, [old, new])| old != new);
    changed.flat_map(|(name, [old, new])| between(&format!("services[{name}]"), old, new))
}

fn between<T: Serialize>(key: &str, old: T, new: T) -> Vec<Difference> {
    let mut found = Vec::new();
    compare(key, &json!(old), &json!(new), &mut found);
    found
}

/// What an entry of the list under `key` is known by, if the order of that list means nothing.
pub fn identity(key: &str, entry: &Value) -> Option<String> {
    let candidates = match key.rsplit('.').next()? {
        "networks" | "services" | "groups" => vec![&entry["name"]],
        "backends" => vec![&entry["name"], &entry["addresses"][0], &entry["mac"]],
        "clients" => {
            let prefix: ipnet::IpNet = entry["prefix"].as_str()?.parse().ok()?;
            return Some(prefix.trunc().to_string());
        }
        _ => return None,
    };
    candidates.into_iter().find_map(Value::as_str).map(String::from)
}

fn by_identity<'a>(key: &str, list: &'a Value) -> Option<BTreeMap<String, &'a Value>> {
    let entries = if list.is_null() { &[][..] } else { list.as_array()? };
    entries.iter().map(|entry| Some((identity(key, entry)?, entry))).collect()
}

fn compare(key: &str, old: &Value, new: &Value, found: &mut Vec<Difference>) {
    if old == new {
        return;
    }
    if let (Value::Object(one), Value::Object(other)) = (old, new) {
        // A client's prefix is its identity, however it is spelt.
        let names = one.keys().chain(other.keys()).filter(|name| *name != "prefix");
        for name in names.collect::<BTreeSet<_>>() {
            compare(&format!("{key}.{name}"), &old[name], &new[name], found);
        }
    } else if let Some((old, new)) = by_identity(key, old).zip(by_identity(key, new)) {
        for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let [old, new] = [&old, &new].map(|all| all.get(name).copied().unwrap_or(&Value::Null));
            compare(&format!("{key}[{name}]"), old, new, found);
        }
    } else {
        found.push(Difference { key: key.into(), old: old.clone(), new: new.clone() });
    }
}

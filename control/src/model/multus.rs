//! A pod's `network-status` annotation, in the shapes that Multus and CNI plugins have given it.

use std::net::IpAddr;

use serde_json::Value;
use sidelane_api::config::Mac;

use super::{Labels, Name, is_routable, keys, parse_address, userspace};

/// One secondary interface of a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub network: Name,
    pub interface: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
    /// Whether it may be a kernel interface. Only the node can tell a VF's driver.
    pub kernel: bool,
}

/// What `keep` makes of each of the pod's secondary interfaces and its whole entry. `None`: no
/// status yet. The error is the cause.
pub fn read<T>(
    annotations: &Labels,
    namespace: &str,
    keep: impl Fn(Attachment, &Value) -> T,
) -> Option<Result<Vec<T>, String>> {
    let mut texts = keys::NETWORK_STATUS.iter().filter_map(|key| annotations.get(*key));
    let text = texts.find(|text| !text.trim().is_empty())?;
    let mut entries = match serde_json::from_str(text) {
        Ok(Value::Array(entries)) => entries,
        Ok(entry @ Value::Object(_)) => vec![entry],
        Ok(_) => return Some(Err("it is not a list".into())),
        Err(error) => return Some(Err(format!("it is not JSON ({error})"))),
    };
    userspace::complete(&mut entries, annotations);
    let requests = || requests(annotations, namespace);
    let secondary = entries.iter().filter(|entry| entry["default"] != true);
    let kept = |entry| Ok(attachment(entry, namespace, requests)?.map(|it| keep(it, entry)));
    Some(secondary.filter_map(|entry| kept(entry).transpose()).collect())
}

fn attachment(
    entry: &Value,
    namespace: &str,
    requests: impl Fn() -> Vec<(String, Name)>,
) -> Result<Option<Attachment>, String> {
    let name = entry["name"].as_str().unwrap_or_default();
    let interface = entry["interface"].as_str().filter(|name| !name.is_empty());
    // Older Multus leaves out the namespace, or the whole name; the pod's request has both.
    let requested = || {
        let found = requests().into_iter().find(|(asked, _)| Some(asked.as_str()) == interface);
        found.map(|(_, network)| network).filter(|found| name.is_empty() || *found.name == *name)
    };
    let written = || (!name.is_empty()).then(|| Name::parse(name, namespace));
    let network = if name.contains('/') { written() } else { requested().or_else(written) };
    let Some(network) = network else { return Ok(None) };

    let listed = match &entry["ips"] {
        Value::Array(listed) => listed.as_slice(),
        Value::Null => &[],
        one => std::slice::from_ref(one),
    };
    let mut addresses = Vec::new();
    for text in listed.iter().filter(|text| *text != "") {
        let address = text.as_str().and_then(parse_address);
        let address = address.ok_or_else(|| format!("{text} is not an address"))?;
        if is_routable(address) && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    let device = &entry["device-info"];
    let userspace = matches!(device["type"].as_str(), Some("memif" | "vhost-user"))
        || device["vdpa"]["driver"] == "vhost";
    let mac = entry["mac"].as_str().and_then(|text| text.parse::<Mac>().ok());
    Ok(Some(Attachment {
        network,
        interface: interface.map(str::to_owned),
        kernel: interface.is_some() && !userspace && !addresses.is_empty(),
        addresses,
        mac: mac.filter(|mac| mac.is_unicast()),
    }))
}

/// The interfaces that the pod asked for, with their networks.
pub fn requests(annotations: &Labels, namespace: &str) -> Vec<(String, Name)> {
    let Some(text) = annotations.get(keys::NETWORK_REQUESTS) else { return Vec::new() };
    let listed = serde_json::from_str::<Vec<Value>>(text);
    let asked: Vec<(Option<&str>, Name)> = match &listed {
        Ok(listed) => listed
            .iter()
            .map(|each| {
                let namespace = each["namespace"].as_str().unwrap_or(namespace);
                let name = each["name"].as_str().unwrap_or_default();
                (each["interface"].as_str(), Name::new(namespace, name))
            })
            .collect(),
        Err(_) => text
            .split(',')
            .map(|each| match each.split_once('@') {
                Some((network, interface)) => (Some(interface), Name::parse(network, namespace)),
                None => (None, Name::parse(each, namespace)),
            })
            .collect(),
    };
    let named = |((interface, network), number): ((Option<&str>, Name), usize)| {
        (interface.map_or_else(|| format!("net{number}"), |name| name.trim().into()), network)
    };
    asked.into_iter().zip(1..).map(named).collect()
}

//! The endpoints of a Service without any selector: hand-written or imported ones.

use std::collections::BTreeMap;

use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort};
use sidelane_api::config::Topology;

use super::members::{Member, Resolved};
use super::pod_addresses;
use super::trust::{self, EndpointSource};
use crate::index::Index;
use crate::model::service::{Port, Spec};
use crate::model::slice::{Origin, Slice};
use crate::model::{
    Reason, Warning, is_routable, joined, keys, parse_address, protocol, protocol_name,
};

pub fn add(resolved: &mut Resolved, index: &Index) {
    let slices = index.slices_of(&resolved.service.name);
    if slices.iter().any(|slice| slice.origin == Origin::SelectedMirror) {
        resolved.warnings.push(Warning::new(
            Reason::AddressNotBelieved,
            "the Endpoints object is the one that Kubernetes made from a former spec.selector, \
             with primary addresses",
            "add the annotation sidelane.io/selector, or write the Endpoints anew, without targetRef",
        ));
    }
    let imported = resolved.spec.forwarding.as_ref().is_some_and(|settings| settings.imported);
    let origin = if imported { Origin::Imported } else { Origin::HandWritten };
    let slices: Vec<_> = slices.iter().filter(|it| it.origin == origin).collect();
    let mut members = BTreeMap::<String, Member>::new();
    for slice in &slices {
        let ports: Vec<_> = resolved.spec.ports.iter().map(|port| target(port, slice)).collect();
        if !ports.is_empty() && ports.iter().all(Option::is_none) {
            continue;
        }
        let cluster = slice.label(keys::SOURCE_CLUSTER).filter(|_| imported);
        let owner = cluster.map_or("a hand-written endpoint".into(), |it| format!("cluster {it}"));
        // Pods of different clusters may have one name.
        let qualified = |name: String| cluster.map_or(name.clone(), |it| format!("{it}/{name}"));
        for endpoint in slice.endpoints() {
            let address = endpoint.addresses.first().and_then(|text| parse_address(text));
            let Some(address) = address.filter(|&address| is_routable(address)) else { continue };
            let source = EndpointSource::Slice { namespace: &resolved.service.name.namespace };
            let objection = |network| trust::objection(index, network, address, source, &owner);
            if let Some(warning) = resolved.access.network().and_then(objection) {
                resolved.warnings.push(warning);
                continue;
            }
            // A name is all that ties an IPv4 endpoint to its IPv6 twin.
            let referent = endpoint.target_ref.as_ref().and_then(|target| target.name.clone());
            let twin = |name: &String| {
                let known = members.get(name).map_or(&[][..], |member| &member.addresses);
                known.iter().all(|&it| it == address || it.is_ipv4() != address.is_ipv4())
            };
            let name = endpoint.hostname.clone().or(referent).map(qualified).filter(twin);
            let name = name.unwrap_or_else(|| qualified(address.to_string()));
            let conditions = endpoint.conditions.clone().unwrap_or_default();
            let member = members.entry(name.clone()).or_insert_with(|| Member {
                name,
                pod: None,
                cluster: cluster.map(str::to_owned),
                addresses: Vec::new(),
                mac: None,
                ports: ports.clone(),
                // An exported Service may publish addresses that are not ready.
                serving: conditions.serving.or(conditions.ready).unwrap_or(true)
                    || imported && conditions.ready == Some(true),
                terminating: conditions.terminating.unwrap_or(false),
                topology: topology(index, resolved.spec, endpoint),
            });
            if !member.addresses.contains(&address) {
                member.addresses.push(address);
            }
            member.ports.iter_mut().zip(&ports).for_each(|(own, port)| *own = own.or(*port));
        }
    }
    resolved.members = members.into_values().collect();

    let offered: Vec<_> = slices.iter().flat_map(|it| it.object.ports.iter().flatten()).collect();
    if slices.iter().any(|slice| !slice.endpoints().is_empty()) {
        let unmatched = |port: &&Port| slices.iter().all(|slice| target(port, slice).is_none());
        let unmatched = resolved.spec.ports.iter().filter(unmatched);
        resolved.warnings.extend(unmatched.map(|port| mismatch(port, &offered)));
    }
}

fn topology(index: &Index, spec: &Spec, endpoint: &Endpoint) -> Topology {
    let mut topology =
        pod_addresses::topology(index, endpoint.node_name.as_deref(), spec.node_labels());
    let zone = endpoint.zone.clone().filter(|_| spec.node_labels().any(|key| key == keys::ZONE));
    topology.extend(zone.map(|zone| (keys::ZONE.into(), zone)));
    topology
}

/// Kubernetes matches a slice's ports with the Service's by name and protocol, never by number.
fn target(port: &Port, slice: &Slice) -> Option<u16> {
    let found = slice.object.ports.iter().flatten().find(|offered| {
        offered.name.as_deref().unwrap_or_default() == port.name
            && protocol(offered.protocol.as_deref()) == port.protocol
    })?;
    found.port.map_or(Some(port.port), |number| number.try_into().ok().filter(|&it| it != 0))
}

fn mismatch(port: &Port, offered: &[&EndpointPort]) -> Warning {
    let named = |name: &str| match name {
        "" => "no name".to_owned(),
        name => format!("name {name}"),
    };
    let mut offered: Vec<_> = offered
        .iter()
        .map(|each| {
            let number = each.port.map_or("any".into(), |number| number.to_string());
            let name = named(each.name.as_deref().unwrap_or_default());
            format!("{number} ({name}, protocol {})", each.protocol.as_deref().unwrap_or("TCP"))
        })
        .collect();
    offered.sort();
    offered.dedup();
    let offered = if offered.is_empty() { "none".into() } else { joined(offered) };
    let (name, protocol) = (named(&port.name), protocol_name(port.protocol));
    Warning::new(
        Reason::PortMismatch,
        format_args!(
            "the Service's port {} ({name}, protocol {protocol}) does not match the ports of its \
             Endpoints: {offered}",
            port.port
        ),
        format_args!(
            "give the Endpoints' port {name} and protocol {protocol} (the default is TCP)"
        ),
    )
}

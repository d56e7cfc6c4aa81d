//! Stands in for what a tenant may not read, from what the controller has written in its namespace.

use std::collections::HashSet;
use std::net::IpAddr;

use crate::compute::members::Resolved;
use crate::compute::status::NOT_FORWARDED;
use crate::index::{Change, Index, Update};
use crate::model::network::ServiceNetwork;
use crate::model::service::Service;
use crate::model::slice::Origin;
use crate::model::{Name, Reason, Warning, keys, parse_address};

/// The addresses in the slices that the controller keeps for a Service.
fn published(index: &Index, service: &Name) -> HashSet<IpAddr> {
    let endpoints = index.slices_from(service, Origin::Ours).flat_map(|slice| slice.endpoints());
    endpoints.filter_map(|it| parse_address(it.addresses.first()?)).collect()
}

/// Gives the index a ServiceNetwork that admits the Service as far as the real one does. Its name
/// is empty if the Service's status does not have it.
pub fn assume_network(index: &mut Index, name: &Name) {
    let Some(service) = index.services.get(name) else { return };
    let valid = service.condition(keys::VALID);
    let is_of_vips =
        |message: &str| message.lines().take(1).any(|it| it.contains(keys::VIP_NETWORK));
    let verdict = valid.filter(|it| !is_of_vips(&it.message)).map(|it| it.reason.as_str());
    let Some(spec) =
        service.spec.as_ref().filter(|_| verdict != Some(Reason::UnknownNetwork.as_ref()))
    else {
        return;
    };
    let addresses = published(index, name);
    let all = index.pods.iter().flat_map(|pod| pod.attachments());
    let alike = all.filter(|it| it.addresses.iter().any(|address| addresses.contains(address)));
    let attachments: HashSet<_> = alike.map(|it| &it.network).chain([&spec.network]).collect();
    let is_admitted = verdict != Some(Reason::NetworkNotGranted.as_ref());
    let grant = service.grant().filter(|_| spec.vip_network().is_none());
    let network = ServiceNetwork {
        name: grant.map(|grant| grant.network.clone()).unwrap_or_default(),
        // Nothing else has these.
        gateway_addresses: vec![[169, 254, 0, 254].into(), [0xfe80, 0, 0, 0, 0, 0, 0, 0xfe].into()],
        attachments: attachments.into_iter().cloned().collect(),
        namespaces: Vec::from_iter(is_admitted.then(|| name.namespace.to_string())),
        ..ServiceNetwork::default()
    };
    let of_vips = spec.vip_network().filter(|name| !name.is_empty()).map(|name| ServiceNetwork {
        name: name.into(),
        backend_networks: vec![network.name.clone()],
        ..ServiceNetwork::default()
    });
    for network in [network].into_iter().chain(of_vips) {
        index.apply(Update::Network(Change::One(
            Name::new("", &network.name),
            Some(network.into()),
        )));
    }
}

/// Takes out the members that the controller does not believe, and gives its reasons.
pub fn defer_to_controller(index: &Index, resolved: &mut Resolved) {
    let Some(valid) = resolved.service.condition(keys::VALID) else { return };
    let (addresses, only_family) =
        (published(index, &resolved.service.name), &resolved.spec.only_family);
    for member in std::mem::take(&mut resolved.members) {
        let said = |address: String| {
            valid.message.lines().find(|it| it.starts_with(&format!("{address} of ")))
        };
        let names = member.addresses.iter().map(IpAddr::to_string);
        let said = names.chain(member.mac.map(|it| it.to_string())).find_map(said);
        let is_believed = match member.pod {
            Some(_) if !member.addresses.is_empty() && only_family.is_none() => {
                member.addresses.iter().any(|address| addresses.contains(address))
            }
            _ => said.is_none(),
        };
        if is_believed {
            resolved.members.push(member);
        } else if let Some((pod, _)) = member.pod {
            let why =
                said.unwrap_or("the controller has not published it; see the Service's Events");
            resolved.warnings.push(Warning::relayed(Reason::AddressNotBelieved, why).about(pod));
        }
    }
}

/// Whether the controller has found that no balancer could take the Service.
pub fn is_refused(service: &Service) -> bool {
    service.condition(keys::READY).is_some_and(|ready| ready.reason == NOT_FORWARDED)
}

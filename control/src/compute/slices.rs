//! The writes that bring a Service's slices in line with its members.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ahash::AHashMap;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::members::{Member, Resolved};
use crate::index::Index;
use crate::model::pod::Pod;
use crate::model::service::Selection;
use crate::model::slice::{Origin, Slice};
use crate::model::write::Write;
use crate::model::{IpFamily, Name, Reason, Warning, digest, family, keys, protocol_name};

/// As in Kubernetes' own slices: a tenth of the limit, so that a change is a small write.
const SLICE_SIZE: usize = 100;

/// What the endpoints of one slice have in common: the family, and each port's number.
type Shape<'a> = (IpFamily, &'a [Option<u16>]);

/// A member that is a pod.
type Holder<'a> = (&'a Member<'a>, &'a Pod);

/// What an endpoint is made from. Endpoints are large, so only those that are written are kept.
type Holding<'a> = (IpAddr, Holder<'a>);

/// Removes the slices of a Service that is gone or no longer ours.
pub fn remove(index: &Index, service: &Name) -> Vec<Write> {
    index.slices_from(service, Origin::Ours).map(Slice::deletion).collect()
}

pub fn update(index: &Index, resolved: &Resolved) -> Vec<Write> {
    let service = resolved.service;
    let slices = index.slices_of(&service.name);
    let mut unclaimed: Vec<_> = slices.iter().filter(|it| it.origin == Origin::Ours).collect();
    let mut names = (0..)
        .map(|number: u32| digest(&[&service.uid, &number.to_string()]) as u32)
        .map(|id| format!("{}-sidelane-{id:08x}", service.name.name))
        .filter(|name| index.slices.get(&Name::new(&service.name.namespace, name)).is_none());
    // Primary addresses leave DNS before secondary ones enter it.
    let mut writes = leftovers(resolved, &slices);
    let mut deletions = Vec::new();
    for (shape, wanted) in addresses(resolved) {
        let blank = blank(resolved, shape);
        let fits = |slice: &mut &&Slice| {
            slice.object.address_type == blank.address_type
                && slice.object.ports.iter().flatten().eq(blank.ports.iter().flatten())
        };
        let existing: Vec<&Slice> = unclaimed.extract_if(.., fits).copied().collect();
        let endpoint = |&(address, holder): &Holding| endpoint(index, resolved, holder, address);
        for (old, holdings) in distribute(&existing, wanted, &blank.metadata, endpoint) {
            let endpoints: Vec<_> = holdings.iter().map(endpoint).collect();
            if endpoints.is_empty() {
                deletions.extend(old.map(Slice::deletion));
                continue;
            }
            let mut slice = EndpointSlice { endpoints, ..blank.clone() };
            if let Some(old) = old.map(|old| &old.object.metadata) {
                slice.metadata.name = old.name.clone();
                slice.metadata.resource_version = old.resource_version.clone();
                slice.metadata.annotations = old.annotations.clone();
            } else {
                slice.metadata.name = names.next();
            }
            writes.push(Write::Slice(Box::new(slice)));
        }
    }
    // Last, so that an endpoint which moves between slices is never absent.
    writes.extend(deletions);
    writes.extend(unclaimed.into_iter().copied().map(Slice::deletion));
    writes
}

/// Warns of slices that somebody else keeps beside ours.
pub fn strangers(index: &Index, resolved: &Resolved) -> Option<Warning> {
    let spec = resolved.spec;
    let stranger = index.slices_from(&resolved.service.name, Origin::HandWritten).next()?;
    matches!(spec.selection, Selection::Pods(_)).then(|| {
        let effect = if spec.headless { "DNS will mix in its addresses" } else { "it is not used" };
        let name = stranger.name().name;
        Warning::new(
            Reason::NotHonoured,
            format_args!(
                "the Service has a selector and the hand-written slice {name}, so {effect}"
            ),
            "delete that slice or the Endpoints object that it mirrors, or remove the selector",
        )
    })
}

/// Kubernetes leaves its slices and its Endpoints object behind when `spec.selector` is removed.
fn leftovers(resolved: &Resolved, slices: &[&Slice]) -> Vec<Write> {
    let spec = resolved.spec;
    if spec.kubernetes_selects {
        return Vec::new();
    }
    let selected = slices.iter().copied().filter(|slice| slice.origin == Origin::Selected);
    let mut writes: Vec<_> = selected.map(Slice::deletion).collect();
    // Without a selector, the user may be about to fill that Endpoints object by hand.
    let mirrored = slices.iter().any(|slice| slice.origin == Origin::SelectedMirror);
    if mirrored && spec.selection != Selection::HandWritten {
        writes.push(Write::DeleteEndpoints(resolved.service.name.clone()));
    }
    writes
}

/// Leaves each endpoint in the slice that has it, and gives the slices that must be written.
fn distribute<'a>(
    existing: &[&'a Slice],
    mut wanted: AHashMap<IpAddr, Holder<'a>>,
    metadata: &ObjectMeta,
    endpoint: impl Fn(&Holding) -> Endpoint,
) -> Vec<(Option<&'a Slice>, Vec<Holding<'a>>)> {
    let (mut changed, mut unchanged) = (Vec::new(), Vec::new());
    for &slice in existing {
        let still_wanted =
            |old: &Endpoint| wanted.remove_entry(&old.addresses.first()?.parse().ok()?);
        let kept: Vec<_> = slice.endpoints().iter().filter_map(still_wanted).collect();
        let old = &slice.object.metadata;
        let same = !kept.is_empty()
            && kept.len() == slice.endpoints().len()
            && kept.iter().zip(slice.endpoints()).all(|(new, old)| endpoint(new) == *old)
            && (&old.labels, &old.owner_references)
                == (&metadata.labels, &metadata.owner_references);
        if same { &mut unchanged } else { &mut changed }.push((Some(slice), kept));
    }
    let mut new: Vec<_> = wanted.into_iter().collect();
    new.sort_unstable_by_key(|(address, _)| *address);
    let mut new = new.into_iter();
    // Slices that are written anyway take the new endpoints first.
    let mut spare = unchanged.into_iter().filter(|(_, kept)| kept.len() < SLICE_SIZE);
    for at in 0.. {
        if new.len() == 0 {
            break;
        }
        if at == changed.len() {
            changed.push(spare.next().unwrap_or_default());
        }
        let endpoints = &mut changed[at].1;
        endpoints.extend(new.by_ref().take(SLICE_SIZE.saturating_sub(endpoints.len())));
    }
    changed
}

fn addresses<'a>(resolved: &'a Resolved) -> BTreeMap<Shape<'a>, AHashMap<IpAddr, Holder<'a>>> {
    let mut groups = BTreeMap::<_, AHashMap<_, _>>::new();
    let only = resolved.spec.only_family;
    let holders = resolved.members.iter().filter_map(|member| Some((member, member.pod?.0)));
    // When an address is reused before its former pod is gone, the live pod has it.
    let (leaving, staying): (Vec<_>, Vec<_>) = holders.partition(|(member, _)| member.terminating);
    for (member, pod) in leaving.into_iter().chain(staying) {
        for &address in &member.addresses {
            if only.is_none_or(|only| only == family(address)) {
                let group = groups.entry((family(address), member.ports.as_slice())).or_default();
                group.insert(address, (member, pod));
            }
        }
    }
    groups
}

fn endpoint(index: &Index, resolved: &Resolved, (member, pod): Holder, ip: IpAddr) -> Endpoint {
    let dns_name = pod.dns_name.as_ref();
    let dns_name = dns_name.filter(|(_, subdomain)| **subdomain == *resolved.service.name.name);
    Endpoint {
        addresses: vec![ip.to_string()],
        conditions: Some(EndpointConditions {
            ready: Some(resolved.is_ready(member)),
            serving: Some(member.serving),
            terminating: Some(member.terminating),
        }),
        hostname: dns_name.map(|(hostname, _)| hostname.clone()),
        node_name: pod.node.clone(),
        zone: pod.node.as_ref().and_then(|node| index.node_label(node, keys::ZONE)).map(Into::into),
        target_ref: Some(pod.name.reference("Pod", &pod.uid)),
        ..Endpoint::default()
    }
}

fn blank(resolved: &Resolved, (family, numbers): Shape) -> EndpointSlice {
    let (service, spec) = (resolved.service, resolved.spec);
    let name = service.name.name.to_string();
    // The Service's labels include its proxy name, which keeps kube-proxy off the slice.
    let mut labels = spec.labels.clone();
    labels.insert(keys::SERVICE_NAME.into(), name.clone());
    labels.insert(keys::MANAGED_BY.into(), keys::OUR_MANAGER.into());
    labels.insert(keys::OWNER.into(), name.clone());
    if spec.headless {
        labels.insert(keys::HEADLESS.into(), String::new());
    }
    let ports = spec.ports.iter().zip(numbers).filter_map(|(port, number)| {
        Some(EndpointPort {
            name: Some(port.name.clone()),
            port: Some((*number)?.into()),
            protocol: Some(protocol_name(port.protocol)),
            app_protocol: port.app_protocol.clone(),
        })
    });
    EndpointSlice {
        metadata: ObjectMeta {
            namespace: Some(service.name.namespace.to_string()),
            labels: Some(labels),
            owner_references: Some(vec![OwnerReference {
                api_version: "v1".into(),
                kind: "Service".into(),
                name,
                uid: service.uid.clone(),
                controller: Some(true),
                block_owner_deletion: None,
            }]),
            ..ObjectMeta::default()
        },
        address_type: family.to_string(),
        ports: Some(ports.collect()),
        endpoints: Vec::new(),
    }
}

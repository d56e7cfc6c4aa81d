//! What an import is made of in this cluster: the ServiceImport, slices, and one or two Services.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::merge::{Merged, merge};
use super::objects::{API_VERSION, LocalService, ServiceImport};
use super::sources::Source;
use super::view::View;
use super::writer::{ApplyTarget, Step, slice_steps};
use crate::model::condition::Condition;
use crate::model::import::{dns_service, vip_service, weights};
use crate::model::settings::is_unknown;
use crate::model::slice::Origin;
use crate::model::{IpFamily, Labels, Name, family, joined, keys, label};

/// The writes that this cluster needs for one name.
pub fn plan(view: &View, name: &Name, sources: &[Source], now: Timestamp) -> Vec<Step> {
    // Namespaces are the same everywhere, and are never made for an import.
    if !view.has_namespace(&name.namespace) {
        return Vec::new();
    }
    let Some(merged) = merge(sources) else { return remove(view, name) };
    let plan = Plan { view, name, sources, merged };
    match view.imports.get(name) {
        None if sources.iter().all(|source| source.dropped) => remove(view, name),
        // The rest names the import as its owner, and follows when the watch shows its UID.
        None => vec![plan.import(None)],
        Some(import) if import.metadata.deletion_timestamp.is_some() => Vec::new(),
        Some(import) => plan.steps(import, now),
    }
}

fn remove(view: &View, name: &Name) -> Vec<Step> {
    let mut steps = imported_slices(view, name, Vec::new());
    // Until the broker is listed, a dropped cluster's export may be there.
    if view.published.listed {
        let services = [dns_service(name), vip_service(name)];
        steps.extend(services.into_iter().filter_map(|it| delete_service(view, name, it)));
        let import = view.imports.get(name).filter(|import| is_ours(import));
        let version = import.and_then(|it| it.metadata.resource_version.clone());
        steps.extend(version.map(|version| Step::DeleteImport(name.clone(), version)));
    }
    steps
}

/// Another implementation's ServiceImport is read, and never written.
fn is_ours(import: &ServiceImport) -> bool {
    label(&import.metadata, keys::OWNER).is_some()
}

fn our_service<'a>(view: &'a View, import: &Name, service: &Name) -> Option<&'a LocalService> {
    view.services.get(service).filter(|it| it.import.as_deref() == Some(&import.name))
}

fn delete_service(view: &View, import: &Name, name: Name) -> Option<Step> {
    let version = our_service(view, import, &name)?.version.clone();
    Some(Step::DeleteService(name, version))
}

fn imported_slices(view: &View, name: &Name, wanted: Vec<EndpointSlice>) -> Vec<Step> {
    let slices = view.slices.about(name).map(|it| &it.slice);
    slice_steps(wanted, slices.filter(|slice| slice.origin == Origin::Imported))
}

struct Plan<'a> {
    view: &'a View,
    name: &'a Name,
    sources: &'a [Source<'a>],
    merged: Merged<'a>,
}

impl Plan<'_> {
    fn steps(&self, import: &ServiceImport, now: Timestamp) -> Vec<Step> {
        let owner = OwnerReference {
            api_version: API_VERSION.into(),
            kind: "ServiceImport".into(),
            name: self.name.name.to_string(),
            uid: import.metadata.uid.clone().unwrap_or_default(),
            ..OwnerReference::default()
        };
        let mut steps = imported_slices(self.view, self.name, self.slices(&owner));
        let headless = json!({"spec": {"clusterIP": "None"}});
        steps.extend(self.service(dns_service(self.name), &owner, headless));
        let vip = vip_service(self.name);
        steps.extend(match settings(import) {
            Some(settings) => self.service(vip, &owner, self.balanced(settings)),
            None => delete_service(self.view, self.name, vip),
        });
        if is_ours(import) || import.spec.is_none() {
            steps.extend([self.import(Some(import)), self.status(import, now)]);
        }
        steps
    }

    fn is_taken(&self, service: &Name) -> bool {
        self.view.services.get(service).is_some()
            && our_service(self.view, self.name, service).is_none()
    }

    fn vip_holder(&self) -> Option<&LocalService> {
        our_service(self.view, self.name, &vip_service(self.name))
    }

    fn slices(&self, owner: &OwnerReference) -> Vec<EndpointSlice> {
        let (name, dns) = (self.name, dns_service(self.name));
        let mut slices = Vec::new();
        for source in self.sources {
            for exported in &source.slices {
                let mut slice = source.copy(exported, name, &name.namespace, &name.name);
                slice.metadata.owner_references = Some(vec![owner.clone()]);
                let labels = slice.metadata.labels.get_or_insert_default();
                labels.insert(keys::HEADLESS.into(), String::new());
                if !self.is_taken(&dns) {
                    labels.insert(keys::SERVICE_NAME.into(), dns.name.to_string());
                }
                slice.ports = slice.ports.map(|ports| self.merged.rename(&source.info, &ports));
                // Another cluster's node may have the name of one of ours.
                if source.cluster != self.view.cluster {
                    slice.endpoints.iter_mut().for_each(|endpoint| endpoint.node_name = None);
                }
                slices.push(slice);
            }
        }
        slices
    }

    fn service(&self, name: Name, owner: &OwnerReference, mut body: Value) -> Option<Step> {
        if self.is_taken(&name) {
            return None;
        }
        body["metadata"]["labels"][keys::IMPORT] = json!(&*self.name.name);
        body["metadata"]["ownerReferences"] = json!([owner]);
        body["spec"]["ports"] = json!(self.merged.ports());
        let seen = self.view.services.get(&name).map(|service| service.version.clone());
        Some(Step::Apply { target: ApplyTarget::Service, name, seen, forms: vec![body] })
    }

    fn balanced(&self, settings: Labels) -> Value {
        // Once given, a second family stays, so that a VIP does not come and go with the pods.
        let dual_stack = self.vip_holder().is_some_and(|service| service.dual_stack)
            || self.sources.iter().any(|source| source.families().contains(&IpFamily::IPv6));
        let mut spec = json!({
            "type": "LoadBalancer",
            "loadBalancerClass": keys::OUR_CLASS,
            "allocateLoadBalancerNodePorts": false,
            "ipFamilyPolicy": if dual_stack { "PreferDualStack" } else { "SingleStack" },
        });
        self.merged.properties().for_each(|(key, value)| spec[key] = value.clone());
        let labels = json!({keys::PROXY_NAME: keys::OUR_PROXY});
        json!({"metadata": {"labels": labels, "annotations": settings}, "spec": spec})
    }

    fn import(&self, old: Option<&ServiceImport>) -> Step {
        let oldest = self.merged.oldest;
        let mut metadata = json!({"labels": oldest.labels});
        metadata["labels"][keys::OWNER] = json!(&*self.name.name);
        // An empty map would be ours as a whole, and a user's own apply would conflict with it.
        if !oldest.annotations.is_empty() {
            metadata["annotations"] = json!(oldest.annotations);
        }
        let vips = self.vip_holder().map_or(&[][..], |service| &service.vips);
        let kind = if oldest.headless && vips.is_empty() { "Headless" } else { "ClusterSetIP" };
        // Older definitions of the API have no families, then only the properties whose names
        // start with "session", and the oldest have room for one address.
        let form = |most_ips: usize, prefix: &str| {
            let ips = &vips[..vips.len().min(most_ips)];
            let mut spec = json!({"type": kind, "ports": self.merged.ports(), "ips": ips});
            let properties = self.merged.properties().filter(|(key, _)| key.starts_with(prefix));
            properties.for_each(|(key, value)| spec[key] = value.clone());
            json!({"metadata": metadata, "spec": spec})
        };
        let mut newest = form(2, "");
        newest["spec"]["ipFamilies"] = json!(self.families(&vips[..vips.len().min(2)]));
        Step::Apply {
            target: ApplyTarget::Import,
            name: self.name.clone(),
            seen: old.and_then(|old| old.metadata.resource_version.clone()),
            forms: vec![newest, form(2, ""), form(2, "session"), form(1, "session")],
        }
    }

    /// The families of the VIPs, in their order, or else those in which any cluster has endpoints.
    fn families(&self, vips: &[IpAddr]) -> Vec<IpFamily> {
        if !vips.is_empty() {
            return vips.iter().map(|&vip| family(vip)).collect();
        }
        let all: BTreeSet<_> = self.sources.iter().flat_map(Source::families).collect();
        all.into_iter().collect()
    }

    fn status(&self, import: &ServiceImport, now: Timestamp) -> Step {
        let live = self.sources.iter().filter(|source| !source.dropped);
        let clusters: Vec<_> = live.map(|source| json!({"cluster": source.cluster})).collect();
        let ready = import.status.updated(&self.readiness(import), &import.metadata, now);
        Step::Apply {
            target: ApplyTarget::ImportStatus,
            name: self.name.clone(),
            seen: import.metadata.resource_version.clone(),
            forms: vec![
                json!({"status": {"clusters": clusters, "conditions": [ready]}}),
                json!({"status": {"clusters": clusters}}),
            ],
        }
    }

    fn readiness(&self, import: &ServiceImport) -> Condition {
        let unready =
            |reason: &str, message: String| Condition::new("Ready", false, reason, message);
        let (dns, settings) = (dns_service(self.name), settings(import));
        let mut wanted =
            [dns.clone()].into_iter().chain(settings.as_ref().map(|_| vip_service(self.name)));
        if let Some(taken) = wanted.find(|service| self.is_taken(service)) {
            let message = format!("the Service {taken} is somebody else's; rename it");
            return unready("NameInUse", message);
        }
        if self.sources.iter().all(|source| source.dropped) {
            let clusters = joined(self.sources.iter().map(|source| source.cluster));
            let message =
                format!("the lease of {clusters} is not renewed; check the controller there");
            return unready("NoLiveCluster", message);
        }
        let mut message = format!("it resolves as the Service {}", dns.name);
        if let Some(settings) = settings {
            let holder = self.vip_holder();
            match holder.and_then(|service| service.validity.as_ref()) {
                None => return unready("Pending", "the VIP is not allocated yet".into()),
                Some(it) if it.status != "True" => return unready(&it.reason, it.message.clone()),
                Some(_) => {}
            }
            message +=
                &format!(", and has the VIP {}", joined(holder.iter().flat_map(|it| &it.vips)));
            let weighted =
                settings.get(keys::CLUSTER_WEIGHTS).map(|it| weights(it, &mut Vec::new()));
            let is_absent = |cluster: &String| self.sources.iter().all(|it| it.cluster != cluster);
            let absent = joined(weighted.unwrap_or_default().into_keys().filter(is_absent));
            if !absent.is_empty() {
                message += &format!("; {absent} has a weight but no export");
            }
        }
        Condition::new("Ready", true, "Ready", message)
    }
}

/// The annotations for the VIP's Service, if the import has any of ours. With one that is misspelt,
/// that Service's conditions tell of the slip.
fn settings(import: &ServiceImport) -> Option<Labels> {
    let all = || import.metadata.annotations.iter().flatten();
    let is_read = |key: &str| {
        key.starts_with(keys::PREFIX)
            || is_unknown(key)
            || keys::METALLB_VIPS.contains(&key)
            || key == keys::SOURCE_RANGES
    };
    let read =
        all().filter(|(key, _)| is_read(key)).map(|(key, value)| (key.clone(), value.clone()));
    let asks = |key: &str| key == keys::NETWORK || is_unknown(key);
    all().any(|(key, _)| asks(key)).then(|| read.collect())
}

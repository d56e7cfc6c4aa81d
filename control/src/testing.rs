//! For unit tests: objects as JSON, and a stand-in for the API server that takes the controller's
//! writes.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sidelane_api::config;

use crate::compute::forwarding;
use crate::compute::members::resolve;
use crate::controller::planner::Planner;
use crate::index::{Change, Index, Update};
use crate::model::objects;
use crate::model::write::{Write, seconds};
use crate::model::{Name, joined, keys};

/// An object is named `namespace/name`, or stands in the namespace `a`.
pub fn name(text: &str) -> Name {
    Name::parse(text, "a")
}

/// A JSON merge patch.
pub fn merged(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub fn annotated(annotations: Value) -> Value {
    json!({"metadata": {"annotations": annotations}})
}

pub fn change<Object: DeserializeOwned, T: From<Object>>(name: &Name, object: &Value) -> Change<T> {
    let read = || Box::new(serde_json::from_value::<Object>(object.clone()).unwrap().into());
    Change::One(name.clone(), (!object.is_null()).then(read))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApiKind {
    Network,
    Namespace,
    Attachment,
    Service,
    Pod,
    Slice,
    Lease,
    Event,
}

#[derive(Default)]
pub struct World {
    pub index: Index,
    pub now: Timestamp,
    objects: BTreeMap<(ApiKind, Name), Value>,
    planner: Option<Planner>,
    count: u32,
}

impl World {
    /// With the network `lan`, for the namespaces `a` and `b`.
    pub fn new(spec: Value) -> Self {
        let mut world = Self::default();
        world.add_network(spec);
        world
    }

    pub fn add_network(&mut self, spec: Value) {
        let usual = json!({
            "attachments": ["a/lan"], "namespaces": ["a", "b"],
            "vipPools": ["10.1.0.192/28"], "podSubnets": ["10.1.0.0/24"],
        });
        self.patch(ApiKind::Network, "/lan", json!({"spec": merged(usual, spec)}));
    }

    /// A network that has VIPs for the Services of `lan`.
    pub fn add_vip_network(&mut self, name: &str, spec: Value) {
        let usual = json!({
            "attachments": [format!("edge/{name}")], "backendNetworks": ["lan"],
            "vipPools": ["192.0.2.0/28"], "podSubnets": ["192.0.2.0/24"],
        });
        self.patch(ApiKind::Network, &format!("/{name}"), json!({"spec": merged(usual, spec)}));
    }

    pub fn get(&self, kind: ApiKind, text: &str) -> &Value {
        self.objects.get(&(kind, name(text))).unwrap_or(&Value::Null)
    }

    /// Creates or changes an object. `null` deletes it.
    pub fn patch(&mut self, kind: ApiKind, text: &str, patch: Value) {
        self.count += 1;
        let name = name(text);
        let old = self.objects.remove(&(kind, name.clone())).unwrap_or_else(|| {
            json!({"metadata": {
                "name": &*name.name, "namespace": &*name.namespace,
                "uid": self.count.to_string(), "creationTimestamp": seconds(self.now),
            }})
        });
        let mut object = merged(old, patch);
        if !object.is_null() {
            object["metadata"]["resourceVersion"] = self.count.to_string().into();
            self.objects.insert((kind, name.clone()), object.clone());
        }
        self.index.apply(update(kind, &name, &object));
    }

    /// Of type LoadBalancer, for the pods with `app=NAME`.
    pub fn service(&mut self, text: &str, patch: Value) {
        let usual = json!({
            "metadata": {
                "labels": {keys::PROXY_NAME: keys::OUR_PROXY},
                "annotations": {keys::NETWORK: "a/lan", keys::SELECTOR: format!("app={}", name(text).name)},
            },
            "spec": {
                "type": "LoadBalancer", "loadBalancerClass": keys::OUR_CLASS, "ports": [{"port": 80}],
                "ipFamilies": ["IPv4"], "clusterIPs": [format!("10.96.{}.{}", self.count / 200, self.count % 200 + 1)],
            },
        });
        self.patch(ApiKind::Service, text, merged(usual, patch));
    }

    /// A ready pod that sets itself up. Its app is its name up to the dash.
    pub fn pod(&mut self, text: &str, address: &str, patch: Value) {
        let app = name(text).name.split('-').next().unwrap().to_owned();
        let usual = json!({
            "metadata": {"labels": {"app": app}, "annotations": {keys::BACKEND_SETUP: "self"}},
            "status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]},
        });
        self.patch(
            ApiKind::Pod,
            text,
            merged(merged(usual, attached(json!({"ips": [address]}))), patch),
        );
    }

    /// The hand-written endpoints of a Service.
    pub fn endpoints(&mut self, service: &str, addresses: &[&str]) {
        let endpoints: Vec<_> = addresses.iter().map(|it| json!({"addresses": [it]})).collect();
        let slice = json!({
            "metadata": {"labels": {keys::SERVICE_NAME: &*name(service).name}},
            "addressType": "IPv4", "ports": [{"port": 80}], "endpoints": endpoints,
        });
        self.patch(ApiKind::Slice, service, slice);
    }

    /// A replica that serves `lan`, unless `patch` says otherwise.
    pub fn balancer(&mut self, holder: &str, address: &str, patch: Value) {
        let lan = merged(json!({"serving": true, "addresses": [address]}), patch);
        let report = json!({"sharesFlows": true, "networks": {"lan": lan}});
        let lease = annotated(json!({keys::REPORT: report.to_string()}));
        self.patch(
            ApiKind::Lease,
            holder,
            merged(lease, json!({"spec": {"holderIdentity": holder}})),
        );
    }

    /// A new controller takes over.
    pub fn restart(&mut self) {
        (self.index, self.planner) = Default::default();
        for ((kind, name), object) in &self.objects {
            self.index.apply(update(*kind, name, object));
        }
    }

    pub fn wait(&mut self, seconds: i64) {
        self.now += SignedDuration::from_secs(seconds);
    }

    /// Runs the controller until it has nothing to write. Gives how many writes it made.
    pub fn settle(&mut self) -> usize {
        let mut planner = self.planner.take().unwrap_or_else(|| Planner::new(&mut self.index));
        let mut count = 0;
        for _ in 0..20 {
            let due = planner.due(&mut self.index, self.now);
            let mut writes: Vec<_> =
                due.iter().flat_map(|it| planner.plan(&self.index, it, self.now)).collect();
            writes.extend(planner.networks.writes(&self.index, &planner.allocator, self.now));
            if due.is_empty() && writes.is_empty() {
                self.planner = Some(planner);
                return count;
            }
            count += writes.len();
            writes.into_iter().for_each(|write| self.take(write));
        }
        panic!("the controller never comes to rest");
    }

    fn take(&mut self, write: Write) {
        let (kind, name, patch) = match write {
            Write::Slice(slice) => (ApiKind::Slice, Name::of(&slice.metadata), json!(slice)),
            Write::DeleteSlice { name, .. } => (ApiKind::Slice, name, Value::Null),
            Write::ServiceStatus { name, status, .. } => {
                (ApiKind::Service, name, json!({"status": status}))
            }
            Write::Event(event) => (ApiKind::Event, Name::of(&event.metadata), json!(event)),
            Write::DeleteEvent(name) => (ApiKind::Event, name, Value::Null),
            Write::NetworkStatus(name, status) => {
                let name = Name::new("", &name);
                self.objects.get_mut(&(ApiKind::Network, name.clone())).unwrap()["status"].take();
                (ApiKind::Network, name, json!({"status": status}))
            }
            other => panic!("{other:?}"),
        };
        self.patch(kind, &name.to_string(), patch);
    }

    pub fn vips(&mut self, service: &str) -> String {
        self.settle();
        joined(self.index.services.get(&name(service)).unwrap().ingress_addresses())
    }

    /// As `REASON: MESSAGE`.
    pub fn condition(&mut self, service: &str, kind: &str) -> String {
        self.settle();
        let found = self.index.services.get(&name(service)).unwrap().condition(kind);
        found.map(|it| format!("{}: {}", it.reason, it.message)).unwrap_or_default()
    }

    pub fn network_status(&mut self) -> Value {
        self.settle();
        self.get(ApiKind::Network, "/lan")["status"].clone()
    }

    /// The names of an object's Events, and each as `REASON: MESSAGE`.
    pub fn events(&mut self, subject: &str) -> BTreeMap<String, String> {
        self.settle();
        let its = self.objects.iter().filter(|(_, it)| it["involvedObject"]["name"] == subject);
        let text = |it: &Value| {
            format!("{}: {}", it["reason"].as_str().unwrap(), it["message"].as_str().unwrap())
        };
        its.map(|((_, name), event)| (name.to_string(), text(event))).collect()
    }

    pub fn forwarded(&mut self, service: &str) -> config::Service {
        self.settle();
        let resolved = resolve(&self.index, self.index.services.get(&name(service)).unwrap());
        forwarding::ideal_service(&resolved.unwrap(), &mut Vec::new()).expect("it is forwarded")
    }

    pub fn backends(&mut self, service: &str) -> String {
        joined(self.forwarded(service).backends.iter().map(config::Backend::identity))
    }
}

/// The patch that gives a pod one interface, on `lan` unless `entry` names another network.
pub fn attached(entry: Value) -> Value {
    let entry = merged(json!({"name": "a/lan", "interface": "net1"}), entry);
    annotated(json!({keys::NETWORK_STATUS[0]: json!([entry]).to_string()}))
}

fn update(kind: ApiKind, name: &Name, object: &Value) -> Update {
    match kind {
        ApiKind::Network => Update::Network(change::<objects::ServiceNetwork, _>(name, object)),
        ApiKind::Namespace => Update::Namespace(change::<objects::Namespace, _>(name, object)),
        ApiKind::Attachment => {
            Update::Ipam(change::<objects::AttachmentDefinition, _>(name, object))
        }
        ApiKind::Service => Update::Service(change::<core::Service, _>(name, object)),
        ApiKind::Pod => Update::Pod(change::<objects::Pod, _>(name, object)),
        ApiKind::Slice => Update::Slice(change::<EndpointSlice, _>(name, object)),
        ApiKind::Lease => Update::Balancer(change::<Lease, _>(name, object)),
        // The watch picks Events by their label.
        ApiKind::Event if object["type"] == "Normal" => {
            Update::Event(Change::One(name.clone(), None))
        }
        ApiKind::Event => Update::Event(change::<core::Event, _>(name, object)),
    }
}

#[track_caller]
pub fn assert_has(text: impl std::fmt::Debug, words: &str) {
    assert!(format!("{text:?}").contains(words), "`{words}` is not in {text:?}");
}

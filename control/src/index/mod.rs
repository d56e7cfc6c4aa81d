//! The watched objects, and which Services a change to one of them concerns.

pub mod addresses;
mod networks;
pub mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use self::addresses::{Key, Usage, Use, Uses};
use self::networks::AddressingOverrides;
use self::store::{Groups, Store};
use crate::model::event::WarningEvent;
use crate::model::ipam::Ipam;
use crate::model::network::ServiceNetwork;
use crate::model::pod::Pod;
use crate::model::report::Balancer;
use crate::model::selector::Selector;
use crate::model::service::{Selection, Service};
use crate::model::slice::{Origin, Slice};
use crate::model::{Labels, Name, digest, keys};

pub enum Change<T> {
    /// An object as it is now, or `None` if it is gone.
    One(Name, Option<Box<T>>),
    /// A fresh list. What it lacks is gone, whether or not we saw it go. Taken in the order of
    /// their names, its objects go into the index's ordered sets with few misses of the cache.
    All(BTreeMap<Name, Box<T>>),
}

pub enum Update {
    Network(Change<ServiceNetwork>),
    Service(Change<Service>),
    Pod(Change<Pod>),
    Slice(Change<Slice>),
    /// An imported slice, for a role whose other watch leaves out all that are ours.
    Copy(Change<Slice>),
    Node(Change<Labels>),
    Namespace(Change<Labels>),
    Ipam(Change<Ipam>),
    Balancer(Change<Balancer>),
    Event(Change<WarningEvent>),
}

/// What has to be computed again.
#[derive(Default)]
pub struct Dirty {
    pub networks: bool,
    /// Whether an attachment's IPAM or a balancer's report has changed.
    pub addressing: bool,
    /// The networks whose objects have changed, if only in their status.
    pub statuses: BTreeSet<String>,
    /// Those that pods or slices have begun or ceased to use.
    pub addresses: Vec<IpAddr>,
    nodes: bool,
    pub services: BTreeSet<Name>,
    pub pods: BTreeSet<Name>,
}

#[derive(Default)]
pub struct Index {
    pub networks: Store<ServiceNetwork>,
    pub services: Store<Service>,
    pub pods: Store<Pod>,
    pub slices: Store<Slice>,
    copies: Store<Slice>,
    nodes: Store<Labels>,
    namespaces: Store<Labels>,
    pub ipams: Store<Ipam>,
    pub balancers: Store<Balancer>,
    events: Store<WarningEvent>,
    events_by_service: Groups<Name>,
    pub uses: Uses,
    /// Counts the updates since the first list of pods.
    updates: u64,
    overrides: AddressingOverrides,
    /// Pods under each of their labels and under their namespace. The keys are hashes; a
    /// collision only adds candidates.
    pods_by_label: Groups<u64>,
    pods_by_node: Groups<u64>,
    /// Services under one label that their pods must have, or else under their namespace.
    services_by_label: Groups<u64>,
    label_of_service: HashMap<Name, u64>,
    slices_by_service: Groups<Name>,
    dirty: Dirty,
}

impl Index {
    /// Returns whether the update was the first whole list of its kind of object.
    pub fn apply(&mut self, update: Update) -> bool {
        self.updates += u64::from(self.pods.listed);
        match update {
            Update::Network(mut change) => {
                self.overrides.apply(&mut change);
                self.change(change, |it| &mut it.networks, Self::network_changed)
            }
            Update::Service(change) => {
                self.change(change, |it| &mut it.services, Self::service_changed)
            }
            Update::Pod(change) => self.change(change, |it| &mut it.pods, Self::pod_changed),
            Update::Slice(change) => self.change(change, |it| &mut it.slices, Self::slice_changed),
            Update::Copy(change) => self.change(change, |it| &mut it.copies, Self::slice_changed),
            Update::Node(change) => self.change(change, |it| &mut it.nodes, Self::node_changed),
            Update::Namespace(change) => {
                self.change(change, |it| &mut it.namespaces, Self::namespace_changed)
            }
            Update::Ipam(change) => {
                self.change(change, |it| &mut it.ipams, |it, _, _| it.dirty.addressing = true)
            }
            Update::Balancer(change) => {
                self.change(change, |it| &mut it.balancers, Self::balancer_changed)
            }
            Update::Event(change) => self.change(change, |it| &mut it.events, Self::event_changed),
        }
    }

    /// Has the networks, and so every Service, computed again.
    pub fn touch_networks(&mut self) {
        self.dirty.networks = true;
    }

    pub fn touch_services(&mut self, names: impl IntoIterator<Item = Name>) {
        self.dirty.services.extend(names);
    }

    pub fn take_dirty(&mut self) -> Dirty {
        let mut dirty = std::mem::take(&mut self.dirty);
        if dirty.networks {
            dirty.services.extend(self.services.objects.keys().cloned());
        } else if dirty.nodes {
            // Hand-written endpoints may name nodes too.
            let is_placed = |service: &&Service| {
                service.spec.as_ref().is_some_and(|spec| {
                    spec.selection == Selection::HandWritten && spec.node_labels().next().is_some()
                })
            };
            dirty.services.extend(self.services.iter().filter(is_placed).map(|it| it.name.clone()));
        }
        dirty
    }

    /// The Warnings that a Service and its pods show on its account.
    pub fn events_of(&self, service: &Name) -> impl Iterator<Item = (&Name, &WarningEvent)> {
        let names = self.events_by_service.get(service);
        names.filter_map(|name| Some((name, self.events.get(name)?)))
    }

    /// The pods that a selector picks, by name.
    pub fn select(&self, namespace: &str, selector: &Selector) -> Vec<&Pod> {
        let rarest = label_keys(namespace, selector.required_labels())
            .min_by_key(|key| self.pods_by_label.len(key));
        let candidates = rarest.iter().flat_map(|key| self.pods_by_label.get(key));
        candidates
            .filter_map(|name| self.pods.get(name))
            .filter(|pod| *pod.name.namespace == *namespace && selector.matches(&pod.labels))
            .collect()
    }

    /// A Service's slices, whoever wrote them, by name.
    pub fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        self.slices_by_service.get(service).filter_map(|name| self.slice(name)).collect()
    }

    pub fn slices_from(&self, service: &Name, origin: Origin) -> impl Iterator<Item = &Slice> {
        self.slices_of(service).into_iter().filter(move |slice| slice.origin == origin)
    }

    /// A node's name stands for its hostname label: it is unique, and known before the node is.
    pub fn node_label<'a>(&'a self, node: &'a str, key: &str) -> Option<&'a str> {
        if key == keys::HOSTNAME {
            return Some(node);
        }
        self.nodes.get(&Name::new("", node))?.get(key).map(String::as_str)
    }

    fn slice(&self, name: &Name) -> Option<&Slice> {
        self.slices.get(name).or_else(|| self.copies.get(name))
    }

    /// Stores a change, and calls `changed` with the former state of each object that differs.
    fn change<T: PartialEq>(
        &mut self,
        change: Change<T>,
        store: fn(&mut Self) -> &mut Store<T>,
        changed: fn(&mut Self, &Name, Option<T>),
    ) -> bool {
        let is_first_list = matches!(change, Change::All(_)) && !store(self).listed;
        for (name, new) in store(self).differences(change) {
            let old = store(self).set(&name, new);
            changed(self, &name, old);
        }
        store(self).listed |= is_first_list;
        is_first_list
    }

    fn event_changed(&mut self, name: &Name, old: Option<WarningEvent>) {
        if let Some(WarningEvent { service, .. }) = old {
            self.events_by_service.remove(service.clone(), name);
            self.dirty.services.insert(service);
        }
        if let Some(WarningEvent { service, .. }) = self.events.get(name) {
            self.events_by_service.insert(service.clone(), name);
            self.dirty.services.insert(service.clone());
        }
    }

    /// Marks the Services that have these as endpoints, other than by the pods of `except`.
    fn touch_users(&mut self, keys: impl IntoIterator<Item = Key>, except: Option<&str>) {
        let mut services = Vec::new();
        for Use { object, usage, .. } in keys.into_iter().flat_map(|key| self.uses.of(key)) {
            match usage {
                Usage::Pod { .. } if except != Some(&object.namespace) => {
                    services.extend(
                        self.pods.get(object).into_iter().flat_map(|it| self.selecting(it)),
                    );
                    self.dirty.pods.insert(object.clone());
                }
                Usage::Endpoint { service } => services.push(service.clone()),
                _ => {}
            }
        }
        self.dirty.services.extend(services);
    }

    fn note_addresses(&mut self, keys: &[Key]) {
        self.dirty.addresses.extend(keys.iter().filter_map(|key| match key {
            Key::Address(address) => Some(*address),
            Key::Mac(_) => None,
        }));
    }

    fn node_changed(&mut self, name: &Name, _: Option<Labels>) {
        let here: Vec<_> = self.pods_by_node.get(&digest(&[&name.name])).cloned().collect();
        let pods = here.iter().filter_map(|name| self.pods.get(name));
        let services: Vec<_> = pods.flat_map(|pod| self.selecting(pod)).collect();
        self.dirty.services.extend(services);
        self.dirty.pods.extend(here);
        self.dirty.nodes = true;
    }

    fn service_changed(&mut self, name: &Name, old: Option<Service>) {
        let new = self.services.get(name);
        if old.as_ref().map(|it| &it.spec) != new.map(|it| &it.spec) {
            let selectors = old.iter().chain(new).filter_map(Service::selector);
            let pods = selectors.flat_map(|selector| self.select(&name.namespace, selector));
            let gated: Vec<_> =
                pods.filter(|it| it.is_at_the_gate()).map(|it| it.name.clone()).collect();
            self.dirty.pods.extend(gated);
        }
        let [had, has] = [old.as_ref(), new].map(addresses::of_service);
        let changed = self.uses.replace(name, had, has, Default::default());
        self.touch_users(changed, None);
        if let Some(key) = self.label_of_service.remove(name) {
            self.services_by_label.remove(key, name);
        }
        // The label with the fewest Services, so that one which all share slows nothing down.
        let key = self.services.get(name).and_then(Service::selector).map(|selector| {
            let keys = selector.required_labels().map(|(k, v)| digest(&[&name.namespace, k, v]));
            let rarest = keys.min_by_key(|key| self.services_by_label.len(key));
            rarest.unwrap_or_else(|| digest(&[&name.namespace]))
        });
        if let Some(key) = key {
            self.services_by_label.insert(key, name);
            self.label_of_service.insert(name.clone(), key);
        }
        self.dirty.services.insert(name.clone());
    }

    fn pod_changed(&mut self, name: &Name, old: Option<Pod>) {
        let new = self.pods.get(name);
        let services: Vec<_> = old.iter().chain(new).flat_map(|pod| self.selecting(pod)).collect();
        old.iter().flat_map(pod_keys).for_each(|key| self.pods_by_label.remove(key, name));
        new.into_iter().flat_map(pod_keys).for_each(|key| self.pods_by_label.insert(key, name));
        let node_key = |pod: &Pod| Some(digest(&[pod.node.as_deref()?]));
        old.iter().filter_map(node_key).for_each(|key| self.pods_by_node.remove(key, name));
        new.into_iter().filter_map(node_key).for_each(|key| self.pods_by_node.insert(key, name));
        self.dirty.services.extend(services);
        self.dirty.pods.insert(name.clone());
        let since = new.map(|pod| (self.updates, pod.created, pod.revision.0)).unwrap_or_default();
        let [had, has] = [old.as_ref(), new].map(addresses::of_pod);
        let changed = self.uses.replace(name, had, has, since);
        self.note_addresses(&changed);
        self.touch_users(changed, Some(&name.namespace));
    }

    fn slice_changed(&mut self, name: &Name, old: Option<Slice>) {
        let [had, has] = [old.as_ref(), self.slice(name)].map(addresses::of_slice);
        let changed = self.uses.replace(name, had, has, Default::default());
        self.note_addresses(&changed);
        if let Some(service) = old.and_then(|old| old.service) {
            self.slices_by_service.remove(service.clone(), name);
            self.dirty.services.insert(service);
        }
        if let Some(service) = self.slice(name).and_then(|new| new.service.clone()) {
            self.slices_by_service.insert(service.clone(), name);
            self.dirty.services.insert(service);
        }
    }

    /// The Services whose selectors pick a pod.
    pub fn selecting(&self, pod: &Pod) -> Vec<Name> {
        let picks = |name: &&Name| {
            let selector = self.services.get(name).and_then(Service::selector);
            selector.is_some_and(|selector| selector.matches(&pod.labels))
        };
        let candidates = pod_keys(pod).flat_map(|key| self.services_by_label.get(&key));
        candidates.filter(picks).cloned().collect()
    }
}

fn pod_keys(pod: &Pod) -> impl Iterator<Item = u64> {
    let labels = pod.labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    label_keys(&pod.name.namespace, labels)
}

fn label_keys<'a>(
    namespace: &str,
    labels: impl Iterator<Item = (&'a str, &'a str)>,
) -> impl Iterator<Item = u64> {
    labels.map(move |(key, value)| digest(&[namespace, key, value])).chain([digest(&[namespace])])
}

//! The watched objects, and which Services a change to one of them concerns.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use ahash::RandomState;

use crate::model::network::ServiceNetwork;
use crate::model::pod::Pod;
use crate::model::selector::Selector;
use crate::model::service::{Selection, Service};
use crate::model::slice::{Node, Slice};
use crate::model::{Name, digest, keys};

pub enum Change<T> {
    /// An object as it is now, or `None` if it is gone.
    One(Name, Option<Box<T>>),
    /// A fresh list. What it lacks is gone, whether or not we saw it go.
    All(HashMap<Name, T>),
}

pub enum Update {
    Network(Change<ServiceNetwork>),
    Service(Change<Service>),
    Pod(Change<Pod>),
    Slice(Change<Slice>),
    /// An imported slice, for a role whose other watch leaves out all that are ours.
    Copy(Change<Slice>),
    Node(Change<Node>),
}

/// What has to be computed again.
#[derive(Default)]
pub struct Dirty {
    pub networks: bool,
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
    nodes: Store<Node>,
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
        match update {
            Update::Network(change) => {
                self.change(change, |it| &mut it.networks, Self::network_changed)
            }
            Update::Service(change) => {
                self.change(change, |it| &mut it.services, Self::service_changed)
            }
            Update::Pod(change) => self.change(change, |it| &mut it.pods, Self::pod_changed),
            Update::Slice(change) => self.change(change, |it| &mut it.slices, Self::slice_changed),
            Update::Copy(change) => self.change(change, |it| &mut it.copies, Self::slice_changed),
            Update::Node(change) => self.change(change, |it| &mut it.nodes, Self::node_changed),
        }
    }

    /// Has the networks, and so every Service, computed again.
    pub fn touch_networks(&mut self) {
        self.dirty.networks = true;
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

    /// The ServiceNetwork that lists an attachment; of several, the oldest.
    pub fn network_of(&self, attachment: &Name) -> Option<&ServiceNetwork> {
        let listing = self.networks.iter().filter(|it| it.attachments.contains(attachment));
        listing.min_by_key(|network| (network.created, &network.name))
    }

    /// An attachment that an older ServiceNetwork lists too is that one's.
    pub fn belongs_to(&self, attachment: &Name, network: &ServiceNetwork) -> bool {
        self.network_of(attachment).is_some_and(|owner| owner.name == network.name)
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

    /// A node's name stands for its hostname label: it is unique, and known before the node is.
    pub fn node_label<'a>(&'a self, node: &'a str, key: &str) -> Option<&'a str> {
        if key == keys::HOSTNAME {
            return Some(node);
        }
        self.nodes.get(&Name::new("", node))?.labels.get(key).map(String::as_str)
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
        let set = |index: &mut Self, name: Name, new: Option<T>| {
            let objects = &mut store(index).objects;
            if objects.get(&name).map(Box::as_ref) != new.as_ref() {
                let old = match new {
                    Some(new) => objects.insert(name.clone(), Box::new(new)),
                    None => objects.remove(&name),
                };
                changed(index, &name, old.map(|old| *old));
            }
        };
        match change {
            Change::One(name, new) => {
                set(self, name, new.map(|new| *new));
                false
            }
            Change::All(listed) => {
                let known = store(self).objects.keys();
                let gone: Vec<_> =
                    known.filter(|name| !listed.contains_key(name)).cloned().collect();
                gone.into_iter().for_each(|name| set(self, name, None));
                listed.into_iter().for_each(|(name, new)| set(self, name, Some(new)));
                !std::mem::replace(&mut store(self).listed, true)
            }
        }
    }

    fn network_changed(&mut self, _: &Name, _: Option<ServiceNetwork>) {
        self.dirty.networks = true;
    }

    fn node_changed(&mut self, name: &Name, _: Option<Node>) {
        let here: Vec<_> = self.pods_by_node.get(&digest(&[&name.name])).cloned().collect();
        let pods = here.iter().filter_map(|name| self.pods.get(name));
        let services: Vec<_> = pods.flat_map(|pod| self.selecting(pod)).collect();
        self.dirty.services.extend(services);
        self.dirty.pods.extend(here);
        self.dirty.nodes = true;
    }

    fn service_changed(&mut self, name: &Name, _: Option<Service>) {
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
    }

    fn slice_changed(&mut self, name: &Name, old: Option<Slice>) {
        if let Some(service) = old.and_then(|old| old.service) {
            self.slices_by_service.remove(service.clone(), name);
            self.dirty.services.insert(service);
        }
        if let Some(service) = self.slice(name).and_then(|new| new.service.clone()) {
            self.slices_by_service.insert(service.clone(), name);
            self.dirty.services.insert(service);
        }
    }

    fn selecting(&self, pod: &Pod) -> Vec<Name> {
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

/// The objects of one kind.
pub struct Store<T> {
    objects: HashMap<Name, Box<T>, RandomState>,
    listed: bool,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { objects: HashMap::default(), listed: false }
    }
}

impl<T> Store<T> {
    pub fn get(&self, name: &Name) -> Option<&T> {
        self.objects.get(name).map(Box::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.objects.values().map(Box::as_ref)
    }
}

/// Names under keys. They are kept in order, so that a change of one pod sorts no large Service.
#[derive(Default)]
struct Groups<Key>(HashMap<Key, BTreeSet<Name>, RandomState>);

impl<Key: Eq + Hash> Groups<Key> {
    fn insert(&mut self, key: Key, name: &Name) {
        self.0.entry(key).or_default().insert(name.clone());
    }

    fn remove(&mut self, key: Key, name: &Name) {
        if self.0.get_mut(&key).is_some_and(|names| names.remove(name) && names.is_empty()) {
            self.0.remove(&key);
        }
    }

    fn get(&self, key: &Key) -> std::iter::Flatten<std::option::IntoIter<&BTreeSet<Name>>> {
        self.0.get(key).into_iter().flatten()
    }

    fn len(&self, key: &Key) -> usize {
        self.0.get(key).map_or(0, BTreeSet::len)
    }
}

//! This cluster and the broker as the watches show them, and which names a change concerns.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use super::inventory;
use super::objects::{
    ClustersetSlice, Lease, LocalService, Namespace, ServiceExport, ServiceImport,
};
use super::peers::{Liveness, Peers};
use super::sources::slice_id;
use crate::index::Change;
use crate::index::store::{Groups, Store};
use crate::model::import::{DNS_SUFFIX, VIP_SUFFIX};
use crate::model::slice::Origin;
use crate::model::{Name, keys};

pub enum Update {
    Namespace(Change<Namespace>),
    Export(Change<ServiceExport>),
    Import(Change<ServiceImport>),
    Service(Change<LocalService>),
    Slice(Change<ClustersetSlice>),
    /// A slice in the broker.
    Published(Change<ClustersetSlice>),
    Lease(Change<Lease>),
    /// How an attempt to renew our own lease ended.
    Renewal(Result<(), String>),
}

pub struct View {
    pub cluster: String,
    namespaces: Cache<Namespace>,
    pub exports: Cache<ServiceExport>,
    pub imports: Cache<ServiceImport>,
    pub services: Cache<LocalService>,
    pub slices: Cache<ClustersetSlice>,
    pub published: Cache<ClustersetSlice>,
    pub peers: Peers,
    /// `None` until the broker has been tried.
    pub renewal: Option<Result<(), String>>,
    /// The clusters that have had all their slices in the broker since we last listed it.
    complete: BTreeSet<String>,
    /// The clusters and ids of the others' slices that we have seen deleted.
    withdrawn: BTreeSet<(String, String)>,
    dirty: BTreeSet<Name>,
}

impl View {
    pub fn new(cluster: String, term: Duration) -> Self {
        Self {
            peers: Peers::new(cluster.clone(), term),
            cluster,
            namespaces: Cache::new(|name, _| Some(name.clone())),
            exports: Cache::new(|name, _| Some(name.clone())),
            imports: Cache::new(|name, _| Some(name.clone())),
            services: Cache::new(import_of_service),
            slices: Cache::new(service_of_slice),
            published: Cache::new(service_of_published),
            renewal: None,
            complete: BTreeSet::new(),
            withdrawn: BTreeSet::new(),
            dirty: BTreeSet::new(),
        }
    }

    /// Whether all that is in this cluster has been listed.
    pub fn is_whole(&self) -> bool {
        self.namespaces.listed
            && self.exports.listed
            && self.imports.listed
            && self.services.listed
            && self.slices.listed
    }

    /// By convention, the UID of this namespace identifies a cluster.
    pub fn identity(&self) -> String {
        let system = self.namespaces.get(&Name::new("", "kube-system"));
        system.map_or(&self.cluster, |namespace| &namespace.uid).clone()
    }

    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces.get(&Name::new("", name)).is_some_and(|namespace| !namespace.deleted)
    }

    /// Whether the broker's lack of one of a cluster's slices means that there is none.
    pub fn trusts_absence(&self, cluster: &str, id: &str) -> bool {
        self.complete.contains(cluster) || self.withdrawn.contains(&(cluster.into(), id.into()))
    }

    pub fn take_dirty(&mut self) -> BTreeSet<Name> {
        std::mem::take(&mut self.dirty)
    }

    pub fn apply(&mut self, update: Update, now: Timestamp) {
        let dirty = &mut self.dirty;
        match update {
            Update::Export(change) => self.exports.apply(change, dirty),
            Update::Import(change) => self.imports.apply(change, dirty),
            Update::Slice(change) => self.slices.apply(change, dirty),
            Update::Service(change) => {
                // A Service that is in the way of an import may be exported itself.
                match &change {
                    Change::One(name, _) => drop(dirty.insert(name.clone())),
                    Change::All(_) => dirty.extend(self.exports.subjects()),
                }
                self.services.apply(change, dirty);
            }
            Update::Namespace(change) => {
                let mut changed = BTreeSet::new();
                self.namespaces.apply(change, &mut changed);
                let within = |it: &Name| changed.contains(&Name::new("", &it.namespace));
                dirty.extend(self.published.subjects().filter(within));
            }
            Update::Published(change) => self.note_published(change),
            Update::Lease(change) => self.hear(change, now),
            Update::Renewal(outcome) => {
                if outcome.is_ok() {
                    self.peers.renewed();
                }
                if self.renewal.replace(outcome) != self.renewal {
                    self.touch_all();
                }
            }
        }
    }

    fn note_published(&mut self, change: Change<ClustersetSlice>) {
        match &change {
            Change::All(_) => {
                self.peers.begin_settling();
                self.complete.clear();
                self.withdrawn.clear();
                self.touch_all();
            }
            Change::One(name, None) => {
                let withdrawn = self.published.get(name).and_then(|old| {
                    Some((old.slice.label(keys::SOURCE_CLUSTER)?.to_owned(), slice_id(old)))
                });
                let is_open =
                    |(it, _): &(String, _)| *it != self.cluster && !self.complete.contains(it);
                let withdrawn = withdrawn.filter(is_open);
                self.withdrawn.extend(withdrawn);
            }
            Change::One(..) => {}
        }
        self.published.apply(change, &mut self.dirty);
    }

    fn hear(&mut self, change: Change<Lease>, now: Timestamp) {
        let (before, were_complete) = (self.peers.verdicts(), self.complete.len());
        match change {
            Change::One(_, Some(lease)) => self.peers.hear(*lease, true, now),
            Change::One(_, None) => {}
            Change::All(all) => {
                self.peers.forgive_silence();
                all.into_values().for_each(|it| self.peers.hear(*it, false, now));
            }
        }
        let after = self.peers.verdicts();
        for (cluster, &liveness) in after.iter().filter(|(cluster, _)| !cluster.is_empty()) {
            match (before.get(cluster) == Some(&Liveness::Dead), liveness == Liveness::Dead) {
                (false, true) => warn!("cluster {cluster} is dropped: its lease has run out"),
                (true, false) => info!("cluster {cluster} is back"),
                _ => {}
            }
        }
        // A cluster of release 0.1 has no inventory, and gets only the time to settle.
        if self.published.listed && !self.peers.is_settling() {
            for cluster in after.keys() {
                let adds_up = |it| it == inventory::published(self, cluster);
                if !self.complete.contains(cluster)
                    && self.peers.inventory(cluster).is_none_or(adds_up)
                {
                    self.complete.insert(cluster.clone());
                    self.withdrawn.retain(|(its, _)| its != cluster);
                }
            }
        }
        if before != after || were_complete != self.complete.len() {
            self.touch_all();
        }
    }

    fn touch_all(&mut self) {
        let known = self.exports.subjects().chain(self.imports.subjects());
        self.dirty.extend(known.chain(self.published.subjects()));
    }
}

fn import_of_service(name: &Name, service: &LocalService) -> Option<Name> {
    let by_name = || [DNS_SUFFIX, VIP_SUFFIX].iter().find_map(|it| name.name.strip_suffix(it));
    Some(Name::new(&name.namespace, service.import.as_deref().or_else(by_name)?))
}

fn service_of_slice(name: &Name, ClustersetSlice { slice, .. }: &ClustersetSlice) -> Option<Name> {
    match slice.origin {
        Origin::Imported => Some(Name::new(&name.namespace, slice.label(keys::EXPORTED_NAME)?)),
        _ => slice.service.clone(),
    }
}

fn service_of_published(_: &Name, ClustersetSlice { slice, .. }: &ClustersetSlice) -> Option<Name> {
    Some(Name::new(slice.label(keys::SOURCE_NAMESPACE)?, slice.label(keys::EXPORTED_NAME)?))
}

/// The objects of one kind, by their own name and by that of the export or import they bear on.
pub struct Cache<T> {
    store: Store<T>,
    subject: fn(&Name, &T) -> Option<Name>,
    by_subject: Groups<Name>,
}

impl<T> std::ops::Deref for Cache<T> {
    type Target = Store<T>;

    fn deref(&self) -> &Store<T> {
        &self.store
    }
}

impl<T: PartialEq> Cache<T> {
    fn new(subject: fn(&Name, &T) -> Option<Name>) -> Self {
        Self { store: Store::default(), subject, by_subject: Groups::default() }
    }

    /// In the order of their names.
    pub fn about<'a>(&'a self, subject: &Name) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.by_subject.get(subject).filter_map(|name| self.get(name))
    }

    pub fn subjects(&self) -> impl Iterator<Item = Name> {
        self.by_subject.keys().cloned()
    }

    fn apply(&mut self, change: Change<T>, dirty: &mut BTreeSet<Name>) {
        self.store.listed |= matches!(change, Change::All(_));
        for (name, new) in self.store.differences(change) {
            let has = new.as_ref().and_then(|new| (self.subject)(&name, new));
            let had = self.store.set(&name, new).and_then(|old| (self.subject)(&name, &old));
            had.iter().for_each(|subject| self.by_subject.remove(subject.clone(), &name));
            has.iter().for_each(|subject| self.by_subject.insert(subject.clone(), &name));
            dirty.extend(had.into_iter().chain(has));
        }
    }
}

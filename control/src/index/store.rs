//! The containers of the index.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use ahash::RandomState;

use crate::model::Name;

/// The objects of one kind.
pub struct Store<T> {
    pub(super) objects: HashMap<Name, Box<T>, RandomState>,
    pub(super) listed: bool,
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

    pub fn named(&self) -> impl Iterator<Item = (&Name, &T)> {
        self.objects.iter().map(|(name, object)| (name, object.as_ref()))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.objects.values().map(Box::as_ref)
    }
}

/// Names under keys. They are kept in order, so that a change of one pod sorts no large Service.
#[derive(Default)]
pub struct Groups<Key>(HashMap<Key, BTreeSet<Name>, RandomState>);

impl<Key: Eq + Hash> Groups<Key> {
    pub fn insert(&mut self, key: Key, name: &Name) {
        self.0.entry(key).or_default().insert(name.clone());
    }

    pub fn remove(&mut self, key: Key, name: &Name) {
        if self.0.get_mut(&key).is_some_and(|names| names.remove(name) && names.is_empty()) {
            self.0.remove(&key);
        }
    }

    pub fn get(&self, key: &Key) -> std::iter::Flatten<std::option::IntoIter<&BTreeSet<Name>>> {
        self.0.get(key).into_iter().flatten()
    }

    pub fn len(&self, key: &Key) -> usize {
        self.0.get(key).map_or(0, BTreeSet::len)
    }
}

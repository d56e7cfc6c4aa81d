//! The containers of the index, and of the clusterset's view.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;

use ahash::RandomState;

use super::Change;
use crate::model::Name;

/// The objects of one kind.
pub struct Store<T> {
    pub(super) objects: HashMap<Name, Box<T>, RandomState>,
    pub listed: bool,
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

    /// The objects that a change adds, alters or ends, for [`Self::set`].
    pub fn differences(&self, change: Change<T>) -> Vec<(Name, Option<Box<T>>)>
    where
        T: PartialEq,
    {
        let mut all = match change {
            Change::One(name, new) => vec![(name, new)],
            Change::All(listed) => {
                let gone = self.objects.keys().filter(|name| !listed.contains_key(name));
                let mut all: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
                all.extend(listed.into_iter().map(|(name, new)| (name, Some(new))));
                all
            }
        };
        all.retain(|(name, new)| self.objects.get(name) != new.as_ref());
        all
    }

    /// Gives the object as it was.
    pub fn set(&mut self, name: &Name, new: Option<Box<T>>) -> Option<T> {
        let old = match new {
            Some(new) => self.objects.insert(name.clone(), new),
            None => self.objects.remove(name),
        };
        old.map(|old| *old)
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

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    pub fn len(&self, key: &Key) -> usize {
        self.0.get(key).map_or(0, BTreeSet::len)
    }
}

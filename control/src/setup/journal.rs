//! The record of what we changed in one namespace, by which we undo that and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::hosted::{self, HostedVip};
use super::item::Item;
use crate::files;

const VERSION: u32 = 2;

pub struct Journal {
    /// `None` keeps no record.
    path: Option<PathBuf>,
    namespace: String,
    /// Each item, with the value that it replaced.
    items: BTreeMap<Item, Option<u16>>,
    /// Only `host` has these.
    vips: Option<Vec<HostedVip>>,
    unsaved: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    namespace: String,
    items: Vec<(Item, Option<u16>)>,
    vips: Option<Vec<HostedVip>>,
}

impl Journal {
    /// `namespace` identifies the network namespace. The record of an earlier one is void.
    pub fn open(path: Option<PathBuf>, namespace: String) -> anyhow::Result<Self> {
        let mut journal =
            Self { path, namespace, items: BTreeMap::new(), vips: None, unsaved: false };
        let Some(path) = &journal.path else { return Ok(journal) };
        let unreadable = || format!("cannot read {} (remove it to start afresh)", path.display());
        let stored: Stored = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(journal),
            bytes => {
                serde_json::from_slice(&bytes.with_context(unreadable)?).with_context(unreadable)?
            }
        };
        ensure!(stored.version <= VERSION, "{}: a newer release wrote it", unreadable());
        journal.unsaved = stored.namespace != journal.namespace;
        if !journal.unsaved {
            journal.items.extend(stored.items);
            journal.vips = stored.vips;
        }
        Ok(journal)
    }

    pub fn vips(&self) -> Vec<HostedVip> {
        self.vips.clone().unwrap_or_else(|| hosted::recover(&self.items().collect::<Vec<_>>()))
    }

    pub fn set_vips(&mut self, vips: &[HostedVip]) {
        self.vips = Some(vips.into());
        self.unsaved = true;
    }

    pub(super) fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.keys()
    }

    pub(super) fn has(&self, item: &Item) -> bool {
        self.items.contains_key(item)
    }

    pub(super) fn former(&self, item: &Item) -> Option<u16> {
        *self.items.get(item)?
    }

    pub(super) fn record(&mut self, item: &Item, former: Option<u16>) {
        self.items.insert(item.clone(), former);
        self.unsaved = true;
    }

    pub(super) fn forget(&mut self, item: &Item) {
        self.items.remove(item);
        self.unsaved = true;
    }

    pub(super) fn save(&mut self) -> anyhow::Result<()> {
        let (Some(path), true) = (&self.path, std::mem::take(&mut self.unsaved)) else {
            return Ok(());
        };
        let items = self.items.clone().into_iter().collect();
        let (namespace, vips) = (self.namespace.clone(), self.vips.clone());
        let stored = Stored { version: VERSION, namespace, items, vips };
        files::replace(path, &serde_json::to_vec(&stored)?).with_context(|| {
            format!("cannot write {} (name a writable --state-dir)", path.display())
        })?;
        if self.items.is_empty() && self.vips.as_ref().is_none_or(Vec::is_empty) {
            fs::remove_file(path)?;
        }
        Ok(())
    }
}

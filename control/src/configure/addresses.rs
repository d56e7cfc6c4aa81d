//! The file in which `configure` leaves each port's addresses and attachment for the agent.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::ensure;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::Name;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Addresses {
    version: u32,
    ports: BTreeMap<String, Vec<IpNet>>,
    #[serde(default)]
    attachments: BTreeMap<String, String>,
}

impl Default for Addresses {
    fn default() -> Self {
        Self { version: VERSION, ports: BTreeMap::new(), attachments: BTreeMap::new() }
    }
}

impl Addresses {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read: Self = serde_json::from_slice(&std::fs::read(path)?)?;
        ensure!(read.version == VERSION, "its version, {}, is not known", read.version);
        Ok(read)
    }

    pub fn of(&self, port: &str) -> &[IpNet] {
        self.ports.get(port).map_or(&[], Vec::as_slice)
    }

    pub fn insert(&mut self, port: &str, attachment: &Name, addresses: Vec<IpNet>) {
        self.ports.insert(port.into(), addresses);
        self.attachments.insert(port.into(), attachment.to_string());
    }

    /// `None` means the only port.
    pub fn attachment(&self, port: Option<&str>) -> Option<Name> {
        let only = self.attachments.keys().next().filter(|_| self.attachments.len() == 1);
        let found = self.attachments.get(port.or(only.map(String::as_str))?)?;
        Some(Name::parse(found, ""))
    }

    /// Gives a port's addresses to the first who asks. `None` means the only port.
    pub fn take(&mut self, port: Option<&str>) -> Vec<IpNet> {
        let taken = match port {
            Some(port) => self.ports.get_mut(port),
            None if self.ports.len() == 1 => self.ports.values_mut().next(),
            None => None,
        };
        taken.map(std::mem::take).unwrap_or_default()
    }
}

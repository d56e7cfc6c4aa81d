//! Compiles a change that has been found valid.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use sidelane_api::config::{self, Mac};
use sidelane_api::messages::ClientChanges;

use super::Draft;
use super::service::protocols;
use crate::conntrack::RecordKind;
use crate::snapshot::{Index, Network, NetworkId, Networks, Service, Tables};
use crate::wire::address::family;
use crate::{Attachment, Drains, Error};

/// The source of frames in replay, for networks that name no MAC.
const REPLAY_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

/// Only what differs from the configuration in force. With new networks, that is every service.
#[derive(Default)]
pub(crate) struct Request {
    pub networks: Option<Vec<config::Network>>,
    pub clients: Vec<ClientChanges>,
    pub put: Vec<config::Service>,
    pub delete: Vec<String>,
    /// All that there are afterwards.
    pub drains: Drains,
}

pub struct Change {
    /// Without their clients.
    pub networks: Option<Arc<[config::Network]>>,
    /// The snapshot that the draft started from, with the new networks, clients and index.
    pub tables: Tables,
    pub put: Vec<Arc<Service>>,
    pub delete: Vec<String>,
    pub services_changed: usize,
    pub tables_built: usize,
}

impl Draft {
    pub(crate) fn build(&mut self, request: Request) -> Result<(), Error> {
        let has_news = request.networks.is_some()
            || !(request.clients.is_empty() && request.put.is_empty() && request.delete.is_empty());
        if !has_news && request.drains == self.drains {
            return Ok(());
        }
        // A store that lacks a change would take a reused id for its earlier holder.
        if self.store.as_ref().is_none_or(|store| store.is_current()) {
            self.compiler.registry.release(self.swept);
        }
        self.check_ids(&request)?;
        let kinds = self.new_kinds(&request.put);
        self.check_memory(&request, &kinds)?;

        let Request { networks, clients, put, delete, drains } = request;
        let mut tables = self.base.tables.clone();
        if let Some(networks) = &networks {
            tables.networks = Arc::new(self.compile_networks(networks));
        }
        self.place_clients(&mut tables, &clients);
        let services_changed = delete.len() + put.iter().filter(|it| self.is_news(it)).count();
        let built_before = self.compiler.maglevs_built;
        let compile = |config: config::Service| {
            let network = config
                .network_in(networks.as_deref().unwrap_or(&self.base.networks))
                .and_then(|network| tables.networks.named(&network.name));
            let old = self.base.services.get(&config.name).map(Arc::as_ref);
            Arc::new(self.compiler.service(config, network.expect("it was validated"), old))
        };
        let put: Vec<_> = put.into_iter().map(compile).collect();
        let tables_built = self.compiler.maglevs_built - built_before;
        let networks = networks.map(Arc::from);
        let mut change = Change { networks, tables, put, delete, services_changed, tables_built };
        if self.changes_fronts(&change) {
            let index = Index::new(&change.tables.networks, self.services_after(&change));
            change.tables.index = Arc::new(index);
        }

        kinds.into_iter().for_each(|kind| self.activate(kind));
        let has_new_drains = std::mem::replace(&mut self.drains, drains) != self.drains;
        self.save(&change, clients, has_new_drains);
        self.change = has_news.then_some(change);
        Ok(())
    }

    fn changes_fronts(&self, change: &Change) -> bool {
        let keeps_front = |new: &Arc<Service>| {
            self.base.services.get(&new.config.name).is_some_and(|old| old.has_front_of(new))
        };
        change.networks.is_some()
            || !change.delete.is_empty()
            || !change.put.iter().all(keeps_front)
    }

    /// In the order of their names.
    pub(crate) fn services_after<'a>(
        &'a self,
        change: &'a Change,
    ) -> impl Iterator<Item = &'a Service> {
        let touched: HashSet<_> =
            change.put.iter().map(|it| &it.config.name).chain(&change.delete).collect();
        let untouched = self.base.services.values().filter(|it| !touched.contains(&it.config.name));
        let mut all: Vec<_> = untouched.chain(&change.put).map(Arc::as_ref).collect();
        all.sort_by_key(|service| &service.config.name);
        all.into_iter()
    }

    fn compile_networks(&mut self, configs: &[config::Network]) -> Networks {
        let old = &self.base.tables.networks;
        let mut networks = Networks::default();
        for config in configs {
            let id = old.named(&config.name).map_or_else(
                || NetworkId(self.compiler.registry.new_network(&config.name) as u16),
                |old| old.id,
            );
            match &self.attachment {
                Attachment::Ports(ports) => {
                    let port = ports
                        .iter()
                        .position(|port| Some(&port.name) == config.port.as_ref())
                        .unwrap_or(0);
                    let network = Network::new(
                        id,
                        config,
                        port,
                        config.mac.unwrap_or(ports[port].mac),
                        false,
                    );
                    networks.add(network, [config.vlan.unwrap_or(0)].into_iter());
                }
                Attachment::Replay { untagged } => {
                    // Of networks that only their ports tell apart, a capture can reach the named one.
                    let is_named = untagged.as_ref() == Some(&config.name);
                    let is_alone =
                        configs.iter().filter(|other| other.vlan == config.vlan).count() == 1;
                    let tagged = config.vlan.filter(|_| is_named || is_alone);
                    let takes_untagged =
                        is_named || (untagged.is_none() && config.vlan.is_none() && is_alone);
                    let network =
                        Network::new(id, config, 0, config.mac.unwrap_or(REPLAY_MAC), true);
                    networks.add(network, tagged.into_iter().chain(takes_untagged.then_some(0)));
                }
            }
        }
        networks
    }

    /// The tables that these services are the first to need.
    fn new_kinds(&self, services: &[config::Service]) -> Vec<RecordKind> {
        let mut kinds = Vec::new();
        for kind in services.iter().flat_map(kinds_of) {
            if !self.kinds.contains(&kind) && !kinds.contains(&kind) {
                kinds.push(kind);
            }
        }
        kinds
    }

    /// A table costs memory and sweeping only once a service needs it.
    fn activate(&mut self, kind: RecordKind) {
        self.kinds.push(kind);
        if !self.keep_table(kind) && kind.is_hot() && self.is_live() {
            self.shared.records.table(kind).populate();
        }
    }

    pub(crate) fn is_live(&self) -> bool {
        matches!(self.attachment, Attachment::Ports(_))
    }
}

fn kinds_of(service: &config::Service) -> Vec<RecordKind> {
    let mut kinds = Vec::new();
    let protocols = protocols(service);
    for family in service.vips.iter().map(|&vip| family(vip)).collect::<BTreeSet<_>>() {
        kinds.push(RecordKind::Fragments(family));
        kinds.extend(service.affinity.map(|_| RecordKind::Affinity(family)));
        for &protocol in protocols.iter().filter(|_| service.tracking()) {
            kinds.extend(RecordKind::tracking(family, protocol, service.mode));
        }
    }
    kinds
}

//! Changes to where clients stand. They rebuild no service, and the snapshots have the only copy.

use std::collections::HashSet;
use std::sync::Arc;

use sidelane_api::config::{self, ClientPlace, IpNet, Topology};
use sidelane_api::messages::ClientChanges;

use crate::snapshot::{Clients, Tables, set_by_id};

/// Takes the clients out of networks that are to replace those of `tables`.
pub fn take_from(networks: &mut [config::Network], tables: &Tables) -> Vec<ClientChanges> {
    let changes = |network: &mut config::Network| {
        let known = clients_of(&network.name, tables).into_iter().flat_map(Clients::iter);
        let changes = ClientChanges {
            network: network.name.clone(),
            put: std::mem::take(&mut network.clients),
            delete: known.map(|(prefix, _)| prefix).collect(),
        };
        news_in(changes, tables)
    };
    networks.iter_mut().filter_map(changes).collect()
}

/// What is left of the changes without those that would change nothing.
pub fn news_in(mut changes: ClientChanges, tables: &Tables) -> Option<ClientChanges> {
    let clients = clients_of(&changes.network, tables);
    let known = |prefix: IpNet| clients?.get(prefix.trunc());
    let put: HashSet<_> = changes.put.iter().map(|client| client.prefix.trunc()).collect();
    changes.delete.retain(|&prefix| known(prefix).is_some() && !put.contains(&prefix.trunc()));
    changes.put.retain(|client| known(client.prefix) != Some(&client.topology));
    (!changes.put.is_empty() || !changes.delete.is_empty()).then_some(changes)
}

fn clients_of<'a>(network: &str, tables: &'a Tables) -> Option<&'a Clients> {
    tables.clients(tables.networks.named(network)?.id)
}

pub fn with_clients(network: &config::Network, tables: &Tables) -> config::Network {
    let known = clients_of(&network.name, tables).into_iter().flat_map(Clients::iter);
    let mut clients: Vec<_> = known
        .map(|(prefix, topology)| ClientPlace { prefix, topology: topology.clone() })
        .collect();
    clients.sort_unstable_by_key(|client| client.prefix);
    config::Network { clients, ..network.clone() }
}

/// One copy of the labels of each place that has clients.
#[derive(Default)]
pub struct ClientLocations(HashSet<Arc<Topology>>);

impl ClientLocations {
    /// Makes the changes in `next`, which has its networks already, and drops the clients of the
    /// networks that only `old` has.
    pub fn apply(&mut self, changes: &[ClientChanges], old: &Tables, next: &mut Tables) {
        for network in old.networks.iter() {
            if next.networks.get(network.id).is_none()
                && let Some(clients) = next.clients.get_mut(network.id.index())
            {
                *clients = None;
            }
        }
        for ClientChanges { network, put, delete } in changes {
            let id = next.networks.named(network).expect("it was validated").id;
            let mut clients = next.clients(id).cloned().unwrap_or_default();
            delete.iter().for_each(|prefix| clients.remove(prefix.trunc()));
            for ClientPlace { prefix, topology } in put {
                clients.insert(prefix.trunc(), self.shared_copy(topology));
            }
            set_by_id(&mut next.clients, id.0.into(), Some(Arc::new(clients)));
        }
    }

    fn shared_copy(&mut self, labels: &Topology) -> Arc<Topology> {
        self.0.get(labels).cloned().unwrap_or_else(|| {
            let labels = Arc::new(labels.clone());
            self.0.insert(labels.clone());
            labels
        })
    }

    /// Forgets those that no snapshot has any more.
    pub fn prune(&mut self) {
        self.0.retain(|labels| Arc::strong_count(labels) > 1);
    }
}

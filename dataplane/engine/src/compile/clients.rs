//! Changes to where clients stand. They rebuild no service, and the snapshots have the only copy.

use std::collections::HashSet;
use std::sync::Arc;

use sidelane_api::config::{self, ClientPlace, IpNet};
use sidelane_api::messages::ClientChanges;

use super::Draft;
use super::running::clients_of;
use crate::snapshot::{Clients, Tables, set_by_id};

impl Draft {
    /// Takes the clients out of networks that are to replace the present ones.
    pub(crate) fn take_clients(&self, networks: &mut [config::Network]) -> Vec<ClientChanges> {
        let changes = |network: &mut config::Network| {
            let known =
                clients_of(&network.name, &self.base.tables).into_iter().flat_map(Clients::iter);
            self.news_in(ClientChanges {
                network: network.name.clone(),
                put: std::mem::take(&mut network.clients),
                delete: known.map(|(prefix, _)| prefix).collect(),
            })
        };
        networks.iter_mut().filter_map(changes).collect()
    }

    /// What is left of the changes without those that would change nothing.
    pub(crate) fn news_in(&self, mut changes: ClientChanges) -> Option<ClientChanges> {
        let clients = clients_of(&changes.network, &self.base.tables);
        let known = |prefix: IpNet| clients?.get(prefix.trunc());
        let put: HashSet<_> = changes.put.iter().map(|client| client.prefix.trunc()).collect();
        changes.delete.retain(|&prefix| known(prefix).is_some() && !put.contains(&prefix.trunc()));
        changes.put.retain(|client| known(client.prefix) != Some(&client.topology));
        (!changes.put.is_empty() || !changes.delete.is_empty()).then_some(changes)
    }

    /// Makes the changes in `next`, which has its networks already, and drops removed networks'
    /// clients.
    pub(crate) fn place_clients(&mut self, next: &mut Tables, changes: &[ClientChanges]) {
        for network in self.base.tables.networks.iter() {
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
                clients.insert(prefix.trunc(), self.compiler.shared_copy(topology));
            }
            set_by_id(&mut next.clients, id.0.into(), Some(Arc::new(clients)));
        }
    }
}

//! Changes to where clients stand. They rebuild no service, and the snapshots have the only copy.

use std::collections::HashSet;
use std::sync::Arc;

use sidelane_api::config::{self, ClientPlace, IpNet, Topology};
use sidelane_api::messages::{Applied, ClientChanges, ServiceChanges};
use sidelane_api::validate;

use super::{Balancer, Error};
use crate::Time;
use crate::snapshot::{Clients, Tables, set_by_id};

impl Balancer {
    /// Says where the balancer stands. It holds for the services that are applied afterwards.
    pub fn stand_at(&mut self, topology: Topology) {
        self.compiler.topology = topology;
    }

    /// The networks with their clients, which [`Self::networks`] leaves out.
    pub fn network_configs(&self) -> Vec<config::Network> {
        let complete = |network: &config::Network| {
            let known = self.clients_of(&network.name).into_iter().flat_map(Clients::iter);
            let mut clients: Vec<_> = known
                .map(|(prefix, topology)| ClientPlace { prefix, topology: topology.clone() })
                .collect();
            clients.sort_unstable_by_key(|client| client.prefix);
            config::Network { clients, ..network.clone() }
        };
        self.networks.iter().map(complete).collect()
    }

    /// Adds, moves and removes single clients of a network, or changes nothing.
    pub fn change_clients(&mut self, changes: ClientChanges, now: Time) -> Result<Applied, Error> {
        if self.tables().networks.named(&changes.network).is_none() {
            let cause = format_args!("there is no network `{}`", changes.network);
            return Err(Error::invalid("network", cause, "name one that the balancer has"));
        }
        let problems = validate::clients("put", &changes.put);
        if !problems.is_empty() {
            return Err(Error::Invalid(problems));
        }
        self.publish(None, Vec::from_iter(self.news_in(changes)), ServiceChanges::default(), now)
    }

    /// Takes the clients out of networks that are to replace the present ones.
    pub(super) fn take_clients(&self, networks: &mut [config::Network]) -> Vec<ClientChanges> {
        let changes = |network: &mut config::Network| {
            let known = self.clients_of(&network.name).into_iter().flat_map(Clients::iter);
            self.news_in(ClientChanges {
                network: network.name.clone(),
                put: std::mem::take(&mut network.clients),
                delete: known.map(|(prefix, _)| prefix).collect(),
            })
        };
        networks.iter_mut().filter_map(changes).collect()
    }

    /// What is left of the changes without those that would change nothing.
    fn news_in(&self, mut changes: ClientChanges) -> Option<ClientChanges> {
        let clients = self.clients_of(&changes.network);
        let known = |prefix: IpNet| clients?.get(prefix.trunc());
        let put: HashSet<_> = changes.put.iter().map(|client| client.prefix.trunc()).collect();
        changes.delete.retain(|&prefix| known(prefix).is_some() && !put.contains(&prefix.trunc()));
        changes.put.retain(|client| known(client.prefix) != Some(&client.topology));
        (!changes.put.is_empty() || !changes.delete.is_empty()).then_some(changes)
    }

    fn clients_of(&self, network: &str) -> Option<&Clients> {
        self.tables().clients(self.tables().networks.named(network)?.id)
    }

    /// Makes the changes in `next`, which has its networks already, and drops removed networks'
    /// clients.
    pub(super) fn place_clients(&mut self, next: &mut Tables, changes: Vec<ClientChanges>) {
        for network in self.tables().networks.iter() {
            if next.networks.get(network.id).is_none()
                && let Some(clients) = next.clients.get_mut(network.id.index())
            {
                *clients = None;
            }
        }
        for ClientChanges { network, put, delete } in changes {
            let id = next.networks.named(&network).expect("it was validated").id;
            let mut clients = next.clients(id).cloned().unwrap_or_default();
            delete.into_iter().for_each(|prefix| clients.remove(prefix.trunc()));
            for ClientPlace { prefix, topology } in put {
                clients.insert(prefix.trunc(), self.compiler.shared_copy(topology));
            }
            set_by_id(&mut next.clients, id.0.into(), Some(Arc::new(clients)));
        }
    }
}

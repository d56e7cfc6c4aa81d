//! A configuration, compiled into what workers read. Snapshots share what didn't change.

mod backends;
mod claims;
mod clients;
mod index;
mod learned;
mod listeners;
mod locality;
pub mod maglev;
mod network;
mod pool;
mod prefixes;
mod quotas;
pub mod rcu;
pub mod rendezvous;
mod service;

use std::net::IpAddr;
use std::sync::Arc;

pub use backends::{Backends, Hops};
pub use claims::Claims;
pub use clients::Clients;
pub use index::{AddressRole, Index};
pub use learned::{Learned, LearnedRoute, LearnedRoutes};
pub use listeners::{Lane, Listener, Listeners, Listening, ScopedListeners};
pub use locality::{BackendsByLocation, LocalBackends, Picker};
pub use network::{Addressing, Network, Networks};
pub use pool::{BackendPool, Members};
pub use prefixes::PrefixSet;
pub use service::{Backend, Egress, NextHop, Service, Target};

pub use crate::conntrack::{Frontend, NetworkId, Tracking};

#[derive(Clone, Default)]
pub struct Tables {
    pub generation: u64,
    /// Counts only the changes to the configuration, by which an agent notices those of others.
    pub config_generation: u64,
    /// The second in which the change that made it was begun.
    pub changed: u64,
    /// Until this second, a translation that was stamped before the last change to any may pass for
    /// fresh though it is out of date.
    pub recheck_nat_until: u64,
    pub networks: Arc<Networks>,
    pub index: Arc<Index>,
    pub claims: Arc<Claims>,
    /// By id.
    pub services: Vec<Option<Arc<Service>>>,
    pub backends: Arc<Backends>,
    /// By network id.
    pub clients: Vec<Option<Arc<Clients>>>,
}

impl Tables {
    /// The service with an id that this snapshot gave.
    #[inline(always)]
    pub fn service(&self, id: u32) -> &Service {
        self.services[id as usize].as_ref().expect("a snapshot refers only to its own services")
    }

    pub fn clients(&self, network: NetworkId) -> Option<&Clients> {
        self.clients.get(network.index())?.as_deref()
    }

    /// Whether a translation that was made by the earlier tables may be wrong by these.
    pub fn outdates_translations_of(&self, earlier: &Self) -> bool {
        let lacks_address = |(&(network, address), role): (&(NetworkId, IpAddr), &AddressRole)| {
            role.is_own && !self.index.role(network, address).is_own
        };
        let differ = |pair: (&Option<Arc<Service>>, &Option<Arc<Service>>)| match pair {
            (Some(new), Some(old)) => !Arc::ptr_eq(new, old) && new.outdates_translations_of(old),
            _ => false,
        };
        self.services.iter().zip(&earlier.services).any(differ)
            || !Arc::ptr_eq(&self.networks, &earlier.networks)
                && earlier.index.roles.iter().any(lacks_address)
    }

    /// The backend with this id, unless it is gone or newer than the snapshot.
    #[inline]
    pub fn backend(&self, id: u32) -> Option<(&Service, &Backend)> {
        let (service, position) = self.backends.position(id)?;
        let service = self.service(service);
        Some((service, &service.backends[position]))
    }

    /// The backend of `service` that has the same name as backend `id`.
    pub fn counterpart(&self, id: u32, service: &Service) -> Option<u32> {
        let (home, backend) = self.backend(id)?;
        if home.id == service.id {
            Some(id)
        } else {
            service.backend_named(&backend.name).map(|backend| backend.id)
        }
    }
}

/// Stores `value` under an id, growing the array as needed.
pub fn set_by_id<T: Default>(array: &mut Vec<T>, id: u32, value: T) {
    if array.len() <= id as usize {
        array.resize_with(id as usize + 1, T::default);
    }
    array[id as usize] = value;
}

//! The Services that the dataplane is to have, of which no two conflict.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use sidelane_api::config::{Egress, Network, Service};
use sidelane_api::validate::{self, Problem};

use crate::model::Name;

#[derive(Default)]
pub struct Admitted {
    services: BTreeMap<Name, Service>,
    /// So that a newcomer is compared with these few, and not with every Service.
    sharers: HashMap<Shared, BTreeSet<Name>>,
}

/// What two Services must have in common to conflict.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Vip(IpAddr),
    AssociationGroup(String),
}

fn shared_by(service: &Service) -> impl Iterator<Item = Shared> {
    let group = service.association_group.clone().map(Shared::AssociationGroup);
    service.vips.iter().copied().map(Shared::Vip).chain(group)
}

impl std::ops::Deref for Admitted {
    type Target = BTreeMap<Name, Service>;

    fn deref(&self) -> &Self::Target {
        &self.services
    }
}

impl Admitted {
    /// Why a Service cannot be let in beside these, if it cannot.
    pub fn conflict(&self, networks: &[Network], new: &Service) -> Option<Problem> {
        let sharers = shared_by(new).filter_map(|it| self.sharers.get(&it));
        let rivals: BTreeSet<_> = sharers.flatten().collect();
        let rivals = rivals.into_iter().map(|name| &self.services[name]);
        validate::conflicts(networks, rivals.chain([new])).into_iter().next()
    }

    pub fn insert(&mut self, name: Name, service: Service) {
        self.remove(&name);
        for shared in shared_by(&service) {
            self.sharers.entry(shared).or_default().insert(name.clone());
        }
        self.services.insert(name, service);
    }

    /// Gives what the Service had.
    pub fn set_egress(&mut self, name: &Name, egress: Option<Egress>) -> Option<Egress> {
        std::mem::replace(&mut self.services.get_mut(name)?.egress, egress)
    }

    pub fn remove(&mut self, name: &Name) {
        for shared in self.services.remove(name).iter().flat_map(shared_by) {
            if self.sharers.get_mut(&shared).is_some_and(|all| all.remove(name) && all.is_empty()) {
                self.sharers.remove(&shared);
            }
        }
    }
}

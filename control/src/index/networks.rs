//! The index's ServiceNetworks: whose an attachment is, who may use it, and who serves it.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;

use super::addresses::Key;
use super::{Change, Index};
use crate::model::addressing::Addressing;
use crate::model::network::ServiceNetwork;
use crate::model::report::{Balancer, NetworkReport};
use crate::model::{Labels, Name};

/// What a role knows of the networks before their status shows it.
#[derive(Default)]
pub struct AddressingOverrides {
    /// The controller's.
    addressing: HashMap<Name, Addressing>,
    /// An agent's.
    own_addresses: HashMap<Name, Vec<IpNet>>,
}

impl AddressingOverrides {
    pub fn apply(&self, change: &mut Change<ServiceNetwork>) {
        let apply = |name: &Name, network: &mut ServiceNetwork| {
            if let Some(addressing) = self.addressing.get(name) {
                network.addressing = addressing.clone();
            }
            if let Some(addresses) = self.own_addresses.get(name) {
                network.addressing.add_balancer(addresses);
            }
        };
        match change {
            Change::One(name, network) => network.iter_mut().for_each(|it| apply(name, it)),
            Change::All(all) => all.iter_mut().for_each(|(name, it)| apply(name, it)),
        }
    }
}

impl Index {
    /// For a balancer with these addresses on each network.
    pub fn for_balancer<'a>(bindings: impl Iterator<Item = (&'a str, &'a [IpNet])>) -> Self {
        let own_addresses =
            bindings.map(|(name, own)| (Name::new("", name), own.to_vec())).collect();
        Self {
            overrides: AddressingOverrides { own_addresses, ..AddressingOverrides::default() },
            ..Self::default()
        }
    }

    pub fn set_addressing(&mut self, name: &Name, addressing: Addressing) {
        let Some(network) = self.networks.objects.get_mut(name) else { return };
        self.overrides.addressing.insert(name.clone(), addressing.clone());
        if network.addressing != addressing {
            let old = (**network).clone();
            network.addressing = addressing;
            self.network_changed(name, Some(old));
        }
    }

    /// The ServiceNetwork that lists an attachment; of several, the oldest.
    pub fn network_of(&self, attachment: &Name) -> Option<&ServiceNetwork> {
        let lists = |it: &&ServiceNetwork| {
            it.attachments.contains(attachment) && !it.addressing.uninstalled
        };
        self.networks.iter().filter(lists).min_by_key(|network| (network.created, &network.name))
    }

    /// An attachment that an older ServiceNetwork lists too is that one's.
    pub fn belongs_to(&self, attachment: &Name, network: &ServiceNetwork) -> bool {
        self.network_of(attachment).is_some_and(|owner| owner.name == network.name)
    }

    pub fn admits(&self, network: &ServiceNetwork, namespace: &str) -> bool {
        let known = network
            .namespace_selector
            .as_ref()
            .and_then(|_| self.namespaces.get(&Name::new("", namespace)));
        network.admits(namespace, known)
    }

    /// The balancers that are to serve a network, and what each says of it.
    pub fn reports_on<'a>(
        &'a self,
        network: &'a str,
    ) -> impl Iterator<Item = (&'a Balancer, &'a NetworkReport)> {
        self.balancers.iter().filter_map(move |it| Some((it, it.report.networks.get(network)?)))
    }

    pub fn touch_services_of(&mut self, network: &str) {
        let listed =
            self.networks.get(&Name::new("", network)).map_or(&[][..], |it| &it.attachments);
        let on_it = self.services.iter().filter(|service| {
            service.spec.as_ref().is_some_and(|spec| listed.contains(&spec.network))
        });
        self.dirty.services.extend(on_it.map(|service| service.name.clone()));
    }

    /// Its status changes with each VIP and each replica, and that must not cost a pass over all
    /// Services.
    pub(super) fn network_changed(&mut self, name: &Name, old: Option<ServiceNetwork>) {
        self.dirty.statuses.insert(name.name.to_string());
        let new = self.networks.get(name);
        if new.is_none() {
            self.overrides.addressing.remove(name);
        }
        let Some((mut old, new)) = old.zip(new) else { return self.touch_networks() };
        let has = new.addressing.balancer_addresses.clone();
        let had = std::mem::replace(&mut old.addressing.balancer_addresses, has.clone());
        old.stored.clone_from(&new.stored);
        self.dirty.networks |= old != *new;
        let [had, has] = [had, has].map(BTreeSet::from_iter);
        let changed: Vec<_> = had.symmetric_difference(&has).copied().map(Key::Address).collect();
        self.note_addresses(&changed);
        self.touch_users(changed, None);
    }

    pub(super) fn namespace_changed(&mut self, name: &Name, old: Option<Labels>) {
        let (namespace, before) = (&*name.name, old.as_ref());
        if self.networks.iter().any(|it| it.admits(namespace, before) != self.admits(it, namespace))
        {
            let within = self.services.iter().filter(|it| *it.name.namespace == *namespace);
            self.dirty.services.extend(within.map(|service| service.name.clone()));
        }
    }

    /// A renewal alone changes nothing.
    pub(super) fn balancer_changed(&mut self, name: &Name, old: Option<Balancer>) {
        let new = self.balancers.get(name);
        self.dirty.addressing |= old.as_ref().map(|it| &it.report) != new.map(|it| &it.report);
    }
}

//! What the dataplane should have, kept up Service by Service.

use std::collections::{BTreeMap, BTreeSet};

use sidelane_api::config::{Network, Service};
use sidelane_api::messages::{ClientChanges, ServiceChanges};
use sidelane_api::validate;

use super::admitted::Admitted;
use super::bindings::NetworkBindings;
use super::clients::Clients;
use super::egress::{self, Withheld};
use super::ports::Ports;
use super::{bgp, gateways};
use crate::compute::arms::Arms;
use crate::compute::members::resolve;
use crate::compute::{forwarding, status};
use crate::index::{Dirty, Index};
use crate::model::{Name, Reason, Warning, keys};

#[derive(Default)]
pub struct Table {
    /// What `networks` were fitted to. `None` until a dataplane has answered.
    pub ports: Option<Ports>,
    pub networks: Vec<Network>,
    /// Why a ServiceNetwork that we should serve is not among `networks`.
    pub absent: Vec<String>,
    /// What to tell the Services of a network that is not served, or not in full, by the network's name.
    pub refused: BTreeMap<String, Warning>,
    /// What this balancer alone has against a Service, with the Service's network.
    troubles: BTreeMap<Name, (String, Vec<Warning>)>,
    pub services: Admitted,
    /// Valid by themselves, but in conflict with one of `services`, as each warning says.
    blocked: BTreeMap<Name, (Service, Warning)>,
    withheld: Withheld,
    clients: Clients,
    /// Whether the dataplane's own `topology` names its node.
    pub knows_its_node: bool,
}

#[derive(Default)]
pub struct Difference {
    pub networks: bool,
    pub services: BTreeSet<Name>,
    pub clients: Vec<ClientChanges>,
    /// All that is wrong with each Service that was looked at.
    pub warnings: BTreeMap<Name, Vec<Warning>>,
    /// Those of the table's troubles that it did not have before.
    pub new_troubles: Vec<(Name, Warning)>,
    pub concerns_report: bool,
}

impl Table {
    pub fn update(
        &mut self,
        index: &Index,
        bindings: &NetworkBindings,
        ports: Option<&Ports>,
        dirty: Dirty,
    ) -> Difference {
        let mut difference = Difference::default();
        if dirty.networks || self.networks.is_empty() {
            difference.networks = self.update_networks(index, bindings, ports);
            difference.concerns_report = true;
        }
        let (mut waiting, mut fronts_changed, mut had_rules) = (Vec::new(), false, false);
        let (known_withheld, mut had_egress) = (self.withheld.clone(), false);
        for name in dirty.services {
            had_egress |= self.withheld.remove(&name).is_some();
            let mut warnings = Vec::new();
            let new = self.compute(index, &name, &mut warnings);
            let warnings = status::gravest(warnings);
            self.note_troubles(index, &name, &warnings, &mut difference);
            difference.warnings.insert(name.clone(), warnings);
            let known = self.blocked.remove(&name).map(|(_, conflict)| conflict);
            let old = self.services.get(&name);
            if old == new.as_ref() {
                continue;
            }
            difference.services.insert(name.clone());
            had_rules |= old.is_some_and(|old| !old.locality.is_empty());
            had_egress |= old.is_some_and(|old| old.egress.is_some());
            match new {
                // A change of backends, the common one, cannot bring a conflict.
                Some(new) if old.is_some_and(|old| validate::same_front(old, &new)) => {
                    self.services.insert(name, new);
                }
                _ => {
                    fronts_changed = true;
                    self.services.remove(&name);
                    waiting.extend(new.map(|new| (name, new, known)));
                }
            }
        }
        if fronts_changed {
            self.admit(index, waiting, &mut difference);
        }
        let mut changed = difference.services.iter().filter_map(|name| self.services.get(name));
        if had_egress || changed.any(|it| it.egress.is_some()) {
            self.settle_egress(index, &known_withheld, &mut difference);
        }
        // Rules and the labels that they ask for must reach the dataplane together.
        let mut changed = difference.services.iter().filter_map(|name| self.services.get(name));
        let may_differ = dirty.networks || had_rules || changed.any(|it| !it.locality.is_empty());
        if may_differ && self.clients.rebuild(index, self.services.values(), dirty.networks) {
            difference.networks = true;
        } else {
            difference.clients = self.clients.update(index, &dirty.pods);
        }
        difference
    }

    /// What keeps this balancer from serving a Service in full, with the network of its pods.
    pub fn troubles(&self) -> impl Iterator<Item = (&Name, &str, &Warning)> {
        let own = self.troubles.iter().flat_map(|(name, (network, warnings))| {
            warnings.iter().map(move |warning| (name, network.as_str(), warning))
        });
        let blocked = self.blocked.iter().map(|(name, (service, why))| (name, Some(service), why));
        let withheld =
            self.withheld.iter().map(|(name, (_, why))| (name, self.services.get(name), why));
        own.chain(blocked.chain(withheld).filter_map(|(name, service, why)| {
            Some((name, service?.backend_network.as_deref().or(service?.network.as_deref())?, why))
        }))
    }

    fn settle_egress(&mut self, index: &Index, known: &Withheld, difference: &mut Difference) {
        let changed = egress::settle(index, &self.networks, &mut self.services, &mut self.withheld);
        difference.services.extend(changed);
        difference.concerns_report |= self.withheld != *known;
        for (name, (_, why)) in &self.withheld {
            if known.get(name).is_none_or(|(_, old)| old != why) {
                difference.new_troubles.push((name.clone(), why.clone()));
                difference.warnings.entry(name.clone()).or_default().push(why.clone());
            }
        }
    }

    fn note_troubles(
        &mut self,
        index: &Index,
        name: &Name,
        warnings: &[Warning],
        difference: &mut Difference,
    ) {
        let is_trouble = |it: &&Warning| {
            it.reason == Reason::BalancerCannotServe
                && !self.refused.values().any(|common| common == *it)
        };
        let new: Vec<_> = warnings.iter().filter(is_trouble).cloned().collect();
        let old = self.troubles.remove(name).map(|(_, old)| old).unwrap_or_default();
        difference.concerns_report |=
            !old.is_empty() || !new.is_empty() || self.blocked.contains_key(name);
        let fresh = new.iter().filter(|warning| !old.contains(warning));
        difference.new_troubles.extend(fresh.map(|warning| (name.clone(), warning.clone())));
        let spec =
            index.services.get(name).and_then(|it| it.spec.as_ref()).filter(|_| !new.is_empty());
        if let Some(network) = spec.and_then(|spec| index.network_of(&spec.network)) {
            self.troubles.insert(name.clone(), (network.name.clone(), new));
        }
    }

    /// The networks with up to `most` clients between them, and the other clients in batches.
    pub fn networks_with_clients(&self, most: usize) -> (Vec<Network>, Vec<ClientChanges>) {
        let (mut networks, mut room, mut rest) = (self.networks.clone(), most, Vec::new());
        for network in &mut networks {
            let mut clients = self.clients.of(&network.name).peekable();
            network.clients.extend(clients.by_ref().take(room));
            room -= network.clients.len();
            while clients.peek().is_some() {
                let put = clients.by_ref().take(most).collect();
                rest.push(ClientChanges { network: network.name.clone(), put, delete: Vec::new() });
            }
        }
        (networks, rest)
    }

    pub fn changes(
        &self,
        names: &BTreeSet<Name>,
        pushed: impl Fn(&Name) -> bool,
    ) -> ServiceChanges {
        let gone = names.iter().filter(|name| !self.services.contains_key(name) && pushed(name));
        ServiceChanges {
            put: names.iter().filter_map(|name| self.services.get(name)).cloned().collect(),
            delete: gone.map(Name::to_string).collect(),
        }
    }

    fn update_networks(
        &mut self,
        index: &Index,
        bindings: &NetworkBindings,
        ports: Option<&Ports>,
    ) -> bool {
        self.absent.clear();
        self.refused.clear();
        let mut wanted = Vec::new();
        for (name, binding) in bindings {
            match index.networks.get(&Name::new("", name)) {
                Some(it) => {
                    wanted.push((forwarding::network(it, binding), it.created, binding.misfit(it)))
                }
                None => {
                    let remedy = "create it, or correct --network";
                    self.absent.push(format!("there is no ServiceNetwork {name}; {remedy}"));
                }
            }
        }
        // A contested place stays with its holder, which after our restart only the dataplane knows.
        wanted.sort_by_cached_key(|(network, created, _)| {
            let carried = ports.is_some_and(|ports| ports.carried(network));
            (!self.holds_place(network), !carried, *created)
        });
        let mut networks = Vec::new();
        for (mut network, _, foreign) in wanted {
            let without_gateway = gateways::fit(&mut network);
            let lack = bgp::fit(&mut network, &networks).or(without_gateway);
            self.refused.extend(lack.map(|warning| (network.name.clone(), warning)));
            let invalid = validate::networks(std::slice::from_ref(&network)).into_iter().next();
            let Some(problem) = foreign.or(invalid).or_else(|| ports?.misfit(&network, &networks))
            else {
                networks.push(network);
                continue;
            };
            let cause = format!("ServiceNetwork {} is not served: {}", network.name, problem.cause);
            let warning = Warning::new(Reason::BalancerCannotServe, cause, problem.remedy);
            self.absent.push(warning.message.clone());
            self.refused.insert(network.name, warning);
        }
        networks.sort_by(|one, other| one.name.cmp(&other.name));
        let changed = self.networks != networks || self.ports.as_ref() != ports;
        (self.networks, self.ports) = (networks, ports.cloned());
        changed
    }

    fn holds_place(&self, network: &Network) -> bool {
        let same = |it: &Network| it.name == network.name && it.vlan == network.vlan;
        self.ports.is_some() && self.networks.iter().any(same)
    }

    fn compute(&self, index: &Index, name: &Name, warnings: &mut Vec<Warning>) -> Option<Service> {
        let service = index.services.get(name)?;
        let spec = service.spec.as_ref().filter(|spec| spec.forwarding.is_some())?;
        let arms = Arms::of(index, service, spec)?;
        warnings.extend(arms.each().filter_map(|it| self.refused.get(&it.name)).cloned());
        let bound = |name: &String| self.networks.iter().find(|network| network.name == *name);
        let network = bound(&arms.pods.name).and(bound(&arms.vips.name))?;
        let resolved = resolve(index, service)?;
        warnings.extend(resolved.warnings.iter().cloned());
        let service = forwarding::service(&resolved, &self.networks, warnings)?;
        let is_placed = self.knows_its_node || network.topology.contains_key(keys::HOSTNAME);
        if !is_placed && service.locality.iter().any(|rule| rule.external) {
            warnings.push(Warning::new(
                Reason::BalancerCannotServe,
                "externalTrafficPolicy is Local, but a balancer does not know its node, and so \
                 refuses clients from outside",
                "give its agent --node-name, or NODE_NAME from the pod's spec.nodeName",
            ));
        }
        Some(service)
    }

    /// Lets in the waiting and the blocked Services that conflict with none, the oldest first. Those
    /// already in stay. Each comes with the conflict that it was known to have.
    fn admit(
        &mut self,
        index: &Index,
        mut waiting: Vec<(Name, Service, Option<Warning>)>,
        difference: &mut Difference,
    ) {
        let blocked = std::mem::take(&mut self.blocked).into_iter();
        waiting.extend(blocked.map(|(name, (service, known))| (name, service, Some(known))));
        waiting.sort_by_cached_key(|(name, ..)| index.services.get(name).map(|it| it.seniority()));
        for (name, service, known) in waiting {
            let problem = self.services.conflict(&self.networks, &service);
            let conflict =
                problem.map(|it| Warning::new(Reason::BalancerCannotServe, it.cause, it.remedy));
            difference.concerns_report |= known != conflict;
            let Some(conflict) = conflict else {
                difference.services.insert(name.clone());
                self.services.insert(name, service);
                continue;
            };
            if known.as_ref() != Some(&conflict) {
                difference.new_troubles.push((name.clone(), conflict.clone()));
            }
            difference.warnings.entry(name.clone()).or_default().push(conflict.clone());
            self.blocked.insert(name, (service, conflict));
        }
    }
}

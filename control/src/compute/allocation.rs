//! Hands out the addresses of the pools.
//!
//! The lasting record is each Service's [`Grant`]. The allocator is rebuilt from those, and adds
//! the grants that are still being written, so that no address is given twice meanwhile.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use serde::Deserialize;
use sidelane_api::config::{PortRange, Protocol};

use super::arms::Arms;
use super::members::Access;
use super::trust::uses_on;
use crate::index::Index;
use crate::index::addresses::{Key, Usage};
use crate::model::network::ServiceNetwork;
use crate::model::range::Range;
use crate::model::record::Grant;
use crate::model::service::{Service, Spec};
use crate::model::settings::VipRequest;
use crate::model::{IpFamily, Name, Reason, Warning, family, joined, keys, protocol_name};

/// How many of a network's freed addresses are remembered.
const MOST_RESTING: usize = 256;
/// How many addresses that are not offered a search passes over. It must end even in a vast IPv6
/// pool that is wholly excluded.
const MOST_SKIPPED: usize = 1 << 16;

/// An address on a network.
type Place = (String, IpAddr);

#[derive(Default)]
pub struct VipAllocator {
    holders: BTreeMap<Place, Vec<Holder>>,
    held: HashMap<Name, BTreeSet<Place>>,
    /// Searches go on from a pool's latest address.
    latest: HashMap<(String, Range), IpAddr>,
    /// Each network's freed addresses, the earliest first. Clients may still send to them, so they
    /// are given only when no other is left.
    resting: HashMap<String, Vec<IpAddr>>,
    /// The networks on which addresses have been given or freed.
    changed: BTreeSet<String>,
}

/// A Service that wants addresses on a network.
#[derive(Clone, Copy)]
struct Requester<'a> {
    index: &'a Index,
    service: &'a Service,
    network: &'a ServiceNetwork,
    /// The network of its pods, where its VIPs are served too.
    behind: &'a ServiceNetwork,
}

#[derive(Clone, PartialEq)]
pub struct Holder {
    service: Name,
    /// Whether the Service names the address, as all that share one must.
    asked: bool,
    ports: Vec<(Protocol, PortRange)>,
}

#[derive(Default)]
pub struct Allocation {
    pub grant: Option<Grant>,
    /// What `status.loadBalancer` should list, if it is ours to fill.
    pub ingress: Option<Vec<IpAddr>>,
    pub warnings: Vec<Warning>,
}

impl VipAllocator {
    pub fn load(index: &Index) -> Self {
        let mut services: Vec<_> = index.services.iter().collect();
        services.sort_by_key(|service| (service.ingress.is_empty(), service.seniority()));
        let ours = || services.iter().filter_map(|it| Some((*it, it.spec.as_deref()?)));
        let mut allocator = Self::default();
        for network in index.networks.iter() {
            let resting = Vec::deserialize(&network.stored.status["restingAddresses"]);
            allocator.resting.insert(network.name.clone(), resting.unwrap_or_default());
        }
        for service in &services {
            let Some(grant) = service.grant() else { continue };
            for &address in &grant.addresses {
                // If two Services' ports have come to clash, the younger is told when it is planned.
                let _ = allocator.claim(service, &grant.network, address);
            }
        }
        // Those that name an address, or show one, go before those that would take any.
        for (service, spec) in ours() {
            let any = |it: &_| matches!(it, &Some(VipRequest::Any(_)));
            let takes_any = spec.forwarding.as_ref().is_some_and(|it| any(&it.load_balancer));
            if !takes_any || !service.ingress.is_empty() {
                allocator.allocate(index, service, spec);
            }
        }
        allocator
    }

    /// Decides a Service's addresses. Those that it had stay reserved until [`Self::release`].
    pub fn allocate(&mut self, index: &Index, service: &Service, spec: &Spec) -> Allocation {
        // A slip in a name, or a ServiceNetwork being recreated, costs no VIP.
        let kept =
            |ingress| Allocation { grant: service.grant().cloned(), ingress, warnings: Vec::new() };
        let Some(settings) = &spec.forwarding else {
            return if spec.misspelt_proxy { kept(None) } else { Allocation::default() };
        };
        let no_ingress = settings.load_balancer.as_ref().map(|_| Vec::new());
        let unknown = || kept(no_ingress.as_ref().map(|_| service.ingress_addresses().collect()));
        let arms = match Access::of(index, service, spec) {
            Access::Granted(network) => Arms::behind(index, spec, network),
            Access::Denied => return kept(no_ingress),
            Access::Unlisted => return unknown(),
        };
        let Arms { vips: network, pods: behind } = match arms {
            Ok(arms) => arms,
            Err(warning) if warning.reason == Reason::UnknownNetwork => return unknown(),
            Err(_) => return kept(no_ingress),
        };
        let (requester, mut warnings) = (Requester { index, service, network, behind }, Vec::new());
        let external = self.take_all(requester, &settings.external_ips, &mut warnings);
        let held = self.held.get(&service.name).into_iter().flatten();
        let held = held.filter(|(name, _)| *name == network.name).map(|(_, address)| *address);
        let mut former: Vec<_> = service.ingress_addresses().collect();
        let shown = former.len();
        former.extend(held.filter(|address| !settings.external_ips.contains(address)));
        let ingress = settings.load_balancer.as_ref().map(|request| match request {
            VipRequest::Any(families) => self.take_any(requester, families, &former, &mut warnings),
            VipRequest::Exactly(asked) => match self.take_all(requester, asked, &mut warnings) {
                // A request that fails leaves the Service with what it had.
                taken if taken.is_empty() => {
                    self.take_all(requester, &former[..shown], &mut Vec::new())
                }
                taken => taken,
            },
        });
        let addresses: BTreeSet<_> = ingress.iter().flatten().chain(&external).copied().collect();
        warnings.extend(addresses.iter().filter(|&&it| !requester.is_offered(it)).map(|address| {
            Warning::new(
                Reason::AddressNotGranted,
                format_args!(
                    "ServiceNetwork {} no longer offers {address}, which the Service keeps",
                    network.name
                ),
                "ask the administrator to correct its pools, or ask for another address",
            )
        }));
        let grant = Grant { network: network.name.clone(), addresses: Vec::from_iter(addresses) };
        Allocation { grant: Some(grant).filter(|it| !it.addresses.is_empty()), ingress, warnings }
    }

    pub fn take_changed(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed)
    }

    pub fn resting(&self, network: &str) -> &[IpAddr] {
        self.resting.get(network).map_or(&[], Vec::as_slice)
    }

    /// How many of a pool's addresses are held.
    pub fn count(&self, network: &str, pool: Range) -> usize {
        self.holders.range((network.into(), pool.first())..=(network.into(), pool.last())).count()
    }

    /// Whether no Service, pod or endpoint has an address.
    pub fn is_unused(&self, index: &Index, network: &ServiceNetwork, address: IpAddr) -> bool {
        !self.holders.contains_key(&(network.name.clone(), address))
            && uses_on(index, network, Key::Address(address)).next().is_none()
    }

    /// The terms on which a Service holds its addresses. They decide who may share those.
    pub fn terms(&self, service: &Name) -> Vec<Holder> {
        let places = self.held.get(service).into_iter().flatten();
        let holders = places.filter_map(|place| self.holders.get(place)).flatten();
        holders.filter(|holder| holder.service == *service).cloned().collect()
    }

    /// Frees what a Service holds beyond the grant that the API server has. Returns whether
    /// anything was freed.
    pub fn release(&mut self, service: &Name, stored: Option<&Grant>) -> bool {
        let Some(held) = self.held.get_mut(service) else { return false };
        let spare = |(network, address): &Place| {
            !stored.is_some_and(|it| it.network == *network && it.addresses.contains(address))
        };
        let freed: Vec<_> = held.extract_if(.., spare).collect();
        if held.is_empty() {
            self.held.remove(service);
        }
        for place in &freed {
            let holders = self.holders.entry(place.clone()).or_default();
            holders.retain(|holder| holder.service != *service);
            if holders.is_empty() {
                self.holders.remove(place);
                let resting = self.resting.entry(place.0.clone()).or_default();
                resting.push(place.1);
                resting.drain(..resting.len().saturating_sub(MOST_RESTING));
                self.changed.insert(place.0.clone());
            }
        }
        !freed.is_empty()
    }

    fn holds(&self, Requester { service, network, .. }: Requester, address: IpAddr) -> bool {
        let held = self.held.get(&service.name);
        held.is_some_and(|held| held.contains(&(network.name.clone(), address)))
    }

    fn take_all(
        &mut self,
        requester: Requester,
        addresses: &[IpAddr],
        warnings: &mut Vec<Warning>,
    ) -> Vec<IpAddr> {
        let mut take = |address| self.take(requester, address).map_err(|it| warnings.push(it));
        addresses.iter().copied().filter(|&address| take(address).is_ok()).collect()
    }

    /// One address of each family, keeping `former` ones where it can.
    fn take_any(
        &mut self,
        requester: Requester,
        families: &[IpFamily],
        former: &[IpAddr],
        warnings: &mut Vec<Warning>,
    ) -> Vec<IpAddr> {
        let pools = || requester.network.pools.of(&requester.service.name.namespace, false);
        let pooled = |name: &IpFamily| pools().any(|pool| family(pool.first()) == *name);
        let held = former.iter().find(|&&it| self.holds(requester, it));
        let has = |name: &IpFamily| {
            former.iter().any(|&it| family(it) == *name && self.holds(requester, it))
        };
        let mut families = families.to_vec();
        // The cluster's families need not be those of a secondary network.
        match (held, pools().next()) {
            (Some(&held), _) if !families.iter().any(has) => families = vec![family(held)],
            (None, Some(pool)) if !families.iter().any(pooled) => {
                families = vec![family(pool.first())]
            }
            _ => {}
        }
        let mut taken = Vec::new();
        for wanted in families {
            let mut former = former.iter().copied().filter(|&address| family(address) == wanted);
            let kept = former.find(|&address| self.take(requester, address).is_ok());
            if kept.is_none()
                && let Err(warning) = self.has_quota_for(requester, None)
            {
                warnings.push(warning);
                continue;
            }
            match kept.or_else(|| self.take_free(requester, wanted)) {
                Some(address) => taken.push(address),
                None => {
                    let state = if pooled(&wanted) { "has used up its" } else { "has no" };
                    let name = &requester.network.name;
                    let other = match pooled(&wanted) {
                        true => "free or share a VIP".into(),
                        false => format!("name another network in {}", keys::VIP_NETWORK),
                    };
                    warnings.push(Warning::new(
                        Reason::PoolExhausted,
                        format_args!(
                            "ServiceNetwork {name} {state} {wanted} pool for this namespace"
                        ),
                        format_args!("ask the administrator to add to its vipPools, or {other}"),
                    ));
                }
            }
        }
        taken
    }

    fn take_free(&mut self, requester: Requester, wanted: IpFamily) -> Option<IpAddr> {
        let Requester { index, service, network, behind } = requester;
        let (name, namespace) = (&network.name, &service.name.namespace);
        let pools = || network.pools.of(namespace, false).filter(|it| family(it.first()) == wanted);
        let is_free = |&it: &IpAddr| {
            network.offers(it, namespace, false)
                && behind.reserved_as(it).is_none()
                && [network, behind].iter().all(|each| self.is_unused(index, each, it))
        };
        let resting = self.resting(name);
        let fresh = pools().find_map(|pool| {
            let start = self.latest.get(&(name.clone(), pool)).copied().unwrap_or(pool.first());
            let before = pool.hosts().take_while(|&address| address < start);
            let mut round =
                pool.hosts_from(start).chain(before).take(self.holders.len() + MOST_SKIPPED);
            Some((pool, round.find(|it| is_free(it) && !resting.contains(it))?))
        });
        let is_pooled = |it: &IpAddr| pools().any(|pool| pool.contains(*it) && pool.is_host(*it));
        let rested = || resting.iter().copied().filter(is_pooled).find(is_free);
        let address = fresh.map(|(_, address)| address).or_else(rested)?;
        self.latest.extend(fresh.map(|(pool, address)| ((name.clone(), pool), address)));
        self.claim(service, name, address).ok().map(|()| address)
    }

    fn take(&mut self, requester: Requester, address: IpAddr) -> Result<(), Warning> {
        // A Service keeps an address until it lets go, whatever becomes of the pools.
        if !self.holds(requester, address) {
            requester.may_have(address)?;
            self.has_quota_for(requester, Some(address))?;
        }
        self.claim(requester.service, &requester.network.name, address)
    }

    /// Whether the namespace may have one more address. One that it shares counts once, and one
    /// that the Service is giving up for another not at all.
    fn has_quota_for(&self, requester: Requester, new: Option<IpAddr>) -> Result<(), Warning> {
        let Requester { service, network, .. } = requester;
        let Some(most) = network.quota.vips else { return Ok(()) };
        let namespace = &service.name.namespace;
        let is_leaving = |address| {
            service.forwarding().zip(new).is_some_and(|(it, new)| {
                let replaces = it.asks_for(new) && !it.external_ips.contains(&new);
                replaces && !it.asks_for(address)
            })
        };
        let counts = |address, holder: &Holder| {
            holder.service.namespace == *namespace
                && !(holder.service == service.name && is_leaving(address))
        };
        let places = self.holders.range((network.name.clone(), IpAddr::from([0; 4]))..);
        let held: Vec<_> = places
            .take_while(|((name, _), _)| *name == network.name)
            .filter(|((_, address), holders)| holders.iter().any(|it| counts(*address, it)))
            .map(|((_, address), _)| *address)
            .collect();
        if held.len() < most || new.is_some_and(|new| held.contains(&new)) {
            return Ok(());
        }
        Err(Warning::new(
            Reason::QuotaExceeded,
            format_args!(
                "namespace {namespace} has used up its quota of {most} VIPs on ServiceNetwork {}",
                network.name
            ),
            "free or share a VIP, or ask the administrator to raise the network's quota.vips",
        ))
    }

    fn claim(&mut self, service: &Service, network: &str, address: IpAddr) -> Result<(), Warning> {
        let spec = service.spec.as_deref();
        let own = Holder {
            service: service.name.clone(),
            asked: service.forwarding().is_some_and(|it| it.asks_for(address)),
            ports: spec.into_iter().flat_map(Spec::all_ports).collect(),
        };
        let place = (network.to_owned(), address);
        let holders = self.holders.entry(place.clone()).or_default();
        let mut others = holders.iter().filter(|other| other.service != own.service);
        if let Some((holder, remedy)) = others.find_map(|other| objection(&own, other)) {
            let cause = format_args!("{address} on ServiceNetwork {network} is in use by {holder}");
            return Err(Warning::new(Reason::AddressInUse, cause, remedy));
        }
        if holders.is_empty() {
            self.resting.entry(network.into()).or_default().retain(|&it| it != address);
            self.changed.insert(network.into());
        }
        holders.retain(|other| other.service != own.service);
        holders.push(own);
        self.held.entry(service.name.clone()).or_default().insert(place);
        Ok(())
    }
}

impl Requester<'_> {
    fn is_offered(self, address: IpAddr) -> bool {
        let asked = self.service.forwarding().is_some_and(|it| it.asks_for(address));
        self.network.offers(address, &self.service.name.namespace, asked)
    }

    /// Whether the network allows it an address, whichever Services hold that.
    fn may_have(self, address: IpAddr) -> Result<(), Warning> {
        let Self { index, service, network, behind } = self;
        let name = &network.name;
        for each in [network, behind].into_iter().filter(|_| network.pools.contain(address)) {
            let user = uses_on(index, each, Key::Address(address)).find_map(|it| match it.usage {
                Usage::Pod { .. } => Some("a pod's address"),
                Usage::ClusterIp { .. } if it.object != service.name => {
                    Some("a Service's cluster IP")
                }
                _ => None,
            });
            if let Some(what) = each.reserved_as(address).or(user) {
                let cause = format_args!("{address} on ServiceNetwork {} is {what}", each.name);
                return Err(Warning::new(Reason::AddressInUse, cause, "ask for another address"));
            }
        }
        if self.is_offered(address) {
            return Ok(());
        }
        Err(Warning::new(
            Reason::AddressNotGranted,
            format_args!(
                "{address} is not among the VIPs that ServiceNetwork {name} offers this namespace"
            ),
            format_args!(
                "choose one from its vipPools [{}], or ask the administrator to add a pool",
                joined(network.pools.of(&service.name.namespace, true))
            ),
        ))
    }
}

/// Why two Services cannot share an address: who has it, and the remedy.
fn objection(own: &Holder, other: &Holder) -> Option<(String, &'static str)> {
    let name = &other.service.name;
    let shared = |&(protocol, ours): &(Protocol, PortRange)| {
        let alike = other.ports.iter().filter(|(its, _)| *its == protocol);
        let mut firsts = alike.map(|(_, theirs)| (ours.first.max(theirs.first), theirs));
        let (port, _) =
            firsts.find(|(port, theirs)| ours.contains(*port) && theirs.contains(*port))?;
        Some((protocol, port))
    };
    if own.service.namespace != other.service.namespace {
        Some(("a Service of another namespace".into(), "ask for another address"))
    } else if let Some((protocol, port)) = own.ports.iter().find_map(shared) {
        let holder = format!("Service {name}, also with {} port {port}", protocol_name(protocol));
        Some((holder, "use another port or another address"))
    } else if !own.asked || !other.asked {
        Some((
            format!("Service {name}"),
            "ask for another address, or for this one in both Services",
        ))
    } else {
        None
    }
}

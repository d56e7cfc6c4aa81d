//! Hands out the addresses of the pools.
//!
//! The lasting record is each Service's [`Grant`]. The ledger is rebuilt from those, and adds the
//! grants that are still being written, so that no address is given twice meanwhile.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::Protocol;

use super::members::Access;
use crate::index::Index;
use crate::model::grant::Grant;
use crate::model::network::{ServiceNetwork, pool_addresses};
use crate::model::service::{Service, Spec};
use crate::model::settings::VipRequest;
use crate::model::{Name, Notice, Reason, family, joined, protocol_name};

/// How many addresses that are not offered a search passes over. It must end even in a vast IPv6
/// pool that is wholly excluded.
const MOST_SKIPPED: usize = 1 << 16;

/// An address on a network.
type Place = (String, IpAddr);

#[derive(Default)]
pub struct Ledger {
    holders: HashMap<Place, Vec<Holder>>,
    held: HashMap<Name, BTreeSet<Place>>,
    /// Searches go on from a pool's latest address, so one just given up rests the longest.
    latest: HashMap<(String, IpNet), IpAddr>,
}

#[derive(Clone, PartialEq)]
pub struct Holder {
    service: Name,
    /// Whether the Service names the address, as all that share one must.
    asked: bool,
    ports: Vec<(Protocol, u16)>,
}

#[derive(Default)]
pub struct Allocation {
    pub grant: Option<Grant>,
    /// What `status.loadBalancer` should list, if it is ours to fill.
    pub ingress: Option<Vec<IpAddr>>,
    pub notices: Vec<Notice>,
}

impl Ledger {
    pub fn load(index: &Index) -> Self {
        let mut services: Vec<_> = index.services.iter().collect();
        services.sort_by_key(|service| service.seniority());
        let ours = || services.iter().filter_map(|it| Some((*it, it.spec.as_deref()?)));
        let mut ledger = Self::default();
        for service in &services {
            let Some(grant) = service.grant() else { continue };
            for address in grant.addresses {
                // If two Services' ports have come to clash, the younger is told when it is planned.
                let _ = ledger.claim(service, &grant.network, address);
            }
        }
        // Those that name an address, or show one, go before those that would take any.
        for (service, spec) in ours() {
            let any = |it: &_| matches!(it, &Some(VipRequest::Any(_)));
            let takes_any = spec.forwarding.as_ref().is_some_and(|it| any(&it.load_balancer));
            if !takes_any || !service.ingress.is_empty() {
                ledger.allocate(service, spec, Access::of(index, service, spec));
            }
        }
        ledger
    }

    /// Decides a Service's addresses. Those that it had stay reserved until [`Self::release`].
    pub fn allocate(&mut self, service: &Service, spec: &Spec, access: Access) -> Allocation {
        let Some(settings) = &spec.forwarding else { return Allocation::default() };
        let no_ingress = settings.load_balancer.as_ref().map(|_| Vec::new());
        let network = match access {
            Access::Granted(network) => network,
            Access::Denied => return Allocation { ingress: no_ingress, ..Allocation::default() },
            // A slip in the network's name, or a ServiceNetwork being recreated, costs no VIP.
            Access::Unlisted => {
                let ingress = no_ingress.map(|_| service.ingress_addresses().collect());
                return Allocation { grant: service.grant(), ingress, notices: Vec::new() };
            }
        };
        let mut notices = Vec::new();
        let external = self.take_all(service, network, &settings.external_ips, &mut notices);
        let held = self.held.get(&service.name).into_iter().flatten();
        let held = held.filter(|(name, _)| *name == network.name).map(|(_, address)| *address);
        let mut former: Vec<_> = service.ingress_addresses().collect();
        let shown = former.len();
        former.extend(held.filter(|address| !settings.external_ips.contains(address)));
        let ingress = settings.load_balancer.as_ref().map(|request| match request {
            VipRequest::Any(families) => {
                self.take_any(service, network, families, &former, &mut notices)
            }
            VipRequest::Exactly(asked) => {
                match self.take_all(service, network, asked, &mut notices) {
                    // A request that fails leaves the Service with what it had.
                    taken if taken.is_empty() => {
                        self.take_all(service, network, &former[..shown], &mut Vec::new())
                    }
                    taken => taken,
                }
            }
        });
        let addresses: BTreeSet<_> = ingress.iter().flatten().chain(&external).copied().collect();
        let grant = Grant { network: network.name.clone(), addresses: Vec::from_iter(addresses) };
        Allocation { grant: Some(grant).filter(|it| !it.addresses.is_empty()), ingress, notices }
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
            }
        }
        !freed.is_empty()
    }

    fn take_all(
        &mut self,
        service: &Service,
        network: &ServiceNetwork,
        addresses: &[IpAddr],
        notices: &mut Vec<Notice>,
    ) -> Vec<IpAddr> {
        let mut take =
            |address| self.take(service, network, address).map_err(|it| notices.push(it));
        addresses.iter().copied().filter(|&address| take(address).is_ok()).collect()
    }

    /// One address of each family, keeping `former` ones where it can.
    fn take_any(
        &mut self,
        service: &Service,
        network: &ServiceNetwork,
        families: &[String],
        former: &[IpAddr],
        notices: &mut Vec<Notice>,
    ) -> Vec<IpAddr> {
        let pooled =
            |name: &&str| network.vip_pools.iter().any(|pool| family(pool.addr()) == *name);
        let mut families: Vec<&str> = families.iter().map(String::as_str).collect();
        // The cluster's families need not be those of a secondary network.
        if !families.iter().any(pooled)
            && let Some(pool) = network.vip_pools.first()
        {
            families = vec![family(pool.addr())];
        }
        let mut taken = Vec::new();
        for wanted in families {
            let mut former = former.iter().copied().filter(|&address| family(address) == wanted);
            let kept = former.find(|&address| self.take(service, network, address).is_ok());
            match kept.or_else(|| self.take_free(service, network, wanted)) {
                Some(address) => taken.push(address),
                None => {
                    let state = if pooled(&wanted) { "has used up its" } else { "has no" };
                    notices.push(Notice::new(
                        Reason::PoolExhausted,
                        format_args!("ServiceNetwork {} {state} {wanted} pool", network.name),
                        "ask the administrator to add to its vipPools, or free or share a VIP",
                    ));
                }
            }
        }
        taken
    }

    fn take_free(
        &mut self,
        service: &Service,
        network: &ServiceNetwork,
        wanted: &str,
    ) -> Option<IpAddr> {
        let name = &network.name;
        let mut pools = network.vip_pools.iter().filter(|pool| family(pool.addr()) == wanted);
        let (pool, address) = pools.find_map(|&pool| {
            let start = self.latest.get(&(name.clone(), pool)).copied().unwrap_or(pool.addr());
            let before = pool_addresses(pool, pool.addr()).take_while(|&address| address < start);
            let mut round =
                pool_addresses(pool, start).chain(before).take(self.holders.len() + MOST_SKIPPED);
            let free = |&it: &IpAddr| {
                network.offers(it) && !self.holders.contains_key(&(name.clone(), it))
            };
            Some((pool, round.find(free)?))
        })?;
        self.latest.insert((name.clone(), pool), address);
        self.claim(service, name, address).ok().map(|()| address)
    }

    fn take(
        &mut self,
        service: &Service,
        network: &ServiceNetwork,
        address: IpAddr,
    ) -> Result<(), Notice> {
        if network.offers(address) {
            return self.claim(service, &network.name, address);
        }
        Err(Notice::new(
            Reason::AddressNotGranted,
            format_args!(
                "{address} is not among the VIPs that ServiceNetwork {} offers",
                network.name
            ),
            format_args!(
                "choose one from its vipPools [{}], or ask the administrator to add a pool",
                joined(&network.vip_pools)
            ),
        ))
    }

    fn claim(&mut self, service: &Service, network: &str, address: IpAddr) -> Result<(), Notice> {
        let spec = service.spec.as_deref();
        let own = Holder {
            service: service.name.clone(),
            asked: spec
                .and_then(|it| it.forwarding.as_ref())
                .is_some_and(|it| it.asks_for(address)),
            ports: spec.iter().flat_map(|it| &it.ports).map(|it| (it.protocol, it.port)).collect(),
        };
        let place = (network.to_owned(), address);
        let holders = self.holders.entry(place.clone()).or_default();
        let mut others = holders.iter().filter(|other| other.service != own.service);
        if let Some((holder, remedy)) = others.find_map(|other| objection(&own, other)) {
            let cause = format_args!("{address} on ServiceNetwork {network} is in use by {holder}");
            return Err(Notice::new(Reason::AddressInUse, cause, remedy));
        }
        holders.retain(|other| other.service != own.service);
        holders.push(own);
        self.held.entry(service.name.clone()).or_default().insert(place);
        Ok(())
    }
}

/// Why two Services cannot share an address: who has it, and the remedy.
fn objection(own: &Holder, other: &Holder) -> Option<(String, &'static str)> {
    let name = &other.service.name;
    if own.service.namespace != other.service.namespace {
        Some(("a Service of another namespace".into(), "ask for another address"))
    } else if let Some((protocol, port)) = own.ports.iter().find(|it| other.ports.contains(it)) {
        let holder = format!("Service {name}, also with {} port {port}", protocol_name(*protocol));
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

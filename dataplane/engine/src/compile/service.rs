//! Compiles one service. What it had before keeps its id, and a Maglev table is built only if no
//! service has one for the same backends.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use sidelane_api::config::{self, BackendState, HashInput, Protocol, Topology};
use xxhash_rust::xxh3::Xxh3;

use super::ids::Registry;
use super::locality::attracts;
use crate::conntrack::Lifetime;
use crate::snapshot::maglev::Maglev;
use crate::snapshot::{
    Backend, BackendPool, BackendsByLocation, Frontend, Members, Network, NextHop, Service, Target,
};
use crate::wire::address::family;

/// By a digest of their members.
type Maglevs = HashMap<u128, Weak<Maglev>>;

pub struct Compiler {
    pub registry: Registry,
    pub hash_seed: u64,
    /// Where the balancer stands.
    pub topology: Topology,
    /// One copy of the labels of each place that has clients.
    client_places: HashSet<Arc<Topology>>,
    maglevs: Arc<Mutex<Maglevs>>,
    /// In a rehearsal: the sizes of the tables that would have been built.
    rehearsed: Option<HashMap<u128, usize>>,
    pub maglevs_built: usize,
    /// By service: the backends that fail its health check.
    pub down: HashMap<String, BTreeSet<String>>,
    groups: HashMap<String, u32>,
    pub last_scope: u32,
}

impl Compiler {
    pub fn new(hash_seed: u64) -> Self {
        let (maglevs, groups) = Default::default();
        Self {
            registry: Registry::new(),
            hash_seed,
            topology: Topology::new(),
            client_places: HashSet::new(),
            maglevs,
            rehearsed: None,
            maglevs_built: 0,
            down: HashMap::new(),
            groups,
            last_scope: 0,
        }
    }

    /// A compiler that has all that gives out ids. Until it is back, this one can only compile
    /// services again as they are.
    pub fn lend(&mut self) -> Self {
        Self {
            registry: std::mem::replace(&mut self.registry, Registry::new()),
            client_places: std::mem::take(&mut self.client_places),
            groups: std::mem::take(&mut self.groups),
            last_scope: self.last_scope,
            ..self.likeness()
        }
    }

    pub fn take_back(&mut self, lent: Self) {
        (self.registry, self.client_places) = (lent.registry, lent.client_places);
        (self.groups, self.last_scope) = (lent.groups, lent.last_scope);
    }

    /// A compiler that only counts the Maglev tables that this one would build.
    pub fn rehearsal(&self) -> Self {
        Self { rehearsed: Some(HashMap::new()), ..self.likeness() }
    }

    pub fn rehearsed_bytes(&self) -> usize {
        self.rehearsed.iter().flat_map(HashMap::values).sum()
    }

    fn likeness(&self) -> Self {
        let down = self.down.iter().filter(|(_, down)| !down.is_empty());
        Self {
            topology: self.topology.clone(),
            maglevs: self.maglevs.clone(),
            down: down.map(|(service, down)| (service.clone(), down.clone())).collect(),
            ..Self::new(self.hash_seed)
        }
    }

    pub fn down_of(&self, service: &str) -> Option<&BTreeSet<String>> {
        self.down.get(service).filter(|down| !down.is_empty())
    }

    /// Never held while a table is built.
    fn maglevs(&self) -> MutexGuard<'_, Maglevs> {
        self.maglevs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn service(
        &mut self,
        config: config::Service,
        network: &Network,
        old: Option<&Service>,
    ) -> Service {
        let id = old.map_or_else(|| self.registry.new_service(&config.name), |old| old.id);
        let backends = self.backends(&config, network, old);
        let places: Vec<_> = config
            .locality
            .iter()
            .map(|rule| self.places(&config, rule, network, &backends))
            .collect();
        Service {
            id,
            network: network.id,
            scope: self.scope(&config, old),
            frontends: self.frontends(id, &config, network, &places, old),
            pool: self.pool(&config, backends.iter().filter(|backend| backend.takes_new_flows)),
            locality: places,
            hash_seed: self.hash_seed,
            // Replicas then agree on a client before either has heard of the other's record.
            hash_input: if config.affinity.is_some() { HashInput::Source } else { config.hash },
            has_own_ports: config.backends.iter().any(|each| !each.target_ports.is_empty()),
            backends,
            config,
        }
    }

    /// Retires the ids that `old` has and `new` lacks.
    pub fn retire(&mut self, old: &Service, new: Option<&Service>, generation: u64) {
        let kept: HashSet<_> = new.iter().flat_map(|new| &new.frontends).map(|it| it.id).collect();
        for frontend in old.frontends.iter().filter(|old| !kept.contains(&old.id)) {
            self.registry.frontends.retire(frontend.id, generation);
        }
        let is_kept = |old: &Backend| {
            new.and_then(|new| new.backend_named(&old.name)).is_some_and(|new| new.id == old.id)
        };
        for backend in old.backends.iter().filter(|backend| !is_kept(backend)) {
            self.registry.backends.retire(backend.id, generation);
        }
        if new.is_none() {
            self.registry.services.retire(old.id, generation);
        }
    }

    /// Forgets the Maglev tables and the clients' places that no snapshot has any more.
    pub fn prune(&mut self) {
        self.maglevs().retain(|_, maglev| maglev.strong_count() > 0);
        self.client_places.retain(|place| Arc::strong_count(place) > 1);
    }

    pub fn shared_copy(&mut self, place: &Topology) -> Arc<Topology> {
        self.client_places.get(place).cloned().unwrap_or_else(|| {
            let place = Arc::new(place.clone());
            self.client_places.insert(place.clone());
            place
        })
    }

    fn scope(&mut self, config: &config::Service, old: Option<&Service>) -> u32 {
        if let Some(scope) = self.registry.inherited(&config.name).map(|ids| ids.scope) {
            self.groups.extend(config.association_group.clone().map(|group| (group, scope)));
            return scope;
        }
        let mut fresh = || {
            self.last_scope += 1;
            self.last_scope
        };
        match (&config.association_group, old) {
            (group, Some(old)) if *group == old.config.association_group => old.scope,
            (Some(group), _) => *self.groups.entry(group.clone()).or_insert_with(fresh),
            (None, _) => fresh(),
        }
    }

    fn frontends(
        &mut self,
        service: u32,
        config: &config::Service,
        network: &Network,
        places: &[BackendsByLocation],
        old: Option<&Service>,
    ) -> Vec<Frontend> {
        let protocols = protocols(config);
        // Entries that a service has had no use for must not come back when it changes again.
        let tracking = |config: &config::Service| (config.tracking(), config.mode.is_nat());
        let old = old.filter(|old| tracking(&old.config) == tracking(config));
        let known = old.into_iter().flat_map(|old| &old.frontends);
        let known = known.filter(|old| old.network == network.id);
        let mut ids: HashMap<_, _> = known.map(|old| ((old.vip, old.protocol), old.id)).collect();
        let inherited =
            self.registry.inherited(&config.name).into_iter().flat_map(|it| &it.frontends);
        ids.extend(inherited.map(|&(vip, protocol, id)| ((vip, protocol), id)));
        let pairs = config
            .vips
            .iter()
            .flat_map(|&vip| protocols.iter().map(move |&protocol| (vip, protocol)));
        let frontend = |(vip, protocol)| {
            let id = ids.get(&(vip, protocol)).copied();
            let id = id.unwrap_or_else(|| self.registry.new_frontend());
            let (mode, gue_port, lifetime) =
                (config.mode, config.gue_port(), Lifetime::new(config, protocol));
            Frontend {
                id,
                service,
                network: network.id,
                vip,
                protocol,
                mode,
                gue_port,
                lifetime,
                has_locality_or_affinity: config.affinity.is_some() || !config.locality.is_empty(),
                attracts: attracts(config, places, vip),
            }
        };
        pairs.map(frontend).collect()
    }

    fn backends(
        &mut self,
        config: &config::Service,
        network: &Network,
        old: Option<&Service>,
    ) -> Vec<Backend> {
        let weighted = || config.backends.iter().filter(|backend| config.weight_of(backend) > 0);
        // With none left, it is likelier that the check is wrong than that all have failed.
        let down = self.down.get(&config.name).filter(|down| {
            config.health_check.is_some() && weighted().any(|it| !down.contains(&it.identity()))
        });
        let is_down = |it: &config::Backend| down.is_some_and(|down| down.contains(&it.identity()));
        let any_ready = weighted().any(|it| it.state == BackendState::Ready && !is_down(it));
        let has_vip = [0, 1].map(|wanted| config.vips.iter().any(|&vip| family(vip) == wanted));
        let mut named: Vec<_> =
            config.backends.iter().map(config::Backend::identity).zip(0..).collect();
        named.sort();
        let backend = |(name, position): (String, usize)| {
            let backend = &config.backends[position];
            let targets = [0, 1]
                .map(|family| has_vip[family].then(|| target(backend, family, network)).flatten());
            // Translated flows can't follow a backend to another address, so that is a new one.
            let has_moved = |old: &Backend| {
                let mut pairs =
                    old.targets.into_iter().zip(targets).filter_map(|(old, new)| old.zip(new));
                config.mode.is_nat() && pairs.any(|(old, new)| old.address != new.address)
            };
            let before = old.and_then(|old| old.backend_named(&name)).filter(|old| !has_moved(old));
            let id =
                before.map_or_else(|| self.registry.new_backend(&config.name, &name), |old| old.id);
            let is_down = is_down(backend);
            let takes_new_flows = config.weight_of(backend) > 0
                && !is_down
                && (backend.state == BackendState::Ready || !any_ready);
            Backend { id, name, position, takes_new_flows, is_down, targets }
        };
        named.into_iter().map(backend).collect()
    }

    /// A group with no backend that takes new flows is left out, so the others get its share.
    pub fn pool<'a>(
        &mut self,
        config: &config::Service,
        takers: impl Iterator<Item = &'a Backend>,
    ) -> BackendPool {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for backend in takers {
            let group = config.backends[backend.position].group.as_deref();
            groups.entry(group).or_default().push(backend);
        }
        let mut members: Vec<_> =
            groups.values().map(|members| self.members(config, members)).collect();
        if members.len() < 2 {
            return members.pop().map_or(BackendPool::Empty, BackendPool::Flat);
        }
        let weighted: Vec<_> = groups
            .into_keys()
            .map(|group| (group.unwrap_or_default(), config.group_weight(group)))
            .collect();
        BackendPool::Grouped { maglev: self.maglev(&weighted), groups: members.into() }
    }

    fn members(&mut self, config: &config::Service, members: &[&Backend]) -> Members {
        let weighted: Vec<_> = members
            .iter()
            .map(|member| (member.name.as_str(), config.backends[member.position].weight()))
            .collect();
        let ids = members.iter().map(|member| member.id).collect();
        Members { ids, maglev: self.maglev(&weighted) }
    }

    fn maglev(&mut self, members: &[(&str, u16)]) -> Arc<Maglev> {
        let mut digest = Xxh3::new();
        for (name, weight) in members {
            digest.update(&name.len().to_le_bytes());
            digest.update(name.as_bytes());
            digest.update(&weight.to_le_bytes());
        }
        let digest = digest.digest128();
        if let Some(known) = self.maglevs().get(&digest).and_then(Weak::upgrade) {
            return known;
        }
        if let Some(rehearsed) = &mut self.rehearsed {
            rehearsed.insert(digest, Maglev::bytes_for(members.len()));
            return Arc::new(Maglev::Single);
        }
        let maglev = Arc::new(Maglev::build(self.hash_seed, members));
        self.maglevs().insert(digest, Arc::downgrade(&maglev));
        self.maglevs_built += 1;
        maglev
    }
}

/// Those that a service has ports of.
pub fn protocols(config: &config::Service) -> Vec<Protocol> {
    let is_used = |protocol: &Protocol| config.ports.iter().any(|port| port.protocol == *protocol);
    Protocol::ALL.iter().copied().filter(is_used).collect()
}

/// Where a backend's flows of one family go. Validation has left an address of the other family,
/// or none, only where the mode can do with that.
fn target(backend: &config::Backend, wanted: usize, network: &Network) -> Option<Target> {
    let own = backend.addresses.iter().find(|&&address| family(address) == wanted);
    let address = own.or(backend.addresses.first()).copied();
    let through = |address: IpAddr| NextHop::Neighbor(network.next_hop(address).unwrap_or(address));
    Some(Target { address, next_hop: backend.mac.map(NextHop::Fixed).or(address.map(through))? })
}

//! The map from pods' addresses to their nodes' labels, kept up pod by pod. A network has one only
//! while a Service on it has a rule of locality.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use sidelane_api::config::{ClientPlace, Service};
use sidelane_api::messages::ClientChanges;

use crate::compute::pod_addresses::{AddressClaim, claims_on, strongest};
use crate::index::Index;
use crate::index::addresses::{Key, Usage};
use crate::model::Name;
use crate::model::network::ServiceNetwork;

type Keys = BTreeSet<String>;

/// By the network's name.
#[derive(Default)]
pub struct Clients(BTreeMap<String, Map>);

#[derive(Default)]
struct Map {
    /// The labels that the network's Services ask for.
    keys: Keys,
    addresses_of: HashMap<Name, Vec<IpAddr>>,
    /// The values of `keys`, for the addresses whose place is beyond doubt.
    places: BTreeMap<IpAddr, Vec<Option<String>>>,
}

impl Clients {
    /// Makes the maps anew if the Services ask for other labels, or in any case if `force`.
    /// Returns whether that changed any.
    pub fn rebuild<'a>(
        &mut self,
        index: &Index,
        services: impl Iterator<Item = &'a Service>,
        force: bool,
    ) -> bool {
        let mut wanted = BTreeMap::<_, Keys>::new();
        for service in services {
            for rule in &service.locality {
                for network in service.network.iter().chain(&service.backend_network) {
                    wanted.entry(network).or_default().insert(rule.key.clone());
                }
            }
        }
        let present = self.0.iter().map(|(network, map)| (network, &map.keys));
        if !force && present.eq(wanted.iter().map(|(&network, keys)| (network, keys))) {
            return false;
        }
        let empty =
            |(network, keys): (&String, _)| (network.clone(), Map { keys, ..Map::default() });
        let old = std::mem::replace(&mut self.0, wanted.into_iter().map(empty).collect());
        for (name, map) in &mut self.0 {
            if let Some(network) = index.networks.get(&Name::new("", name)) {
                map.update(index, network, index.pods.iter().map(|pod| &pod.name));
            }
        }
        !old.iter().map(Map::content).eq(self.0.iter().map(Map::content))
    }

    /// Takes in pods that have come, gone or changed, or whose nodes have.
    pub fn update(&mut self, index: &Index, pods: &BTreeSet<Name>) -> Vec<ClientChanges> {
        let changes = |(name, map): (&String, &mut Map)| {
            let changed = map.update(index, index.networks.get(&Name::new("", name))?, pods.iter());
            let gone = changed.iter().filter(|address| !map.places.contains_key(address));
            (!changed.is_empty()).then(|| ClientChanges {
                network: name.clone(),
                put: changed.iter().filter_map(|&address| map.client(address)).collect(),
                delete: gone.map(|&address| address.into()).collect(),
            })
        };
        self.0.iter_mut().filter_map(changes).collect()
    }

    pub fn of(&self, network: &str) -> impl Iterator<Item = ClientPlace> + use<'_> {
        let map = self.0.get(network).into_iter();
        map.flat_map(|map| map.places.keys().filter_map(|&address| map.client(address)))
    }
}

impl Map {
    fn content<'a>((network, map): (&'a String, &'a Self)) -> impl PartialEq {
        (network, &map.keys, &map.places)
    }

    fn client(&self, address: IpAddr) -> Option<ClientPlace> {
        let labels = self.keys.iter().zip(self.places.get(&address)?);
        let topology = labels.filter_map(|(key, value)| Some((key.clone(), value.clone()?)));
        Some(ClientPlace { prefix: address.into(), topology: topology.collect() })
    }

    /// Returns the addresses whose place has changed.
    fn update<'a>(
        &mut self,
        index: &Index,
        network: &ServiceNetwork,
        pods: impl Iterator<Item = &'a Name>,
    ) -> BTreeSet<IpAddr> {
        let mut touched = BTreeSet::new();
        for name in pods {
            touched.extend(self.addresses_of.remove(name).unwrap_or_default());
            let claims =
                index.pods.get(name).into_iter().flat_map(|it| claims_on(index, network, it));
            for AddressClaim { address, .. } in claims {
                self.addresses_of.entry(name.clone()).or_default().push(address);
                touched.insert(address);
            }
        }
        touched.retain(|&address| match self.place_of(index, network, address) {
            Some(place) => self.places.insert(address, place.clone()) != Some(place),
            None => self.places.remove(&address).is_some(),
        });
        touched
    }

    /// While pods in different places claim an address it has none: a refusal is better than a
    /// backend on the wrong node.
    fn place_of(
        &self,
        index: &Index,
        network: &ServiceNetwork,
        address: IpAddr,
    ) -> Option<Vec<Option<String>>> {
        let uses = index.uses.of(Key::Address(address)).iter();
        let pods = uses
            .filter(|it| matches!(it.usage, Usage::Pod { .. }))
            .filter_map(|it| index.pods.get(&it.object));
        let claims = pods.flat_map(|pod| claims_on(index, network, pod));
        let place = |claim: AddressClaim| {
            let node = claim.pod.node.as_deref()?;
            Some(self.keys.iter().map(|key| index.node_label(node, key).map(Into::into)).collect())
        };
        let claims = strongest(claims.filter(|claim| claim.address == address).collect());
        let mut places = claims.into_iter().map(place);
        places.next().filter(|first| places.all(|other| other == *first))?
    }
}

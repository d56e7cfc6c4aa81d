//! Which objects use each address and MAC.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ahash::RandomState;
use k8s_openapi::jiff::Timestamp;
use sidelane_api::config::Mac;

use crate::model::pod::{Phase, Pod};
use crate::model::service::Service;
use crate::model::slice::{Origin, Slice};
use crate::model::{Name, parse_address};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Address(IpAddr),
    Mac(Mac),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Usage {
    /// `declared` if the pod's own annotation gave it, and not its network's plugin.
    Pod {
        attachment: Name,
        declared: bool,
        terminating: bool,
    },
    ClusterIp {
        attachment: Name,
    },
    Granted {
        network: String,
    },
    /// Granted on the VIP network of a Service with two arms, and so served on its pods' too.
    Across {
        service: Name,
    },
    /// In a hand-written or imported slice.
    Endpoint {
        service: Name,
    },
}

/// When a use began: with which update of the index, and within one list, by the object's age.
pub type Since = (u64, Option<Timestamp>, u64);

pub struct Use {
    pub object: Name,
    pub usage: Usage,
    pub since: Since,
}

pub type Usages = Vec<(Key, Usage)>;

#[derive(Default)]
pub struct Uses {
    all: HashMap<Key, Vec<Use>, RandomState>,
    /// The keys that have several.
    shared: HashSet<Key, RandomState>,
}

impl Uses {
    pub fn of(&self, key: Key) -> &[Use] {
        self.all.get(&key).map_or(&[], Vec::as_slice)
    }

    /// Whether an address or MAC has more than one use. Few have, so this is cheap to ask.
    pub fn is_shared(&self, key: Key) -> bool {
        self.shared.contains(&key)
    }

    /// Gives the keys whose uses may have changed. A key that the object had before keeps its time.
    pub fn replace(&mut self, object: &Name, old: Usages, new: Usages, now: Since) -> Vec<Key> {
        if old == new {
            return Vec::new();
        }
        let mut began = HashMap::new();
        for (key, usage) in &old {
            let Some(uses) = self.all.get_mut(key) else { continue };
            let ended = uses.extract_if(.., |it| it.object == *object && it.usage == *usage);
            began.extend(ended.map(|it| (*key, it.since)));
            if uses.len() < 2 {
                self.shared.remove(key);
            }
            if uses.is_empty() {
                self.all.remove(key);
            }
        }
        let keys = old.iter().chain(&new).map(|(key, _)| *key).collect();
        for (key, usage) in new {
            let since = began.get(&key).copied().unwrap_or(now);
            let uses = self.all.entry(key).or_insert_with(|| Vec::with_capacity(1));
            uses.push(Use { object: object.clone(), usage, since });
            if uses.len() > 1 {
                self.shared.insert(key);
            }
        }
        keys
    }
}

/// A pod that has ended keeps its annotation, but not its addresses.
pub fn of_pod(pod: Option<&Pod>) -> Usages {
    let Some(pod) = pod.filter(|pod| pod.phase != Phase::Ended) else { return Vec::new() };
    let mut usages = Vec::new();
    for each in pod.attachments() {
        let usage = |declared| Usage::Pod {
            attachment: each.network.clone(),
            declared,
            terminating: pod.terminating,
        };
        let addresses = pod.addresses_on(each).iter();
        usages.extend(addresses.map(|&it| (Key::Address(it), usage(each.addresses.is_empty()))));
        let mac = each.mac.or(pod.settings.mac);
        usages.extend(mac.map(|it| (Key::Mac(it), usage(each.mac.is_none()))));
    }
    usages
}

pub fn of_service(service: Option<&Service>) -> Usages {
    let mut usages = Vec::new();
    if let Some(grant) = service.and_then(Service::grant) {
        let usage = Usage::Granted { network: grant.network.clone() };
        usages.extend(grant.addresses.iter().map(|&it| (Key::Address(it), usage.clone())));
    }
    if let Some(service) =
        service.filter(|it| it.spec.as_ref().is_some_and(|it| it.vip_network().is_some()))
    {
        let usage = Usage::Across { service: service.name.clone() };
        let addresses = service.grant().into_iter().flat_map(|grant| &grant.addresses);
        usages.extend(addresses.map(|&it| (Key::Address(it), usage.clone())));
    }
    if let Some(spec) = service.and_then(|service| service.spec.as_deref()) {
        let usage = Usage::ClusterIp { attachment: spec.network.clone() };
        let addresses = spec.forwarding.iter().flat_map(|settings| &settings.cluster_ips);
        usages.extend(addresses.map(|&it| (Key::Address(it), usage.clone())));
    }
    usages
}

pub fn of_slice(slice: Option<&Slice>) -> Usages {
    let slice = slice.filter(|it| matches!(it.origin, Origin::HandWritten | Origin::Imported));
    let Some((slice, service)) = slice.and_then(|it| Some((it, it.service.as_ref()?))) else {
        return Vec::new();
    };
    let addresses = slice.endpoints().iter().filter_map(|it| parse_address(it.addresses.first()?));
    addresses.map(|it| (Key::Address(it), Usage::Endpoint { service: service.clone() })).collect()
}

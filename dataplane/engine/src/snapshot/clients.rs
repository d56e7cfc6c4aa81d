//! Where a network's clients stand, by prefix.
//!
//! A cluster's pods come and go all the time, so the map is in shards that snapshots share, and a
//! change copies only those that it touches.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};
use sidelane_api::config::{IpNet, Topology};
use xxhash_rust::xxh3::xxh3_64;

use crate::wire::address::family;

const SHARDS: usize = 256;

type Shard = FxHashMap<IpNet, Arc<Topology>>;

#[derive(Clone)]
pub struct Clients {
    shards: [Arc<Shard>; SHARDS],
    /// By family: how many prefixes there are of each length.
    lengths: [BTreeMap<u8, usize>; 2],
}

impl Default for Clients {
    fn default() -> Self {
        let empty = Arc::default();
        Self { shards: std::array::from_fn(|_| Arc::clone(&empty)), lengths: Default::default() }
    }
}

/// The maps' own hash spreads consecutive addresses badly over its middle bits, so it is mixed again.
fn shard(prefix: IpNet) -> usize {
    xxh3_64(&FxBuildHasher.hash_one(prefix).to_le_bytes()) as usize % SHARDS
}

impl Clients {
    /// A client's value of a label, from the longest prefix that has the label.
    pub fn label(&self, client: IpAddr, key: &str) -> Option<&str> {
        self.lengths[family(client)].keys().rev().find_map(|&length| {
            self.get(IpNet::new(client, length).ok()?.trunc())?.get(key).map(String::as_str)
        })
    }

    /// Here and below, a prefix has no bits set beyond its length.
    pub fn get(&self, prefix: IpNet) -> Option<&Topology> {
        self.shards[shard(prefix)].get(&prefix).map(Arc::as_ref)
    }

    pub fn insert(&mut self, prefix: IpNet, place: Arc<Topology>) {
        if Arc::make_mut(&mut self.shards[shard(prefix)]).insert(prefix, place).is_none() {
            *self.lengths[family(prefix.addr())].entry(prefix.prefix_len()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, prefix: IpNet) {
        if Arc::make_mut(&mut self.shards[shard(prefix)]).remove(&prefix).is_some() {
            let lengths = &mut self.lengths[family(prefix.addr())];
            lengths.entry(prefix.prefix_len()).and_modify(|count| *count -= 1);
            lengths.retain(|_, count| *count > 0);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpNet, &Topology)> {
        let entries = self.shards.iter().flat_map(|shard| shard.iter());
        entries.map(|(&prefix, place)| (prefix, &**place))
    }

    /// Without the labels, of which all clients of one place share a copy.
    pub fn bytes(&self) -> usize {
        let room: usize = self.shards.iter().map(|shard| shard.capacity()).sum();
        size_of::<Self>() + room * size_of::<(IpNet, Arc<Topology>)>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_copies_a_small_part_of_a_large_map() {
        let host = |number: u32| IpNet::from(IpAddr::from((0x0a00_0000 + number).to_be_bytes()));
        let place = Arc::new(Topology::from([("node".into(), "a".into())]));
        let mut before = Clients::default();
        (0..100_000).for_each(|number| before.insert(host(number), place.clone()));

        let mut after = before.clone();
        after.remove(host(7));
        let pairs = after.shards.iter().zip(&before.shards);
        let copied = pairs.filter(|(new, old)| !Arc::ptr_eq(new, old)).map(|(new, _)| new.len());
        assert!((1..1000).contains(&copied.sum::<usize>()));
        let labels = [&before, &after].map(|clients| clients.label(host(7).addr(), "node"));
        assert_eq!(labels, [Some("a"), None]);
    }
}

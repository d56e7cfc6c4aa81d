//! For each address that replicas share, whether this one answers ARP and NDP.
//!
//! A take-over changes the flags in place, so it never waits for tables that are being built.

use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::{Index, NetworkId, Networks};

#[derive(Default)]
pub struct Claims(FxHashMap<(NetworkId, IpAddr), AtomicBool>);

impl Claims {
    /// The claims that follow these. Addresses that are new start as `answered`.
    pub fn succeed(&self, networks: &Networks, index: &Index, answered: bool) -> Self {
        let shared = index.roles.iter().filter(|&(&(network, address), role)| {
            role.is_claimed && !networks[network].has_address(address)
        });
        let flag = |key| self.0.get(key).map_or(answered, |flag| flag.load(Relaxed));
        Self(shared.map(|(key, _)| (*key, flag(key).into())).collect())
    }

    pub fn is_shared(&self, network: NetworkId, address: IpAddr) -> bool {
        self.0.contains_key(&(network, address))
    }

    /// False for an address that is left to another replica.
    pub fn allows(&self, network: NetworkId, address: IpAddr) -> bool {
        self.0.get(&(network, address)).is_none_or(|flag| flag.load(Relaxed))
    }

    pub fn set(&self, network: NetworkId, address: IpAddr, answers: bool) {
        self.0.get(&(network, address)).inspect(|flag| flag.store(answers, Relaxed));
    }
}

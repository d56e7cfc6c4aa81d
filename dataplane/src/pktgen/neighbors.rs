//! The backends that the generator stands in for, so that a switch brings their frames to it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use sidelane_api::config::{Mac, Network};
use sidelane_packets::LinkPeer;
use xxhash_rust::xxh3::xxh3_64;

pub struct EmulatedBackends(BTreeMap<IpAddr, LinkPeer>);

impl EmulatedBackends {
    /// In DSR only the MAC tells backends apart, so each gets its own. It is the same in every
    /// run, because the balancer remembers it.
    pub fn new(addresses: &[IpAddr]) -> Self {
        let stand_in = |&address: &IpAddr| {
            let [a, b, c, d, e, ..] = xxh3_64(address.to_string().as_bytes()).to_le_bytes();
            (address, LinkPeer { address, mac: [2, a, b, c, d, e] })
        };
        Self(addresses.iter().map(stand_in).collect())
    }

    pub fn all(&self) -> impl Iterator<Item = &LinkPeer> {
        self.0.values()
    }

    pub fn get(&self, address: IpAddr) -> Option<&LinkPeer> {
        self.0.get(&address)
    }

    /// What the port has to let in for them.
    pub fn networks(&self) -> impl Iterator<Item = Network> {
        self.all().map(|backend| Network {
            mac: Some(Mac(backend.mac)),
            addresses: vec![backend.address.into()],
            ..Network::default()
        })
    }
}

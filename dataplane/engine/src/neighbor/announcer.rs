//! Announces addresses by gratuitous ARP and unsolicited neighbour advertisements.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use sidelane_api::config::Mac;

use crate::Time;
use crate::snapshot::{NetworkId, Tables};
use crate::wire::{arp, ndp};

/// Repeated, since a link that has just come up may lose the first.
const DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_secs(1), Duration::from_secs(2)];
const ANNOUNCEMENTS_A_TICK: usize = 128;

#[derive(Default)]
pub struct Announcer {
    due: BTreeSet<(Time, NetworkId, IpAddr)>,
    /// Whether the election announces the addresses that replicas share.
    pub leaves_shared: bool,
}

impl Announcer {
    /// Plans the announcement of the claimed addresses that pass the test.
    pub fn plan(
        &mut self,
        tables: &Tables,
        now: Time,
        is_news: impl Fn(NetworkId, IpAddr) -> bool,
    ) {
        for (&(network, address), role) in &tables.index.roles {
            if role.is_claimed
                && address != tables.networks[network].link_local()
                && !(self.leaves_shared && tables.claims.is_shared(network, address))
                && is_news(network, address)
            {
                self.add(now, network, address);
            }
        }
    }

    pub fn add(&mut self, now: Time, network: NetworkId, address: IpAddr) {
        self.due.extend(DELAYS.map(|delay| (now + delay, network, address)));
    }

    pub fn tick(&mut self, tables: &Tables, now: Time, send: &mut dyn FnMut(usize, &[u8])) {
        for _ in 0..ANNOUNCEMENTS_A_TICK {
            let Some(&(_, network, address)) = self.due.first().filter(|(due, ..)| *due <= now)
            else {
                break;
            };
            self.due.pop_first();
            let role = tables.index.role(network, address);
            let is_ours = role.is_claimed && tables.claims.allows(network, address);
            let Some(network) = tables.networks.get(network).filter(|_| is_ours) else {
                continue;
            };
            let link = network.link_to(Mac::BROADCAST);
            let frame = match address {
                IpAddr::V4(address) => arp::request(link, address, address),
                IpAddr::V6(address) => ndp::advertisement(link, address, None, role.is_own),
            };
            send(network.port, &frame);
        }
    }
}

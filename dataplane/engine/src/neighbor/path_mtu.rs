//! Learns the MTUs of tunnels' paths from the workers' reports, and forgets them in time.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::Time;
use crate::neighbor_table::{MOST_PATHS, Neighbor};
use crate::snapshot::{NetworkId, Tables};
use crate::steer::Context;

/// After this a path is tried at full size again (RFC 1191, section 6.3).
const MEMORY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct PathMtuDiscovery {
    /// Each one's MTU, and when that is forgotten.
    paths: BTreeMap<Neighbor, (u16, Time)>,
    by_expiry: BTreeSet<(Time, Neighbor)>,
    by_mtu: BTreeSet<(NetworkId, u16, Neighbor)>,
    /// A snapshot's generation and its tunnels' far ends, gathered only when a report comes.
    far_ends: Option<(u64, BTreeSet<Neighbor>)>,
}

impl PathMtuDiscovery {
    pub fn tick(&mut self, cx: &Context) {
        while let Some(&(_, far_end)) = self.by_expiry.first().filter(|(end, _)| *end <= cx.now) {
            self.set(cx, far_end, None);
        }
        let reports = &cx.neighbors.path_mtus.reports;
        for (far_end, mtu) in std::iter::from_fn(|| reports.pop()).take(reports.capacity()) {
            let is_news = match self.paths.get(&far_end) {
                Some(&(known, _)) => mtu < known,
                None => self.paths.len() < MOST_PATHS && self.is_far_end(cx.tables, far_end),
            };
            if is_news {
                self.set(cx, far_end, Some(mtu));
            }
        }
    }

    /// Anybody can send an error, about any address.
    fn is_far_end(&mut self, tables: &Tables, candidate: Neighbor) -> bool {
        self.far_ends.take_if(|(generation, _)| *generation != tables.generation);
        let gather = || {
            let services = tables.services.iter().flatten();
            let far_ends = services.filter(|it| it.config.mode.is_tunnel()).flat_map(|service| {
                let targets = service.backends.iter().flat_map(|it| it.targets).flatten();
                targets.filter_map(|it| {
                    Some(Neighbor { network: service.backend_network, address: it.address? })
                })
            });
            (tables.generation, far_ends.collect())
        };
        self.far_ends.get_or_insert_with(gather).1.contains(&candidate)
    }

    fn set(&mut self, cx: &Context, far_end: Neighbor, mtu: Option<u16>) {
        let (network, expiry) = (far_end.network, cx.now + MEMORY);
        if let Some((mtu, expiry)) = self.paths.remove(&far_end) {
            self.by_expiry.remove(&(expiry, far_end));
            self.by_mtu.remove(&(network, mtu, far_end));
        }
        if let Some(mtu) = mtu {
            self.paths.insert(far_end, (mtu, expiry));
            self.by_expiry.insert((expiry, far_end));
            self.by_mtu.insert((network, mtu, far_end));
        }
        // No path has an MTU of 0, so this is before all of the network's.
        let narrowest = self.by_mtu.range((network, 0, far_end)..).next();
        let narrowest = narrowest.filter(|it| it.0 == network).map(|it| it.1);
        cx.neighbors.path_mtus.set(far_end, mtu);
        cx.neighbors.path_mtus.set_narrowest(network, narrowest);
    }
}

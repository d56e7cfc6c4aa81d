//! Decides which ports share a pool of buffers, and how large it is.
//!
//! A packet crosses between two ports of one pool without a copy. A pool has enough for all its
//! ports' rings to be full at once, so one that stands still can't starve another.

use super::{DeviceKind, PortPlan};
use crate::dpdk::{MbufRing, MemifRole, PoolSize, TxHabits};

const ZERO_COPY: DeviceKind = DeviceKind::Memif(MemifRole::ZeroCopyClient);
/// Buffers that a worker may have outside the rings: held packets, a burst, and its cache.
const IN_A_WORKER: u32 = 1024 + 4 * sidelane_engine::BURST as u32 + 2 * PoolSize::CACHE;

pub struct PoolPlan {
    /// Positions among the ports' plans.
    pub ports: Vec<usize>,
    pub size: PoolSize,
    pub numa_node: Option<u32>,
}

impl PoolPlan {
    pub fn all(plans: &[PortPlan]) -> Vec<Self> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for (port, plan) in plans.iter().enumerate() {
            let fits =
                |group: &&mut Vec<usize>| group.iter().all(|&it| may_share(&plans[it], plan));
            match groups.iter_mut().find(fits) {
                Some(group) => group.push(port),
                None => groups.push(vec![port]),
            }
        }
        let pool = |ports: Vec<usize>| Self {
            size: PoolSize { buffers: count_buffers(plans, &ports), frame: plans[ports[0]].frame },
            numa_node: ports.iter().find_map(|&port| plans[port].numa_node),
            ports,
        };
        groups.into_iter().map(pool).collect()
    }

    /// Whether its ports' drivers can send any packet of any port as it is.
    pub fn needs_no_guard(&self, plans: &[PortPlan]) -> bool {
        let all_are = |kind| plans.iter().all(|plan| plan.device.kind == kind);
        let are_alike = [DeviceKind::Pci, DeviceKind::AfPacket, ZERO_COPY].into_iter().any(all_are);
        plans.len() == 1 || (self.ports.len() == plans.len() && are_alike)
    }
}

pub fn tx_habits(kind: DeviceKind) -> TxHabits {
    let (copies, sends_chains) = match kind {
        ZERO_COPY | DeviceKind::VirtioUser | DeviceKind::OtherVirtual => (false, true),
        DeviceKind::Memif(_) | DeviceKind::AfPacket | DeviceKind::Vhost => (true, true),
        DeviceKind::Pci | DeviceKind::AfXdp => (false, false),
    };
    TxHabits { copies, sends_chains }
}

fn may_share(one: &PortPlan, other: &PortPlan) -> bool {
    let kinds = [one.device.kind, other.device.kind];
    // AF_XDP gives its whole pool to the kernel, and nothing is known of the others' ways.
    let is_loner = |kind: &_| matches!(kind, DeviceKind::AfXdp | DeviceKind::OtherVirtual);
    // Reclaiming a pool can find the buffers that zero-copy ports have, and no others.
    (kinds[0] == ZERO_COPY) == (kinds[1] == ZERO_COPY)
        && !kinds.iter().any(is_loner)
        && one.frame == other.frame
        && one.numa_node.zip(other.numa_node).is_none_or(|(one, other)| one == other)
}

/// Enough that the pool of `ports` doesn't run dry with every ring and every worker full.
fn count_buffers(plans: &[PortPlan], ports: &[usize]) -> u32 {
    let (mut in_rings, mut users) = (0, 0);
    for (port, plan) in plans.iter().enumerate() {
        let (workers, pairs) = (u32::from(plan.workers), u32::from(plan.setup.queues.max(1)));
        // What these drivers will grant isn't known yet.
        let may_fall_short = pairs < workers
            || matches!(
                plan.device.kind,
                DeviceKind::Pci | DeviceKind::Memif(_) | DeviceKind::OtherVirtual
            );
        let is_own = ports.contains(&port);
        let is_spread = is_own && workers > 1 && plan.software_rss.unwrap_or(may_fall_short);
        if is_own {
            in_rings += pairs * in_a_queue_pair(plan, ports.len() > 1);
            users = users.max(if is_spread { workers } else { pairs });
        }
        if is_spread {
            in_rings += workers * 2 * MbufRing::CAPACITY as u32;
        } else if may_fall_short && plans.len() > 1 {
            // Workers without a queue leave there what crosses to the port.
            in_rings += (workers - 1) * MbufRing::CAPACITY as u32;
        }
    }
    in_rings + users * IN_A_WORKER + PoolSize::CACHE * 2
}

fn in_a_queue_pair(plan: &PortPlan, shares_pool: bool) -> u32 {
    let (device, descriptors) = (&plan.device, plan.setup.descriptors);
    match device.kind {
        ZERO_COPY => {
            // Reclaiming spares whatever a connected port's arrays name, which is three rings' worth.
            let rings = if shares_pool { 2 + 3 } else { 2 };
            rings << device.number("rsize").unwrap_or(10).min(14)
        }
        DeviceKind::Memif(_) | DeviceKind::AfPacket | DeviceKind::Vhost => 0,
        DeviceKind::AfXdp => 8192,
        DeviceKind::VirtioUser => 2 * u32::from(device.number("queue_size").unwrap_or(descriptors)),
        DeviceKind::Pci | DeviceKind::OtherVirtual => 2 * u32::from(descriptors),
    }
}

#[cfg(test)]
mod tests {
    use sidelane_api::config::{Config, Port};

    use super::*;

    #[test]
    fn ports_share_a_pool_only_if_their_drivers_and_buffers_allow() {
        let (card, zero_copy) = ("ffff:ff:1f.7", "net_memif0,zero-copy=yes");
        for (ports, pools, needs_no_guard) in [
            (&[("net_null0", 1500)][..], &[&[0][..]][..], true),
            (&[(card, 1500), (card, 1600)], &[&[0, 1]], true),
            (&[(card, 1500), (card, 9000)], &[&[0], &[1]], false),
            (&[(card, 1500), ("net_memif0", 1500)], &[&[0, 1]], false),
            (&[(zero_copy, 1500), (zero_copy, 1500)], &[&[0, 1]], true),
            (&[(zero_copy, 1500), (card, 1500), (zero_copy, 1500)], &[&[0, 2], &[1]], false),
            (&[("net_null0", 1500), ("net_null1", 1500)], &[&[0], &[1]], false),
        ] {
            let port = |&(device, mtu): &(&str, u16)| Port {
                device: device.into(),
                mtu: Some(mtu),
                ..Port::default()
            };
            let config = Config { ports: ports.iter().map(port).collect(), ..Config::default() };
            let plan = |index| PortPlan::new(&config, index, 2).unwrap();
            let plans: Vec<_> = (0..ports.len()).map(plan).collect();
            let found = PoolPlan::all(&plans);
            assert_eq!(found.iter().map(|pool| &pool.ports[..]).collect::<Vec<_>>(), pools);
            assert_eq!(found[0].needs_no_guard(&plans), needs_no_guard, "{ports:?}");
        }
    }
}

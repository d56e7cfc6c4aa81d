//! The VIPs that `host` has been told of. Its journal keeps them from one run to the next.

use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidelane_api::config::{Mode, PortRange, Protocol, Route};

use super::item::{Item, Source, TunnelKind};
use super::{Transit, VipRole, VipSetup};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostedVip {
    pub vip: IpAddr,
    pub interface: String,
    pub mode: Mode,
    pub routes: Vec<Route>,
    pub ports: Vec<(Protocol, PortRange)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateways: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub egress: Vec<Route>,
}

impl HostedVip {
    pub fn setup(&self) -> VipSetup {
        VipSetup {
            interface: self.interface.clone(),
            vip: self.vip,
            role: VipRole::Backend {
                mode: self.mode,
                addresses: Vec::new(),
                ports: self.ports.clone(),
            },
            routes: self.routes.as_slice().into(),
            transit: Arc::new(Transit {
                gateways: self.gateways.clone(),
                far_side: (!self.gateways.is_empty()).then(Vec::new),
                egress: self.egress.clone(),
                cluster_ips: Vec::new(),
            }),
            precedence: 0,
        }
    }
}

/// Works out the VIPs of a journal of version 1, which has only the items of one run, in one mode.
pub fn recover(items: &[&Item]) -> Vec<HostedVip> {
    let routes = items.iter().filter_map(|item| match item {
        Item::Route { table, to, via, interface, .. } => {
            Some((*table, interface, Route { to: *to, via: *via }))
        }
        _ => None,
    });
    let mut ports: Vec<_> = items
        .iter()
        .filter_map(|item| match item {
            Item::Rule { protocol, port, .. } => protocol.zip(*port),
            _ => None,
        })
        .collect();
    ports.sort_unstable();
    ports.dedup();
    let is_for_bound_sockets = |table: u32| {
        items.iter().any(|item| match item {
            Item::Rule { from: Source::Address(_), table: its, .. } => *its == table,
            _ => false,
        })
    };
    let mut found = Vec::<HostedVip>::new();
    for item in items {
        let Item::Rule { from: Source::Address(from), port, table, .. } = item else { continue };
        let in_table = routes.clone().filter(|(its, ..)| its == table);
        let Some((_, interface, first)) = in_table.clone().next() else { continue };
        let (vip, mode, routes) = match (port, first.via) {
            // Under dnat the VIP is the gateway of every route.
            (Some(_), Some(vip)) => {
                let others = routes
                    .clone()
                    .filter(|it| !is_for_bound_sockets(it.0) && it.2.via == Some(vip));
                (vip, Mode::Dnat, others.map(|it| Route { via: None, ..it.2 }).collect())
            }
            _ => {
                // The plan adds a default route on the link by itself.
                let given = |route: &Route| route.via.is_some() || route.to.prefix_len() > 0;
                (*from, direct_mode(items), in_table.map(|it| it.2).filter(given).collect())
            }
        };
        if found.iter().all(|other| (other.vip, &other.interface) != (vip, interface)) {
            let (interface, ports) = (interface.clone(), ports.clone());
            let (gateways, egress) = Default::default();
            found.push(HostedVip { vip, interface, mode, routes, ports, gateways, egress });
        }
    }
    found
}

fn direct_mode(items: &[&Item]) -> Mode {
    // A GUE port comes after the tunnels that it goes with.
    let mode = items.iter().rev().find_map(|item| match item {
        Item::GuePort { .. } => Some(Mode::Gue),
        Item::Tunnel { kind: TunnelKind::Gre, .. } => Some(Mode::Gre),
        Item::Tunnel { .. } => Some(Mode::Ipip),
        _ => None,
    });
    mode.unwrap_or(Mode::Dsr)
}

//! A balancer with one service of 100 backends, in both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, anyhow};
use serde_json::json;
use sidelane_api::config::{IpNet, Mac, Mode, Network, Prefix, Service};
use sidelane_engine::{Attachment, Balancer, PortInfo, Settings, Time};
use sidelane_packets::Traffic;

pub const VIPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 1)),
];
const GATEWAY: u8 = 200;
const VLAN: u16 = 20;

/// Where a service's two networks are.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Arms {
    /// They are the same.
    One,
    Vlans,
    Ports,
}

impl Arms {
    pub fn exit_vlan(self) -> Option<u16> {
        (self == Self::Vlans).then_some(VLAN)
    }

    /// Has packets come untagged from port 0: on the clients' network, or with `replies` on the
    /// backends'.
    pub fn arrange(
        self,
        mut inside: Network,
        service: &mut Service,
        replies: bool,
    ) -> Vec<Network> {
        inside.port = Some("0".into());
        if self == Self::One {
            return vec![inside];
        }
        let mut outside =
            Network { name: "outside".into(), nat_addresses: Vec::new(), ..inside.clone() };
        inside.routes.clear();
        (service.network, service.backend_network) =
            (Some(outside.name.clone()), Some(inside.name.clone()));
        let exit = if replies { &mut outside } else { &mut inside };
        exit.vlan = self.exit_vlan();
        exit.port = Some(u8::from(self == Self::Ports).to_string());
        vec![outside, inside]
    }
}

/// So many prefixes, of which the first two have the clients. No two of them can be merged.
pub fn allow_list(prefixes: u32) -> Result<Vec<Prefix>> {
    let others = (0..).map(|it| Ok(IpNet::new(Ipv4Addr::from(0xac10_0000 + 64 * it).into(), 28)?));
    let clients = ["100.64.0.0/10", "2001:db8:c::/96"].map(|text| Ok(text.parse()?));
    clients.into_iter().chain(others).take(prefixes as usize).map(|it| it.map(Prefix)).collect()
}

fn host(number: u8) -> [String; 2] {
    [format!("10.0.0.{number}"), format!("fd00::{number}")]
}

/// Every next hop is a static neighbour.
pub fn network() -> Result<Network> {
    let neighbors = (1..=100).chain([GATEWAY]).flat_map(|number| {
        host(number).map(|address| json!({"address": address, "mac": Mac([2, 0, 0, 1, 0, number])}))
    });
    let [via_v4, via_v6] = host(GATEWAY);
    Ok(serde_json::from_value(json!({
        "name": "bench",
        "addresses": ["10.0.0.254/24", "fd00::254/64"],
        "nat_addresses": (201..=232).flat_map(host).collect::<Vec<_>>(),
        "routes": [{"to": "0.0.0.0/0", "via": via_v4}, {"to": "::/0", "via": via_v6}],
        "neighbors": neighbors.collect::<Vec<_>>(),
    }))?)
}

pub fn service(mode: Mode) -> Result<Service> {
    let ports = ["tcp", "udp", "sctp"].map(|protocol| json!({"protocol": protocol, "port": "80"}));
    let backends: Vec<_> = (1..=100).map(|number| json!({"addresses": host(number)})).collect();
    Ok(serde_json::from_value(
        json!({"name": "bench", "vips": VIPS, "ports": ports, "mode": mode, "backends": backends}),
    )?)
}

/// It has the ports `0` and `1`.
pub fn balancer(networks: Vec<Network>, service: Service, connections: u64) -> Result<Balancer> {
    let port = |name: &str| PortInfo { name: name.into(), mac: Mac(Traffic::default().mac) };
    let attachment = Attachment::Ports(vec![port("0"), port("1")]);
    let settings = Settings { hash_seed: 0, connections, attachment };
    let mut balancer = Balancer::new(settings).map_err(|error| anyhow!("{error}"))?;
    (balancer.replace(networks, vec![service], Time::from_millis(0)))
        .map_err(|error| anyhow!("{error}"))?;
    Ok(balancer)
}

//! A balancer with one service of 100 backends, in both families.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Result, anyhow};
use serde_json::json;
use sidelane_api::config::{Mac, Mode, Network, Service};
use sidelane_engine::{Attachment, Balancer, PortInfo, Settings, Time};
use sidelane_packets::Traffic;

pub const VIPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0xf, 0, 0, 0, 0, 1)),
];
const GATEWAY: u8 = 200;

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

pub fn balancer(mode: Mode, connections: u64) -> Result<Balancer> {
    let port = PortInfo { name: "memory".into(), mac: Mac(Traffic::default().mac) };
    let settings =
        Settings { hash_seed: 0, connections, attachment: Attachment::Ports(vec![port]) };
    let mut balancer = Balancer::new(settings).map_err(|error| anyhow!("{error}"))?;
    (balancer.replace(vec![network()?], vec![service(mode)?], Time::from_millis(0)))
        .map_err(|error| anyhow!("{error}"))?;
    Ok(balancer)
}

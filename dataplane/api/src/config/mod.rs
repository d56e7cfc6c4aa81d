//! The configuration model. Its field names are the keys of the configuration file.

mod bgp;
mod health;
pub(crate) mod one_or_many;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

pub use bgp::{Bgp, BgpPeer};
pub use health::HealthCheck;
pub use ipnet::IpNet;
use serde::{Deserialize, Serialize};
pub use values::*;

/// Labels that say where something stands, such as `{node: a}`.
pub type Topology = BTreeMap<String, String>;

/// A whole configuration file. Everything but `networks` and `services` is fixed at start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash_seed: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cores: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<u64>,
    /// Whether idle workers keep polling instead of backing off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spin: Option<bool>,
    /// Whether packet buffers must (true) or must not (false) be on huge pages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub huge_pages: Option<bool>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub eal: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync: Option<FlowSync>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    pub networks: Vec<Network>,
    pub services: Vec<Service>,
}

impl Config {
    pub fn hash_seed(&self) -> u64 {
        self.hash_seed.unwrap_or(0)
    }

    pub fn connections(&self) -> u64 {
        self.connections.unwrap_or(1_000_000)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FlowSync {
    pub listen: SocketAddr,
    #[serde(default)]
    pub peers: Vec<String>,
    pub secret_file: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    pub name: String,
    /// A PCI address, a kernel interface or a DPDK vdev string.
    pub device: String,
    /// The largest MTU that the port is set up for, where a network added later needs more than
    /// those at start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
    /// Whether workers always (true) or never (false) spread the port's flows among themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub software_rss: Option<bool>,
    /// The kernel interface whose frames the kernel relays to `device`. The link follows it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relayed_from: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vlan: Option<u16>,
    #[serde(default)]
    pub announce: Announce,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bgp: Option<Bgp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpNet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nat_addresses: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub neighbors: Vec<Neighbor>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clients: Vec<ClientPlace>,
    /// Labels that count before the balancer's own `topology`, which an agent can't set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
}

impl Network {
    pub fn mtu(&self) -> u16 {
        self.mtu.unwrap_or(1500)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub to: IpNet,
    /// Without a gateway the prefix is on the link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Neighbor {
    pub address: IpAddr,
    pub mac: Mac,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientPlace {
    pub prefix: IpNet,
    pub topology: Topology,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// Unique among all services, on whichever network.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    pub vips: Vec<IpAddr>,
    /// Those of `vips` that BGP leaves out. They are served all the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unannounced: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default)]
    pub hash: HashInput,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracking: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multihoming: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub association_group: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// The UDP port on which backends take GUE.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gue_port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Span>,
    /// Rules, which a new flow tries in order.
    #[serde(default, with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub locality: Vec<Locality>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Group>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
    #[serde(default)]
    pub backends: Vec<Backend>,
}

impl Service {
    pub fn tracking(&self) -> bool {
        self.tracking.unwrap_or(true)
    }

    pub fn multihoming(&self) -> bool {
        self.multihoming.unwrap_or(self.association_group.is_some())
    }

    pub fn gue_port(&self) -> u16 {
        self.gue_port.unwrap_or(6080)
    }

    /// The weight of the group that a backend names. Without groups, all backends are one.
    pub fn group_weight(&self, name: Option<&str>) -> u16 {
        let group = self.groups.iter().find(|group| Some(group.name.as_str()) == name);
        group.and_then(|group| group.weight).unwrap_or(1)
    }

    /// A backend's weight within its group, or 0 if the whole group takes no new flows.
    pub fn weight_of(&self, backend: &Backend) -> u16 {
        if self.group_weight(backend.group.as_deref()) == 0 { 0 } else { backend.weight() }
    }

    /// The network that this service names, or the only one if it names none.
    pub fn network_in<'a>(&self, networks: &'a [Network]) -> Option<&'a Network> {
        match (&self.network, networks) {
            (Some(name), _) => networks.iter().find(|network| &network.name == name),
            (None, [only]) => Some(only),
            (None, _) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServicePort {
    pub protocol: Protocol,
    pub port: PortRange,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Locality {
    pub policy: LocalityPolicy,
    pub key: String,
    #[serde(default)]
    pub unknown: UnknownClient,
    #[serde(default)]
    pub rehome: bool,
    /// Those of the service's VIPs at which the rule holds. An empty list means all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vips: Vec<IpAddr>,
    /// Whether the rule holds only for clients of unknown place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
}

impl Locality {
    pub fn covers(&self, vip: IpAddr) -> bool {
        self.vips.is_empty() || self.vips.contains(&vip)
    }
}

impl fmt::Display for Locality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.policy, self.key)?;
        if self.external {
            f.write_str(" for outsiders")?;
        }
        for (index, vip) in self.vips.iter().enumerate() {
            write!(f, "{} {vip}", if index == 0 { " at" } else { "," })?;
        }
        f.write_str(if self.rehome { " with rehome" } else { "" })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Group {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backend {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// This backend's own target port for each of the service's ports.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub target_ports: BTreeMap<u16, u16>,
    pub state: BackendState,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
}

impl Backend {
    /// The backend's identity in the hash: its name, else its first address, else its MAC.
    pub fn identity(&self) -> String {
        self.name
            .clone()
            .or_else(|| self.addresses.first().map(IpAddr::to_string))
            .or_else(|| self.mac.map(|mac| mac.to_string()))
            .unwrap_or_default()
    }

    pub fn weight(&self) -> u16 {
        self.weight.unwrap_or(1)
    }
}

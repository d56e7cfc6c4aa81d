//! The configuration model. Its field names are the keys of the configuration file.
//!
//! `scripts/reference` makes the manual's tables of keys from the fields' comments. A comment ends
//! in "Default: ..." unless serde, or an accessor of the field's name, gives a plain value.

mod access;
mod bgp;
mod community;
mod health;
pub(crate) mod one_or_many;
mod values;

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

pub use access::{Egress, Limits, Prefix, Quota};
pub use bgp::{Bgp, BgpPeer};
pub use community::Community;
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
    /// The file's format. Only 1 exists. Default: 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    /// Seeds the hash that picks backends. Give every replica the same seed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hash_seed: Option<u64>,
    /// The CPUs that forward packets, with one worker on each. Default: chosen from the CPUs that
    /// the process may use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cores: Vec<u32>,
    /// How many flows the connection table must hold, from 1 to 1,000,000,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<u64>,
    /// Whether idle workers keep polling instead of backing off. Default: `false`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spin: Option<bool>,
    /// `true` insists on huge pages for packet buffers, and `false` does without them. Default:
    /// used if there are enough.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub huge_pages: Option<bool>,
    /// Labels that say where this balancer stands, such as `{zone: west}`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
    /// More arguments for DPDK's EAL.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub eal: Vec<String>,
    /// Copies flows to and from other replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sync: Option<FlowSync>,
    /// The devices to forward on. `run` needs at least one; `replay` and `explain` open none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Port>,
    /// The links on those ports, at most 4,000.
    pub networks: Vec<Network>,
    /// What to balance, and over which backends.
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
    /// The TCP address and port to listen on. It is the kernel's address, not a DPDK port's. `[::]`
    /// includes IPv4.
    pub listen: SocketAddr,
    /// Up to 256 addresses or names of replicas. A peer without a port has that of `listen`. The
    /// list may include this replica.
    #[serde(default)]
    pub peers: Vec<String>,
    /// A file of at least 16 bytes that all replicas share. A relative path starts at the
    /// configuration's directory. `run` reads it at start; `check` does not.
    pub secret_file: PathBuf,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// The name by which networks refer to the port.
    pub name: String,
    /// A PCI address, a kernel interface or a DPDK vdev string. A `$NAME` at its start stands for
    /// that environment variable, such as a device plugin's `$PCIDEVICE_INTEL_COM_N2`.
    pub device: String,
    /// From 576 to 9216, and fixed at start. Set it if you will add a network with a larger MTU
    /// later. Default: a kernel interface's own, else the largest of 1500 and its networks'.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
    /// Whether workers spread the port's flows among themselves. Default: only if the device can't.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub software_rss: Option<bool>,
    /// A kernel interface whose frames the kernel relays to `device`. The port's link is down when
    /// either one's is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub relayed_from: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    /// The name by which services refer to the network.
    pub name: String,
    /// The port that the network is on. Default: the only port.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<String>,
    /// The tag as sidelane sees it, from 1 to 4094. Leave it out if a virtual function strips the
    /// tag. Default: untagged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vlan: Option<u16>,
    /// How traffic for the VIPs is attracted. `arp` answers and announces them by ARP and NDP,
    /// `bgp` announces them to routers, and `none` does neither.
    #[serde(default)]
    pub announce: Announce,
    /// The sessions for `announce: bgp`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bgp: Option<Bgp>,
    /// The source of every frame. Default: the port's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// From 576 to 9216. IPv6 needs at least 1280.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mtu: Option<u16>,
    /// The balancer's own addresses, with prefix lengths. They are the source of ARP, tunnels and
    /// NAT.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpNet>,
    /// More source addresses for `full-nat`, at most 256 of each family.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nat_addresses: Vec<IpAddr>,
    /// Addresses through which backends route replies and egress. They fail over between replicas.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateway_addresses: Vec<IpAddr>,
    /// The ways to backends and clients outside the subnets of `addresses`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<Route>,
    /// Static neighbours. All others are resolved by ARP and NDP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub neighbors: Vec<Neighbor>,
    /// Where clients stand, for the services' `locality`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clients: Vec<ClientPlace>,
    /// Labels that replace the balancer's own on this network.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
}

impl Network {
    pub fn mtu(&self) -> u16 {
        self.mtu.unwrap_or(1500)
    }

    pub fn learns_routes(&self) -> bool {
        self.bgp.as_ref().is_some_and(|bgp| bgp.learn_routes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// The destination prefix.
    pub to: IpNet,
    /// The gateway. Default: the prefix is on the link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub via: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Neighbor {
    /// The neighbour's IP address.
    pub address: IpAddr,
    /// Its MAC.
    pub mac: Mac,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientPlace {
    /// The clients' addresses.
    pub prefix: IpNet,
    /// Their labels. A client has each label from the longest prefix that gives it.
    pub topology: Topology,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    /// Unique among the services of all networks.
    pub name: String,
    /// The network of its VIPs and clients. Default: the only network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
    /// The network of its backends. Clients there reach the VIPs too. Default: `network`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_network: Option<String>,
    /// The IPv4 and IPv6 addresses that clients connect to. Services may share a VIP on different
    /// ports.
    pub vips: Vec<IpAddr>,
    /// Those of `vips` that are served, but not announced by BGP.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unannounced: Vec<IpAddr>,
    /// The protocols and ports that it serves.
    pub ports: Vec<ServicePort>,
    /// How packets reach a backend.
    #[serde(default)]
    pub mode: Mode,
    /// What picks the backend: the client's address and both ports (`flow`), the address alone
    /// (`source`), or the ports alone (`ports`).
    #[serde(default)]
    pub hash: HashInput,
    /// Whether flows are remembered. With `false`, each packet goes by its hash alone. NAT and
    /// multi-homing need tracking.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tracking: Option<bool>,
    /// Whether to drop an SCTP path probe of an unknown association, instead of guessing its
    /// backend. Needs an SCTP port. Default: `true` in an `association_group`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub multihoming: Option<bool>,
    /// A name shared by services, on any networks, that are paths of the same SCTP associations.
    /// They must all use the same NAT mode, or none may use NAT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub association_group: Option<String>,
    /// How long an open flow may be silent, from `1s` to `5d`. Default: depends on the protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_timeout: Option<Span>,
    /// The UDP port on which backends take GUE.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gue_port: Option<u16>,
    /// How long a client's address stays with one backend, from `1s` to `5d`. Needs `tracking`.
    /// Default: off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Span>,
    /// Up to 8 rules that send a client to backends near it. A new flow tries them in order.
    #[serde(default, with = "one_or_many", skip_serializing_if = "Vec::is_empty")]
    pub locality: Vec<Locality>,
    /// Up to 256 groups of backends. New flows are shared between the groups by weight, however
    /// many backends each has.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<Group>,
    /// The clients' prefixes or addresses, at most 100,000. A family that has none is closed.
    /// Default: all clients.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<Prefix>>,
    /// Lets backends open connections to peers, which see a VIP. Needs `tracking`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress: Option<Egress>,
    /// Refuses new flows beyond these, on each replica. Needs `tracking`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// A limit that several services share, on each replica. Needs `tracking`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<Quota>,
    /// Probes the backends, and takes out those that fail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheck>,
    /// At most 65,535. Without any, clients are refused.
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

    pub fn backend_network_in<'a>(&self, networks: &'a [Network]) -> Option<&'a Network> {
        match &self.backend_network {
            Some(name) => networks.iter().find(|network| &network.name == name),
            None => self.network_in(networks),
        }
    }

    /// The VIP from which the peers of a family see egress come, if the service has any to them.
    pub fn egress_source(&self, ipv4: bool) -> Option<IpAddr> {
        let egress = self.egress.as_ref()?;
        egress.to.iter().find(|prefix| prefix.0.addr().is_ipv4() == ipv4)?;
        egress.source.iter().chain(&self.vips).copied().find(|vip| vip.is_ipv4() == ipv4)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServicePort {
    /// The transport protocol.
    pub protocol: Protocol,
    /// A number, a range like `5000-5999`, or `any`.
    pub port: PortRange,
    /// The port at the backend. Needs a NAT mode. Default: unchanged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Locality {
    /// `require` sends a client only to backends that have its value of `key`, and refuses it if
    /// there are none. `prefer` falls back to the next rule, and in the end to all backends.
    pub policy: LocalityPolicy,
    /// The label to compare.
    pub key: String,
    /// Where a client without that label stands: `nowhere`, so that no backend is local to it, or
    /// `here`, with the balancer.
    #[serde(default)]
    pub unknown: UnknownClient,
    /// Whether a UDP flow moves when a local backend appears.
    #[serde(default)]
    pub rehome: bool,
    /// The service's VIPs at which the rule holds. Default: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vips: Vec<IpAddr>,
    /// Whether the rule holds only for clients without the label. Needs `unknown: here`. With
    /// `require`, a replica that has no ready local backend leaves those VIPs to the others.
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
    /// The name by which backends refer to the group.
    pub name: String,
    /// The group's share of new flows. With 0 it keeps its flows and gets no new ones. A group
    /// without a ready backend yields its share to the others. Default: 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backend {
    /// The backend's identity in the hash, unique in the service. Default: its first address, else
    /// its MAC.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// NAT, and `dsr` without `mac`, need an address in each family of the VIPs. A tunnel takes any
    /// family in which the network has an address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpAddr>,
    /// The next hop's MAC. In `dsr` it is all that a backend needs. Default: resolved by ARP or
    /// NDP.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mac: Option<Mac>,
    /// Its share of new flows, from 0 to 65,535. With 0 it keeps its flows and gets no new ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u16>,
    /// One of the service's `groups`, and required if there are any. `weight` then counts within
    /// the group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// This backend's own target for a port of the service, like `{80: 8081}`. Needs a NAT mode.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub target_ports: BTreeMap<u16, u16>,
    /// `ready`, `draining` or `down`. A backend that drains keeps its flows, and gets new ones only if
    /// no backend is ready. One that is down gets none, and its clients' UDP flows choose again.
    pub state: BackendState,
    /// Labels that say where it stands.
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

//! How a network with `announce: bgp` reaches its routers.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bgp {
    /// The balancer's AS number.
    pub local_asn: u32,
    /// The BGP identifier. Default: the network's first IPv4 address, else a hash of its name and
    /// first address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub router_id: Option<Ipv4Addr>,
    /// How long a session outlasts silence, from `3s` to `18h`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_time: Option<Span>,
    /// The time between BFD packets, from `20ms` to `10s`. Five missed packets end the session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd_interval: Option<Span>,
    /// The routers to announce to.
    pub peers: Vec<BgpPeer>,
}

impl Bgp {
    pub fn hold_time(&self) -> Duration {
        self.hold_time.map_or(Duration::from_secs(9), |span| span.0)
    }

    pub fn bfd_interval(&self) -> Duration {
        self.bfd_interval.map_or(Duration::from_millis(100), |span| span.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BgpPeer {
    /// The router's address. If it is not on the link, the session is multihop and needs a route.
    pub address: IpAddr,
    /// The router's AS number.
    pub asn: u32,
    /// Whether BFD watches the session.
    #[serde(default)]
    pub bfd: bool,
}

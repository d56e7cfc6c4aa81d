//! How a network with `announce: bgp` reaches its routers.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Span;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bgp {
    pub local_asn: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub router_id: Option<Ipv4Addr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold_time: Option<Span>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bfd_interval: Option<Span>,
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
    pub address: IpAddr,
    pub asn: u32,
    #[serde(default)]
    pub bfd: bool,
}

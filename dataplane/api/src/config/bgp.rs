//! How a network with `announce: bgp` reaches its routers.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Community, Span};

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
    /// Whether routes outlast a restart of BIRD or of a router. Default: a router's routes do, and
    /// ours do on sessions without BFD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graceful_restart: Option<bool>,
    /// How long routes outlast BIRD, from `1s` to `1h`. Default: `hold_time`, up to `1h`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart_time: Option<Span>,
    /// Up to 100 for every route: standard ones like `64512:100`, large ones like `64512:1:2`, or
    /// names like `no-export`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub communities: Vec<Community>,
    /// The multi-exit discriminator of every route. Routers prefer the lowest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub med: Option<u32>,
    /// How many more times peers in another AS see `local_asn` in the path, up to 16. Routers
    /// prefer the shortest path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepend: Option<u8>,
    /// Whether the peers' routes are used beside the network's `routes`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub learn_routes: bool,
    /// The routers to announce to.
    pub peers: Vec<BgpPeer>,
}

impl Bgp {
    pub const LONGEST_RESTART: Duration = Duration::from_secs(3600);

    pub fn hold_time(&self) -> Duration {
        self.hold_time.map_or(Duration::from_secs(9), |span| span.0)
    }

    pub fn bfd_interval(&self) -> Duration {
        self.bfd_interval.map_or(Duration::from_millis(100), |span| span.0)
    }

    pub fn restart_time(&self) -> Duration {
        self.restart_time.map_or(self.hold_time().min(Self::LONGEST_RESTART), |span| span.0)
    }

    pub fn prepend(&self) -> u8 {
        self.prepend.unwrap_or(0)
    }

    pub fn has_external_peer(&self) -> bool {
        self.peers.iter().any(|peer| peer.asn != self.local_asn)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BgpPeer {
    /// The router's address. If it is not on the link, the session is multihop and needs a route.
    pub address: IpAddr,
    /// The router's AS number.
    pub asn: u32,
    /// Whether BFD watches the session.
    #[serde(default)]
    pub bfd: bool,
    /// A file with the session's TCP MD5 password. A relative path starts at the configuration's
    /// directory. `run` follows changes to it; `check` does not read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub password_file: Option<PathBuf>,
}

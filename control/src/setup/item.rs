//! The single changes that we make to a network namespace.

use std::net::IpAddr;
use std::{fmt, io};

use ipnet::IpNet;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sidelane_api::config::{PortRange, Protocol};

use super::filter::Filter;

pub const MAIN_TABLE: u32 = 254;

/// Items are added in this order and removed in the reverse. Journals store them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "item")]
pub enum Item {
    /// A device that unwraps what anyone sends to `local`.
    Tunnel {
        name: String,
        kind: TunnelKind,
        local: IpAddr,
    },
    GuePort {
        port: u16,
        ipv6: bool,
    },
    /// An nftables table. It comes before the settings, some of which appear with its modules.
    Filter {
        filter: Filter,
    },
    /// A setting under /proc/sys/net, raised to at least `value`.
    Sysctl {
        path: String,
        value: u16,
    },
    Address {
        interface: String,
        address: IpAddr,
    },
    Route {
        table: u32,
        to: IpNet,
        via: Option<IpAddr>,
        interface: String,
        /// Whether what takes it is fragmented, in place of path MTU discovery: IPv4 by routers,
        /// and IPv6 here, to the size that every path carries.
        fragments: bool,
    },
    /// A route that also gives a socket its source.
    EgressRoute {
        table: u32,
        to: IpNet,
        via: IpAddr,
        interface: String,
        source: IpAddr,
    },
    /// Leaves `to` to the rules after the table's.
    Throw {
        table: u32,
        to: IpNet,
    },
    Rule {
        from: Source,
        protocol: Option<Protocol>,
        port: Option<PortRange>,
        table: u32,
    },
    /// Leads from an IPv6 VIP to the table of its peers, ahead of the table of its replies.
    EgressRule {
        from: IpAddr,
        table: u32,
    },
    /// Makes `to` unreachable for SCTP from the address `from`.
    SctpBar {
        from: IpAddr,
        to: IpNet,
    },
    /// Takes the replies of flows that did not come through a balancer past the rules of `dnat`.
    DirectRule {
        from: IpAddr,
        table: u32,
    },
    /// Gives a UDP server a route to the clients that the main table has none for.
    LastResort {
        ipv6: bool,
        port: PortRange,
        table: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TunnelKind {
    Ipip,
    Sit,
    Ip6tnl,
    Gre,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Address(IpAddr),
    /// A socket that is bound to no address, and would be given this one.
    Unbound(IpAddr),
}

impl Item {
    /// Whether a backend that lacks it still takes traffic, if not from every kind of client or
    /// for every kind of server.
    pub fn is_optional(&self) -> bool {
        match self {
            Self::Sysctl { path, .. } => path.starts_with("netfilter/"),
            _ => matches!(self, Self::Filter { .. }),
        }
    }

    pub fn remedy(&self, error: &io::Error) -> &'static str {
        match (self, Errno::from_io_error(error)) {
            (Self::Sysctl { .. }, _) => {
                "run privileged, or set it in the pod's securityContext.sysctls"
            }
            (_, Some(Errno::PERM)) => "run as root, with the capability NET_ADMIN",
            (Self::Filter { .. }, _) => {
                "use Linux 5.10 or later, with the modules nf_tables, nft_chain_nat, nft_nat, \
                 nft_ct and nft_socket"
            }
            (Self::Tunnel { .. }, _) => {
                "load the kernel module (ipip, sit, ip6_tunnel, ip_gre or ip6_gre), or use another mode"
            }
            (Self::GuePort { .. }, Some(Errno::ADDRINUSE)) => {
                "stop the program that has the port, or use another mode"
            }
            (Self::GuePort { .. }, _) => {
                "load the kernel modules fou and fou6, or use another mode"
            }
            _ => "check that the interface is up and has the address family enabled",
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tunnel { name, local, .. } => write!(f, "the tunnel {name} to {local}"),
            Self::GuePort { port, .. } => write!(f, "GUE on UDP port {port}"),
            Self::Filter { filter: Filter::Redirect { vip, .. } } => {
                write!(f, "the redirect without which a UDP server has to bind {vip}")
            }
            Self::Filter { .. } => f.write_str("the rules by which served ports answer directly"),
            Self::LastResort { port, .. } => write!(f, "a routing rule for UDP port {port}"),
            Self::Sysctl { path, value } => write!(f, "net/{path}={value}"),
            Self::Address { interface, address } => {
                write!(f, "the address {address} on {interface}")
            }
            Self::Route { to, interface, .. } | Self::EgressRoute { to, interface, .. } => {
                write!(f, "a route to {to} on {interface}")
            }
            Self::Throw { to, .. } => write!(f, "the route that keeps {to} out of egress"),
            Self::Rule { from: Source::Address(from) | Source::Unbound(from), .. }
            | Self::EgressRule { from, .. }
            | Self::SctpBar { from, .. }
            | Self::DirectRule { from, .. } => {
                write!(f, "a routing rule for {from}")
            }
        }
    }
}

//! Who owns an entry: a frontend, on a network.

use std::net::IpAddr;

use sidelane_api::config::{Mode, Protocol, Service};

use super::Lifetime;
use crate::wire::address::Address;

/// One protocol on one of a service's VIPs. Its id stands for all three, and for the network, in
/// the keys of connections.
///
/// A service with two arms has *inner* frontends too, for the clients on its backends' network. One
/// with egress has further ones for the TCP and UDP flows that its backends open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frontend {
    pub id: u32,
    pub service: u32,
    /// Where its clients or peers are.
    pub network: NetworkId,
    /// The service's `network`. It is another only for an inner frontend.
    pub vip_network: NetworkId,
    pub backend_network: NetworkId,
    pub vip: IpAddr,
    pub protocol: Protocol,
    pub mode: Mode,
    pub tracking: Tracking,
    pub gue_port: u16,
    pub lifetime: Lifetime,
    /// Whether locality or affinity has a say beside the hash.
    pub has_locality_or_affinity: bool,
    /// Whether `allow`, `egress`, a limit or a quota has a say in its flows.
    pub is_guarded: bool,
    /// For so many seconds after an entry was stamped, the burst path asks no questions about it.
    pub fresh_seconds: u8,
    /// If untranslated replies from its VIP are passed on from its network: the frontend of the same
    /// VIP and protocol on `vip_network`.
    pub outer: Option<u32>,
    /// False while the VIP's traffic is better off at a replica that has a local backend.
    pub attracts: bool,
}

/// Which records a frontend keeps of its flows, and so which part of `steer` takes its packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracking {
    /// None: every packet chooses its backend.
    Stateless,
    /// TCP or UDP without NAT.
    Plain,
    /// TCP or UDP under NAT.
    Nat,
    /// SCTP without NAT.
    Sctp,
    /// SCTP under NAT.
    SctpNat,
    /// TCP or UDP that a backend opens, in any mode.
    Egress,
}

impl Tracking {
    pub const ACCOUNTS: usize = 4;

    /// Each kind of record that is a connection has its own accounts of room. This numbers them.
    #[inline(always)]
    pub const fn accounts(self) -> usize {
        match self {
            Self::Stateless | Self::Plain => 0,
            Self::Nat => 1,
            Self::Sctp | Self::SctpNat => 2,
            Self::Egress => 3,
        }
    }

    /// Whether both directions of a TCP or UDP flow pass the balancer, and keep its entry up.
    pub fn sees_answers(self) -> bool {
        matches!(self, Self::Nat | Self::Egress)
    }

    pub fn of(service: &Service, protocol: Protocol) -> Self {
        match (protocol, service.mode.is_nat()) {
            _ if !service.tracking() => Self::Stateless,
            (Protocol::Tcp | Protocol::Udp, false) => Self::Plain,
            (Protocol::Tcp | Protocol::Udp, true) => Self::Nat,
            (Protocol::Sctp, false) => Self::Sctp,
            (Protocol::Sctp, true) => Self::SctpNat,
        }
    }
}

impl Frontend {
    /// The VIP, which is of the family of the frontend's flows.
    #[inline(always)]
    pub fn vip<A: Address>(&self) -> A {
        A::from_ip(self.vip).unwrap_or(A::UNSPECIFIED)
    }

    pub fn is_inner(&self) -> bool {
        self.network != self.vip_network
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NetworkId(pub u16);

impl NetworkId {
    /// For frames that belong to no network.
    pub const NONE: Self = Self(0);
    pub const LIMIT: u32 = 1 << 14;

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// The id and one more byte, as 24 bits of a key.
    #[inline(always)]
    pub fn with(self, byte: u8) -> u32 {
        u32::from(self.0) << 8 | u32::from(byte)
    }
}

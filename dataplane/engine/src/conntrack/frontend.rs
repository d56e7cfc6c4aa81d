//! Who owns an entry: a frontend, on a network.

use std::net::IpAddr;

use sidelane_api::config::{Mode, Protocol, Service};

use super::Lifetime;
use crate::wire::address::Address;

/// One protocol on one of a service's VIPs. Its id stands for all three, and for the network, in
/// the keys of connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frontend {
    pub id: u32,
    pub service: u32,
    pub network: NetworkId,
    pub vip: IpAddr,
    pub protocol: Protocol,
    pub mode: Mode,
    pub tracking: Tracking,
    pub gue_port: u16,
    pub lifetime: Lifetime,
    /// Whether locality or affinity has a say beside the hash.
    pub has_locality_or_affinity: bool,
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
}

impl Tracking {
    pub const ACCOUNTS: usize = 3;

    /// Each kind of record that is a connection has its own accounts of room. This numbers them.
    #[inline(always)]
    pub const fn accounts(self) -> usize {
        match self {
            Self::Stateless | Self::Plain => 0,
            Self::Nat => 1,
            Self::Sctp | Self::SctpNat => 2,
        }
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

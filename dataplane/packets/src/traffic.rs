//! What traffic looks like, and which addresses each flow has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sizes {
    /// 64 bytes without FCS, or as few more as the headers need.
    Small,
    /// Small, 570 and 1,400 bytes as 7:4:1. The largest still fits an MTU of 1,500 in a tunnel.
    Mix,
    /// As `Small`, with another length. SCTP rounds it down to whole words.
    Exactly(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Traffic {
    pub protocol: Protocol,
    /// The first VIP. Its family is the traffic's.
    pub vip: IpAddr,
    /// How many consecutive VIPs the flows are spread over.
    pub vips: u16,
    pub port: u16,
    pub sizes: Sizes,
    /// The balancer's MAC.
    pub mac: [u8; 6],
    /// TCP or UDP from the VIP to the clients, as a backend under DSR sends it.
    pub replies: bool,
    /// Whether the balancer sends it on by another network, and that network's VLAN.
    pub crosses: bool,
    pub exit_vlan: Option<u16>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            protocol: Protocol::Udp,
            vip: Ipv4Addr::new(192, 0, 2, 1).into(),
            vips: 1,
            port: 80,
            sizes: Sizes::Small,
            mac: [2, 0, 0, 0, 0, 2],
            replies: false,
            crosses: false,
            exit_vlan: None,
        }
    }
}

/// The parts of a flow's addresses that differ from other flows'.
pub(crate) struct Variation {
    /// The last 32 bits of the client's address.
    pub client: u32,
    pub port: u16,
    /// Counted from the first VIP.
    pub vip: u32,
}

impl Variation {
    #[inline(always)]
    pub fn of(flow: u32, vips: u16) -> Self {
        // One-to-one, and all 32 bits reach the address or the port, so no two flows coincide.
        let mut bits = flow.wrapping_add(1).wrapping_mul(0x9e37_79b1);
        bits ^= bits >> 15;
        let stirred = bits.wrapping_mul(0x2545_f491);
        Self {
            client: 0x6440_0000 | (bits & 0x3f_ffff),
            port: (0x8000 | (stirred >> 27) << 10 | bits >> 22) as u16,
            vip: ((stirred >> 8 & 0xffff) * u32::from(vips)) >> 16,
        }
    }
}

impl Traffic {
    /// The source MAC of every frame.
    pub const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
    pub(crate) const CLIENTS_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0);

    /// A flow's source, in 100.64.0.0/10 or 2001:db8:c::/96.
    pub fn client(&self, flow: u32) -> (IpAddr, u16) {
        let Variation { client, port, .. } = Variation::of(flow, self.vips);
        match self.vip {
            IpAddr::V4(_) => (Ipv4Addr::from(client).into(), port),
            IpAddr::V6(_) => (with_last_word(Self::CLIENTS_V6.into(), client), port),
        }
    }

    /// A flow's destination.
    pub fn vip_of(&self, flow: u32) -> IpAddr {
        let index = Variation::of(flow, self.vips).vip;
        with_last_word(self.vip, last_word(self.vip).wrapping_add(index))
    }
}

pub(crate) fn last_word(address: IpAddr) -> u32 {
    match address {
        IpAddr::V4(address) => address.to_bits(),
        IpAddr::V6(address) => address.to_bits() as u32,
    }
}

pub(crate) fn with_last_word(address: IpAddr, word: u32) -> IpAddr {
    match address {
        IpAddr::V4(_) => Ipv4Addr::from(word).into(),
        IpAddr::V6(address) => {
            Ipv6Addr::from(address.to_bits() >> 32 << 32 | u128::from(word)).into()
        }
    }
}

/// Draws flows in an order that no prefetcher can follow, the same on every run.
#[derive(Clone, Copy, Default)]
pub struct Scramble(u64);

impl Scramble {
    pub fn seeded(seed: u64) -> Self {
        Self(seed)
    }

    #[inline(always)]
    pub fn below(&mut self, limit: u32) -> u32 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * u64::from(limit)) >> 32) as u32
    }
}

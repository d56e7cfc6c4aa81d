//! What keys and values are made of.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use sidelane_api::config::Protocol;

use crate::table::Words;
use crate::wire::address::Address;
use crate::wire::transport::{Flow, Ports};

/// An address and 32 bits that go with it, mostly a flow's two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tagged<A> {
    pub address: A,
    pub tag: u32,
}

impl<A: Address> Tagged<A> {
    /// What tells a flow from the others of its frontend.
    #[inline(always)]
    pub fn source_of(flow: &Flow<A>) -> Self {
        Self { address: flow.source, tag: flow.ports.0 }
    }

    #[inline(always)]
    pub fn ports(self) -> Ports {
        Ports(self.tag)
    }

    /// The flow from here to `destination`.
    #[inline(always)]
    pub fn flow_to(self, destination: A, protocol: Protocol) -> Flow<A> {
        Flow { source: self.address, destination, ports: self.ports(), protocol }
    }
}

impl<A: Address> Words for Tagged<A> {
    const LEN: usize = if A::V4 { 1 } else { 3 };

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        let [low, high] = self.address.to_words();
        [low ^ high ^ u64::from(self.tag) << 32, low, high][index]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let first = word(0);
        let [low, high] = if A::V4 { [first & 0xffff_ffff, 0] } else { [word(1), word(2)] };
        Self { address: A::from_words([low, high]), tag: ((first ^ low ^ high) >> 32) as u32 }
    }
}

/// An address of either family with 32 bits, for records that serve both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnyTagged {
    pub address: IpAddr,
    pub tag: u32,
}

impl<A: Address> From<Tagged<A>> for AnyTagged {
    #[inline(always)]
    fn from(tagged: Tagged<A>) -> Self {
        Self { address: tagged.address.into(), tag: tagged.tag }
    }
}

impl AnyTagged {
    pub fn narrow<A: Address>(self) -> Option<Tagged<A>> {
        Some(Tagged { address: A::from_ip(self.address)?, tag: self.tag })
    }
}

impl Words for AnyTagged {
    const LEN: usize = 3;

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        let [low, high] =
            crate::wire::address::with_family!(self.address, |address| address.to_words());
        [low ^ high ^ u64::from(self.tag) << 32 ^ u64::from(self.address.is_ipv6()), low, high]
            [index]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let words = [word(1), word(2)];
        let rest = word(0) ^ words[0] ^ words[1];
        let address = match rest & 1 {
            0 => Ipv4Addr::from_words(words).into(),
            _ => Ipv6Addr::from_words(words).into(),
        };
        Self { address, tag: (rest >> 32) as u32 }
    }
}

/// All of a flow or a datagram, and its network.
pub type FullKey<A> = (Tagged<A>, Tagged<A>);

/// A packet's source address, and its source and destination ports, as flow sync sends them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FlowSource {
    pub address: IpAddr,
    pub ports: (u16, u16),
}

impl FlowSource {
    pub fn of(tagged: impl Into<AnyTagged>) -> Self {
        let AnyTagged { address, tag } = tagged.into();
        Self { address, ports: split_ports(tag) }
    }

    pub fn tagged(self) -> AnyTagged {
        AnyTagged { address: self.address, tag: join_ports(self.ports) }
    }
}

pub fn split_ports(word: u32) -> (u16, u16) {
    (Ports(word).source(), Ports(word).destination())
}

pub fn join_ports((source, destination): (u16, u16)) -> u32 {
    Ports::new(source, destination).0
}

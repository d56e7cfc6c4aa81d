//! The parser of frames: [`ethernet::Header`], then an [`AnyDatagram`], then its
//! [`Flow`](super::transport::Flow).
//!
//! The burst path shares the first step and the readers of fields. For the rest it has the
//! [`HeaderTemplate`](super::template::HeaderTemplate), which a test holds to this parser: parsing
//! even the first packet of a pass in full costs some 85 instructions more.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::ethernet;
use super::ip::Datagram;
use crate::DropReason;

/// A datagram of either family.
pub enum AnyDatagram {
    V4(Datagram<Ipv4Addr>),
    V6(Datagram<Ipv6Addr>),
}

impl AnyDatagram {
    /// The datagram behind a frame's Ethernet header.
    #[inline(always)]
    pub fn parse(frame: &[u8], link: &ethernet::Header) -> Result<Self, DropReason> {
        match link.ethertype {
            ethernet::IPV4 => Datagram::parse(frame, link.length()).map(Self::V4),
            ethernet::IPV6 => Datagram::parse(frame, link.length()).map(Self::V6),
            _ => Err(DropReason::NotIp),
        }
    }

    /// The datagram at `start`, whose family only its own header tells.
    pub fn inside(frame: &[u8], start: usize) -> Option<Self> {
        let v4 = Datagram::parse(frame, start).map(Self::V4);
        v4.or_else(|_| Datagram::parse(frame, start).map(Self::V6)).ok()
    }
}

/// Runs `$body` with `$name` bound to the datagram inside an [`AnyDatagram`].
macro_rules! with_datagram {
    ($any:expr, |$name:ident| $body:expr) => {
        match $any {
            $crate::wire::parse::AnyDatagram::V4($name) => $body,
            $crate::wire::parse::AnyDatagram::V6($name) => $body,
        }
    };
}
pub(crate) use with_datagram;

//! Reads the TCP handshakes of BGP. The kernel drops a segment with a wrong or missing password and
//! tells BIRD nothing, so only these show what is amiss.

use std::net::IpAddr;

use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::{ethernet, ip, tcp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HandshakeStep {
    Call,
    Accept,
    Refuse,
}

pub struct HandshakeSegment {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub step: HandshakeStep,
    /// Whether it has an MD5 signature.
    pub is_signed: bool,
}

impl HandshakeSegment {
    /// `None` for any other frame.
    pub fn parse(frame: &[u8]) -> Option<Self> {
        let link = ethernet::Header::parse(frame).ok()?;
        with_datagram!(AnyDatagram::parse(frame, &link).ok()?, |datagram| {
            let is_tcp = datagram.protocol == ip::TCP && datagram.fragment.is_none();
            let segment = is_tcp.then(|| datagram.payload_in(frame))?;
            let header = segment.get(..tcp::header_length(segment)?)?;
            let step = match tcp::answer_to_syn(header) {
                Some((_, true)) => HandshakeStep::Accept,
                Some((_, false)) => HandshakeStep::Refuse,
                None => tcp::is_syn(header).then_some(HandshakeStep::Call)?,
            };
            let (source, destination) = (datagram.source.into(), datagram.destination.into());
            Some(Self { source, destination, step, is_signed: tcp::is_signed(header) })
        })
    }
}

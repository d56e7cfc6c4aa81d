//! TCP (RFC 9293).

use super::checksum::Sum;
use super::transport::Flow;
use super::{Frame, be32, ethernet, ip, put};
use crate::address::Address;
use crate::lifetime::Signal;

pub const HEADER: usize = 20;
const SEQUENCE: usize = 4;
const ACKNOWLEDGMENT: usize = 8;
const DATA_OFFSET: usize = 12;
const FLAGS: usize = 13;
pub const CHECKSUM: usize = 16;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;

/// Whether the segment neither opens nor closes its connection.
#[inline(always)]
pub fn is_ordinary(header: &[u8]) -> bool {
    header[FLAGS] & (FIN | SYN | RST) == 0
}

#[inline(always)]
pub fn signal(header: &[u8]) -> Signal {
    match header[FLAGS] {
        flags if flags & (FIN | RST) != 0 => Signal::Close,
        flags if flags & SYN != 0 => Signal::Open,
        _ => Signal::Progress,
    }
}

/// The reset that a closed port sends for a segment of `length` bytes, unless that is a reset.
pub fn reset<A: Address>(
    link: ethernet::Header,
    flow: Flow<A>,
    segment: &[u8],
    length: usize,
) -> Option<Frame> {
    let flags = segment[FLAGS];
    if flags & RST != 0 {
        return None;
    }
    let reply = flow.reversed();
    let mut header = [0; HEADER];
    put(&mut header, 0, reply.ports.bytes());
    header[DATA_OFFSET] = 5 << 4;
    if flags & ACK != 0 {
        header[FLAGS] = RST;
        put(&mut header, SEQUENCE, be32(segment, ACKNOWLEDGMENT).to_be_bytes());
    } else {
        header[FLAGS] = RST | ACK;
        let data = length.saturating_sub(usize::from(segment[DATA_OFFSET] >> 4) * 4) as u32;
        let next = be32(segment, SEQUENCE).wrapping_add(data + (flags & (SYN | FIN)).count_ones());
        put(&mut header, ACKNOWLEDGMENT, next.to_be_bytes());
    }
    let sum = Sum::pseudo_header(reply.source, reply.destination, ip::TCP, HEADER).plus(header);
    put(&mut header, CHECKSUM, sum.finish());
    Some(ip::Header::new(reply.source, reply.destination, ip::TCP).frame(link, &[&header]).0)
}

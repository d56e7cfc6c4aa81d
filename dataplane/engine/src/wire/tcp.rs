//! TCP (RFC 9293).

use super::address::Address;
use super::checksum::Sum;
use super::transport::{Flow, Ports, Signal};
use super::{Frame, be32, ethernet, ip, put};

pub const HEADER: usize = 20;
const SEQUENCE: usize = 4;
const ACKNOWLEDGMENT: usize = 8;
const DATA_OFFSET: usize = 12;
const FLAGS: usize = 13;
const WINDOW: usize = 14;
pub const CHECKSUM: usize = 16;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const CWR: u8 = 0x80;

const NO_OPERATION: u8 = 1;
/// RFC 2385.
const MD5_SIGNATURE: u8 = 19;

/// Whether the segment neither opens nor closes its connection.
#[inline(always)]
pub fn is_ordinary(header: &[u8]) -> bool {
    header[FLAGS] & (FIN | SYN | RST) == 0
}

#[inline(always)]
pub fn sequence(header: &[u8]) -> u32 {
    be32(header, SEQUENCE)
}

/// Whether the segment is a connection's first, and no answer to that.
pub fn is_syn(header: &[u8]) -> bool {
    header[FLAGS] & (SYN | ACK | RST) == SYN
}

/// False for a header that is cut short.
pub fn is_reset(header: &[u8]) -> bool {
    header.get(FLAGS).is_some_and(|flags| flags & RST != 0)
}

/// Whether a header, with its options, has an MD5 signature.
pub fn is_signed(header: &[u8]) -> bool {
    let mut options = &header[HEADER..];
    loop {
        options = match *options {
            [MD5_SIGNATURE, ..] => return true,
            [NO_OPERATION, ..] => &options[1..],
            [2..=255, length @ 2..=255, ..] => options.get(length.into()..).unwrap_or_default(),
            _ => return false,
        };
    }
}

#[inline(always)]
pub fn signal(header: &[u8]) -> Signal {
    match header[FLAGS] {
        flags if flags & (FIN | SYN | RST) == 0 => Signal::Progress,
        flags if flags & RST != 0 => Signal::Reset,
        flags if flags & SYN != 0 => Signal::Open,
        _ => Signal::Finish,
    }
}

/// With its options.
pub fn header_length(segment: &[u8]) -> Option<usize> {
    Some(usize::from(segment.get(DATA_OFFSET)? >> 4) * 4).filter(|&length| length >= HEADER)
}

/// Makes a large segment's header that of the piece `offset` bytes into its data.
pub fn make_piece(header: &mut [u8], offset: usize, is_last: bool) {
    put(header, SEQUENCE, be32(header, SEQUENCE).wrapping_add(offset as u32).to_be_bytes());
    header[FLAGS] &= !(if offset > 0 { CWR } else { 0 } | if is_last { 0 } else { FIN | PSH });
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
    let numbers = if flags & ACK != 0 {
        (RST, be32(segment, ACKNOWLEDGMENT), 0)
    } else {
        let data = length.saturating_sub(usize::from(segment[DATA_OFFSET] >> 4) * 4) as u32;
        let next = be32(segment, SEQUENCE).wrapping_add(data + (flags & (SYN | FIN)).count_ones());
        (RST | ACK, 0, next)
    };
    let reply = flow.reversed();
    Some(frame(
        link,
        ip::Header::new(reply.source, reply.destination, ip::TCP),
        reply.ports,
        numbers,
    ))
}

pub fn syn<A: Address>(
    link: ethernet::Header,
    header: ip::Header<A>,
    ports: Ports,
    sequence: u32,
) -> Frame {
    frame(link, header, ports, (SYN, sequence, 0))
}

/// Ends the half-open connection that a SYN with this sequence number has made.
pub fn reset_after_syn<A: Address>(
    link: ethernet::Header,
    header: ip::Header<A>,
    ports: Ports,
    sequence: u32,
) -> Frame {
    frame(link, header, ports, (RST, sequence.wrapping_add(1), 0))
}

/// The sequence number of the SYN that a segment accepts (true) or refuses (false).
pub fn answer_to_syn(header: &[u8]) -> Option<(u32, bool)> {
    let flags = header[FLAGS];
    (flags & ACK != 0 && flags & (SYN | RST) != 0)
        .then(|| (be32(header, ACKNOWLEDGMENT).wrapping_sub(1), flags & RST == 0))
}

/// A segment without options or data.
fn frame<A: Address>(
    link: ethernet::Header,
    ip: ip::Header<A>,
    ports: Ports,
    (flags, sequence, acknowledgment): (u8, u32, u32),
) -> Frame {
    let mut header = [0; HEADER];
    put(&mut header, 0, ports.bytes());
    put(&mut header, SEQUENCE, sequence.to_be_bytes());
    put(&mut header, ACKNOWLEDGMENT, acknowledgment.to_be_bytes());
    put(&mut header, DATA_OFFSET, [5 << 4, flags]);
    put(&mut header, WINDOW, if flags & SYN != 0 { [0xff; 2] } else { [0; 2] });
    let sum = Sum::pseudo_header(ip.source, ip.destination, ip::TCP, HEADER).plus(header);
    put(&mut header, CHECKSUM, sum.finish());
    ip.frame(link, &[&header]).0
}

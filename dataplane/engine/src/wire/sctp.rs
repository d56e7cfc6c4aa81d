//! SCTP (RFC 9260).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::address::{Address, with_family};
use super::transport::{Flow, Ports, Signal};
use super::{Frame, array, be16, be32, ethernet, ip, put};

pub const HEADER: usize = 12;
pub const TAG: usize = 4;
pub const CHECKSUM: usize = 8;
const INITIATE_TAG: usize = HEADER + 4;
/// Where the parameters of an INIT or INIT ACK start.
const PARAMETERS: usize = HEADER + 20;

const DATA: u8 = 0;
const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
const SACK: u8 = 3;
const HEARTBEAT: u8 = 4;
const HEARTBEAT_ACK: u8 = 5;
const ABORT: u8 = 6;
const SHUTDOWN: u8 = 7;
const SHUTDOWN_ACK: u8 = 8;
const COOKIE_ECHO: u8 = 10;
const SHUTDOWN_COMPLETE: u8 = 14;
const AUTH: u8 = 15;
const I_DATA: u8 = 64;
const ASCONF_ACK: u8 = 0x80;
const ASCONF: u8 = 0xc1;
/// The flag of a chunk that carries its sender's own tag.
const T_BIT: u8 = 1;

const IPV4_ADDRESS: u16 = 5;
const IPV6_ADDRESS: u16 = 6;
const HOST_NAME: u16 = 11;
const SUPPORTED_EXTENSIONS: u16 = 0x8008;

/// The chunk of a packet that matters most to a balancer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunk {
    /// With the tag that the sender has chosen.
    Init(u32),
    InitAck(u32),
    CookieEcho,
    /// HEARTBEAT or its acknowledgement.
    Probe,
    /// `reflected` if the packet has the sender's tag instead of the receiver's.
    Close {
        reflected: bool,
        signal: Signal,
    },
    /// It may name addresses that can't be rewritten: ASCONF (RFC 5061), which is authenticated,
    /// or an INIT that is cut short or bundled.
    Opaque,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub tag: u32,
    pub chunk: Chunk,
}

impl Summary {
    /// Reads a packet that has its common header and one chunk's.
    pub fn of(packet: &[u8]) -> Self {
        let initiate_tag = packet.get(INITIATE_TAG..PARAMETERS).map(|fields| be32(fields, 0));
        let chunk = match (packet[HEADER], initiate_tag) {
            (INIT, Some(tag)) => Chunk::Init(tag),
            (INIT_ACK, Some(tag)) => Chunk::InitAck(tag),
            _ => Self::chunk_of_bundle(&packet[HEADER..]),
        };
        Self { tag: be32(packet, TAG), chunk }
    }

    fn chunk_of_bundle(chunks: &[u8]) -> Chunk {
        let mut kind = Chunk::Other;
        for chunk in items(chunks) {
            match chunk[0] {
                ASCONF | INIT | INIT_ACK => return Chunk::Opaque,
                COOKIE_ECHO => return Chunk::CookieEcho,
                ABORT | SHUTDOWN_COMPLETE => {
                    let signal = if chunk[0] == ABORT { Signal::Reset } else { Signal::Close };
                    return Chunk::Close { reflected: chunk[1] & T_BIT != 0, signal };
                }
                SHUTDOWN => return Chunk::Close { reflected: false, signal: Signal::Finish },
                SHUTDOWN_ACK => return Chunk::Close { reflected: false, signal: Signal::Close },
                HEARTBEAT | HEARTBEAT_ACK => kind = Chunk::Probe,
                // Control chunks come first.
                DATA | I_DATA => break,
                _ => {}
            }
        }
        kind
    }

    pub fn signal(&self) -> Signal {
        match self.chunk {
            Chunk::Init(_) | Chunk::InitAck(_) => Signal::Open,
            Chunk::Close { signal, .. } => signal,
            _ => Signal::Progress,
        }
    }
}

/// The verification tag of a packet that may be cut short.
pub fn tag(packet: &[u8]) -> Option<u32> {
    packet.get(TAG..TAG + 4).map(|tag| be32(tag, 0))
}

/// Whether a packet of this length has only data and acknowledgements of data.
#[inline(always)]
pub fn is_ordinary(packet: &[u8], length: usize) -> bool {
    match packet[HEADER] {
        // Control chunks come first.
        DATA | I_DATA => true,
        SACK => {
            let second = HEADER + usize::from(be16(packet, HEADER + 2));
            second >= length || second.is_multiple_of(4) && matches!(packet[second], DATA | I_DATA)
        }
        _ => false,
    }
}

/// Chunks or parameters, which both have their length in bytes 2 and 3 and are padded to four
/// bytes. The last may be cut short.
fn items(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = Some(usize::from(be16(rest.get(..4)?, 2))).filter(|&length| length >= 4)?;
        let item = &rest[..length.min(rest.len())];
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(item)
    })
}

/// The length of the first packet that can be made of these chunks: at most `most`, unless its
/// first chunk is longer or AUTH, which covers all that follows it in its packet, keeps it together.
pub fn first_bundle(chunks: &[u8], most: usize) -> usize {
    let (mut length, mut is_authenticated) = (0, false);
    for chunk in items(chunks) {
        let end = length + chunk.len().next_multiple_of(4);
        if length > 0 && if is_authenticated { chunk[0] == AUTH } else { end > most } {
            return length;
        }
        is_authenticated |= chunk[0] == AUTH;
        length = end;
    }
    chunks.len()
}

fn parameters(init: &[u8]) -> impl Iterator<Item = &[u8]> {
    let chunk = items(&init[HEADER..]).next().unwrap_or_default();
    items(chunk.get(PARAMETERS - HEADER..).unwrap_or_default())
}

/// The addresses that an INIT or INIT ACK lists.
pub fn listed_addresses(init: &[u8]) -> impl Iterator<Item = IpAddr> {
    parameters(init).filter_map(|parameter| match (be16(parameter, 0), &parameter[4..]) {
        (IPV4_ADDRESS, bytes) if bytes.len() == 4 => Some(Ipv4Addr::read(bytes).into()),
        (IPV6_ADDRESS, bytes) if bytes.len() == 16 => Some(Ipv6Addr::read(bytes).into()),
        _ => None,
    })
}

/// Appends to `out` an INIT or INIT ACK that lists `addresses` instead of its own and doesn't offer
/// ASCONF. A checksum that was bad stays bad.
pub fn relist(init: &[u8], addresses: &[IpAddr], out: &mut Vec<u8>) {
    let start = out.len();
    let pad = |out: &mut Vec<u8>| out.resize(start + (out.len() - start).next_multiple_of(4), 0);
    let add = |out: &mut Vec<u8>, kind: u16, value: &mut dyn Iterator<Item = &u8>| {
        pad(out);
        let at = out.len();
        out.extend(kind.to_be_bytes().into_iter().chain([0, 0]).chain(value.copied()));
        let length = (out.len() - at) as u16;
        put(out, at + 2, length.to_be_bytes());
    };
    out.extend_from_slice(&init[..PARAMETERS]);
    for &address in addresses {
        let kind = if address.is_ipv4() { IPV4_ADDRESS } else { IPV6_ADDRESS };
        with_family!(address, |address| add(out, kind, &mut address.bytes().as_ref().iter()));
    }
    for parameter in parameters(init) {
        let (kind, value) = (be16(parameter, 0), &parameter[4..]);
        match kind {
            IPV4_ADDRESS | IPV6_ADDRESS | HOST_NAME => {}
            SUPPORTED_EXTENSIONS => {
                let mut kept =
                    value.iter().filter(|&&chunk| chunk != ASCONF && chunk != ASCONF_ACK);
                if kept.clone().next().is_some() {
                    add(out, kind, &mut kept);
                }
            }
            _ => add(out, kind, &mut value.iter()),
        }
    }
    // A chunk's length leaves out the padding of its last parameter.
    let length = (out.len() - start - HEADER) as u16;
    pad(out);
    let packet = &mut out[start..];
    put(packet, HEADER + 2, length.to_be_bytes());
    let error = u32::from_le_bytes(array(init, CHECKSUM)) ^ checksum(init);
    put(packet, CHECKSUM, (checksum(packet) ^ error).to_le_bytes());
}

pub fn checksum(packet: &[u8]) -> u32 {
    let parts = [&packet[..CHECKSUM], &[0; 4], &packet[HEADER..]];
    parts.into_iter().fold(0, crc32c::crc32c_append)
}

/// Updates the checksum of a packet of `length` bytes for a change of its ports.
///
/// A CRC is linear, so it changes by the CRC of the changed bits followed by zeros. That needs only
/// the packet's header, and keeps a bad checksum bad.
pub fn patch_checksum(header: &mut [u8], old: Ports, new: Ports, length: usize) {
    static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
    if old != new && header.len() >= HEADER {
        // The library inverts the CRC on the way in and on the way out.
        let changed_bits = crc32c::crc32c_append(!0, &Ports(old.0 ^ new.0).bytes());
        let change =
            !crc32c::crc32c_append(changed_bits, &ZEROS[..length.clamp(4, ZEROS.len()) - 4]);
        put(header, CHECKSUM, (u32::from_le_bytes(array(header, CHECKSUM)) ^ change).to_le_bytes());
    }
}

/// The ABORT that refuses an INIT with this initiate tag.
pub fn abort<A: Address>(link: ethernet::Header, flow: Flow<A>, initiate_tag: u32) -> Frame {
    let reply = flow.reversed();
    let mut packet = [0; HEADER + 4];
    put(&mut packet, 0, reply.ports.bytes());
    put(&mut packet, TAG, initiate_tag.to_be_bytes());
    put(&mut packet, HEADER, [ABORT, 0, 0, 4]);
    let crc = checksum(&packet);
    put(&mut packet, CHECKSUM, crc.to_le_bytes());
    ip::Header::new(reply.source, reply.destination, ip::SCTP).frame(link, &[&packet]).0
}

/// An INIT for one stream each way, which lists no addresses.
pub fn init<A: Address>(
    link: ethernet::Header,
    header: ip::Header<A>,
    ports: Ports,
    initiate_tag: u32,
) -> Frame {
    const WINDOW: u32 = 1 << 16;
    let mut packet = [0; PARAMETERS];
    put(&mut packet, 0, ports.bytes());
    put(&mut packet, HEADER, [INIT, 0, 0, (PARAMETERS - HEADER) as u8]);
    let (streams, first_tsn) = (0x0001_0001, initiate_tag);
    for (index, field) in [initiate_tag, WINDOW, streams, first_tsn].into_iter().enumerate() {
        put(&mut packet, INITIATE_TAG + 4 * index, field.to_be_bytes());
    }
    let crc = checksum(&packet);
    put(&mut packet, CHECKSUM, crc.to_le_bytes());
    header.frame(link, &[&packet]).0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_crc32c() {
        assert_eq!(checksum(&[0; 32]), 0x8a91_36aa);
    }

    #[test]
    fn a_cookie_echo_is_found_behind_auth() {
        let packet =
            [&[0; HEADER][..], &[15, 0, 0, 6, 1, 2, 0, 0], &[COOKIE_ECHO, 0, 0, 4]].concat();
        assert_eq!(Summary::of(&packet).chunk, Chunk::CookieEcho);
    }
}

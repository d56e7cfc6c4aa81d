//! Wire formats, one protocol a file. Parsers check every length; offsets count from the start of
//! the frame.

pub mod address;
pub mod arp;
pub mod checksum;
pub mod ethernet;
pub mod icmp;
pub mod ip;
pub mod ndp;
pub mod offload;
pub mod parse;
pub mod probe;
pub mod sctp;
pub mod split;
pub mod spread;
pub mod tcp;
pub mod template;
pub mod translate;
pub mod transport;
pub mod tunnel;

/// A frame that the balancer makes. The longest is an ICMPv6 error of 1,280 bytes with a VLAN tag.
pub type Frame = arrayvec::ArrayVec<u8, 1298>;

/// Appends each of `parts` to the frame.
pub fn append(frame: &mut Frame, parts: &[&[u8]]) {
    for part in parts {
        frame.try_extend_from_slice(part).expect("no frame that is made is longer than `Frame`");
    }
}

#[inline(always)]
pub fn array<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut array = [0; N];
    array.copy_from_slice(&bytes[at..at + N]);
    array
}

#[inline(always)]
pub fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(array(bytes, at))
}

#[inline(always)]
pub fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(array(bytes, at))
}

#[inline(always)]
pub fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}

//! Cuts a datagram into fragments (RFC 791, RFC 8200).

use super::address::Address;
use super::checksum::Sum;
use super::ip::{self, Datagram, Layout};
use super::{be16, put};
use crate::DropReason::{self, NoBuffer};
use crate::packet::{Packet, Pool, copy_from};

const V4_OPTIONS: usize = 20;
const V4_LONGEST_OPTIONS: usize = 40;
const V6_FRAGMENT_HEADER: usize = 8;
/// The bit of an IPv4 option's type that has it repeated in every fragment.
const COPIED: u8 = 0x80;
const NO_OPERATION: u8 = 1;

/// The fragments of at most `mtu` bytes, each with the packet's Ethernet header. An IPv4 datagram
/// may be a fragment already. An IPv6 one must have no extension header, and gets `id`.
pub fn split<A: Address, L: Pool>(
    packet: &L::Packet,
    datagram: &Datagram<A>,
    mtu: usize,
    id: u32,
    pool: &mut L,
) -> impl Iterator<Item = Result<L::Packet, DropReason>> {
    let (start, end) = (datagram.start, datagram.end);
    let kept = start + Layout::<A>::header_length(&packet.head()[start..]);
    let headers = kept + if A::V4 { 0 } else { V6_FRAGMENT_HEADER };
    let step = (mtu - (headers - start)) & !7;
    (kept..end).step_by(step).map(move |from| {
        let length = step.min(end - from);
        let mut piece = pool.allocate(headers + length).ok_or(NoBuffer)?;
        let frame = piece.head_mut();
        frame[..kept].copy_from_slice(&packet.head()[..kept]);
        copy_from(packet, from, &mut frame[headers..]);
        let (offset, more) = (from - kept, from + length < end);
        let header = &mut frame[start..headers];
        let total = header.len() + length;
        Layout::<A>::set_total_length(header, total);
        if A::V4 {
            mark_v4(header, offset, more);
        } else {
            let protocol = std::mem::replace(&mut header[Layout::<A>::PROTOCOL], ip::FRAGMENT);
            let [high, low] = (offset as u16 | u16::from(more)).to_be_bytes();
            put(header, Layout::<A>::LEN, [protocol, 0, high, low]);
            put(header, Layout::<A>::LEN + 4, id.to_be_bytes());
        }
        Ok(piece)
    })
}

/// Sets the fragment fields of a piece `offset` bytes into its datagram. Later pieces have padding
/// in the place of the options that only the first may have, so that all headers are of one length.
fn mark_v4(header: &mut [u8], offset: usize, more: bool) {
    let flags = be16(header, ip::V4_FLAGS);
    let offset_field = ((flags & ip::FRAGMENT_OFFSET) + (offset / 8) as u16) & ip::FRAGMENT_OFFSET;
    let more = if more { ip::MORE_FRAGMENTS } else { flags & ip::MORE_FRAGMENTS };
    ip::rewrite_v4(header, ip::V4_FLAGS, more | offset_field);
    if offset > 0 {
        let mut options = [NO_OPERATION; V4_LONGEST_OPTIONS];
        let copied = ip::v4_options(&header[V4_OPTIONS..])
            .filter(|option| option[0] & COPIED != 0)
            .flatten();
        options.iter_mut().zip(copied).for_each(|(target, &byte)| *target = byte);
        let options = &options[..header.len() - V4_OPTIONS];
        Sum::default().replace(&header[V4_OPTIONS..], options).patch(header, ip::V4_CHECKSUM);
        header[V4_OPTIONS..].copy_from_slice(options);
    }
}

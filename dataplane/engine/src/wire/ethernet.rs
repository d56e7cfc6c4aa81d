//! Ethernet II, with at most one 802.1Q tag.

use sidelane_api::config::Mac;

use super::{Frame, append, array, be16, put};
use crate::{DropReason, Packet};

pub const UNTAGGED: usize = 14;
pub const TAGGED: usize = 18;

pub const IPV4: u16 = 0x0800;
pub const ARP: u16 = 0x0806;
pub const VLAN: u16 = 0x8100;
pub const IPV6: u16 = 0x86dd;
/// IEEE 802's first local experimental type.
pub const HEARTBEAT: u16 = 0x88b5;
const SERVICE_VLANS: [u16; 2] = [0x88a8, 0x9100];

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub destination: Mac,
    pub source: Mac,
    /// The tag's priority and VLAN id.
    pub tag: Option<u16>,
    pub ethertype: u16,
}

impl Header {
    pub fn parse(frame: &[u8]) -> Result<Self, DropReason> {
        let word =
            |at| frame.get(at..at + 2).map(|word| be16(word, 0)).ok_or(DropReason::Truncated);
        let (tag, ethertype) = match word(12)? {
            VLAN => (Some(word(14)?), word(16)?),
            ethertype => (None, ethertype),
        };
        if ethertype == VLAN || SERVICE_VLANS.contains(&ethertype) {
            return Err(DropReason::StackedVlan);
        }
        Ok(Self { destination: Mac(array(frame, 0)), source: Mac(array(frame, 6)), tag, ethertype })
    }

    pub fn length(&self) -> usize {
        if self.tag.is_some() { TAGGED } else { UNTAGGED }
    }

    /// The VLAN id, which is 0 for untagged and priority-tagged frames.
    pub fn vlan(&self) -> u16 {
        self.tag.map_or(0, vlan_of)
    }

    /// The header of an answer to this frame.
    pub fn reply(&self, own: Mac) -> Self {
        Self { destination: self.source, source: own, ..*self }
    }

    /// Starts a frame with this header.
    pub fn frame(&self) -> Frame {
        let mut frame = Frame::new();
        append(&mut frame, &[&self.destination.0, &self.source.0]);
        if let Some(tag) = self.tag {
            append(&mut frame, &[&VLAN.to_be_bytes(), &tag.to_be_bytes()]);
        }
        append(&mut frame, &[&self.ethertype.to_be_bytes()]);
        frame
    }
}

#[inline(always)]
pub fn vlan_of(tag: u16) -> u16 {
    tag & 0x0fff
}

/// Puts a frame whose header is `link` bytes long on a VLAN, or on none, and returns the header's new
/// length. The MACs are left to the caller. `None`, with nothing changed, if a tag finds no room.
#[inline(always)]
pub fn retag(packet: &mut impl Packet, link: usize, vlan: Option<u16>) -> Option<usize> {
    let Some(vlan) = vlan else {
        untag(packet, link);
        return Some(UNTAGGED);
    };
    let priority = room_for_tag(packet, link)?;
    set_tag(packet.head_mut(), priority | vlan);
    Some(TAGGED)
}

#[inline(always)]
pub fn untag(packet: &mut impl Packet, link: usize) -> &mut [u8] {
    if link == TAGGED {
        packet.trim_front(TAGGED - UNTAGGED);
    }
    packet.head_mut()
}

/// Returns the priority bits of the tag that the frame has, or else lengthens its header.
#[inline(always)]
pub fn room_for_tag(packet: &mut impl Packet, link: usize) -> Option<u16> {
    match link {
        TAGGED => Some(be16(packet.head(), UNTAGGED) & !vlan_of(!0)),
        _ => packet.prepend(TAGGED - UNTAGGED).then_some(0),
    }
}

#[inline(always)]
pub fn set_tag(frame: &mut [u8], tag: u16) {
    put(frame, UNTAGGED - 2, (u32::from(VLAN) << 16 | u32::from(tag)).to_be_bytes());
}

/// A MAC as a word that can be stored atomically: the first six bytes of a frame, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MacWord(pub u64);

impl MacWord {
    pub const BITS: u64 = (1 << 48) - 1;

    /// `None` for the zero MAC, which stands for an unknown one.
    #[inline(always)]
    pub fn known(word: u64) -> Option<Self> {
        (word != 0).then_some(Self(word))
    }

    pub fn mac(self) -> Mac {
        Mac(array(&self.0.to_le_bytes(), 0))
    }
}

impl From<Mac> for MacWord {
    fn from(Mac([a, b, c, d, e, f]): Mac) -> Self {
        Self(u64::from_le_bytes([a, b, c, d, e, f, 0, 0]))
    }
}

#[inline(always)]
pub fn source(frame: &[u8]) -> MacWord {
    Mac(array(frame, 6)).into()
}

#[inline(always)]
pub fn readdress(frame: &mut [u8], destination: MacWord, source: MacWord) {
    let frame = &mut frame[..12];
    put(frame, 0, (destination.0 | source.0 << 48).to_le_bytes());
    put(frame, 8, ((source.0 >> 16) as u32).to_le_bytes());
}

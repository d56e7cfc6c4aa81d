//! The frames by which replicas on one network know of each other. `docs/internals/formats.md` has the
//! format, which replicas of different releases share.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ring::hmac;
use sidelane_api::config::Mac;
use xxhash_rust::xxh3::xxh3_64;

use crate::peers::ELECTION_BITS;

const MAGIC: &[u8; 4] = b"SDLN";
const VERSION: u8 = 1;
/// A flag of the heartbeat.
const SIGNED: u8 = 1;
/// The flags of a bid.
const HOLDS: u8 = 1;
const TIED: u8 = 2;
const BEHIND: u8 = 4;
const SPANS_ARMS: u8 = 8;

/// The magic, version, flags, MAC, incarnation and sequence number.
const HEADER: usize = 4 + 1 + 1 + 6 + 8 + 8;
const LONGEST_NAME: usize = 63;
/// With the byte that gives its family.
const LONGEST_ADDRESS: usize = 1 + 16;
/// An address, a rank, flags and a term.
const LONGEST_BID: usize = LONGEST_ADDRESS + 3;
const SIGNATURE: usize = 32;
/// All but the bids. The name and the bids come after their lengths.
const OVERHEAD: usize = HEADER + 1 + LONGEST_NAME + 2 * LONGEST_ADDRESS + 2 + SIGNATURE;

pub const ALL_ADDRESSES: RangeInclusive<IpAddr> =
    IpAddr::V4(Ipv4Addr::UNSPECIFIED)..=IpAddr::V6(Ipv6Addr::from_bits(u128::MAX));

/// One run of one replica on one network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeartbeatSender {
    /// Decides which addresses it wins, so that a restarted replica gets the same ones back.
    pub mac: Mac,
    pub incarnation: u64,
}

impl HeartbeatSender {
    /// The same on all its networks. With flow sync, it is its id there.
    pub fn replica(self) -> u64 {
        self.incarnation & !ELECTION_BITS
    }
}

/// What a replica says of one address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bid {
    /// How well it can serve the address. With 0 it takes it from nobody.
    pub rank: u8,
    /// Tied addresses all have one score, and so one winner.
    pub is_tied: bool,
    /// It is tied to addresses on other networks, where the sender has other MACs.
    pub spans_arms: bool,
    pub holds: bool,
    /// The sender lacks some of its peers' flows.
    pub is_behind: bool,
    /// Counts the times that it took the address, so that a brief spell can't go unnoticed.
    pub term: u8,
}

impl Bid {
    /// The highest wins. It depends on nothing but what the sender says, so replicas whose
    /// configurations differ still agree on it.
    pub fn strength(self, sender: HeartbeatSender, address: IpAddr) -> impl Ord + use<> {
        let octets = match address {
            _ if self.is_tied => [0; 16],
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        let mut input = [0; 22];
        input[..6].copy_from_slice(&sender.mac.0);
        input[6..].copy_from_slice(&octets);
        (self.rank, if self.spans_arms { sender.replica() } else { xxh3_64(&input) }, sender)
    }
}

/// One page of a replica's bids.
#[derive(Clone, Debug, PartialEq)]
pub struct Heartbeat {
    pub sender: HeartbeatSender,
    pub sequence: u64,
    /// For people to read.
    pub name: String,
    /// The sender has no bids in this range but those that are listed.
    pub range: RangeInclusive<IpAddr>,
    /// In the order of their addresses.
    pub bids: Vec<(IpAddr, Bid)>,
}

pub struct HeartbeatKey(hmac::Key);

impl HeartbeatKey {
    /// The secret has other uses, so the key is derived from it.
    pub fn new(secret: &[u8]) -> Self {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, secret);
        Self(hmac::Key::new(hmac::HMAC_SHA256, hmac::sign(&secret, b"sidelane heartbeat").as_ref()))
    }
}

/// Why a frame is not believed.
#[derive(Debug, PartialEq)]
pub enum Unreadable {
    /// It is damaged, or another program's: the Ethernet type is open to all.
    Foreign,
    Version(u8),
    /// The sender has another secret, or only one of us has any.
    Signature(Box<Heartbeat>),
}

impl Heartbeat {
    /// How many bids always fit a payload of this length.
    pub const fn bids_within(payload: usize) -> usize {
        (payload - OVERHEAD) / LONGEST_BID
    }

    pub fn write(&self, key: Option<&HeartbeatKey>, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(MAGIC);
        out.extend([VERSION, if key.is_some() { SIGNED } else { 0 }]);
        out.extend(self.sender.mac.0);
        out.extend(self.sender.incarnation.to_be_bytes());
        out.extend(self.sequence.to_be_bytes());
        let name = &self.name[..self.name.floor_char_boundary(LONGEST_NAME)];
        out.push(name.len() as u8);
        out.extend(name.bytes());
        write_address(*self.range.start(), out);
        write_address(*self.range.end(), out);
        out.extend((self.bids.len() as u16).to_be_bytes());
        for &(address, bid) in &self.bids {
            write_address(address, out);
            let flags = (u8::from(bid.holds) * HOLDS)
                | (u8::from(bid.is_tied) * TIED)
                | (u8::from(bid.is_behind) * BEHIND)
                | (u8::from(bid.spans_arms) * SPANS_ARMS);
            out.extend([bid.rank, flags, bid.term]);
        }
        if let Some(HeartbeatKey(key)) = key {
            let signature = hmac::sign(key, &out[start..]);
            out.extend(signature.as_ref());
        }
    }

    pub fn read(payload: &[u8], key: Option<&HeartbeatKey>) -> Result<Self, Unreadable> {
        let mut rest = Fields(payload.strip_prefix(MAGIC).ok_or(Unreadable::Foreign)?);
        let [version, flags] = rest.array().ok_or(Unreadable::Foreign)?;
        if version != VERSION {
            return Err(Unreadable::Version(version));
        }
        let heartbeat = rest.heartbeat().ok_or(Unreadable::Foreign)?;
        let signed = &payload[..payload.len() - rest.0.len()];
        let is_genuine = match key {
            Some(HeartbeatKey(key)) => rest
                .array::<SIGNATURE>()
                .is_some_and(|signature| hmac::verify(key, signed, &signature).is_ok()),
            None => flags & SIGNED == 0,
        };
        if is_genuine { Ok(heartbeat) } else { Err(Unreadable::Signature(heartbeat.into())) }
    }
}

fn write_address(address: IpAddr, out: &mut Vec<u8>) {
    match address {
        IpAddr::V4(address) => out.extend([4].into_iter().chain(address.octets())),
        IpAddr::V6(address) => out.extend([6].into_iter().chain(address.octets())),
    }
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn address(&mut self) -> Option<IpAddr> {
        match self.array()? {
            [4] => self.array::<4>().map(IpAddr::from),
            [6] => self.array::<16>().map(IpAddr::from),
            _ => None,
        }
    }

    fn bid(&mut self) -> Option<(IpAddr, Bid)> {
        let (address, [rank, flags, term]) = (self.address()?, self.array()?);
        let [is_tied, spans_arms, holds, is_behind] =
            [TIED, SPANS_ARMS, HOLDS, BEHIND].map(|flag| flags & flag != 0);
        Some((address, Bid { rank, is_tied, spans_arms, holds, is_behind, term }))
    }

    fn heartbeat(&mut self) -> Option<Heartbeat> {
        let mac = Mac(self.array()?);
        let sender = HeartbeatSender { mac, incarnation: u64::from_be_bytes(self.array()?) };
        let sequence = u64::from_be_bytes(self.array()?);
        let [length] = self.array()?;
        // It ends up in logs and on terminals.
        let name = String::from_utf8_lossy(self.0.split_off(..usize::from(length))?)
            .replace(char::is_control, "?");
        let range = self.address()?..=self.address()?;
        let count = u16::from_be_bytes(self.array()?);
        let bids: Vec<_> = (0..count).map(|_| self.bid()).collect::<Option<_>>()?;
        let is_orderly = !range.is_empty()
            && bids.is_sorted_by(|a, b| a.0 < b.0)
            && bids.iter().all(|(address, _)| range.contains(address));
        is_orderly.then_some(Heartbeat { sender, sequence, name, range, bids })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Heartbeat {
        let address = IpAddr::from([192, 0, 2, 10]);
        Heartbeat {
            sender: HeartbeatSender { mac: Mac([2, 0, 0, 0, 0, 1]), incarnation: 7 },
            sequence: 9,
            name: "lb".into(),
            range: [192, 0, 2, 0].into()..=address,
            bids: vec![(address, Bid { rank: 6, holds: true, term: 3, ..Bid::default() })],
        }
    }

    fn written(heartbeat: &Heartbeat, key: Option<&HeartbeatKey>) -> Vec<u8> {
        let mut bytes = Vec::new();
        heartbeat.write(key, &mut bytes);
        bytes
    }

    #[test]
    fn the_format_is_pinned() {
        let expected = b"SDLN\x01\0\x02\0\0\0\0\x01\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x09\x02lb\
            \x04\xc0\0\x02\0\x04\xc0\0\x02\x0a\0\x01\x04\xc0\0\x02\x0a\x06\x01\x03";
        assert_eq!(written(&example(), None), expected);
        assert_eq!(Heartbeat::read(&[&expected[..], &[0; 9]].concat(), None), Ok(example()));
    }

    #[test]
    fn the_winners_are_pinned() {
        let winner = |host: u8| {
            (1..=3).max_by_key(|&replica| {
                let sender = HeartbeatSender { mac: Mac([2, 0, 0, 0, 0, replica]), incarnation: 0 };
                Bid::default().strength(sender, [192, 0, 2, host].into())
            })
        };
        assert_eq!(
            (1..=12).filter_map(winner).collect::<Vec<_>>(),
            [1, 2, 1, 2, 3, 3, 3, 2, 2, 2, 3, 3]
        );
    }

    #[test]
    fn only_an_intact_heartbeat_with_the_same_secret_is_believed() {
        let (key, other) = (HeartbeatKey::new(b"one secret"), HeartbeatKey::new(b"another"));
        let signed = written(&example(), Some(&key));
        assert_eq!(Heartbeat::read(&signed, Some(&key)), Ok(example()));
        let refusal = Err(Unreadable::Signature(example().into()));
        assert_eq!(Heartbeat::read(&signed, Some(&other)), refusal);
        assert_eq!(Heartbeat::read(&signed, None), refusal);
        assert_eq!(Heartbeat::read(&written(&example(), None), Some(&key)), refusal);
        for at in 0..signed.len() {
            assert!(Heartbeat::read(&signed[..at], Some(&key)).is_err());
            let mut damaged = signed.clone();
            damaged[at] ^= 1;
            assert!(Heartbeat::read(&damaged, Some(&key)).is_err());
        }
    }

    #[test]
    fn a_full_page_fits_the_smallest_mtu() {
        let bid = |host| (IpAddr::from([0xfd00, 0, 0, 0, 0, 0, 0, host as u16]), Bid::default());
        let bids: Vec<_> = (0..Heartbeat::bids_within(576)).map(bid).collect();
        let range = bids[0].0..=*ALL_ADDRESSES.end();
        let heartbeat = Heartbeat { name: "é".repeat(100), range, bids, ..example() };
        assert!(written(&heartbeat, Some(&HeartbeatKey::new(b"secret"))).len() <= 576);
    }
}

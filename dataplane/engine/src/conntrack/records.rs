//! The kinds of record that workers share, each in a table of its own so that none can crowd out
//! another. An entry's owner is the frontend through which its flow came, or for affinity the
//! service.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use sidelane_api::config::{Mode, Protocol};

use super::NetworkId;
use crate::table::{Keying, Meta, Recover, Table, Words};
use crate::wire::address::{Address, of_family};
use crate::wire::transport::{Flow, Ports};

/// Datagrams whose fragments can be under way at once, in each family.
const DATAGRAMS: usize = 1 << 16;
/// A smaller table has no further windows to spill into.
const LEAST_CAPACITY: usize = 64;

/// NAT's buckets take several cache lines, so fewer keys must be beyond their first.
fn for_nat(capacity: usize) -> usize {
    capacity + capacity / 2
}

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

/// The key under which the replies to a translated flow find their way back.
#[inline(always)]
pub fn reply_key<A: Address>(network: NetworkId, translated: &Flow<A>) -> FullKey<A> {
    let tag = network.with(translated.protocol as u8);
    (Tagged::source_of(translated), Tagged { address: translated.destination, tag })
}

/// What is known of an SCTP association. A tag of 0 has not been seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Association {
    /// The tag in packets to the client.
    pub client_tag: u32,
    /// The tag in packets to the server.
    pub server_tag: u32,
    /// A keyed hash of where it was opened from. A restart from there has the same.
    pub id: u64,
}

impl Words for Association {
    const LEN: usize = 2;

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        [u64::from(self.client_tag) << 32 | u64::from(self.server_tag), self.id][index]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let tags = word(0);
        Self { client_tag: (tags >> 32) as u32, server_tag: tags as u32, id: word(1) }
    }
}

/// An association's hold on a tag or an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub association: Association,
    /// Another association has it too.
    pub contested: bool,
}

impl Words for Claim {
    const LEN: usize = 3;

    fn word(&self, index: usize) -> u64 {
        (self.association, u64::from(self.contested)).word(index)
    }

    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let (association, contested): (_, u64) = Words::from_words(word);
        Self { association, contested: contested != 0 }
    }
}

pub struct FamilyRecords<A> {
    /// TCP and UDP flows that aren't translated.
    pub flows: Table<Tagged<A>, ()>,
    /// Translated TCP and UDP flows, with the source and ports that the backend sees.
    pub nat: Table<Tagged<A>, Tagged<A>>,
    /// The way back to the keys of `nat`.
    pub nat_replies: Table<FullKey<A>, Tagged<A>>,
    /// The paths of SCTP associations.
    pub paths: Table<Tagged<A>, Association>,
    /// The backend of each client's address, for services with `affinity`.
    pub affinity: Table<Tagged<A>, ()>,
    /// Where the first fragment of a datagram went.
    pub fragments: Table<FullKey<A>, (Tagged<A>, Tagged<A>)>,
}

pub struct Records {
    v4: FamilyRecords<Ipv4Addr>,
    v6: FamilyRecords<Ipv6Addr>,
    /// SCTP associations by ports and tag.
    pub tags: Table<(u64, u64), Claim>,
    /// SCTP associations by ports and the addresses that their INIT gave.
    pub addresses: Table<(AnyTagged, u64), Claim>,
    /// What the backend sees of a translated association, on each network and family.
    pub legs: Table<(u64, u64), AnyTagged>,
    /// The way back from a leg: the client's last active path, and the association's id.
    pub leg_replies: Table<(AnyTagged, AnyTagged), (AnyTagged, u64)>,
}

impl<A: Address> FamilyRecords<A> {
    fn new(capacity: usize, secret: [u64; 3]) -> io::Result<Self> {
        Ok(Self {
            flows: Table::new(capacity, secret)?,
            nat: Table::new(for_nat(capacity), secret)?,
            nat_replies: Table::new(for_nat(capacity), secret)?,
            paths: Table::new(capacity, secret)?,
            affinity: Table::new(capacity, secret)?,
            fragments: Table::new(DATAGRAMS, secret)?,
        })
    }
}

impl Records {
    pub fn new(capacity: usize, secret: [u64; 3]) -> io::Result<Self> {
        let capacity = capacity.max(LEAST_CAPACITY);
        Ok(Self {
            v4: FamilyRecords::new(capacity, secret)?,
            v6: FamilyRecords::new(capacity, secret)?,
            tags: Table::new(2 * capacity, secret)?,
            addresses: Table::new(2 * capacity, secret)?,
            legs: Table::new(for_nat(capacity), secret)?,
            leg_replies: Table::new(for_nat(capacity), secret)?,
        })
    }

    #[inline(always)]
    pub fn of<A: Address>(&self) -> &FamilyRecords<A> {
        of_family(&self.v4, &self.v6)
    }

    pub fn table(&self, kind: RecordKind) -> &dyn AnyTable {
        match kind {
            RecordKind::Flows(family) => [&self.v4.flows as &dyn AnyTable, &self.v6.flows][family],
            RecordKind::Nat(family) => [&self.v4.nat as &dyn AnyTable, &self.v6.nat][family],
            RecordKind::NatReplies(family) => {
                [&self.v4.nat_replies as &dyn AnyTable, &self.v6.nat_replies][family]
            }
            RecordKind::Paths(family) => [&self.v4.paths as &dyn AnyTable, &self.v6.paths][family],
            RecordKind::Fragments(family) => {
                [&self.v4.fragments as &dyn AnyTable, &self.v6.fragments][family]
            }
            RecordKind::Affinity(family) => {
                [&self.v4.affinity as &dyn AnyTable, &self.v6.affinity][family]
            }
            RecordKind::Tags => &self.tags,
            RecordKind::Addresses => &self.addresses,
            RecordKind::Legs => &self.legs,
            RecordKind::LegReplies => &self.leg_replies,
        }
    }
}

/// Names one of the tables; a number is an [`Address::FAMILY`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordKind {
    Flows(usize),
    Nat(usize),
    NatReplies(usize),
    Paths(usize),
    Fragments(usize),
    Affinity(usize),
    Tags,
    Addresses,
    Legs,
    LegReplies,
}

impl RecordKind {
    /// The tables in which such a frontend keeps its flows.
    pub fn tracking(family: usize, protocol: Protocol, mode: Mode) -> Vec<Self> {
        match (protocol == Protocol::Sctp, mode.is_nat()) {
            (false, false) => vec![Self::Flows(family)],
            (false, true) => vec![Self::Nat(family), Self::NatReplies(family)],
            (true, false) => vec![Self::Paths(family), Self::Tags, Self::Addresses],
            (true, true) => {
                vec![Self::Paths(family), Self::Tags, Self::Addresses, Self::Legs, Self::LegReplies]
            }
        }
    }

    /// Whether the table has one entry for each connection, or for each path of one.
    pub fn lists_connections(self) -> bool {
        matches!(self, Self::Flows(_) | Self::Nat(_) | Self::Paths(_))
    }

    pub fn keying(self) -> Keying {
        let has_owner = self.lists_connections() || matches!(self, Self::Affinity(_));
        if has_owner { Keying::WithOwner } else { Keying::Whole }
    }

    /// Whether the table is worth backing with memory at once, because the burst path reads it.
    /// Those of SCTP's legs are too large for that, and associations are mostly few.
    pub fn is_hot(self) -> bool {
        matches!(self, Self::Flows(_) | Self::Nat(_) | Self::NatReplies(_) | Self::Paths(_))
    }

    pub fn name(self) -> String {
        let of = |family: usize, name| format!("{}_{name}", ["ipv4", "ipv6"][family]);
        match self {
            Self::Flows(family) => of(family, "flows"),
            Self::Nat(family) => of(family, "nat"),
            Self::NatReplies(family) => of(family, "nat_replies"),
            Self::Paths(family) => of(family, "sctp_paths"),
            Self::Fragments(family) => of(family, "fragments"),
            Self::Affinity(family) => of(family, "affinity"),
            Self::Tags => "sctp_tags".into(),
            Self::Addresses => "sctp_addresses".into(),
            Self::Legs => "sctp_nat".into(),
            Self::LegReplies => "sctp_nat_replies".into(),
        }
    }
}

/// What housekeeping does to a table, whatever is in it.
pub trait AnyTable: Recover {
    fn buckets(&self) -> usize;
    fn capacity(&self) -> usize;
    fn bytes(&self) -> usize;
    fn populate(&self);
    fn sweep(&self, buckets: Range<usize>, is_dead: &dyn Fn(Meta) -> bool, removed: &dyn Fn(Meta));
    fn inspect(&self, buckets: Range<usize>, each: &dyn Fn(Meta));
    fn renew_marks(&self, buckets: Range<usize>, keying: Keying);
    fn age_marks(&self) -> bool;
}

impl<K: Words, V: Words> AnyTable for Table<K, V> {
    fn buckets(&self) -> usize {
        self.buckets()
    }

    fn capacity(&self) -> usize {
        self.capacity()
    }

    fn bytes(&self) -> usize {
        self.bytes()
    }

    fn populate(&self) {
        self.populate();
    }

    fn sweep(&self, buckets: Range<usize>, is_dead: &dyn Fn(Meta) -> bool, removed: &dyn Fn(Meta)) {
        self.sweep(buckets, is_dead, removed);
    }

    fn inspect(&self, buckets: Range<usize>, each: &dyn Fn(Meta)) {
        self.entries(buckets).for_each(|(_, meta, _)| each(meta));
    }

    fn renew_marks(&self, buckets: Range<usize>, keying: Keying) {
        self.renew_marks(buckets, keying);
    }

    fn age_marks(&self) -> bool {
        self.age_marks()
    }
}

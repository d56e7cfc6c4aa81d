//! Just enough of nftables to make and delete whole tables. The numbers are those of
//! linux/netfilter/nf_tables.h.
//!
//! The crates for this bind a C library or lack the `socket` and `dynset` expressions, and a
//! backend's machine need not have the `nft` program.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use netlink_packet_core::{DefaultNla, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE};
use sidelane_netlink::{Netlink, RawMessage, nested, text};

const SUBSYSTEM: u16 = 10;
const BATCH_BEGIN: u16 = 16;
const BATCH_END: u16 = 17;
const NEW_TABLE: u16 = 0;
const GET_TABLE: u16 = 1;
const DELETE_TABLE: u16 = 2;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NEW_SET: u16 = 9;
/// The first of the 32-bit registers. A longer value runs on into the next ones.
const REGISTER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Ipv4 = 2,
    Netdev = 5,
    Ipv6 = 10,
}

pub struct Table {
    pub family: Family,
    pub name: String,
    pub sets: Vec<Set>,
    pub chains: Vec<Chain>,
}

/// A set that rules fill.
pub struct Set {
    pub name: String,
    pub key: Vec<Field>,
    pub size: u32,
    pub timeout: Option<Duration>,
}

pub struct Chain {
    pub hook: Hook,
    pub rules: Vec<Vec<Step>>,
}

pub enum Hook {
    Ingress(String),
    /// Before connection tracking.
    RawPrerouting,
    RawOutput,
    DestinationNat,
    Input,
    /// A packet whose source or mark changes here is routed again.
    Reroute,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    SourceMac,
    EtherType,
    Interface,
    Mark,
    Protocol,
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    /// The offset and length of some bytes in the network header.
    Network(u32, u32),
    Transport(u32, u32),
    /// Whether the socket that would get the packet is bound to every address.
    SocketIsWildcard,
    IsReply,
    OriginalDestination,
}

/// A test or an action. A rule ends at the first test that fails.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Is(Field, Vec<u8>),
    Between(Field, Vec<u8>, Vec<u8>),
    Masked { field: Field, mask: Vec<u8>, value: Vec<u8> },
    In(Vec<Field>, String),
    NotIn(Vec<Field>, String),
    Remember(Vec<Field>, String),
    Forget(Vec<Field>, String),
    SetMarkBits(u32),
    SetSource(IpAddr),
    Dnat(IpAddr),
    NoTrack,
    Accept,
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

impl Table {
    /// Returns whether it was missing. It appears whole or not at all.
    pub fn add(&self) -> io::Result<bool> {
        let mut netlink = Netlink::netfilter()?;
        if netlink.request(self.message(GET_TABLE, []), 0).is_ok() {
            return Ok(false);
        }
        let mut messages = vec![self.message(NEW_TABLE, [])];
        for (id, set) in (1..).zip(&self.sets) {
            messages.push(self.message(NEW_SET, set.attributes(id, self.family)));
        }
        for Chain { hook, rules } in &self.chains {
            let (name, attributes) = hook.describe();
            messages.push(self.message(NEW_CHAIN, attributes));
            for rule in rules {
                let all: Vec<_> = rule.iter().flat_map(|it| it.expressions(self.family)).collect();
                messages.push(self.message(NEW_RULE, [text(2, name), nested(4, &all)]));
            }
        }
        commit(&mut netlink, messages, NLM_F_CREATE | NLM_F_APPEND).map(|()| true)
    }

    pub fn remove(&self) -> io::Result<()> {
        let mut netlink = Netlink::netfilter()?;
        commit(&mut netlink, vec![self.message(DELETE_TABLE, [])], 0)
    }

    /// Every kind of message names its table in its first attribute.
    fn message(&self, kind: u16, more: impl IntoIterator<Item = DefaultNla>) -> RawMessage {
        let attributes = [text(1, &self.name)].into_iter().chain(more).collect();
        RawMessage { kind: SUBSYSTEM << 8 | kind, header: [self.family as u8, 0, 0, 0], attributes }
    }
}

fn commit(netlink: &mut Netlink, messages: Vec<RawMessage>, flags: u16) -> io::Result<()> {
    let [high, low] = SUBSYSTEM.to_be_bytes();
    let edge = |kind| (RawMessage { kind, header: [0, 0, high, low], attributes: Vec::new() }, 0);
    // Errors come unasked, and ahead of the last message's acknowledgement.
    let last = messages.len() - 1;
    let flags = |at| if at == last { flags | NLM_F_ACK } else { flags };
    let messages = messages.into_iter().enumerate().map(|(at, message)| (message, flags(at)));
    let batch = [edge(BATCH_BEGIN)].into_iter().chain(messages).chain([edge(BATCH_END)]);
    netlink.exchange(batch).map(drop)
}

impl Set {
    fn attributes(&self, id: u32, family: Family) -> Vec<DefaultNla> {
        const TIMEOUT: u32 = 0x10;
        const DYNAMIC: u32 = 0x20;
        let key_type = self.key.iter().fold(0, |all, field| all << 6 | field.shown_as(family));
        let length = match self.key[..] {
            [only] => only.length(family),
            _ => self.key.iter().map(|field| field.length(family).next_multiple_of(4)).sum(),
        };
        let mut attributes = vec![
            text(2, &self.name),
            number(3, if self.timeout.is_some() { DYNAMIC | TIMEOUT } else { DYNAMIC }),
            number(4, key_type),
            number(5, length),
            nested(9, &[number(1, self.size)]),
            number(10, id),
        ];
        let milliseconds = self.timeout.map(|timeout| timeout.as_secs() * 1000);
        attributes.extend(milliseconds.map(|it| DefaultNla::new(11, it.to_be_bytes().into())));
        attributes
    }
}

impl Hook {
    /// The chain's name and attributes.
    fn describe(&self) -> (&'static str, [DefaultNla; 3]) {
        let (name, kind, hook, priority) = match self {
            Self::Ingress(_) => ("ingress", "filter", 0, 0),
            Self::RawPrerouting => ("raw_prerouting", "filter", 0, -300),
            Self::RawOutput => ("raw_output", "filter", 3, -300),
            Self::DestinationNat => ("destination_nat", "nat", 0, -100),
            Self::Input => ("input", "filter", 1, -150),
            Self::Reroute => ("reroute", "route", 3, -150),
        };
        let mut place = vec![number(1, hook), number(2, i32::cast_unsigned(priority))];
        if let Self::Ingress(interface) = self {
            place.push(text(3, interface));
        }
        (name, [text(3, name), nested(4, &place), text(7, kind)])
    }
}

impl Field {
    fn length(self, family: Family) -> u32 {
        match self {
            Self::Protocol | Self::SocketIsWildcard | Self::IsReply => 1,
            Self::EtherType | Self::SourcePort | Self::DestinationPort => 2,
            Self::Interface | Self::Mark => 4,
            Self::SourceMac => 6,
            Self::Source | Self::Destination | Self::OriginalDestination => {
                if family == Family::Ipv6 { 16 } else { 4 }
            }
            Self::Network(_, length) | Self::Transport(_, length) => length,
        }
    }

    /// The type by which `nft list ruleset` shows a set's key.
    fn shown_as(self, family: Family) -> u32 {
        match self {
            Self::Source | Self::Destination => 7 + u32::from(family == Family::Ipv6),
            Self::SourceMac => 9,
            Self::Protocol => 12,
            Self::SourcePort | Self::DestinationPort => 13,
            Self::Interface => 20,
            _ => 0,
        }
    }

    fn load(self, register: u32, family: Family) -> DefaultNla {
        let ipv6 = family == Family::Ipv6;
        let payload = |base, offset| {
            let place = [register, base, offset, self.length(family)];
            expression("payload", (1..).zip(place).map(|(kind, value)| number(kind, value)))
        };
        let keyed = |name, key| expression(name, [number(1, register), number(2, key)]);
        match self {
            Self::SourceMac => payload(0, 6),
            Self::Source => payload(1, source_offset(family)),
            Self::Destination => payload(1, source_offset(family) + self.length(family)),
            Self::Network(offset, _) => payload(1, offset),
            Self::SourcePort => payload(2, 0),
            Self::DestinationPort => payload(2, 2),
            Self::Transport(offset, _) => payload(2, offset),
            Self::EtherType => keyed("meta", 1),
            Self::Mark => keyed("meta", 3),
            Self::Interface => keyed("meta", 4),
            Self::Protocol => keyed("meta", 16),
            Self::SocketIsWildcard => expression("socket", [number(1, 2), number(2, register)]),
            Self::IsReply => keyed("ct", 1),
            Self::OriginalDestination => {
                let (key, original) = (if ipv6 { 22 } else { 20 }, DefaultNla::new(3, vec![0]));
                expression("ct", [number(1, register), number(2, key), original])
            }
        }
    }
}

fn source_offset(family: Family) -> u32 {
    if family == Family::Ipv6 { 8 } else { 12 }
}

impl Step {
    fn expressions(&self, family: Family) -> Vec<DefaultNla> {
        const EQUAL: u32 = 0;
        const AT_MOST: u32 = 3;
        const AT_LEAST: u32 = 5;
        let load = |field: &Field| field.load(REGISTER, family);
        let compare = |how, value: &[u8]| {
            expression("cmp", [number(1, REGISTER), number(2, how), data(3, value)])
        };
        let bitwise = |and: &[u8], xor: &[u8]| {
            let place = [number(1, REGISTER), number(2, REGISTER), number(3, and.len() as u32)];
            expression("bitwise", place.into_iter().chain([data(4, and), data(5, xor)]))
        };
        let immediate = |it| expression("immediate", [number(1, REGISTER), data(2, &octets(it))]);
        let with_key = |key: &[Field], last| {
            let loads = key.iter().scan(REGISTER, |register, field| {
                let load = field.load(*register, family);
                *register += field.length(family).div_ceil(4);
                Some(load)
            });
            loads.chain([last]).collect()
        };
        let lookup = |set, inverted| {
            expression("lookup", [text(1, set), number(2, REGISTER), number(5, inverted)])
        };
        let change =
            |set, how| expression("dynset", [text(1, set), number(3, how), number(4, REGISTER)]);
        match self {
            Self::Is(field, value) => vec![load(field), compare(EQUAL, value)],
            Self::Between(field, least, most) => {
                vec![load(field), compare(AT_LEAST, least), compare(AT_MOST, most)]
            }
            Self::Masked { field, mask, value } => {
                vec![load(field), bitwise(mask, &vec![0; mask.len()]), compare(EQUAL, value)]
            }
            Self::In(key, set) => with_key(key, lookup(set, 0)),
            Self::NotIn(key, set) => with_key(key, lookup(set, 1)),
            Self::Remember(key, set) => with_key(key, change(set, 1)),
            Self::Forget(key, set) => with_key(key, change(set, 2)),
            Self::SetMarkBits(bits) => vec![
                load(&Field::Mark),
                bitwise(&(!bits).to_ne_bytes(), &bits.to_ne_bytes()),
                expression("meta", [number(2, 3), number(3, REGISTER)]),
            ],
            Self::SetSource(address) => {
                let (offset, length) = (source_offset(family), Field::Source.length(family));
                let mut write =
                    vec![number(5, REGISTER), number(2, 1), number(3, offset), number(4, length)];
                // Mends the transport's checksum, and IPv4's own.
                write.push(number(8, 1));
                if family == Family::Ipv4 {
                    write.extend([number(6, 1), number(7, 10)]);
                }
                vec![immediate(*address), expression("payload", write)]
            }
            Self::Dnat(address) => vec![
                immediate(*address),
                expression("nat", [number(1, 1), number(2, family as u32), number(3, REGISTER)]),
            ],
            Self::NoTrack => vec![expression("notrack", [])],
            Self::Accept => {
                let verdict = nested(2, &[nested(2, &[number(1, 1)])]);
                vec![expression("immediate", [number(1, 0), verdict])]
            }
        }
    }
}

fn expression(name: &str, attributes: impl IntoIterator<Item = DefaultNla>) -> DefaultNla {
    nested(1, &[text(1, name), nested(2, &attributes.into_iter().collect::<Vec<_>>())])
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_be_bytes().into())
}

fn data(kind: u16, bytes: &[u8]) -> DefaultNla {
    nested(kind, &[DefaultNla::new(1, bytes.into())])
}

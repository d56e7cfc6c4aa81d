//! Between the entries of each table and the bodies of records.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use sidelane_api::config::Protocol::Sctp;

use super::message::{Body, Source, join_ports, split_ports};
use super::names::EntrySubject;
use crate::conntrack::{AnyTagged, Claim, RecordKind, Records, Tagged, reply_key, whole_seconds};
use crate::steer::{Context, affinity, sctp, sctp_nat};
use crate::table::{ANY_OWNER, Cells, Meta, Slots, Table, Words};
use crate::wire::address::{Address, family};

/// The tables of which workers report every change. What an SCTP path needs comes before it.
pub const REPORTED: [RecordKind; 6] = [
    RecordKind::LegReplies,
    RecordKind::Legs,
    RecordKind::Addresses,
    RecordKind::Tags,
    RecordKind::Paths(0),
    RecordKind::Paths(1),
];
/// The tables that are searched for changes.
pub const SEARCHED: [RecordKind; 6] = [
    RecordKind::Flows(0),
    RecordKind::Flows(1),
    RecordKind::Nat(0),
    RecordKind::Nat(1),
    RecordKind::Affinity(0),
    RecordKind::Affinity(1),
];

/// Not `Records::table`, which also has the fragments, whose entries are too long for [`Cells`].
pub fn table(records: &Records, kind: RecordKind) -> &dyn Slots {
    fn of<A: Address>(records: &Records, kind: RecordKind) -> &dyn Slots {
        let own = records.of::<A>();
        match kind {
            RecordKind::Flows(_) => &own.flows,
            RecordKind::Nat(_) => &own.nat,
            RecordKind::NatReplies(_) => &own.nat_replies,
            RecordKind::Paths(_) => &own.paths,
            RecordKind::Fragments(_) => {
                unreachable!("a datagram is over before a peer could hear of it")
            }
            RecordKind::Affinity(_) => &own.affinity,
            RecordKind::Tags => &records.tags,
            RecordKind::Addresses => &records.addresses,
            RecordKind::Legs => &records.legs,
            RecordKind::LegReplies => &records.leg_replies,
        }
    }
    if is_ipv6(kind) { of::<Ipv6Addr>(records, kind) } else { of::<Ipv4Addr>(records, kind) }
}

fn is_ipv6(kind: RecordKind) -> bool {
    use RecordKind::*;
    matches!(kind, Flows(1) | Nat(1) | NatReplies(1) | Paths(1) | Fragments(1) | Affinity(1))
}

/// What an entry is of, and the seconds of silence that end it, unless it is dead.
pub fn subject<'a>(
    cx: &Context<'a>,
    kind: RecordKind,
    meta: Meta,
) -> Option<(EntrySubject<'a>, u32)> {
    let (service, backend) = cx.tables.backend(meta.backend())?;
    if let RecordKind::Affinity(_) = kind {
        let timeout = whole_seconds(service.config.affinity?);
        let is_live = meta.owner() == service.id && affinity::is_live(cx, meta);
        return is_live.then_some((EntrySubject { service, frontend: None, backend }, timeout));
    }
    let frontend = cx.live(meta).ok()?.filter(|frontend| frontend.service == service.id)?;
    let subject = EntrySubject { service, frontend: Some(frontend), backend };
    Some((subject, frontend.lifetime.timeout(meta.state())))
}

/// The body of an entry, unless its service has no more use for it.
pub fn body(
    records: &Records,
    kind: RecordKind,
    subject: &EntrySubject,
    cells: &Cells,
) -> Option<Body> {
    fn of<A: Address>(records: &Records, kind: RecordKind, cells: &Cells) -> Option<Body> {
        let own = records.of::<A>();
        Some(match kind {
            RecordKind::Flows(_) => Body::Flow { client: Source::of(own.flows.entry_of(cells).0) },
            RecordKind::Nat(_) => {
                let (client, source) = own.nat.entry_of(cells);
                Body::Nat { client: Source::of(client), source: Source::of(source) }
            }
            RecordKind::Paths(_) => {
                let (client, association) = own.paths.entry_of(cells);
                Body::Path { client: Source::of(client), tags: association.into() }
            }
            RecordKind::Tags => {
                let (key, Claim { association, contested }) = records.tags.entry_of(cells);
                let (tag, ports, is_servers) = sctp::tag_key_parts(key);
                let (ports, tags) = (split_ports(ports), association.into());
                Body::Tag { ports, tag, is_servers, tags, contested }
            }
            RecordKind::Addresses => {
                let ((client, _), Claim { association, contested }) =
                    records.addresses.entry_of(cells);
                Body::Address { client: Source::of(client), tags: association.into(), contested }
            }
            RecordKind::Legs => {
                let ((association, rest), source) = records.legs.entry_of(cells);
                Body::Leg {
                    association,
                    ports: split_ports(rest as u32),
                    source: Source::of(source),
                }
            }
            RecordKind::LegReplies => {
                let ((source, _), (client, association)) = records.leg_replies.entry_of(cells);
                Body::LegReply {
                    source: Source::of(source),
                    client: Source::of(client),
                    association,
                }
            }
            RecordKind::Affinity(_) => {
                Body::Affinity { client: own.affinity.entry_of(cells).0.address.into() }
            }
            RecordKind::NatReplies(_) | RecordKind::Fragments(_) => return None,
        })
    }
    let body = if is_ipv6(kind) { of::<Ipv6Addr> } else { of::<Ipv4Addr> }(records, kind, cells)?;
    // An entry from before its service changed its mode or group would come back as another.
    entry(records, subject, &body).filter(|entry| entry.cells == *cells).map(|_| body)
}

/// A key and value, and where they belong.
pub struct Entry {
    pub kind: RecordKind,
    /// The owner as far as it is part of the key.
    pub owner: u32,
    pub cells: Cells,
}

impl Entry {
    fn new<K: Words, V: Words>(
        kind: RecordKind,
        table: &Table<K, V>,
        owner: u32,
        entry: (K, V),
    ) -> Self {
        Self { kind, owner, cells: table.to_cells(entry.0, entry.1) }
    }
}

/// The entry for a body, unless that doesn't suit the subject.
pub fn entry(records: &Records, subject: &EntrySubject, body: &Body) -> Option<Entry> {
    let address = match (subject.frontend, body) {
        (Some(frontend), _) => frontend.vip,
        (None, Body::Affinity { client }) => *client,
        (None, _) => return None,
    };
    match address {
        IpAddr::V4(_) => entry_of_family::<Ipv4Addr>(records, subject, body),
        IpAddr::V6(_) => entry_of_family::<Ipv6Addr>(records, subject, body),
    }
}

fn entry_of_family<A: Address>(
    records: &Records,
    subject: &EntrySubject,
    body: &Body,
) -> Option<Entry> {
    let (own, owner, scope) = (records.of::<A>(), subject.owner(), subject.service.scope);
    let narrow = |source: Source| source.tagged().narrow::<A>();
    let Some(frontend) = subject.frontend else {
        let Body::Affinity { client } = *body else { return None };
        let key = Tagged { address: A::from_ip(client)?, tag: 0 };
        return Some(Entry::new(RecordKind::Affinity(A::FAMILY), &own.affinity, owner, (key, ())));
    };
    Some(match (*body, frontend.protocol == Sctp, subject.target()) {
        (Body::Flow { client }, false, None) => {
            Entry::new(RecordKind::Flows(A::FAMILY), &own.flows, owner, (narrow(client)?, ()))
        }
        (Body::Nat { client, source }, false, Some(_)) => Entry::new(
            RecordKind::Nat(A::FAMILY),
            &own.nat,
            owner,
            (narrow(client)?, narrow(source)?),
        ),
        (Body::Path { client, tags }, true, _) => Entry::new(
            RecordKind::Paths(A::FAMILY),
            &own.paths,
            owner,
            (narrow(client)?, tags.into()),
        ),
        (Body::Tag { ports, tag, is_servers, tags, contested }, true, _) => {
            let key = sctp::tag_key(scope, (tag, join_ports(ports), is_servers));
            let claim = Claim { association: tags.into(), contested };
            Entry::new(RecordKind::Tags, &records.tags, ANY_OWNER, (key, claim))
        }
        (Body::Address { client, tags, contested }, true, _) => {
            let (key, claim) =
                ((client.tagged(), scope.into()), Claim { association: tags.into(), contested });
            Entry::new(RecordKind::Addresses, &records.addresses, ANY_OWNER, (key, claim))
        }
        (Body::Leg { association, ports, source }, true, Some(target)) => {
            let key =
                sctp_nat::leg_key(association, frontend.network, family(target), join_ports(ports));
            Entry::new(RecordKind::Legs, &records.legs, ANY_OWNER, (key, source.tagged()))
        }
        (Body::LegReply { source, client, association }, true, Some(address)) => {
            let key =
                (source.tagged(), AnyTagged { address, tag: frontend.network.with(Sctp as u8) });
            let value = (client.tagged(), association);
            Entry::new(RecordKind::LegReplies, &records.leg_replies, ANY_OWNER, (key, value))
        }
        _ => return None,
    })
}

/// The entry for the replies to a translated TCP or UDP flow.
pub fn reply_entry(records: &Records, subject: &EntrySubject, body: &Body) -> Option<Entry> {
    fn of<A: Address>(records: &Records, subject: &EntrySubject, body: &Body) -> Option<Entry> {
        let (&Body::Nat { client, source }, Some(frontend)) = (body, subject.frontend) else {
            return None;
        };
        let target = A::from_ip(subject.target()?)?;
        let translated = source.tagged().narrow()?.flow_to(target, frontend.protocol);
        let entry = (reply_key(frontend.network, &translated), client.tagged().narrow()?);
        Some(Entry::new(
            RecordKind::NatReplies(A::FAMILY),
            &records.of().nat_replies,
            ANY_OWNER,
            entry,
        ))
    }
    of::<Ipv4Addr>(records, subject, body).or_else(|| of::<Ipv6Addr>(records, subject, body))
}

/// The entry of the flow whose replies have this one.
pub fn twin_of_reply(records: &Records, kind: RecordKind, meta: Meta, cells: &Cells) -> Entry {
    fn of<A: Address>(records: &Records, meta: Meta, cells: &Cells) -> Entry {
        let own = records.of::<A>();
        let ((source, _), client) = own.nat_replies.entry_of(cells);
        Entry::new(RecordKind::Nat(A::FAMILY), &own.nat, meta.owner(), (client, source))
    }
    let of = if is_ipv6(kind) { of::<Ipv6Addr> } else { of::<Ipv4Addr> };
    of(records, meta, cells)
}

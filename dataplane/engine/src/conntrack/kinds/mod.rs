//! The kinds of record, one file each, and what flow sync sends for them.

mod affinity;
mod egress;
mod egress_source;
mod flow;
mod fragment;
mod nat;
mod nat_reply;
mod sctp_address;
mod sctp_leg;
mod sctp_leg_reply;
mod sctp_path;
mod sctp_tag;

use std::io;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use affinity::AffinityRecord;
use egress::EgressRecord;
use egress_source::EgressSourceRecord;
pub use egress_source::egress_source_key;
use flow::FlowRecord;
pub use fragment::FRAGMENT_SECONDS;
use fragment::FirstFragmentRecord;
use nat::NatRecord;
use nat_reply::NatReplyRecord;
pub use nat_reply::reply_key;
use sctp_address::AddressRecord;
use sctp_leg::LegRecord;
pub use sctp_leg::leg_key;
use sctp_leg_reply::LegReplyRecord;
pub use sctp_path::Association;
use sctp_path::PathRecord;
use sctp_tag::TagRecord;
pub use sctp_tag::{AssociationClaim, tag_key};
use serde::{Deserialize, Serialize};

// Each kind's file takes these with `use super::*`.
use super::keys::{AnyTagged, FlowSource, FullKey, Tagged, join_ports, split_ports};
use super::record::*;
use super::tables::record_kinds;
use super::{Frontend, NetworkId, Tracking};
use crate::table::{AnyTable, Keying, Table, Words, to_cells};
use crate::wire::address::{Address, family};

// Flow sync sends the `Reported` kinds from the last to the first. So a kind stands below those that
// a peer can't use without it.
record_kinds! {
    per_family {
        Flows, flows: FlowRecord;
        Nat, nat: NatRecord;
        NatReplies, nat_replies: NatReplyRecord;
        Paths, paths: PathRecord;
        Egress, egress: EgressRecord;
        EgressSources, egress_sources: EgressSourceRecord;
        Affinity, affinity: AffinityRecord;
        Fragments, fragments: FirstFragmentRecord;
    }
    shared {
        Tags, tags: TagRecord;
        Addresses, addresses: AddressRecord;
        Legs, legs: LegRecord;
        LegReplies, leg_replies: LegReplyRecord;
    }
}

/// An entry's key and value as flow sync sends them. Replicas of different releases share this
/// format, so fields and variants keep their order. A replica closes the connection if it gets a
/// variant that it doesn't know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Body {
    Flow { client: FlowSource },
    Nat { client: FlowSource, source: FlowSource },
    Path { client: FlowSource, tags: Association },
    Tag { ports: (u16, u16), tag: u32, is_servers: bool, tags: Association, contested: bool },
    Address { client: FlowSource, tags: Association, contested: bool },
    Leg { association: u64, ports: (u16, u16), source: FlowSource },
    LegReply { source: FlowSource, client: FlowSource, association: u64 },
    Affinity { client: IpAddr },
    Egress { peer: FlowSource, backend: FlowSource },
}

impl Body {
    /// The table for it, if its frontend is of this family.
    pub fn kind(self, of_frontend: usize) -> RecordKind {
        match self {
            Self::Flow { .. } => RecordKind::Flows(of_frontend),
            Self::Nat { .. } => RecordKind::Nat(of_frontend),
            Self::Path { .. } => RecordKind::Paths(of_frontend),
            Self::Tag { .. } => RecordKind::Tags,
            Self::Address { .. } => RecordKind::Addresses,
            Self::Leg { .. } => RecordKind::Legs,
            Self::LegReply { .. } => RecordKind::LegReplies,
            Self::Affinity { client } => RecordKind::Affinity(family(client)),
            Self::Egress { .. } => RecordKind::Egress(of_frontend),
        }
    }

    pub fn properties(self) -> &'static Properties {
        self.kind(0).properties()
    }

    /// The address and port of a replica's that it holds for NAT.
    pub fn nat_source(self) -> Option<FlowSource> {
        match self {
            Self::Nat { source, .. } => Some(source),
            Self::Leg { source, association, .. } | Self::LegReply { source, association, .. } => {
                (!Association::is_egress(association)).then_some(source)
            }
            _ => None,
        }
    }
}

const SCTP: &[Feature] = &[Feature::Tracking(Tracking::Sctp), Feature::Tracking(Tracking::SctpNat)];

/// NAT's buckets take several cache lines, so fewer keys must be beyond their first.
fn nat_capacity(connections: usize) -> usize {
    connections + connections / 2
}

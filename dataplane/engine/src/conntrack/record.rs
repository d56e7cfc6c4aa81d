//! How a kind of record is described. Sweeping, saving, syncing, flushing and reporting know a kind
//! only by this description.

use std::marker::PhantomData;
use std::net::IpAddr;

use sidelane_api::config::Protocol;

use super::{AnyTagged, Body, Frontend, RecordKind, Tracking};
use crate::table::{ANY_OWNER, Cells, Keying, Table, Words, from_cells, to_cells};

/// One kind of record. The words of its key and value are the format of its file in the state
/// directory.
pub trait RecordType {
    type Key: Words;
    type Value: Words;
    const PROPERTIES: Properties;

    /// The entries that its table has room for.
    fn capacity(connections: usize) -> usize {
        connections
    }

    /// What flow sync sends for the entry.
    fn to_body(_: Self::Key, _: Self::Value) -> Option<Body> {
        None
    }

    /// The entry for what a peer has sent, unless that doesn't suit the service as it is here.
    fn from_body(_: Body, _: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        None
    }

    /// The entry for the flow's other direction, which is imported and flushed with this one.
    fn twin(_: Self::Key, _: Self::Value, _: &EntryContext) -> Option<RawEntry> {
        None
    }

    /// What `show connections` lists of the entry, and so what `flush` matches.
    fn shown(_: Self::Key, _: Self::Value) -> Option<Shown> {
        None
    }

    /// The id of the SCTP association that the entry belongs to.
    fn association(_: Self::Key, _: Self::Value) -> Option<u64> {
        None
    }
}

pub type TableOf<R> = Table<<R as RecordType>::Key, <R as RecordType>::Value>;

pub struct Properties {
    /// Of its table, in reports and in the state directory.
    pub name: &'static str,
    /// Its table costs nothing until a service has one of these.
    pub needed_by: &'static [Feature],
    pub belongs_to: BelongsTo,
    pub keying: Keying,
    pub expiry: Expiry,
    /// It has one entry for each connection, or for each path of one, which takes a service's room.
    pub is_connection: bool,
    /// Its table is backed with memory at once, because the burst path reads it.
    pub is_hot: bool,
    /// It outlasts a restart, and reports say how full its table is.
    pub is_saved: bool,
    pub syncing: Syncing,
}

/// Something about a service that calls for records.
#[derive(Clone, Copy, PartialEq)]
pub enum Feature {
    /// Every service has it.
    Forwarding,
    Affinity,
    Tracking(Tracking),
}

#[derive(Clone, Copy, PartialEq)]
pub enum BelongsTo {
    Flow,
    /// The entry's owner is a service. That of all other entries is the frontend of their flow.
    Service,
    /// `flush` removes all entries of an association, since any that were left would bring it back.
    Association,
    /// Likewise, and any service of the association's group can take the entry from a peer.
    AssociationGroup,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Expiry {
    /// After the frontend's timeout for the entry's state, or with its frontend or backend.
    ByState,
    /// After the service's `affinity`, or with its backend.
    Affinity,
    /// After this many seconds, whatever else happens.
    Fixed(u32),
}

/// How flow sync finds the entries that have changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Syncing {
    Never,
    /// It searches the table, and leaves young flows out.
    Searched,
    /// Workers report each change to the send queue, and it is sent at once.
    Reported,
}

/// What an entry's ids stand for, as far as keys depend on it.
#[derive(Clone, Copy)]
pub struct EntryContext<'a> {
    pub owner: u32,
    /// Absent for a record of the whole service.
    pub frontend: Option<&'a Frontend>,
    /// Shared by the services of an association group.
    pub scope: u32,
    pub backend: u32,
    /// The backend's address, if flows are translated to it.
    pub target: Option<IpAddr>,
}

impl<'a> EntryContext<'a> {
    pub fn sctp_frontend(&self) -> Option<&'a Frontend> {
        self.frontend.filter(|frontend| frontend.protocol == Protocol::Sctp)
    }

    pub fn tcp_or_udp_frontend(&self) -> Option<&'a Frontend> {
        self.frontend.filter(|it| it.protocol != Protocol::Sctp && it.tracking != Tracking::Egress)
    }

    pub fn egress_frontend(&self) -> Option<&'a Frontend> {
        self.frontend.filter(|frontend| frontend.tracking == Tracking::Egress)
    }
}

/// Each address comes with the ports of its packets.
pub struct Shown {
    pub client: AnyTagged,
    pub nat_source: Option<AnyTagged>,
}

/// A key and value of any kind, and where they belong.
pub struct RawEntry {
    pub kind: RecordKind,
    /// The owner as far as it is part of the key.
    pub owner: u32,
    pub cells: Cells,
}

impl RawEntry {
    pub fn new(kind: RecordKind, owner: u32, cells: Cells) -> Self {
        let owner = if kind.keying() == Keying::WithOwner { owner } else { ANY_OWNER };
        Self { kind, owner, cells }
    }

    pub fn twin(&self, context: &EntryContext) -> Option<Self> {
        self.kind.record_type().twin(&self.cells, context)
    }
}

/// The functions of [`RecordType`], on the entries of a kind that is known only at run time.
pub trait AnyRecordType {
    fn to_body(&self, cells: &Cells) -> Option<Body>;
    fn to_cells(&self, body: Body, context: &EntryContext) -> Option<Cells>;
    fn twin(&self, cells: &Cells, context: &EntryContext) -> Option<RawEntry>;
    fn shown(&self, cells: &Cells) -> Option<Shown>;
    fn association(&self, cells: &Cells) -> Option<u64>;
}

impl<R: RecordType> AnyRecordType for PhantomData<R> {
    fn to_body(&self, cells: &Cells) -> Option<Body> {
        let (key, value) = from_cells(cells);
        R::to_body(key, value)
    }

    fn to_cells(&self, body: Body, context: &EntryContext) -> Option<Cells> {
        R::from_body(body, context).map(to_cells)
    }

    fn twin(&self, cells: &Cells, context: &EntryContext) -> Option<RawEntry> {
        let (key, value) = from_cells(cells);
        R::twin(key, value, context)
    }

    fn shown(&self, cells: &Cells) -> Option<Shown> {
        let (key, value) = from_cells(cells);
        R::shown(key, value)
    }

    fn association(&self, cells: &Cells) -> Option<u64> {
        let (key, value) = from_cells(cells);
        R::association(key, value)
    }
}

//! Decides where a flow goes and keeps the records of that. It returns a [`Plan`], and changes no
//! packet.
//!
//! `dispatch` hands a packet to the file for its frontend's tracking: `flow`, `nat`, `sctp` or
//! `sctp_nat`. What a backend sends is a reply under NAT, a `reply` from a VIP, or `egress`.
//! `lookup` answers the same questions without writing anything.

pub mod access;
pub mod admission;
pub mod affinity;
pub mod association;
pub mod choice;
mod dispatch;
pub mod egress;
pub mod flow;
pub mod fragment;
pub mod limits;
mod lookup;
pub mod nat;
mod plan;
pub mod ports;
pub mod reconnects;
pub mod reply;
pub mod sctp;
pub mod sctp_nat;
mod subject;

pub use dispatch::{Arrival, SteerState, Steered, from_client, is_a_backends, passing, stateless};
use limits::Limiter;
pub use lookup::{check_access, entry, existing, existing_passage, existing_reply, for_error};
pub use plan::{Plan, Rewrite};
use sidelane_api::config::Protocol;

pub use self::subject::EntrySubject;
use crate::conntrack::{Changes, Occupancy, RecordKind, Records, Signal, may_reopen};
use crate::counters::Counters;
use crate::neighbor_table::{Neighbor, NeighborTable};
use crate::peers::{SendQueue, SyncState};
use crate::snapshot::rcu::Snapshot;
use crate::snapshot::{Frontend, Tables};
use crate::table::{Meta, Place, State, Words};
use crate::wire::address::Address;
use crate::wire::transport::Flow;
use crate::{DropReason, Time};

/// For this long after a change was begun, a worker may still have the older snapshot.
const SETTLING_SECONDS: u64 = 10;

/// What outlasts snapshots.
pub struct Shared {
    pub records: Records,
    pub room: Occupancy,
    pub limiter: Limiter,
    pub neighbors: NeighborTable,
    pub send_queue: SendQueue,
    pub sync_state: SyncState,
}

impl Shared {
    /// Makes the accounts of room anew from these tables. Returns whether that has changed them.
    pub fn recount(&self, kinds: &[RecordKind]) -> bool {
        let (before, changes) = (self.room.totals(), Changes::default());
        self.room.clear();
        for &kind in kinds.iter().filter(|kind| kind.lists_connections()) {
            let table = self.records.table(kind);
            table.inspect(0..table.buckets(), &|meta| self.room.count(&changes, meta, 1));
        }
        self.room.enter(&changes);
        self.room.totals() != before
    }
}

/// Why a packet can't be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Drop(DropReason),
    /// The rules of this service have it dropped.
    Denied {
        reason: DropReason,
        service: u32,
    },
    /// An entry names something that the snapshot lacks, and there is a newer snapshot.
    Stale,
    /// The MAC of this next hop isn't known yet.
    Neighbor(Neighbor),
    /// Its SCTP association or translated connection is unknown, and a peer may be about to tell of it.
    Peers,
    /// It opens an egress flow, which the peers will know once they have given this receipt.
    Receipt(u64),
    /// It needs another fragment of the datagram with this hash. If it is the last fragment,
    /// `total` is the length of the whole payload.
    Fragment {
        datagram: u64,
        total: Option<usize>,
    },
}

impl From<DropReason> for Stop {
    fn from(reason: DropReason) -> Self {
        Self::Drop(reason)
    }
}

/// What one thread sees of the balancer during one burst.
pub struct Context<'a> {
    snapshot: Snapshot<'a, Tables>,
    pub tables: &'a Tables,
    pub records: &'a Records,
    pub room: &'a Occupancy,
    limiter: &'a Limiter,
    pub neighbors: &'a NeighborTable,
    pub send_queue: &'a SendQueue,
    pub counters: &'a Counters,
    pub now: Time,
    pub second: u64,
}

impl<'a> Context<'a> {
    #[inline(always)]
    pub fn new(
        snapshot: Snapshot<'a, Tables>,
        shared: &'a Shared,
        counters: &'a Counters,
        now: Time,
    ) -> Self {
        let (tables, Shared { records, room, limiter, neighbors, send_queue, .. }) =
            (snapshot.get(), shared);
        let second = now.second();
        Self {
            snapshot,
            tables,
            records,
            room,
            limiter,
            neighbors,
            send_queue,
            counters,
            now,
            second,
        }
    }

    /// The entry's frontend, if that and its backend still exist and it hasn't expired.
    #[inline(always)]
    pub fn live(&self, meta: Meta) -> Result<Option<&'a Frontend>, Stop> {
        match (
            self.tables.index.frontend(meta.owner()),
            self.tables.backends.position(meta.backend()),
        ) {
            (Some(frontend), Some(_)) => {
                Ok((!frontend.lifetime.has_expired(meta, self.second)).then_some(frontend))
            }
            _ if self.snapshot.is_stale() => Err(Stop::Stale),
            _ => Ok(None),
        }
    }

    /// The entry at this place, if it is live.
    pub fn read<K: Words, V: Words>(&self, place: &Place<K, V>) -> Result<Option<(Meta, V)>, Stop> {
        let Some(entry) = place.find() else { return Ok(None) };
        Ok(self.live(entry.meta)?.map(|_| (entry.meta, entry.value)))
    }

    /// Whether a packet stays with the entry's backend, or the flow chooses again.
    #[inline(always)]
    fn keeps(&self, meta: Meta, signal: Signal) -> Result<bool, Stop> {
        let is_shunned = || self.is_shunned(meta.backend());
        let Some(frontend) = self.live(meta)? else { return Ok(false) };
        let reopens = signal == Signal::Open && may_reopen(meta, self.second) && is_shunned();
        Ok(!reopens && !self.leaves(frontend, meta.backend(), signal))
    }

    /// Whether the backend takes no new flows.
    #[inline(always)]
    fn is_shunned(&self, backend: u32) -> bool {
        self.tables.backend(backend).is_some_and(|(_, backend)| !backend.takes_new_flows)
    }

    /// Whether a flow leaves a backend because that is down. A connection stays,
    /// since it can't go on elsewhere and the alarm may be false.
    #[inline(always)]
    pub fn leaves(&self, frontend: &Frontend, backend: u32, signal: Signal) -> bool {
        self.tables.backends.is_down(backend)
            && (frontend.protocol == Protocol::Udp || signal == Signal::Open)
    }

    /// Whether a packet stays with the entry's backend, also by the service's locality and affinity.
    #[inline(always)]
    pub fn stays<A: Address>(
        &self,
        frontend: &Frontend,
        flow: &Flow<A>,
        meta: Meta,
        signal: Signal,
    ) -> Result<bool, Stop> {
        Ok(self.keeps(meta, signal)?
            && !(frontend.has_locality_or_affinity
                && choice::moves(self, frontend, *flow, meta, signal)?))
    }

    /// The backend for a flow that has no entry.
    #[inline(always)]
    pub fn choose<A: Address>(&self, frontend: &Frontend, flow: &Flow<A>) -> Result<u32, Stop> {
        if frontend.has_locality_or_affinity {
            return choice::choose(self, frontend, *flow);
        }
        self.tables.service(frontend.service).choose(flow).ok_or(Stop::Drop(DropReason::NoBackend))
    }

    /// An entry that is seen now.
    #[inline(always)]
    pub fn stamp(&self, frontend: &Frontend, backend: u32, state: State) -> Meta {
        Meta::new(frontend.id, backend, state, self.second)
    }

    /// The entry of a flow whose first packet this is.
    #[inline(always)]
    pub fn first(&self, frontend: &Frontend, backend: u32, signal: Signal) -> Meta {
        self.stamp(frontend, backend, signal.first_state(frontend.lifetime.sees_answers))
    }

    /// Whether the entry may have been stamped last under another snapshot.
    #[inline(always)]
    pub fn may_predate_snapshot(&self, meta: Meta) -> bool {
        let seen = self.second.saturating_sub(meta.age(self.second).into());
        seen <= self.tables.changed + SETTLING_SECONDS
    }
}

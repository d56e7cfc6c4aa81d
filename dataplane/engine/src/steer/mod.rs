//! Decides where a flow goes and keeps the records of that. Nothing here touches a packet.

pub mod admission;
pub mod affinity;
pub mod association;
pub mod choice;
pub mod flow;
pub mod fragment;
pub mod nat;
pub mod ports;
pub mod reconnects;
pub mod sctp;
pub mod sctp_nat;

use std::net::IpAddr;

use sidelane_api::config::Protocol;

use crate::conntrack::{Changes, Occupancy, RecordKind, Records, Signal, Tagged, may_reopen};
use crate::counters::Counters;
use crate::neighbor_table::{Neighbor, NeighborTable};
use crate::peers::{SendQueue, SyncState};
use crate::snapshot::rcu::Snapshot;
use crate::snapshot::{Frontend, NetworkId, NextHop, Tables};
use crate::table::{Meta, State};
use crate::wire::address::Address;
use crate::wire::ethernet::MacWord;
use crate::wire::transport::Flow;
use crate::{DropReason, Time};

/// For this long after a change was begun, a worker may still have the older snapshot.
const SETTLING_SECONDS: u64 = 10;

/// What outlasts snapshots.
pub struct Shared {
    pub records: Records,
    pub room: Occupancy,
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
    /// An entry names something that the snapshot lacks, and there is a newer snapshot.
    Stale,
    /// The MAC of this next hop isn't known yet.
    Neighbor(IpAddr),
    /// Its SCTP association or translated connection is unknown, and a peer may be about to tell of it.
    Peers,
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

/// Where a packet goes.
#[derive(Clone, Copy)]
pub struct Plan<'a, A> {
    pub frontend: &'a Frontend,
    pub backend: u32,
    /// Under NAT, the flow that it becomes.
    pub translation: Option<Flow<A>>,
    /// From the backend to the client.
    pub is_reply: bool,
}

impl<'a, A> Plan<'a, A> {
    #[inline(always)]
    pub fn to(frontend: &'a Frontend, backend: u32, translation: Option<Flow<A>>) -> Self {
        Self { frontend, backend, translation, is_reply: false }
    }
}

/// What one thread sees of the balancer during one burst.
pub struct Context<'a> {
    snapshot: Snapshot<'a, Tables>,
    pub tables: &'a Tables,
    pub records: &'a Records,
    pub room: &'a Occupancy,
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
        let (tables, Shared { records, room, neighbors, send_queue, .. }) =
            (snapshot.get(), shared);
        let second = now.second();
        Self { snapshot, tables, records, room, neighbors, send_queue, counters, now, second }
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

    /// Whether a flow leaves a backend because that fails its health check. A connection stays,
    /// since it can't go on elsewhere and the alarm may be false.
    #[inline(always)]
    pub fn leaves(&self, frontend: &Frontend, backend: u32, signal: Signal) -> bool {
        self.tables.backends.is_down(backend)
            && (frontend.protocol == Protocol::Udp || signal == Signal::Open)
    }

    /// The MAC to which a backend's flows of one family go.
    pub fn backend_hop(
        &self,
        network: NetworkId,
        backend: u32,
        family: usize,
    ) -> Result<MacWord, Stop> {
        if let Some(mac) = self.tables.backends.hops(family).get(backend) {
            return Ok(mac);
        }
        let target = self.tables.backend(backend).and_then(|(_, backend)| backend.targets[family]);
        match target.ok_or(DropReason::NoBackend)?.next_hop {
            NextHop::Fixed(mac) => Ok(mac.into()),
            // Only the newest snapshot's copy is kept current, and not for a backend that is down.
            NextHop::Neighbor(address) => {
                self.neighbors.mac(Neighbor { network, address }).ok_or(Stop::Neighbor(address))
            }
        }
    }

    /// Likewise, and as the service's locality and affinity have it.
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

/// The plan that a flow's entries give it, if it has any. Nothing is changed. For SCTP,
/// `client_tag` can find an association that hasn't used this path.
pub fn existing<'a, A: Address>(
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    if !cx.tables.service(frontend.service).config.tracking() {
        return Ok(None);
    }
    if flow.protocol == Protocol::Sctp {
        let Some(binding) = sctp::SctpPath::new(cx, frontend, *flow).find(client_tag)? else {
            return Ok(None);
        };
        if !frontend.mode.is_nat() {
            return Ok(Some(Plan::to(frontend, binding.backend, None)));
        }
        let client = Tagged::source_of(flow).into();
        return sctp_nat::Legs::new(cx, frontend, binding.backend, binding.association.id, client)?
            .plan();
    }
    if frontend.mode.is_nat() {
        let Some(entry) = nat::place(cx, frontend.id, flow).find() else { return Ok(None) };
        return cx
            .live(entry.meta)?
            .map(|_| nat::plan(cx, frontend, entry.meta, entry.value))
            .transpose();
    }
    let Some(entry) = flow::place(cx, frontend.id, flow).find() else { return Ok(None) };
    Ok(cx.live(entry.meta)?.map(|_| Plan::to(frontend, entry.meta.backend(), None)))
}

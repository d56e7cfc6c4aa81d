//! Decides where a flow goes and keeps the records of that. Nothing here touches a packet.

pub mod affinity;
pub mod choice;
pub mod flow;
pub mod fragment;
pub mod nat;
pub mod ports;
pub mod sctp;
pub mod sctp_nat;

use std::net::IpAddr;

use sidelane_api::config::Protocol;

use crate::address::Address;
use crate::counters::Counters;
use crate::lifetime::{Signal, may_reopen};
use crate::neighbors::{Neighbor, Neighbors};
use crate::rcu::Snapshot;
use crate::records::{Records, Tagged};
use crate::replication::Outlet;
use crate::snapshot::{Frontend, NetworkId, NextHop, Tables};
use crate::table::{Eviction, Meta, State};
use crate::wire::ethernet::MacWord;
use crate::wire::transport::Flow;
use crate::{DropReason, Time};

/// What outlasts snapshots.
pub struct Shared {
    pub records: Records,
    pub neighbors: Neighbors,
    pub outlet: Outlet,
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
pub struct Course<'a, A> {
    pub frontend: &'a Frontend,
    pub backend: u32,
    /// Under NAT, the flow that it becomes.
    pub translation: Option<Flow<A>>,
    /// From the backend to the client.
    pub is_reply: bool,
}

impl<'a, A> Course<'a, A> {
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
    pub neighbors: &'a Neighbors,
    pub outlet: &'a Outlet,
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
        let (tables, Shared { records, neighbors, outlet }) = (snapshot.get(), shared);
        Self { snapshot, tables, records, neighbors, outlet, counters, now, second: now.second() }
    }

    /// The entry's frontend, if that and its backend still exist and it hasn't expired.
    #[inline(always)]
    pub fn live(&self, meta: Meta) -> Result<Option<&'a Frontend>, Stop> {
        match (self.tables.index.frontend(meta.owner()), self.tables.backends.place(meta.backend()))
        {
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
        let is_shunned = || {
            self.tables.backend(meta.backend()).is_some_and(|(_, backend)| !backend.takes_new_flows)
        };
        let Some(frontend) = self.live(meta)? else { return Ok(false) };
        let reopens = signal == Signal::Open && may_reopen(meta, self.second) && is_shunned();
        Ok(!reopens && !self.leaves(frontend, meta.backend(), signal))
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
            && !(frontend.is_particular && choice::moves(self, frontend, *flow, meta, signal)?))
    }

    /// The backend for a flow that has no entry.
    #[inline(always)]
    pub fn choose<A: Address>(&self, frontend: &Frontend, flow: &Flow<A>) -> Result<u32, Stop> {
        if frontend.is_particular {
            return choice::choose(self, frontend, *flow);
        }
        self.tables.service(frontend.service).choose(flow).ok_or(Stop::Drop(DropReason::NoBackend))
    }

    /// An entry that is seen now.
    #[inline(always)]
    pub fn stamp(&self, frontend: &Frontend, backend: u32, state: State) -> Meta {
        Meta::new(frontend.id, backend, state, self.second)
    }

    #[inline(always)]
    fn standing(&self, meta: Meta) -> Standing {
        let frontend = match self.live(meta) {
            Ok(Some(frontend)) => frontend,
            Ok(None) => return Standing::Dead,
            Err(_) => return Standing::Active,
        };
        match (meta.state(), frontend.lifetime.is_expendable(meta, self.second)) {
            (State::Closed, true) => Standing::Closed,
            (State::New, true) => Standing::Unconfirmed,
            (State::Closed | State::New, false) => Standing::Young,
            (State::Established, true) => Standing::IdleSinceHandshake,
            (State::Confirmed, true) => Standing::LongIdle,
            (_, false) => Standing::Active,
        }
    }
}

/// The order in which entries give way. A young one doesn't yet, but it soon will, so it shields
/// the idle connections beside it: a flood breaks none of them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Dead,
    Closed,
    Unconfirmed,
    Young,
    IdleSinceHandshake,
    LongIdle,
    Active,
}

impl Eviction for Context<'_> {
    #[inline(always)]
    fn worth(&self, meta: Meta) -> u32 {
        self.standing(meta) as u32
    }

    fn evicts(&self, meta: Meta) -> bool {
        !matches!(self.standing(meta), Standing::Young | Standing::Active)
    }

    fn evicted(&self, meta: Meta) {
        self.counters.evicted.add((self.standing(meta) != Standing::Dead).into());
    }
}

/// The course that a flow's entries give it, if it has any. Nothing is changed. For SCTP,
/// `client_tag` can find an association that hasn't used this path.
pub fn existing<'a, A: Address>(
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Course<'a, A>>, Stop> {
    if !cx.tables.service(frontend.service).config.tracking() {
        return Ok(None);
    }
    if flow.protocol == Protocol::Sctp {
        let Some(member) = sctp::Path::new(cx, frontend, *flow).find(client_tag)? else {
            return Ok(None);
        };
        if !frontend.mode.is_nat() {
            return Ok(Some(Course::to(frontend, member.backend, None)));
        }
        let client = Tagged::source_of(flow).into();
        return sctp_nat::Legs::new(cx, frontend, member.backend, member.association.id, client)?
            .course();
    }
    if frontend.mode.is_nat() {
        let Some(entry) = nat::place(cx, frontend.id, flow).find() else { return Ok(None) };
        return cx
            .live(entry.meta)?
            .map(|_| nat::course(cx, frontend, entry.meta, entry.value))
            .transpose();
    }
    let Some(entry) = flow::place(cx, frontend.id, flow).find() else { return Ok(None) };
    Ok(cx.live(entry.meta)?.map(|_| Course::to(frontend, entry.meta.backend(), None)))
}

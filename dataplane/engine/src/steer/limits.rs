//! A service's `limits` and `quota`.
//!
//! They refuse only a packet that opens a flow. One from the middle of a connection, as after a
//! fail-over, is let in.

use std::io;

use sidelane_api::config::Protocol;

use super::{Context, Stop};
use crate::DropReason::{self, ConnectionLimit, NewFlowLimit, Quota};
use crate::conntrack::Signal;
use crate::snapshot::{Frontend, Service};
use crate::table::atomic::{AtomicU64, Ordering::Relaxed};
use crate::table::{Memory, Meta};

const NANOS: u64 = 1_000_000_000;
/// The sweep hurries for this long after a service was near a limit, since a dead entry counts until
/// it is swept.
const HURRIED_SECONDS: u64 = 10 * 60;

/// Meanwhile, a handshake that has stood still for this long is given up.
const HANDSHAKE_SECONDS: u32 = 10;

pub struct Limiter {
    /// By service: the nanosecond at which a whole second's worth of flows may open again.
    whole_at: Memory,
    hurried_until: AtomicU64,
}

impl Limiter {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            whole_at: Memory::zeroed(Meta::OWNERS as usize)?,
            hurried_until: AtomicU64::new(0),
        })
    }
}

impl Context<'_> {
    pub fn is_near_a_limit(&self) -> bool {
        self.second < self.limiter.hurried_until.load(Relaxed)
    }
}

/// Whether an entry is of a limited service's handshake that has come to nothing. A burst of forged
/// SYNs would otherwise shut the service's clients out for minutes.
pub fn is_abandoned(cx: &Context, meta: Meta) -> bool {
    let is_limited = |frontend: &Frontend| {
        frontend.protocol != Protocol::Udp && cx.tables.service(frontend.service).has_limits()
    };
    meta.state().is_unproven()
        && meta.age(cx.second) >= HANDSHAKE_SECONDS
        && cx.tables.index.frontend(meta.owner()).is_some_and(is_limited)
}

/// Counts the flow that a packet with this entry opens, or refuses it.
pub fn admit_if_new(
    cx: &Context,
    frontend: &Frontend,
    entry: Option<Meta>,
    signal: Signal,
) -> Result<(), Stop> {
    let is_new = matches!(signal, Signal::Open | Signal::Datagram)
        && entry.is_none_or(|meta| !frontend.lifetime.is_counted(meta.state()));
    if is_new { admit(cx, cx.tables.service(frontend.service)) } else { Ok(()) }
}

pub fn admit(cx: &Context, service: &Service) -> Result<(), Stop> {
    if !service.has_limits() {
        return Ok(());
    }
    let denied = |reason| Stop::Denied { reason, service: service.id };
    if let Some(reason) = full(cx, service) {
        return Err(denied(reason));
    }
    if let Some(rate) = service.config.limits.and_then(|limits| limits.new_per_second) {
        let whole_at = &cx.limiter.whole_at.words()[service.id as usize];
        let taken = whole_at.fetch_update(Relaxed, Relaxed, |at| after_one_more(cx, rate, at));
        taken.or(Err(denied(NewFlowLimit)))?;
    }
    cx.tables.index.quotas.of(service.id).inspect(|quota| quota.count_flow());
    Ok(())
}

/// The limit that would refuse a new flow now. It counts nothing.
pub fn reached(cx: &Context, service: &Service) -> Option<DropReason> {
    full(cx, service).or_else(|| {
        let whole_at = cx.limiter.whole_at.words()[service.id as usize].load(Relaxed);
        let rate = service.config.limits?.new_per_second?;
        after_one_more(cx, rate, whole_at).is_none().then_some(NewFlowLimit)
    })
}

fn after_one_more(cx: &Context, rate: u32, whole_at: u64) -> Option<u64> {
    let now = cx.now.as_millis().wrapping_mul(NANOS / 1000);
    // What lies further ahead than any worker's clock has wrapped, or was never set.
    let owed = Some(whole_at.wrapping_sub(now)).filter(|&owed| owed < 2 * NANOS).unwrap_or(0);
    let owed = owed + NANOS / u64::from(rate);
    (owed <= NANOS).then_some(now.wrapping_add(owed))
}

fn full(cx: &Context, service: &Service) -> Option<DropReason> {
    cx.enter_changes();
    let own = service.config.limits.and_then(|limits| limits.connections);
    let own = own.map(|most| (cx.room.flows_of(service.id), most, ConnectionLimit));
    let shared = service.config.quota.as_ref().zip(cx.tables.index.quotas.of(service.id));
    let shared =
        shared.map(|(given, quota)| (quota.flows(cx.room, cx.now), given.connections, Quota));
    own.into_iter().chain(shared).find_map(|(flows, most, reason)| {
        if flows + 1 >= most - most / 8 {
            cx.limiter.hurried_until.store(cx.second + HURRIED_SECONDS, Relaxed);
        }
        (flows >= most).then_some(reason)
    })
}

//! Remembers which backend a client's address last got, for services with `affinity`.
//!
//! A record's owner is the service and not a frontend, so it holds across VIPs, protocols and ports.

use super::{Context, Stop};
use crate::conntrack::{Tagged, whole_seconds};
use crate::table::{Eviction, Meta, Place, State};
use crate::wire::address::Address;

pub fn place<'a, A: Address>(
    cx: &Context<'a>,
    service: u32,
    client: A,
) -> Place<'a, Tagged<A>, ()> {
    cx.records.of().affinity.place(service, Tagged { address: client, tag: 0 })
}

/// Whether the record's backend still exists, and its time hasn't run out.
pub fn is_live(cx: &Context, meta: Meta) -> bool {
    let timeout =
        cx.tables.backend(meta.backend()).and_then(|(service, _)| service.config.affinity);
    timeout.is_some_and(|timeout| meta.age(cx.second) <= whole_seconds(timeout))
}

/// The client's record, if it has a live one.
pub fn recall<A: Address>(cx: &Context, service: u32, client: A) -> Result<Option<Meta>, Stop> {
    match place(cx, service, client).find().map(|entry| entry.meta) {
        Some(meta) if is_too_new(cx, meta) => Err(Stop::Stale),
        meta => Ok(meta.filter(|&meta| is_live(cx, meta))),
    }
}

/// Starts the client's time anew. Without room for the record, the hash of its address still
/// keeps it on one backend until the backends change.
pub fn remember<A: Address>(cx: &Context, service: u32, client: A, backend: u32) {
    let place = place(cx, service, client);
    let has_returned = |meta: Meta| meta.state() == State::Confirmed || meta.age(cx.second) > 0;
    let state = match place.find() {
        Some(entry) if has_returned(entry.meta) => State::Confirmed,
        _ => State::New,
    };
    place.put(Meta::new(service, backend, state, cx.second), (), &AffinityEviction(cx));
}

/// Whether the record may name a backend that only a newer snapshot has.
fn is_too_new(cx: &Context, meta: Meta) -> bool {
    cx.tables.backends.position(meta.backend()).is_none() && cx.snapshot.is_stale()
}

/// In a full table, dead records give way, and then the oldest of clients that came only once. A
/// flood from forged addresses so displaces no client that has come back.
pub struct AffinityEviction<'a>(pub &'a Context<'a>);

impl Eviction for AffinityEviction<'_> {
    fn worth(&self, meta: Meta) -> u32 {
        match is_live(self.0, meta) {
            false if is_too_new(self.0, meta) => u32::MAX,
            false => 0,
            true if meta.state() == State::Confirmed => u32::MAX,
            true => u32::MAX - 1 - meta.age(self.0.second),
        }
    }

    fn evicts(&self, meta: Meta) -> bool {
        self.worth(meta) < u32::MAX
    }
}

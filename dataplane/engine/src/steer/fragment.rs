//! Remembers where a datagram's first fragment went, for the fragments that have no ports.
//!
//! The backend bits of an entry count the bytes that have passed, less the datagram's length once
//! the last fragment has told it. At zero the entry goes, so a reused id finds nothing stale.

use super::{Context, Plan, Rewrite};
use crate::conntrack::{FRAGMENT_SECONDS, FullKey, Tagged};
use crate::snapshot::NetworkId;
use crate::table::{ANY_OWNER, Eviction, Meta, Place, State};
use crate::wire::address::Address;
use crate::wire::ip::{Datagram, Fragment};

/// Flags that share a tag with the backend's id.
const IS_REPLY: u32 = 1 << 31;
const IS_TRANSLATED: u32 = 1 << 30;

fn has_expired(meta: Meta, second: u64) -> bool {
    meta.age(second) > FRAGMENT_SECONDS
}

/// In a full table the oldest entry gives way.
struct Oldest(u64);

impl Eviction for Oldest {
    fn worth(&self, meta: Meta) -> u32 {
        u32::MAX - meta.age(self.0)
    }

    fn evicts(&self, _: Meta) -> bool {
        true
    }
}

/// The record of one fragment's datagram.
pub struct FragmentRecord<'a, A> {
    cx: &'a Context<'a>,
    /// The value is the translated source, tagged with the mark, and the translated destination,
    /// tagged with the backend and the flags.
    place: Place<'a, FullKey<A>, (Tagged<A>, Tagged<A>)>,
    fragment: Fragment,
}

impl<'a, A: Address> FragmentRecord<'a, A> {
    pub fn new(
        cx: &'a Context<'a>,
        network: NetworkId,
        datagram: &Datagram<A>,
        fragment: Fragment,
    ) -> Self {
        // IPv6 identifies a datagram without its protocol.
        let protocol = if A::V4 { datagram.protocol } else { 0 };
        let source = Tagged { address: datagram.source, tag: fragment.id };
        let key = (source, Tagged { address: datagram.destination, tag: network.with(protocol) });
        Self { cx, place: cx.records.of().fragments.place(ANY_OWNER, key), fragment }
    }

    pub fn hash(&self) -> u64 {
        self.place.hash()
    }

    /// Records the plan of the first fragment, with a `mark` that all fragments get: their new
    /// id, or their flow's entropy. Returns the mark, which a repeated first fragment doesn't change.
    pub fn start(&self, plan: &Plan<A>, mark: u32) -> u32 {
        let (source, destination, flags) = match plan.translation() {
            Some(to) => (to.source, to.destination, IS_TRANSLATED),
            None => (A::UNSPECIFIED, A::UNSPECIFIED, 0),
        };
        let flags = flags | (u32::from(plan.is_reply()) * IS_REPLY);
        let destination = Tagged { address: destination, tag: plan.backend | flags };
        let repeated = self.place.find().filter(|entry| {
            entry.value.1 == destination && !has_expired(entry.meta, self.cx.second)
        });
        let mark = repeated.map_or(mark, |entry| entry.value.0.tag);
        let meta = self.cx.stamp(plan.frontend, self.fragment.length as u32, State::New);
        self.place.put(
            meta,
            (Tagged { address: source, tag: mark }, destination),
            &Oldest(self.cx.second),
        );
        mark
    }

    /// The plan and mark of a later fragment. Its translation has no ports.
    pub fn find(&self) -> Option<(Plan<'a, A>, u32)> {
        let entry = self.place.find().filter(|entry| !has_expired(entry.meta, self.cx.second))?;
        let frontend = self.cx.tables.index.frontend(entry.meta.owner())?;
        let (source, destination) = entry.value;
        let (backend, flags) = (destination.tag % Meta::BACKENDS, destination.tag);
        if flags & IS_REPLY == 0 {
            self.cx.tables.backends.position(backend)?;
        }
        let to = Tagged { tag: 0, ..source }.flow_to(destination.address, frontend.protocol);
        let plan = match (flags & IS_TRANSLATED != 0, flags & IS_REPLY != 0) {
            (false, false) => Plan::untranslated(frontend, backend),
            (false, true) => Plan { frontend, backend, rewrite: Rewrite::Reply },
            (true, false) => Plan { frontend, backend, rewrite: Rewrite::Nat(to) },
            (true, true) => Plan { frontend, backend, rewrite: Rewrite::NatReply(to) },
        };
        Some((plan, source.tag))
    }

    /// Counts a later fragment as sent, and removes the record if it was the last one missing.
    pub fn pass(&self) {
        let Fragment { offset, length, more, .. } = self.fragment;
        let change = if more { length } else { offset.wrapping_neg() } as u32;
        while let Some(entry) = self.place.find() {
            let counted = match entry.meta.backend().wrapping_add(change) % Meta::BACKENDS {
                0 => entry.remove(),
                count => entry.update(entry.meta.with_backend(count)),
            };
            if counted {
                return;
            }
        }
    }
}

//! An SCTP association's state, which all its paths share.
//!
//! Nothing lists an association's paths or addresses, so its tags' records stand for it. Every path
//! writes its state to them, and the other records follow them: when they are looked up, and at the
//! latest when they are swept.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use super::Context;
use crate::conntrack::{Association, Lifetime, RecordKind, tag_key};
use crate::snapshot::Frontend;
use crate::table::{ANY_OWNER, Meta, State};
use crate::wire::address::Address;

pub enum TagState {
    /// As the record of one of its tags has it. That may have expired.
    Known(Meta),
    /// Other associations have its tags too. This is the state of the furthest.
    Shared(Meta),
    /// It was adopted, or its tags have passed to another.
    Unknown,
    /// No record of its tags is left.
    Forgotten,
}

/// `ports` are as the client has them.
pub fn tag_state(cx: &Context, scope: u32, ports: u32, association: &Association) -> TagState {
    let mut tag_state =
        if association.client_tag == 0 { TagState::Unknown } else { TagState::Forgotten };
    for (tag, is_servers) in [(association.client_tag, false), (association.server_tag, true)] {
        let place = cx.records.tags.place(ANY_OWNER, tag_key(scope, (tag, ports, is_servers)));
        let Some(entry) = (tag != 0).then(|| place.find()).flatten() else { continue };
        let (its, is_contested) = (entry.value.association, entry.value.contested);
        if !is_contested && (its.id, its.client_tag) == (association.id, association.client_tag) {
            return TagState::Known(entry.meta);
        }
        tag_state = if is_contested { TagState::Shared(entry.meta) } else { TagState::Unknown };
    }
    tag_state
}

/// A live record of a path or an address, closed if its association is. `None` if that is long over.
pub fn follow_end(
    cx: &Context,
    frontend: &Frontend,
    meta: Meta,
    tag_state: &TagState,
) -> Option<Meta> {
    let lifetime = frontend.lifetime;
    let meta = match *tag_state {
        TagState::Known(tag) if tag.state().is_closing() => {
            meta.restamped(tag.state(), cx.second.wrapping_sub(tag.age(cx.second).into()))
        }
        TagState::Known(tag) if !lifetime.has_expired(tag, cx.second) => meta,
        TagState::Shared(_) | TagState::Unknown => meta,
        // Any packet of its path would have written the tags again.
        TagState::Known(_) | TagState::Forgotten
            if meta.age(cx.second) > lifetime.timeout(State::Adopted) + Lifetime::STALE =>
        {
            return None;
        }
        TagState::Known(_) | TagState::Forgotten => meta,
    };
    (!lifetime.has_expired(meta, cx.second)).then_some(meta)
}

/// The record of an address that an INIT listed, which lives as long as the association.
pub fn follow(cx: &Context, frontend: &Frontend, meta: Meta, tag_state: &TagState) -> Option<Meta> {
    let meta = match *tag_state {
        TagState::Known(tag) | TagState::Shared(tag) if !tag.state().is_unproven() => {
            let (age, its) = (meta.age(cx.second), tag.age(cx.second));
            let is_stale = age > its.max(frontend.lifetime.timeout(tag.state()) / 4);
            match meta.state() != tag.state() || is_stale {
                true => meta.restamped(tag.state(), cx.second.wrapping_sub(its.into())),
                false => meta,
            }
        }
        // It gets a moment more, since a peer's snapshot has the addresses before the tags.
        TagState::Forgotten
            if meta.state().is_open() && !frontend.lifetime.has_expired(meta, cx.second) =>
        {
            meta.restamped(State::Opening, cx.second)
        }
        _ => meta,
    };
    follow_end(cx, frontend, meta, tag_state)
}

/// Has the records in these buckets follow their associations, before they are swept.
pub fn update(cx: &Context, kind: RecordKind, buckets: Range<usize>) {
    match kind {
        RecordKind::Paths(0) => update_paths::<Ipv4Addr>(cx, buckets),
        RecordKind::Paths(_) => update_paths::<Ipv6Addr>(cx, buckets),
        RecordKind::Addresses => update_addresses(cx, buckets),
        _ => {}
    }
}

/// Closes or removes the paths whose association has ended on another.
fn update_paths<A: Address>(cx: &Context, buckets: Range<usize>) {
    let table = &cx.records.of::<A>().paths;
    for (client, meta, association) in table.entries(buckets) {
        let Ok(Some(frontend)) = cx.live(meta) else { continue };
        let scope = cx.tables.service(frontend.service).scope;
        let next = follow_end(cx, frontend, meta, &tag_state(cx, scope, client.tag, &association));
        let place = table.place(meta.owner(), client);
        if next != Some(meta)
            && let Some(entry) = place.find().filter(|entry| entry.meta == meta)
        {
            cx.send_queue.watch(RecordKind::Paths(A::FAMILY), &place, || match next {
                Some(next) => cx.update(&entry, next),
                None => cx.remove(&entry),
            });
        }
    }
}

/// Gives the listed addresses the state of their association.
fn update_addresses(cx: &Context, buckets: Range<usize>) {
    let table = &cx.records.addresses;
    for (key @ (client, scope), meta, claim) in table.entries(buckets) {
        let Some(frontend) = cx.tables.index.frontend(meta.owner()) else { continue };
        let next = follow(
            cx,
            frontend,
            meta,
            &tag_state(cx, scope as u32, client.tag, &claim.association),
        );
        let place = table.place(ANY_OWNER, key);
        if next != Some(meta)
            && let Some(entry) = place.find().filter(|entry| entry.meta == meta)
        {
            cx.send_queue.watch(RecordKind::Addresses, &place, || match next {
                Some(next) => entry.update(next),
                None => entry.remove(),
            });
        }
    }
}

//! The last stage of a pass: new flows, and those that need more than a look at one bucket.
//!
//! An atomic write waits for all that comes before it. So everything is worked out first, in short
//! loops whose turns overlap, and the last loop has little to do between its writes.

use super::lanes::{LaneHandler, Prefetch};
use super::rewrite::{Rewriter, StagedPacket};
use super::{FEW_MISSES, List, bit};
use crate::Packet;
use crate::wire::address::Address;

/// How many packets ahead a loop loads from memory, and from the outer caches.
pub const FAR: usize = 8;
const NEAR: usize = 2;

/// A packet that a look at one bucket did not forward.
pub struct Miss<'p, P> {
    pub staged: StagedPacket<'p, P>,
    /// That bucket lacked its flow, which may still be in a further one.
    pub seems_new: bool,
}

/// Returns the bits of the packets that it leaves, in a batch that starts at `first`.
#[inline(never)]
pub fn forward<A: Address, L: LaneHandler, P: Packet>(
    rewriter: &mut Rewriter<A>,
    misses: &mut [Miss<P>],
    first: usize,
) -> u128 {
    let mut all = List::new();
    L::prepare(rewriter, misses, &mut all);
    let prepared = |index: usize| all.get(index).and_then(Option::as_ref);
    (0..FAR).filter_map(prepared).for_each(Prefetch::prefetch_overflow);
    let mut left = 0;
    for (index, Miss { staged, .. }) in misses.iter_mut().enumerate() {
        prepared(index + FAR).inspect(|it| it.prefetch_overflow());
        // A batch's buckets are too many for the first-level cache, so all are loaded again.
        if let Some(near) = prepared(index + NEAR) {
            near.prefetch();
            near.prefetch_overflow();
        }
        if prepared(index).and_then(|it| L::commit(rewriter, staged, it)).is_none()
            && L::steer(rewriter, staged).is_none()
        {
            left |= bit(first, staged.packet);
        }
    }
    left
}

/// Gives each packet the backend of its flow, if that seems new and the hash alone decides. A few
/// misses get none: they are as likely to have overflowed, and their further buckets are loading.
#[inline(always)]
pub fn choose_by_hash<A: Address>(
    rewriter: &Rewriter<A>,
    misses: &[Miss<impl Packet>],
    backends: &mut List<Option<u32>>,
) {
    if misses.len() <= FEW_MISSES {
        return backends.extend(misses.iter().map(|_| None));
    }
    let mut hashes = List::new();
    for Miss { staged, seems_new } in misses {
        hashes.push(if *seems_new { rewriter.hash(staged) } else { None });
    }
    // In a loop of their own, the misses in Maglev's tables overlap.
    for hashed in &hashes {
        backends.push(match hashed {
            Some((pool, hash)) => pool.pick(*hash),
            None => None,
        });
    }
}

/// Adds an item in place. Pushing the `Option` would copy it through the stack, which stalls.
#[inline(always)]
pub fn push_in_place<T>(list: &mut List<Option<T>>, make: impl FnOnce() -> Option<T>) {
    let index = list.len();
    list.push(None);
    if let Some(item) = make() {
        list[index] = Some(item);
    }
}

//! The last stage of a pass: new flows, and those that need more than a look at one bucket.
//!
//! An atomic write waits for all that comes before it. So everything is worked out first, in short
//! loops whose turns overlap, and the last loop has little to do between its writes.

use super::lanes::Handler;
use super::send::{Sender, Staged};
use super::{FEW_MISSES, List, bit};
use crate::Packet;
use crate::wire::address::Address;

/// How many packets ahead a loop loads from memory, and from the outer caches.
pub const FAR: usize = 8;
const NEAR: usize = 2;

/// A packet that a look at one bucket did not forward.
pub struct Unsettled<'p, P> {
    pub staged: Staged<'p, P>,
    /// That bucket lacked its flow, which may still be in a further one.
    pub seems_new: bool,
}

/// What is worked out for such a packet before anything is written.
pub trait Outlook {
    /// Starts loading the further buckets.
    fn prefetch_far(&self) {}

    /// Loads all of them again. A batch's are too many for the first-level cache.
    fn prefetch_near(&self) {}
}

impl Outlook for () {}

/// One for each packet, or none at all.
pub type Outlooks<T> = List<Option<T>>;

/// Returns the bits of the packets that it leaves, in a batch that starts at `first`.
#[inline(never)]
pub fn settle<A: Address, H: Handler<A>, P: Packet>(
    sender: &mut Sender<A>,
    unsettled: &mut [Unsettled<P>],
    first: usize,
) -> u128 {
    let mut outlooks = Outlooks::new();
    H::anticipate(sender, unsettled, &mut outlooks);
    let outlook = |index: usize| outlooks.get(index).and_then(Option::as_ref);
    (0..FAR).filter_map(outlook).for_each(Outlook::prefetch_far);
    let mut left = 0;
    for (index, Unsettled { staged, .. }) in unsettled.iter_mut().enumerate() {
        outlook(index + FAR).inspect(|outlook| outlook.prefetch_far());
        outlook(index + NEAR).inspect(|outlook| outlook.prefetch_near());
        if outlook(index).and_then(|outlook| H::conclude(sender, staged, outlook)).is_none()
            && H::settle(sender, staged).is_none()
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
    sender: &Sender<A>,
    unsettled: &[Unsettled<impl Packet>],
    backends: &mut List<Option<u32>>,
) {
    if unsettled.len() <= FEW_MISSES {
        return backends.extend(unsettled.iter().map(|_| None));
    }
    let mut hashes = List::new();
    for Unsettled { staged, seems_new } in unsettled {
        hashes.push(if *seems_new { sender.hash(staged) } else { None });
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

//! The last stage of a pass: new flows, and those that need more than a look at one bucket.

use super::lanes::{Handler, Prefetch};
use super::send::{Sender, Staged};
use super::{List, bit};
use crate::Packet;
use crate::address::Address;
use crate::steer::nat::Outlook;

/// Settling this many packets takes as long as a miss to memory.
pub const LEAD: usize = 12;

/// Returns the bits of the packets that it leaves, in a batch that starts at `first`. It computes
/// for one packet while the buckets of later ones are loading. `probes` are the packets' own, or
/// none if all their buckets are loading already; those of the first [`LEAD`] always are.
#[inline(never)]
pub fn settle<A: Address, H: Handler<A>, P: Packet>(
    sender: &mut Sender<A>,
    unsettled: &mut [Staged<P>],
    probes: &[&H::Probe<'_>],
    first: usize,
) -> u128 {
    let load_ahead =
        |index: usize| probes.get(index + LEAD).inspect(|probe| probe.prefetch_overflow());
    let mut outlooks = List::new();
    if H::ANTICIPATES {
        // In a short loop the misses in Maglev's table overlap.
        let mut backends = List::new();
        backends.extend(unsettled.iter().map(|staged| H::by_hash(sender, staged)));
        for (index, (staged, &by_hash)) in unsettled.iter().zip(&backends).enumerate() {
            load_ahead(index);
            // Pushing the `Option` would copy it through the stack, which stalls.
            outlooks.push(None);
            if let Some(outlook) = H::anticipate(sender, staged, by_hash) {
                outlooks[index] = Some(outlook);
            }
        }
        // Page walks overlap only in a loop that does nothing else.
        let replies = || outlooks.iter().flatten().map(|outlook| outlook.reply.probe());
        replies().for_each(|reply| reply.prefetch());
        replies().take(LEAD).for_each(|reply| reply.prefetch_overflow());
    }
    let mut left = 0;
    for (index, staged) in unsettled.iter_mut().enumerate() {
        if !H::ANTICIPATES {
            load_ahead(index);
        } else {
            if let Some(Some(outlook)) = outlooks.get(index + LEAD) {
                outlook.reply.probe().prefetch_overflow();
            }
            // A batch's buckets are too many for the first-level cache, so they are loaded again.
            if let Some(Some(Outlook { own, reply, .. })) = outlooks.get(index + 2) {
                reply.probe().prefetch();
                own.probe().prefetch();
                own.probe().prefetch_overflow();
            }
        }
        let outlook = outlooks.get(index).and_then(Option::as_ref);
        if outlook.and_then(|outlook| H::open(sender, staged, outlook)).is_none()
            && H::settle(sender, staged).is_none()
        {
            left |= bit(first, staged.packet);
        }
    }
    left
}

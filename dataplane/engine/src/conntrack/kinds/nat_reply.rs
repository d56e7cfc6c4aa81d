//! The way back for the replies to a TCP or UDP flow under NAT. Inserting it allocates the port.
//! Flow sync doesn't send it: a peer makes it as the twin of the flow's record.

use super::*;
use crate::wire::transport::Flow;

pub struct NatReplyRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for NatReplyRecord<A> {
    /// See [`reply_key`].
    type Key = FullKey<A>;
    /// The key of the flow's own record.
    type Value = Tagged<A>;
    const PROPERTIES: Properties = Properties {
        name: "nat_replies",
        needed_by: &[Feature::Tracking(Tracking::Nat)],
        belongs_to: BelongsTo::Flow,
        keying: Keying::Whole,
        expiry: Expiry::ByState,
        is_connection: false,
        is_hot: true,
        is_saved: true,
        syncing: Syncing::Never,
    };

    fn capacity(connections: usize) -> usize {
        nat_capacity(connections)
    }

    fn twin(
        (source, _): Self::Key,
        client: Self::Value,
        context: &EntryContext,
    ) -> Option<RawEntry> {
        Some(RawEntry::new(RecordKind::Nat(A::FAMILY), context.owner, to_cells((client, source))))
    }
}

/// The key under which the replies to a translated flow find their way back.
#[inline(always)]
pub fn reply_key<A: Address>(network: NetworkId, translated: &Flow<A>) -> FullKey<A> {
    let tag = network.with(translated.protocol as u8);
    (Tagged::source_of(translated), Tagged { address: translated.destination, tag })
}

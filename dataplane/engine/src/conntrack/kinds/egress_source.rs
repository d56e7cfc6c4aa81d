//! The way out for an egress flow whose address or port is translated. Flow sync doesn't send it: a
//! peer makes it as the twin of the flow's record.

use super::*;
use crate::wire::transport::Flow;

/// In a key's tag: the rest of it names a backend, and not a network.
const OF_BACKEND: u32 = 1 << 31;

pub struct EgressSourceRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for EgressSourceRecord<A> {
    /// See [`egress_source_key`].
    type Key = FullKey<A>;
    /// The peer's address, and the ports of its packets.
    type Value = Tagged<A>;
    const PROPERTIES: Properties = Properties {
        name: "egress_sources",
        needed_by: &[Feature::Tracking(Tracking::Egress)],
        belongs_to: BelongsTo::Flow,
        keying: Keying::Whole,
        expiry: Expiry::ByState,
        is_connection: false,
        is_hot: false,
        is_saved: true,
        syncing: Syncing::Never,
    };

    fn twin((to, own): Self::Key, peer: Self::Value, context: &EntryContext) -> Option<RawEntry> {
        let frontend = context.egress_frontend()?;
        let key = reply_key(frontend.network, &peer.flow_to(frontend.vip(), frontend.protocol));
        let cells = to_cells((key, Tagged { tag: to.tag, ..own }));
        Some(RawEntry::new(RecordKind::Egress(A::FAMILY), context.owner, cells))
    }
}

/// The key of a flow as a backend sends it. An address of its own tells the backend from all others
/// on its network, and a VIP doesn't.
pub fn egress_source_key<A: Address>(
    frontend: &Frontend,
    backend: u32,
    sent: &Flow<A>,
) -> FullKey<A> {
    let (peer, mut source) = reply_key(frontend.backend_network, &sent.reversed());
    if sent.source == frontend.vip() {
        source.tag = OF_BACKEND | backend << 8 | sent.protocol as u32;
    }
    (peer, source)
}

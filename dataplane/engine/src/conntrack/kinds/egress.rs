//! A TCP or UDP flow that a backend has opened. Inserting it allocates the VIP's port, among all
//! services that share the VIP.

use super::*;

pub struct EgressRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for EgressRecord<A> {
    /// The [`reply_key`] of the peer's packets.
    type Key = FullKey<A>;
    /// The destination and the ports that those packets get.
    type Value = Tagged<A>;
    const PROPERTIES: Properties = Properties {
        name: "egress",
        needed_by: &[Feature::Tracking(Tracking::Egress)],
        belongs_to: BelongsTo::Flow,
        keying: Keying::Whole,
        expiry: Expiry::ByState,
        is_connection: true,
        is_hot: false,
        is_saved: true,
        syncing: Syncing::Reported,
    };

    fn to_body((peer, _): Self::Key, backend: Self::Value) -> Option<Body> {
        Some(Body::Egress { peer: FlowSource::of(peer), backend: FlowSource::of(backend) })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Egress { peer, backend } = body else { return None };
        let (frontend, peer) = (context.egress_frontend()?, peer.tagged().narrow()?);
        let answer = peer.flow_to(A::from_ip(frontend.vip)?, frontend.protocol);
        Some((reply_key(frontend.network, &answer), backend.tagged().narrow()?))
    }

    fn twin((peer, vip): Self::Key, to: Self::Value, context: &EntryContext) -> Option<RawEntry> {
        let frontend = context.egress_frontend()?;
        let is_translated = (to.address, to.tag) != (vip.address, peer.tag);
        let delivered = Tagged { tag: to.tag, ..peer }.flow_to(to.address, frontend.protocol);
        let key = egress_source_key(frontend, context.backend, &delivered.reversed());
        let kind = RecordKind::EgressSources(A::FAMILY);
        is_translated.then(|| RawEntry::new(kind, context.owner, to_cells((key, peer))))
    }

    fn shown((peer, _): Self::Key, _: Self::Value) -> Option<Shown> {
        Some(Shown { client: peer.into(), nat_source: None })
    }
}

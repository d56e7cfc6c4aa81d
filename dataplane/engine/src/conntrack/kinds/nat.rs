//! A TCP or UDP flow under NAT.

use super::*;

pub struct NatRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for NatRecord<A> {
    /// The client's address and both ports.
    type Key = Tagged<A>;
    /// The source and ports that the backend sees.
    type Value = Tagged<A>;
    const PROPERTIES: Properties = Properties {
        name: "nat",
        needed_by: &[Feature::Tracking(Tracking::Nat)],
        belongs_to: BelongsTo::Flow,
        keying: Keying::WithOwner,
        expiry: Expiry::ByState,
        is_connection: true,
        is_hot: true,
        is_saved: true,
        syncing: Syncing::Searched,
    };

    fn capacity(connections: usize) -> usize {
        nat_capacity(connections)
    }

    fn to_body(client: Self::Key, source: Self::Value) -> Option<Body> {
        Some(Body::Nat { client: FlowSource::of(client), source: FlowSource::of(source) })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Nat { client, source } = body else { return None };
        context.tcp_or_udp_frontend().and(context.target)?;
        Some((client.tagged().narrow()?, source.tagged().narrow()?))
    }

    fn twin(client: Self::Key, source: Self::Value, context: &EntryContext) -> Option<RawEntry> {
        let (frontend, target) = (context.frontend?, A::from_ip(context.target?)?);
        let key = reply_key(frontend.backend_network, &source.flow_to(target, frontend.protocol));
        Some(RawEntry::new(
            RecordKind::NatReplies(A::FAMILY),
            context.owner,
            to_cells((key, client)),
        ))
    }

    fn shown(client: Self::Key, source: Self::Value) -> Option<Shown> {
        Some(Shown { client: client.into(), nat_source: Some(source.into()) })
    }
}

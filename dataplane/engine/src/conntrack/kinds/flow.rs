//! A TCP or UDP flow that isn't translated.

use super::*;

pub struct FlowRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for FlowRecord<A> {
    /// The client's address and both ports.
    type Key = Tagged<A>;
    type Value = ();
    const PROPERTIES: Properties = Properties {
        name: "flows",
        needed_by: &[Feature::Tracking(Tracking::Plain)],
        belongs_to: BelongsTo::Flow,
        keying: Keying::WithOwner,
        expiry: Expiry::ByState,
        is_connection: true,
        is_hot: true,
        is_saved: true,
        syncing: Syncing::Searched,
    };

    fn to_body(client: Self::Key, (): ()) -> Option<Body> {
        Some(Body::Flow { client: FlowSource::of(client) })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let (Body::Flow { client }, None) = (body, context.target) else { return None };
        context.tcp_or_udp_frontend()?;
        Some((client.tagged().narrow()?, ()))
    }

    fn shown(client: Self::Key, (): ()) -> Option<Shown> {
        Some(Shown { client: client.into(), nat_source: None })
    }
}

//! The backend that a client's address last got, for services with `affinity`.

use super::*;

pub struct AffinityRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for AffinityRecord<A> {
    /// The client's address, with a tag of 0.
    type Key = Tagged<A>;
    type Value = ();
    const PROPERTIES: Properties = Properties {
        name: "affinity",
        needed_by: &[Feature::Affinity],
        belongs_to: BelongsTo::Service,
        keying: Keying::WithOwner,
        expiry: Expiry::Affinity,
        is_connection: false,
        is_hot: false,
        is_saved: true,
        syncing: Syncing::Searched,
    };

    fn to_body(client: Self::Key, (): ()) -> Option<Body> {
        Some(Body::Affinity { client: client.address.into() })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let (Body::Affinity { client }, None) = (body, context.frontend) else { return None };
        Some((Tagged { address: A::from_ip(client)?, tag: 0 }, ()))
    }
}

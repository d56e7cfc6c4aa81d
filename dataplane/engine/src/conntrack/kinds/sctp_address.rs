//! Finds an SCTP association by its ports and an address that its INIT listed.

use super::*;

pub struct AddressRecord;

impl RecordType for AddressRecord {
    /// The address with both ports, and the scope.
    type Key = (AnyTagged, u64);
    type Value = AssociationClaim;
    const PROPERTIES: Properties = Properties {
        name: "sctp_addresses",
        needed_by: SCTP,
        belongs_to: BelongsTo::AssociationGroup,
        keying: Keying::Whole,
        expiry: Expiry::ByState,
        is_connection: false,
        is_hot: false,
        is_saved: true,
        syncing: Syncing::Reported,
    };

    fn capacity(connections: usize) -> usize {
        2 * connections
    }

    fn to_body((client, _): Self::Key, claim: AssociationClaim) -> Option<Body> {
        let AssociationClaim { association: tags, contested } = claim;
        Some(Body::Address { client: FlowSource::of(client), tags, contested })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Address { client, tags, contested } = body else { return None };
        context.sctp_frontend()?;
        let key = (client.tagged(), context.scope.into());
        Some((key, AssociationClaim { association: tags, contested }))
    }

    fn association(_: Self::Key, claim: AssociationClaim) -> Option<u64> {
        Some(claim.association.id)
    }
}

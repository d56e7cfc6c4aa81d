//! The way back from a leg of an SCTP association under NAT.

use super::*;

pub struct LegReplyRecord;

impl RecordType for LegReplyRecord {
    /// The leg's source and ports, and the backend's address with the network and protocol.
    type Key = (AnyTagged, AnyTagged);
    /// The client's last active path, and the association's id.
    type Value = (AnyTagged, u64);
    const PROPERTIES: Properties = Properties {
        name: "sctp_nat_replies",
        needed_by: &[Feature::Tracking(Tracking::SctpNat)],
        belongs_to: BelongsTo::Association,
        keying: Keying::Whole,
        expiry: Expiry::ByState,
        is_connection: false,
        is_hot: false,
        is_saved: true,
        syncing: Syncing::Reported,
    };

    fn capacity(connections: usize) -> usize {
        nat_capacity(connections)
    }

    fn to_body((source, _): Self::Key, (client, association): Self::Value) -> Option<Body> {
        let (source, client) = (FlowSource::of(source), FlowSource::of(client));
        Some(Body::LegReply { source, client, association })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::LegReply { source, client, association } = body else { return None };
        let frontend = context.sctp_frontend()?;
        let tag = frontend.backend_network.with(frontend.protocol as u8);
        let key = (source.tagged(), AnyTagged { address: context.target?, tag });
        Some((key, (client.tagged(), association)))
    }

    fn association(_: Self::Key, (_, id): Self::Value) -> Option<u64> {
        Some(id)
    }
}

//! What the backend sees of an SCTP association under NAT, on one network and family. The table is
//! large and associations are mostly few, so it is not backed with memory at once.

use super::*;

pub struct LegRecord;

impl RecordType for LegRecord {
    /// See [`leg_key`].
    type Key = (u64, u64);
    /// The source and ports that the backend sees.
    type Value = AnyTagged;
    const PROPERTIES: Properties = Properties {
        name: "sctp_nat",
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

    fn to_body((association, rest): Self::Key, source: AnyTagged) -> Option<Body> {
        Some(Body::Leg {
            association,
            ports: split_ports(rest as u32),
            source: FlowSource::of(source),
        })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Leg { association, ports, source } = body else { return None };
        let (network, family) = (context.sctp_frontend()?.backend_network, family(context.target?));
        Some((leg_key(association, network, family, join_ports(ports)), source.tagged()))
    }

    fn association((id, _): Self::Key, _: AnyTagged) -> Option<u64> {
        Some(id)
    }
}

/// `ports` are as the client has them.
pub fn leg_key(association: u64, network: NetworkId, family: usize, ports: u32) -> (u64, u64) {
    (association, u64::from(network.with(family as u8)) << 32 | u64::from(ports))
}

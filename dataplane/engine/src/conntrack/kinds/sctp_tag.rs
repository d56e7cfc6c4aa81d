//! Finds an SCTP association by its ports and a verification tag. It has the association's state.

use super::*;

pub struct TagRecord;

impl RecordType for TagRecord {
    /// See [`tag_key`].
    type Key = (u64, u64);
    type Value = AssociationClaim;
    const PROPERTIES: Properties = Properties {
        name: "sctp_tags",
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

    fn to_body((first, second): Self::Key, claim: AssociationClaim) -> Option<Body> {
        let (tag, ports, is_servers) =
            ((first >> 32) as u32, split_ports(first as u32), second & 1 == 1);
        let AssociationClaim { association: tags, contested } = claim;
        Some(Body::Tag { ports, tag, is_servers, tags, contested })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Tag { ports, tag, is_servers, tags, contested } = body else { return None };
        context.sctp_frontend()?;
        let key = tag_key(context.scope, (tag, join_ports(ports), is_servers));
        Some((key, AssociationClaim { association: tags, contested }))
    }

    fn association(_: Self::Key, claim: AssociationClaim) -> Option<u64> {
        Some(claim.association.id)
    }
}

/// The key of a tag in a scope: the tag, the ports, and whether it is the server's.
pub fn tag_key(scope: u32, (tag, ports, is_servers): (u32, u32, bool)) -> (u64, u64) {
    (u64::from(tag) << 32 | u64::from(ports), u64::from(scope) << 1 | u64::from(is_servers))
}

/// An association's hold on a tag or an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssociationClaim {
    pub association: Association,
    /// Another association has it too.
    pub contested: bool,
}

impl Words for AssociationClaim {
    const LEN: usize = 3;

    fn word(&self, index: usize) -> u64 {
        (self.association, u64::from(self.contested)).word(index)
    }

    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let (association, contested): (_, u64) = Words::from_words(word);
        Self { association, contested: contested != 0 }
    }
}

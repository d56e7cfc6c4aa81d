//! One path of an SCTP association.

use super::*;

pub struct PathRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for PathRecord<A> {
    /// The client's address and both ports.
    type Key = Tagged<A>;
    type Value = Association;
    const PROPERTIES: Properties = Properties {
        name: "sctp_paths",
        needed_by: SCTP,
        belongs_to: BelongsTo::Association,
        keying: Keying::WithOwner,
        expiry: Expiry::ByState,
        is_connection: true,
        is_hot: true,
        is_saved: true,
        syncing: Syncing::Reported,
    };

    fn to_body(client: Self::Key, tags: Association) -> Option<Body> {
        Some(Body::Path { client: FlowSource::of(client), tags })
    }

    fn from_body(body: Body, context: &EntryContext) -> Option<(Self::Key, Self::Value)> {
        let Body::Path { client, tags } = body else { return None };
        context.sctp_frontend()?;
        Some((client.tagged().narrow()?, tags))
    }

    fn shown(client: Self::Key, _: Association) -> Option<Shown> {
        Some(Shown { client: client.into(), nat_source: None })
    }

    fn association(_: Self::Key, association: Association) -> Option<u64> {
        Some(association.id)
    }
}

/// What is known of an SCTP association. A tag of 0 has not been seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Association {
    /// The tag in packets to the client.
    pub client_tag: u32,
    /// The tag in packets to the server.
    pub server_tag: u32,
    /// A keyed hash of where it was opened from. A restart from there has the same.
    pub id: u64,
}

impl Association {
    /// The bits that are set in the id of an association that a backend has opened. No record has
    /// another place for that.
    pub const EGRESS: u64 = !0 << 40;

    #[inline(always)]
    pub fn is_egress(id: u64) -> bool {
        id >= Self::EGRESS
    }
}

impl Words for Association {
    const LEN: usize = 2;

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        [u64::from(self.client_tag) << 32 | u64::from(self.server_tag), self.id][index]
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        let tags = word(0);
        Self { client_tag: (tags >> 32) as u32, server_tag: tags as u32, id: word(1) }
    }
}

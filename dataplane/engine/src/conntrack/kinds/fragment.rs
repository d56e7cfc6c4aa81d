//! Where the first fragment of a datagram went. It is over before a peer or a restart could use it.

use super::*;

pub const FRAGMENT_SECONDS: u32 = 5;
/// Datagrams whose fragments can be under way at once, in each family.
const DATAGRAMS: usize = 1 << 16;

pub struct FirstFragmentRecord<A>(PhantomData<A>);

impl<A: Address> RecordType for FirstFragmentRecord<A> {
    /// The source with the datagram's id, and the destination with the network and protocol.
    type Key = FullKey<A>;
    /// The translated addresses, whose tags `steer::fragment` describes.
    type Value = (Tagged<A>, Tagged<A>);
    const PROPERTIES: Properties = Properties {
        name: "fragments",
        needed_by: &[Feature::Forwarding],
        belongs_to: BelongsTo::Flow,
        keying: Keying::Whole,
        expiry: Expiry::Fixed(FRAGMENT_SECONDS),
        is_connection: false,
        is_hot: false,
        is_saved: false,
        syncing: Syncing::Never,
    };

    fn capacity(_: usize) -> usize {
        DATAGRAMS
    }
}

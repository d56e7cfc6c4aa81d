//! The word that guards a slot and says whose entry is in it.
//!
//! ```text
//! 63      44 43     41 40   38 37    20 19      0
//! |  seen   | version | state | owner  | backend |
//! ```
//!
//! An owner of 0 means that there is no entry. The state bits then tell an empty slot from one
//! that a writer has claimed, and the backend bits hold a fingerprint of the writer's key.

const OWNER_SHIFT: u32 = 20;
const STATE_SHIFT: u32 = 38;
const VERSION_SHIFT: u32 = 41;
const SEEN_SHIFT: u32 = 44;

const BACKEND: u64 = (1 << OWNER_SHIFT) - 1;
const OWNER: u64 = (1 << STATE_SHIFT) - (1 << OWNER_SHIFT);
const STATE: u64 = 7 << STATE_SHIFT;
const VERSION: u64 = 7 << VERSION_SHIFT;
/// All that tells `Confirmed` from `Adopted`. In format 1 it was the lowest bit of the version.
const THIRD_STATE_BIT: u64 = 4 << STATE_SHIFT;

const CLAIMED: u64 = 1 << STATE_SHIFT;
const OVERRULED: u64 = 2 << STATE_SHIFT;

/// How far along a flow is. `conntrack` has the rules. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Both ends have finished, or what ended was never known to be open.
    Closed,
    /// Nothing shows yet that it has two ends.
    New,
    /// Its handshake lacks only the client's last step.
    Opening,
    /// Past its handshake. For UDP, answered or repeated.
    Confirmed,
    /// By a RST or ABORT, which may have been a stray one.
    Reset,
    /// Half-closed by the client.
    ClientFinished,
    /// Half-closed by the backend.
    ServerFinished,
    /// It goes on, though no handshake or answer was seen.
    Adopted,
}

impl State {
    /// In the order of their numbers.
    pub const ALL: [Self; 8] = {
        use State::*;
        [Closed, New, Opening, Confirmed, Reset, ClientFinished, ServerFinished, Adopted]
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meta(pub(crate) u64);

/// Some bits of a meta word, and what they must be.
#[derive(Clone, Copy)]
pub struct MetaTest {
    pub mask: u64,
    pub wanted: u64,
}

impl MetaTest {
    pub const EMPTY: Self = Self { mask: OWNER | STATE, wanted: 0 };
}

impl Meta {
    pub const OWNERS: u32 = 1 << (STATE_SHIFT - OWNER_SHIFT);
    pub const BACKENDS: u32 = 1 << OWNER_SHIFT;

    pub(crate) const OWNER_SHIFT: u32 = OWNER_SHIFT;
    pub(crate) const SEEN_BITS: u32 = 64 - SEEN_SHIFT;
    /// The bits that [`Self::is_like`] looks at. To it, `Adopted` is like `Confirmed`.
    pub(crate) const COMPARED: u64 = !(BACKEND | VERSION | THIRD_STATE_BIT);

    /// An entry's state and time, as bits.
    #[inline(always)]
    pub(crate) fn ownerless(state: State, second: u64) -> u64 {
        second << SEEN_SHIFT | (state as u64) << STATE_SHIFT
    }

    /// An entry seen in `second`. The owner must not be 0.
    #[inline(always)]
    pub fn new(owner: u32, backend: u32, state: State, second: u64) -> Self {
        debug_assert!((1..Self::OWNERS).contains(&owner) && backend < Self::BACKENDS);
        let ids = u64::from(owner) << OWNER_SHIFT | u64::from(backend);
        Self(Self::ownerless(state, second) | ids)
    }

    #[inline(always)]
    pub fn owner(self) -> u32 {
        ((self.0 & OWNER) >> OWNER_SHIFT) as u32
    }

    #[inline(always)]
    pub fn backend(self) -> u32 {
        (self.0 & BACKEND) as u32
    }

    pub fn with_owner(self, owner: u32) -> Self {
        Self(self.0 & !OWNER | u64::from(owner) << OWNER_SHIFT)
    }

    pub fn with_backend(self, backend: u32) -> Self {
        Self(self.0 & !BACKEND | u64::from(backend))
    }

    #[inline(always)]
    pub fn state(self) -> State {
        match (self.0 & STATE) >> STATE_SHIFT {
            0 => State::Closed,
            1 => State::New,
            2 => State::Opening,
            3 => State::Confirmed,
            4 => State::Reset,
            5 => State::ClientFinished,
            6 => State::ServerFinished,
            _ => State::Adopted,
        }
    }

    #[inline(always)]
    pub(crate) fn with_state(self, state: State) -> Self {
        Self(self.0 & !STATE | (state as u64) << STATE_SHIFT)
    }

    /// What an entry of a state directory of format 1 means. Doing it twice changes nothing, so a
    /// migration may be cut short.
    pub(crate) fn of_format_1(self) -> Self {
        self.with_state(match self.0 >> STATE_SHIFT & 3 {
            // One FIN was enough for this, so the connection may be alive.
            0 => State::Reset,
            1 => State::New,
            _ => State::Confirmed,
        })
    }

    /// Seconds since the entry was seen. The stamp wraps after 12 days, long after any timeout.
    #[inline(always)]
    pub fn age(self, second: u64) -> u32 {
        // Another thread's clock may be a little ahead.
        const AHEAD: u64 = (1 << (64 - SEEN_SHIFT)) - 4096;
        let age = (second.wrapping_sub(self.0 >> SEEN_SHIFT) << SEEN_SHIFT) >> SEEN_SHIFT;
        if age < AHEAD { age as u32 } else { 0 }
    }

    /// Whether this has the owner and state of `wanted`, and was seen less than `seconds` before
    /// it. One comparison does for all three: any other difference rotates into the high bits.
    #[inline(always)]
    pub fn is_like(self, wanted: Self, seconds: u8) -> bool {
        let difference = wanted.0.wrapping_sub(self.0 & Self::COMPARED);
        difference.rotate_left(Self::SEEN_BITS) < seconds.into()
    }

    /// Whether both are the same in all but their slots' versions.
    #[inline(always)]
    pub fn says(self, other: Self) -> bool {
        (self.0 ^ other.0) & !VERSION == 0
    }

    #[inline(always)]
    pub(crate) fn is_entry(self) -> bool {
        self.0 & OWNER != 0
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 & MetaTest::EMPTY.mask == MetaTest::EMPTY.wanted
    }

    #[inline(always)]
    pub(super) fn emptied(self) -> Self {
        Self(self.0 & VERSION)
    }

    /// The slot's next version, claimed for the key that has this hash.
    #[inline(always)]
    pub(super) fn claimed(self, hash: u64) -> Self {
        Self(self.0.wrapping_add(1 << VERSION_SHIFT) & VERSION | CLAIMED | hash >> 32 & BACKEND)
    }

    /// Passed by this claim, and by others for what may be the same key.
    #[inline(always)]
    pub(super) fn rivals(self) -> MetaTest {
        MetaTest { mask: !VERSION, wanted: self.0 & !VERSION }
    }

    pub(super) fn overruled(self) -> Self {
        Self(self.0 & VERSION | OVERRULED)
    }

    #[inline(always)]
    pub(crate) fn with_version_of(self, slot: Self) -> Self {
        Self(self.0 & !VERSION | slot.0 & VERSION)
    }
}

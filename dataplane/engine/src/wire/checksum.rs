//! The Internet checksum (RFC 1071) and its incremental update (RFC 1624).

use super::address::Address;
use super::{array, put};

/// A one's complement sum, or the change in one. Its words are little-endian, which the
/// arithmetic doesn't mind.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    /// The pseudo-header of TCP, UDP and ICMPv6.
    #[inline(always)]
    pub fn pseudo_header<A: Address>(
        source: A,
        destination: A,
        protocol: u8,
        length: usize,
    ) -> Self {
        let addresses = Self::default().plus(source.bytes()).plus(destination.bytes());
        addresses.plus([0, protocol]).plus((length as u32).to_be_bytes())
    }

    /// Adds bytes that start at an even offset.
    #[inline(always)]
    pub fn plus(self, bytes: impl AsRef<[u8]>) -> Self {
        let (words, rest) = bytes.as_ref().as_chunks();
        let last = match *rest {
            [a] => [a, 0, 0, 0],
            [a, b] => [a, b, 0, 0],
            [a, b, c] => [a, b, c, 0],
            _ => [0; 4],
        };
        let add = |sum, word: &[u8; 4]| sum + u64::from(u32::from_le_bytes(*word));
        Self(words.iter().fold(add(self.0, &last), add))
    }

    #[inline(always)]
    pub fn plus_sum(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// Adds consecutive pieces of any lengths.
    pub fn plus_pieces<'a>(self, pieces: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut odd = false;
        pieces.fold(self, |sum, piece| {
            let part = Self::default().plus(piece).fold();
            let part = if odd { part.swap_bytes() } else { part };
            odd ^= piece.len() % 2 == 1;
            Self(sum.0 + u64::from(part))
        })
    }

    /// Adds the change from `old` to `new`, which are multiples of four bytes long.
    #[inline(always)]
    pub fn replace(self, old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> Self {
        let remove = |sum, word: &[u8; 4]| sum + u64::from(!u32::from_le_bytes(*word));
        Self(old.as_ref().as_chunks().0.iter().fold(self.0, remove)).plus(new)
    }

    /// Adds the change from one pair of addresses to another.
    #[inline(always)]
    pub fn replace_addresses<A: Address>(self, old: [A; 2], new: [A; 2]) -> Self {
        if A::V4 {
            return self
                .replace(old[0].bytes(), new[0].bytes())
                .replace(old[1].bytes(), new[1].bytes());
        }
        // Whole words take half the additions, and each carry goes round into the next.
        let add = |sum: u64, word: u64| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u64::from(carry)
        };
        let total = |[first, second]: [A; 2]| {
            let ([a, b], [c, d]) = (first.to_words(), second.to_words());
            add(add(a, b), add(c, d))
        };
        self.plus(add(!total(old), total(new)).to_le_bytes())
    }

    /// Adds the change from what summed to `old` to what sums to `new`.
    pub fn replace_sum(self, old: Self, new: Self) -> Self {
        Self(self.0 + u64::from(!old.fold()) + new.0)
    }

    #[inline(always)]
    fn fold(self) -> u16 {
        let half = (self.0.wrapping_add(self.0.rotate_left(32)) >> 32) as u32;
        (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
    }

    /// The checksum field for these bytes.
    #[inline(always)]
    pub fn finish(self) -> [u8; 2] {
        (!self.fold()).to_le_bytes()
    }

    /// Whether the bytes, which include their checksum field, are intact.
    pub fn is_valid(self) -> bool {
        self.finish() == [0, 0]
    }

    /// The checksum field after this change. A bad checksum stays bad.
    #[inline(always)]
    pub fn applied_to(self, field: [u8; 2]) -> [u8; 2] {
        self.plus(field.map(|byte| !byte)).finish()
    }

    /// Applies this change to the checksum field at `at`.
    #[inline(always)]
    pub fn patch(self, bytes: &mut [u8], at: usize) {
        put(bytes, at, self.applied_to(array(bytes, at)));
    }
}

/// UDP writes a checksum of 0 as all ones, since 0 means that there is none.
#[inline(always)]
pub fn for_udp(field: [u8; 2]) -> [u8; 2] {
    if field == [0, 0] { [0xff, 0xff] } else { field }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RFC_1071_EXAMPLE: [u8; 8] = [0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7];

    #[test]
    fn sums_however_the_bytes_are_cut() {
        for cut in 0..=8 {
            let (front, back) = RFC_1071_EXAMPLE.split_at(cut);
            let sum = Sum::default().plus_pieces([front, back].into_iter());
            assert_eq!(sum.finish(), (!0xddf2_u16).to_be_bytes());
        }
    }

    #[test]
    fn an_update_can_reach_zero() {
        // The example in section 4 of RFC 1624.
        let change = Sum::default().replace([0x55, 0x55, 0, 0], [0x32, 0x85, 0, 0]);
        assert_eq!(change.applied_to([0xdd, 0x2f]), [0, 0]);
    }
}

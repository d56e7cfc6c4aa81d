//! Weighted rendezvous hashing, which needs no table and so suits a few members.
//!
//! Each member draws a waiting time from the flow's hash and its own name, exponentially
//! distributed with its weight as the rate, and the first wins. As with Maglev, replicas of
//! different releases must agree, so the arithmetic is fixed for good.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The most members for which drawing is about as quick as a table's cache miss or two.
pub const MOST_MEMBERS: usize = 32;

#[derive(Clone, Copy)]
pub struct Lot {
    name: u64,
    weight: f64,
}

impl Lot {
    pub fn new(seed: u64, name: &str, weight: f64) -> Self {
        Self { name: xxh3_64_with_seed(name.as_bytes(), seed), weight }
    }

    fn wait(&self, hash: u64) -> f64 {
        let draw = xxh3_64_with_seed(&hash.to_le_bytes(), self.name);
        minus_ln(draw) / self.weight
    }
}

/// The position of the member that gets this hash, whatever the members' order.
pub fn winner(lots: &[Lot], hash: u64) -> Option<usize> {
    if lots.len() == 1 {
        return Some(0);
    }
    // Numbers that aren't negative are in the order of their bits.
    let ranks = lots.iter().map(|lot| (lot.wait(hash).to_bits(), lot.name));
    ranks.zip(0..).min().map(|(_, position)| position)
}

/// -ln(draw / 2^64), to five places. The C library's logarithm may round differently from one
/// machine to the next; these four operations can't.
fn minus_ln(draw: u64) -> f64 {
    let halvings = (draw | 1).leading_zeros();
    let fraction = ((draw | 1) << halvings >> 11) as f64 / (1_u64 << 53) as f64;
    // -ln(x) = 2 artanh(z), whose series converges fast for x between a half and one.
    let z = (1.0 - fraction) / (1.0 + fraction);
    let series = 1.0 + z * z * (1.0 / 3.0 + z * z * (1.0 / 5.0 + z * z / 7.0));
    f64::from(halvings) * std::f64::consts::LN_2 + 2.0 * z * series
}

#[cfg(test)]
mod tests {
    use super::*;

    fn winners<'a>(members: &[(&'a str, f64)], flows: u64) -> Vec<&'a str> {
        let lots: Vec<_> =
            members.iter().map(|&(name, weight)| Lot::new(0, name, weight)).collect();
        (0..flows).map(|hash| members[winner(&lots, hash).unwrap()].0).collect()
    }

    #[test]
    fn shares_follow_weights_and_losing_one_moves_no_other() {
        let members = [("a", 1.0), ("b", 3.0), ("c", 6.0)];
        let before = winners(&members, 50_000);
        for (name, weight) in members {
            let share = before.iter().filter(|&&each| each == name).count() as f64 / 50_000.0;
            assert!((share - weight / 10.0).abs() < 0.01, "{name} has {share}");
        }
        let after = winners(&[members[2], members[0]], 50_000);
        assert!(before.iter().zip(&after).all(|(old, new)| old == new || *old == "b"));
    }

    #[test]
    fn the_mapping_is_pinned() {
        assert_eq!(
            winners(&[("a", 1.0), ("b", 2.0), ("c", 1.0)], 32).concat(),
            "bcbbcbcccaaababbbbbcaabbbbccbbcc"
        );
    }
}

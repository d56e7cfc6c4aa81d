//! Fills a table: the members take turns, and each takes the first free slot on its walk.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// A member's way through the slots, in its order of preference.
#[derive(Clone, Copy)]
pub struct Walk {
    pub next: u32,
    pub skip: u32,
    pub weight: u16,
}

impl Walk {
    /// Goes on to the first slot whose bit is clear, and sets it.
    fn take_by_stepping(&mut self, size: u32, taken: &mut [u64]) -> u32 {
        let mut slot = self.next;
        while taken[slot as usize / 64] >> (slot % 64) & 1 == 1 {
            let beyond = slot + self.skip;
            slot = beyond.min(beyond.wrapping_sub(size));
        }
        taken[slot as usize / 64] |= 1 << (slot % 64);
        self.next = slot;
        slot
    }

    /// Removes from `free` the slot that stepping would reach first. The steps to a slot are its
    /// distance divided by `skip`, modulo the prime `size`.
    fn take_by_dividing(&self, size: u32, free: &mut Vec<u32>) -> u32 {
        let inverse = inverse(self.skip.into(), size.into());
        let steps = |slot: u32| u64::from(slot + size - self.next) * inverse % u64::from(size);
        let nearest = (0..free.len()).min_by_key(|&index| steps(free[index]));
        free.swap_remove(nearest.expect("each turn has a slot"))
    }
}

/// By Fermat's little theorem, it is `number` to the power of `prime - 2`.
fn inverse(number: u64, prime: u64) -> u64 {
    let exponent = prime - 2;
    (0..=exponent.ilog2()).rev().fold(1, |power, bit| {
        power * power % prime * if exponent >> bit & 1 == 1 { number } else { 1 } % prime
    })
}

/// A member's next turn, which falls at the time `(taken + 1/2) / weight`.
#[derive(PartialEq, Eq)]
struct Turn {
    taken: u64,
    weight: u64,
    member: u16,
}

impl Ord for Turn {
    /// The earlier turn is the greater, as the heap wants it.
    fn cmp(&self, other: &Self) -> Ordering {
        let time = |a: &Self, b: &Self| ((2 * a.taken + 1) * b.weight, a.member);
        time(other, self).cmp(&time(self, other))
    }
}

impl PartialOrd for Turn {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The members in the order of their turns, until that repeats or there are `most`.
fn rotation(walks: &[Walk], most: usize) -> Vec<u16> {
    let unit = walks.iter().map(|walk| walk.weight).fold(0, common_divisor);
    let period: usize = walks.iter().map(|walk| usize::from(walk.weight / unit)).sum();
    let first_turn =
        |(walk, member): (&Walk, _)| Turn { taken: 0, weight: walk.weight.into(), member };
    let mut turns: BinaryHeap<_> = walks.iter().zip(0..=u16::MAX).map(first_turn).collect();
    let next_turn = || {
        let mut turn = turns.peek_mut().expect("a table has members");
        turn.taken += 1;
        turn.member
    };
    std::iter::repeat_with(next_turn).take(period.min(most)).collect()
}

fn common_divisor(a: u16, b: u16) -> u16 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// The member of each of `size` slots, which is an odd prime.
pub fn fill(size: u32, mut walks: Vec<Walk>) -> Vec<u16> {
    const FREE: u16 = u16::MAX;
    let mut slots = vec![FREE; size as usize];
    let rotation = rotation(&walks, slots.len());
    let mut turns = rotation.iter().copied().cycle();
    // Half of all steps would be those to the last few slots, which are quicker to try one by one.
    let last_few = size.isqrt() as usize / 2;

    // Unlike the slots, their bits stay in the first-level cache.
    let mut taken = vec![0; slots.len().div_ceil(64)];
    for member in turns.by_ref().take(slots.len() - last_few) {
        slots[walks[usize::from(member)].take_by_stepping(size, &mut taken) as usize] = member;
    }
    let mut free: Vec<_> = (0..size).filter(|&slot| slots[slot as usize] == FREE).collect();
    for member in turns.take(last_few) {
        slots[walks[usize::from(member)].take_by_dividing(size, &mut free) as usize] = member;
    }
    slots
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_as_in_the_paper() {
        let walk = |(next, skip)| Walk { next, skip, weight: 1 };
        assert_eq!(fill(7, [(3, 4), (0, 2), (3, 1)].map(walk).into()), [1, 0, 1, 0, 2, 2, 0]);
        assert_eq!(fill(7, [(3, 4), (3, 1)].map(walk).into()), [0, 0, 0, 0, 1, 1, 1]);
    }

    /// The rule itself, without short cuts.
    fn fill_plainly(size: u32, mut walks: Vec<Walk>) -> Vec<u16> {
        let (mut slots, mut taken) = (vec![None; size as usize], vec![0; walks.len()]);
        for _ in 0..size {
            let time =
                |member: usize| (taken[member] as f64 + 0.5) / f64::from(walks[member].weight);
            let member = (0..walks.len()).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap();
            let walk = &mut walks[member];
            while slots[walk.next as usize].is_some() {
                walk.next = (walk.next + walk.skip) % size;
            }
            slots[walk.next as usize] = Some(member as u16);
            taken[member] += 1;
        }
        slots.into_iter().flatten().collect()
    }

    #[test]
    fn the_short_cuts_change_no_slot() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let size = rng.choice([7, 101, 1009]).unwrap();
            let (unit, most) = rng.choice([(1, 1), (7, 1), (1, 4), (6, 5), (1, u16::MAX)]).unwrap();
            let members = rng.usize(2..30);
            let walk = |_| Walk {
                next: rng.u32(..size),
                skip: rng.u32(1..size),
                weight: unit * rng.u16(1..=most),
            };
            let walks: Vec<_> = (0..members).map(walk).collect();
            assert_eq!(fill(size, walks.clone()), fill_plainly(size, walks));
        }
    }
}

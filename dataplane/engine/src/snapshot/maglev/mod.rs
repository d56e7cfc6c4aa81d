//! Maglev consistent hashing (Eisenbud et al., NSDI 2016), with weights.
//!
//! Replicas of different releases must send a flow to the same backend, so every hash, size and
//! tie-break here is fixed for good.

mod fill;

use fill::{Walk, fill};
use sidelane_api::config::HashInput;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128_with_seed};

/// The most backends for each number of slots, which is prime.
const SIZES: [(usize, u32); 3] = [(2048, 65_537), (16_384, 262_139), (usize::MAX, 1_048_573)];

/// The hash that picks a flow's slot. It leaves out the VIP, so that a client meets the same
/// backend at each of a service's VIPs.
#[inline(always)]
pub fn flow_hash(seed: u64, input: HashInput, client: &[u8], ports: [u8; 4]) -> u64 {
    match input {
        HashInput::Flow => {
            let mut bytes = [0; 20];
            bytes[..client.len()].copy_from_slice(client);
            bytes[client.len()..][..4].copy_from_slice(&ports);
            xxh3_64_with_seed(&bytes[..client.len() + 4], seed)
        }
        HashInput::Source => xxh3_64_with_seed(client, seed),
        HashInput::Ports => xxh3_64_with_seed(&ports, seed),
    }
}

/// A table from hashes to members, which are numbered in the order of their names.
#[derive(Debug)]
pub enum Maglev {
    Single,
    Narrow(Box<[u8]>),
    Wide(Box<[u16]>),
}

impl Maglev {
    /// Builds the table of 1 to 65,535 names, sorted, each with a weight above 0.
    pub fn build(seed: u64, members: &[(&str, u16)]) -> Self {
        debug_assert!(members.is_sorted() && members.iter().all(|member| member.1 > 0));
        if members.len() == 1 {
            return Self::Single;
        }
        let size = size_for(members.len());
        let walk = |&(name, weight): &(&str, u16)| {
            let hash = xxh3_128_with_seed(name.as_bytes(), seed);
            let next = (hash as u64 % u64::from(size)) as u32;
            let skip = ((hash >> 64) as u64 % u64::from(size - 1)) as u32 + 1;
            Walk { next, skip, weight }
        };
        let slots = fill(size, members.iter().map(walk).collect());
        if members.len() < 256 {
            Self::Narrow(slots.iter().map(|&member| member as u8).collect())
        } else {
            Self::Wide(slots.into())
        }
    }

    #[inline(always)]
    pub fn member(&self, hash: u64) -> usize {
        match self {
            Self::Single => 0,
            Self::Narrow(slots) => slots[slot(hash, slots.len())].into(),
            Self::Wide(slots) => slots[slot(hash, slots.len())].into(),
        }
    }

    /// The member of each slot.
    #[cfg(test)]
    fn slots(&self) -> Box<dyn ExactSizeIterator<Item = usize> + '_> {
        match self {
            Self::Single => Box::new(std::iter::once(0)),
            Self::Narrow(slots) => Box::new(slots.iter().map(|&member| member.into())),
            Self::Wide(slots) => Box::new(slots.iter().map(|&member| member.into())),
        }
    }

    /// What the table of so many members would take.
    pub fn bytes_for(members: usize) -> usize {
        match members {
            ..2 => 0,
            2..256 => size_for(members) as usize,
            _ => 2 * size_for(members) as usize,
        }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Single => 0,
            Self::Narrow(slots) => size_of_val(&**slots),
            Self::Wide(slots) => size_of_val(&**slots),
        }
    }
}

fn size_for(members: usize) -> u32 {
    SIZES[SIZES.partition_point(|&(most, _)| most < members)].1
}

#[inline(always)]
fn slot(hash: u64, slots: usize) -> usize {
    (((hash >> 32) * slots as u64) >> 32) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(members: &[(String, u16)]) -> Vec<&str> {
        let members: Vec<_> = members.iter().map(|(name, weight)| (&**name, *weight)).collect();
        Maglev::build(0, &members).slots().map(|member| members[member].0).collect()
    }

    fn equal(count: usize) -> Vec<(String, u16)> {
        (0..count).map(|n| (format!("pod-{n:05}"), 1)).collect()
    }

    fn share(slots: &[&str], name: &str) -> f64 {
        slots.iter().filter(|&&owner| owner == name).count() as f64 / slots.len() as f64
    }

    #[test]
    fn a_hundred_backends_share_evenly_and_losing_one_moves_little() {
        let members = equal(100);
        let before = table(&members);
        let shares: Vec<_> = members.iter().map(|(name, _)| share(&before, name)).collect();
        assert!(shares.iter().all(|a| shares.iter().all(|b| a / b < 1.01)));

        for removed in (0..100).step_by(9) {
            let mut fewer = members.clone();
            let (gone, _) = fewer.remove(removed);
            let after = table(&fewer);
            let others: Vec<_> = before.iter().zip(&after).filter(|slot| *slot.0 != gone).collect();
            let moved = others.iter().filter(|(old, new)| old != new).count();
            assert!(moved * 100 < others.len(), "{moved} slots moved without {gone}");
        }
    }

    #[test]
    fn shares_follow_weights() {
        let members = [("a".into(), 1), ("b".into(), 3), ("c".into(), 996)];
        let slots = table(&members);
        for (name, weight) in &members {
            assert!((share(&slots, name) - f64::from(*weight) / 1000.0).abs() < 0.0001);
        }
    }

    #[test]
    fn sizes_and_mappings_are_pinned() {
        let digest = |members: &[(String, u16)]| {
            let slots = table(members);
            (slots.len(), xxh3_64_with_seed(slots.concat().as_bytes(), 0))
        };
        let weighted: Vec<_> = equal(10).into_iter().zip(1..).map(|(m, w)| (m.0, w)).collect();
        let digests = [equal(1), equal(255), equal(2048), equal(2049), equal(16_385), weighted]
            .map(|m| digest(&m));
        let pinned = [
            (1, 5923676444157494294),
            (65_537, 12776430423715384580),
            (65_537, 10797521362239543398),
            (262_139, 5111506892342837457),
            (1_048_573, 10725850932497870599),
            (65_537, 15154547998937522507),
        ];
        assert_eq!(digests, pinned);
    }
}

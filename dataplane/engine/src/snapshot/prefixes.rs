//! A set of prefixes, in which a lookup takes about as long however many there are.

use std::net::IpAddr;

use sidelane_api::config::Prefix;

use crate::wire::address::family;

pub struct PrefixSet([Ranges; 2]);

/// The addresses of one family, as numbers.
#[derive(Default)]
struct Ranges {
    /// The first and last address of each, in order. No two touch.
    ranges: Vec<(u128, u128)>,
    /// The span of all ranges is cut into slices of `1 << shift` addresses, about one for each range.
    shift: u32,
    /// For each slice and the one after the last: the first range that doesn't end before it.
    starts: Vec<u32>,
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Ranges {
    fn new(mut ranges: Vec<(u128, u128)>) -> Self {
        ranges.sort_unstable();
        ranges.dedup_by(|later, earlier| {
            let touches = later.0 <= earlier.1.saturating_add(1);
            if touches {
                earlier.1 = earlier.1.max(later.1);
            }
            touches
        });
        let Some((&(lowest, _), &(_, highest))) = ranges.first().zip(ranges.last()) else {
            return Self::default();
        };
        let span = highest - lowest;
        let shift = (128 - span.leading_zeros()).saturating_sub(ranges.len().ilog2() + 1);
        let start = |slice: u128| {
            ranges.partition_point(|&(_, last)| (last - lowest) >> shift < slice) as u32
        };
        Self { starts: (0..=(span >> shift) + 1).map(start).collect(), ranges, shift }
    }

    #[inline]
    fn find(&self, address: u128) -> Option<(u128, u128)> {
        let slice = address.checked_sub(self.ranges.first()?.0)? >> self.shift;
        let &[from, to] = self.starts.get(usize::try_from(slice).ok()?..)?.first_chunk()?;
        let near = &self.ranges[from as usize..to as usize];
        let found = *self.ranges.get(from as usize + near.partition_point(|it| it.1 < address))?;
        (found.0 <= address).then_some(found)
    }
}

impl PrefixSet {
    pub fn new(prefixes: &[Prefix]) -> Self {
        Self([0, 1].map(|wanted| {
            let own = prefixes.iter().map(|it| it.0).filter(|it| family(it.addr()) == wanted);
            Ranges::new(own.map(|it| (number(it.network()), number(it.broadcast()))).collect())
        }))
    }

    #[inline]
    pub fn contains(&self, address: impl Into<IpAddr>) -> bool {
        let address = address.into();
        self.0[family(address)].find(number(address)).is_some()
    }

    /// Whether it has every address that the other has.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(own, other)| {
            other.ranges.iter().all(|&(first, last)| own.find(first).is_some_and(|it| last <= it.1))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use sidelane_api::config::IpNet;
    use xxhash_rust::xxh3::xxh3_128;

    use super::*;

    #[test]
    fn a_set_has_just_the_addresses_of_its_prefixes() {
        for seed in 0..400_u32 {
            let random = |n: u32| xxh3_128([seed, n].map(u32::to_le_bytes).as_flattened());
            let is_ipv4 = seed % 2 == 0;
            let address = |bits: u128| match is_ipv4 {
                true => IpAddr::from(Ipv4Addr::from_bits(bits as u32)),
                false => Ipv6Addr::from_bits(bits).into(),
            };
            // Some sets are spread over all addresses, and others crowd at either end.
            let (width, length) = if is_ipv4 { (32, 32_u8) } else { (128, 128) };
            let spread = [width, 10_u32][seed as usize / 2 % 2];
            let prefix = |n| {
                let bits = (random(n) >> (128 - spread)) ^ [0, !0][seed as usize / 4 % 2];
                let host_bits = (random(n) % u128::from(spread + 1)) >> (random(n + 99) % 4);
                Prefix(IpNet::new(address(bits), length - host_bits as u8).unwrap())
            };
            let prefixes: Vec<_> = (0..seed % 40).map(prefix).collect();
            let set = PrefixSet::new(&prefixes);
            let edges =
                prefixes.iter().flat_map(|it| [it.0.network(), it.0.broadcast()]).map(number);
            let near = edges.flat_map(|edge| [edge.wrapping_sub(1), edge, edge.wrapping_add(1)]);
            for address in near.chain([0, !0]).map(address) {
                let expected = prefixes.iter().any(|it| it.0.contains(&address));
                assert_eq!(set.contains(address), expected, "{address} in {prefixes:?}");
            }
            let half = PrefixSet::new(&prefixes[..prefixes.len() / 2]);
            assert!(set.covers(&half));
            assert_eq!(
                half.covers(&set),
                half.0[0].ranges == set.0[0].ranges && half.0[1].ranges == set.0[1].ranges
            );
            assert!(!set.contains(if is_ipv4 { IpAddr::from([0; 16]) } else { [0; 4].into() }));
        }
    }
}

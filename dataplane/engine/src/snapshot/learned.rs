//! The routes that a network has learned by BGP, in a form whose search hardly grows with them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use sidelane_api::config::IpNet;

use crate::wire::address::family;

/// What BGP has told one network.
#[derive(Clone, Default)]
pub struct Learned {
    pub routes: Arc<LearnedRoutes>,
    /// For IPv4 and IPv6: whether the routers have had their say. Until then, the replica attracts
    /// no traffic that it may be unable to return.
    pub is_complete: [bool; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LearnedRoute {
    pub to: IpNet,
    /// A neighbour of the same family.
    pub via: IpAddr,
    pub peer: IpAddr,
}

#[derive(Default)]
pub struct LearnedRoutes {
    /// By prefix, so that each comes after those that contain it.
    routes: Vec<LearnedRoute>,
    gateways: Vec<IpAddr>,
    /// By family.
    ranges: [Ranges; 2],
}

/// What the longest prefix says of a range.
#[derive(Clone, Copy)]
struct Way {
    gateway: u32,
    length: u8,
}

/// One family's addresses, cut wherever a prefix begins or ends. All below the first cut have no way.
#[derive(Default)]
struct Ranges {
    cuts: Vec<u128>,
    /// From each cut to the next.
    ways: Vec<Option<Way>>,
    /// The stretch that has the cuts is divided into equal slices of `1 << shift` addresses, from
    /// `base` on. For each slice, and for the end, this is how many cuts lie before it.
    slices: Vec<u32>,
    base: u128,
    shift: u32,
}

/// With IPv4 in the top bits, both families end at the same number.
#[inline(always)]
fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl LearnedRoutes {
    pub fn new(mut routes: Vec<LearnedRoute>) -> Self {
        routes.sort_by_key(|route| (route.to.network(), route.to.prefix_len()));
        let gateways = Vec::from_iter(BTreeSet::from_iter(routes.iter().map(|route| route.via)));
        let with_way = |route: &LearnedRoute| {
            let gateway = gateways.partition_point(|&other| other < route.via) as u32;
            (number(route.to.network()), Way { gateway, length: route.to.prefix_len() })
        };
        let of = |wanted| routes.iter().filter(move |route| family(route.to.addr()) == wanted);
        let ranges = [0, 1].map(|family| Ranges::new(of(family).map(with_way)));
        Self { routes, gateways, ranges }
    }

    pub fn iter(&self) -> impl Iterator<Item = &LearnedRoute> {
        self.routes.iter()
    }

    pub(crate) fn gateways(&self) -> &[IpAddr] {
        &self.gateways
    }

    pub(super) fn has_any(&self, family: usize) -> bool {
        !self.ranges[family].cuts.is_empty()
    }

    /// The gateway and the length of the longest prefix that has the address.
    #[inline(always)]
    pub(super) fn find(&self, address: IpAddr) -> Option<(IpAddr, u8)> {
        let way = self.ranges[family(address)].find(number(address))?;
        Some((self.gateways[way.gateway as usize], way.length))
    }
}

impl Ranges {
    /// Takes each prefix's first address, in the order of [`LearnedRoutes::routes`].
    fn new(prefixes: impl Iterator<Item = (u128, Way)>) -> Self {
        let mut ranges = Self::default();
        // The prefixes that contain the latest, outermost first, each with its last address.
        let mut open = Vec::new();
        for (first, way) in prefixes {
            ranges.close(&mut open, first);
            ranges.cut(first, Some(way));
            open.push((first | u128::MAX.unbounded_shr(way.length.into()), way));
        }
        ranges.close(&mut open, u128::MAX);
        ranges.slice();
        ranges
    }

    /// Ends the open prefixes that lie before `address`.
    fn close(&mut self, open: &mut Vec<(u128, Way)>, address: u128) {
        while let Some((last, _)) = open.pop_if(|(last, _)| *last < address) {
            self.cut(last + 1, open.last().map(|&(_, way)| way));
        }
    }

    fn cut(&mut self, at: u128, way: Option<Way>) {
        if self.cuts.pop_if(|last| *last == at).is_some() {
            self.ways.pop();
        }
        self.cuts.push(at);
        self.ways.push(way);
    }

    /// Makes about as many slices as there are cuts. That of a default route would only stretch them.
    fn slice(&mut self) {
        let Some(&last) = self.cuts.last() else { return };
        self.base = self.cuts.iter().copied().find(|&cut| cut > 0).unwrap_or(0);
        let (stretch, bits) = (last - self.base, self.cuts.len().ilog2() + 1);
        self.shift = (u128::BITS - stretch.leading_zeros()).saturating_sub(bits);
        let starts = (0..=stretch >> self.shift).map(|slice| self.base + (slice << self.shift));
        let before = starts.map(|start| self.cuts.partition_point(|&cut| cut < start));
        self.slices = before.chain([self.cuts.len()]).map(|count| count as u32).collect();
    }

    #[inline(always)]
    fn find(&self, address: u128) -> Option<Way> {
        let passed = match address.checked_sub(self.base).map(|offset| offset >> self.shift) {
            None => self.slices[0] as usize,
            Some(slice) if slice >= self.slices.len().saturating_sub(1) as u128 => self.cuts.len(),
            Some(slice) => {
                let [from, to] = [0, 1].map(|next| self.slices[slice as usize + next] as usize);
                from + self.cuts[from..to].partition_point(|&cut| cut <= address)
            }
        };
        self.ways[passed.checked_sub(1)?]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    fn address(bits: u128, ipv4: bool) -> IpAddr {
        match ipv4 {
            true => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            false => Ipv6Addr::from_bits(bits).into(),
        }
    }

    #[test]
    fn it_finds_what_a_search_through_all_routes_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..400 {
            let (ipv4, centre) = (round % 2 == 0, [0, u128::MAX, rng.u128(..)][round % 3]);
            let mut routes = BTreeMap::new();
            for gateway in 0..rng.u128(0..40) {
                let near = address(centre ^ rng.u128(..) >> rng.u32(0..128), ipv4);
                let to = IpNet::new(near, rng.u8(0..=if ipv4 { 32 } else { 128 })).unwrap().trunc();
                let via = address(gateway << 96, ipv4);
                routes.insert(to, LearnedRoute { to, via, peer: via });
            }
            let learned = LearnedRoutes::new(routes.values().copied().collect());
            let step = if ipv4 { 1 << 96 } else { 1 };
            let ends = routes.keys().flat_map(|to| [to.network(), to.broadcast()]).map(number);
            let edges = ends.flat_map(|end| [end.wrapping_sub(step), end, end.wrapping_add(step)]);
            for asked in edges.chain([0, u128::MAX]).map(|bits| address(bits, ipv4)) {
                let fitting = routes.values().filter(|route| route.to.contains(&asked));
                let best = fitting.max_by_key(|route| route.to.prefix_len());
                assert_eq!(learned.find(asked), best.map(|it| (it.via, it.to.prefix_len())));
                assert_eq!(learned.find(address(number(asked), !ipv4)), None);
            }
        }
    }
}

//! A run of addresses, written as a prefix or as `FIRST-LAST`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Range {
    first: IpAddr,
    last: IpAddr,
}

fn number(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

impl Range {
    pub fn new(first: IpAddr, last: IpAddr) -> Option<Self> {
        (first.is_ipv4() == last.is_ipv4() && first <= last).then_some(Self { first, last })
    }

    pub fn first(self) -> IpAddr {
        self.first
    }

    pub fn last(self) -> IpAddr {
        self.last
    }

    pub fn contains(self, address: IpAddr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    /// The fewest prefixes that make it up.
    pub fn prefixes(self) -> IpSubnets {
        let last = number(self.last);
        match self.first {
            IpAddr::V4(start) => {
                Ipv4Subnets::new(start, Ipv4Addr::from_bits(last as u32), 0).into()
            }
            IpAddr::V6(start) => Ipv6Subnets::new(start, last.into(), 0).into(),
        }
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        Self::new(self.first.max(other.first), self.last.min(other.last))
    }

    /// What is left on either side of `gap`.
    pub fn without(self, gap: Self) -> Vec<Self> {
        let Some(gap) = self.overlap(gap) else { return vec![self] };
        let below = (self.first < gap.first)
            .then(|| Self { last: self.address(number(gap.first) - 1), ..self });
        let above = (gap.last < self.last)
            .then(|| Self { first: self.address(number(gap.last) + 1), ..self });
        below.into_iter().chain(above).collect()
    }

    /// Its addresses, less those that are often a subnet's own or its broadcast address. A pool is
    /// part of a subnet whose size we do not know.
    pub fn hosts(self) -> impl DoubleEndedIterator<Item = IpAddr> {
        self.hosts_from(self.first)
    }

    pub fn hosts_from(self, start: IpAddr) -> impl DoubleEndedIterator<Item = IpAddr> {
        let all = (number(start)..=number(self.last)).map(move |number| self.address(number));
        all.filter(move |&address| self.is_host(address))
    }

    pub fn is_host(self, address: IpAddr) -> bool {
        self.first == self.last
            || match address {
                IpAddr::V4(address) => !matches!(address.octets()[3], 0 | 255),
                IpAddr::V6(address) => address.to_bits() as u64 != 0,
            }
    }

    /// How many [`Self::hosts`] it has, or `u128::MAX`.
    pub fn size(self) -> u128 {
        let (first, last) = (number(self.first), number(self.last));
        let ending_in = |rest: u128, step: u128| {
            let up_to = |end: u128| end.checked_sub(rest).map_or(0, |past| past / step + 1);
            up_to(last) - first.checked_sub(1).map_or(0, up_to)
        };
        let skipped = match self.first {
            _ if first == last => 0,
            IpAddr::V4(_) => ending_in(0, 256) + ending_in(255, 256),
            IpAddr::V6(_) => ending_in(0, 1 << 64),
        };
        (last - first).saturating_add(1) - skipped
    }

    fn address(self, number: u128) -> IpAddr {
        match self.first {
            IpAddr::V4(_) => Ipv4Addr::from_bits(number as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(number).into(),
        }
    }
}

pub fn within(ranges: &[Range], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(address))
}

/// The same addresses, in order and each once.
pub fn union(ranges: impl IntoIterator<Item = Range>) -> Vec<Range> {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = kept.contains(next.first);
        if overlaps {
            kept.last = kept.last.max(next.last);
        }
        overlaps
    });
    ranges
}

impl From<IpNet> for Range {
    fn from(prefix: IpNet) -> Self {
        Self { first: prefix.network(), last: prefix.broadcast() }
    }
}

impl FromStr for Range {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = |text: &str| text.trim().parse().ok();
        let range = match text.split_once('-') {
            Some((first, last)) => {
                address(first).zip(address(last)).and_then(|it| Self::new(it.0, it.1))
            }
            None => text.parse::<IpNet>().ok().map(Self::from),
        };
        range
            .ok_or("write a prefix like 192.0.2.0/28, or a rising range like 192.0.2.10-192.0.2.19")
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host_bits = 128 - (number(self.first) ^ number(self.last)).leading_zeros() as u8;
        let length = IpNet::from(self.first).max_prefix_len() - host_bits;
        match IpNet::new(self.first, length) {
            Ok(prefix) if Self::from(prefix) == *self => write!(f, "{prefix}"),
            _ => write!(f, "{}-{}", self.first, self.last),
        }
    }
}

impl From<Range> for String {
    fn from(range: Range) -> Self {
        range.to_string()
    }
}

impl TryFrom<String> for Range {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(text: &str) -> Range {
        text.parse().unwrap()
    }

    #[test]
    fn prints_as_it_is_written_and_counts_its_hosts() {
        for text in [
            "192.0.2.0/32",
            "192.0.2.16/28",
            "10.0.0.0/22",
            "192.0.2.250-192.0.3.5",
            "0.0.0.0-0.0.1.0",
            "fd00::/120",
            "fd00::ffff:ffff:ffff:fffe-fd00:0:0:1::2",
        ] {
            assert_eq!(range(text).to_string(), text);
            assert_eq!(range(text).size(), range(text).hosts().count() as u128, "{text}");
        }
        assert_eq!(range("::/0").to_string(), "::/0");
        assert!(range("::/0").size() > 1 << 127);
    }

    #[test]
    fn refuses_what_is_no_range() {
        for text in ["", "192.0.2.1", "192.0.2.9-192.0.2.1", "192.0.2.1-fd00::1", "192.0.2.1-9"] {
            assert!(text.parse::<Range>().is_err(), "{text}");
        }
    }

    #[test]
    fn joins_and_cuts() {
        let all = ["10.0.0.8-10.0.0.20", "fd00::/64", "10.0.0.0/28", "10.0.0.4/30"].map(range);
        assert_eq!(union(all), ["10.0.0.0-10.0.0.20", "fd00::/64"].map(range));
        assert_eq!(all[2].without(all[3]), ["10.0.0.0/30", "10.0.0.8/29"].map(range));
        assert_eq!(all[3].without(all[2]), []);
        assert_eq!(all[1].without(all[2]), [all[1]]);
    }
}

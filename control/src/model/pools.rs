//! A ServiceNetwork's pools of VIPs, and who may have which address.

use std::net::IpAddr;

use super::range::{Range, union, within};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pools {
    pub open: Vec<Range>,
    /// Their addresses are no part of `open`, even where that covers them.
    pub restricted: Vec<RestrictedPool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RestrictedPool {
    pub ranges: Vec<Range>,
    /// `None` is all that may use the network.
    pub namespaces: Option<Vec<String>>,
    pub on_request: bool,
}

impl RestrictedPool {
    fn admits(&self, namespace: &str, asked: bool) -> bool {
        (asked || !self.on_request)
            && self.namespaces.as_ref().is_none_or(|all| all.iter().any(|it| it == namespace))
    }
}

impl Pools {
    /// Every address, once.
    pub fn all(&self) -> Vec<Range> {
        union(self.restricted.iter().flat_map(|pool| &pool.ranges).chain(&self.open).copied())
    }

    pub fn contain(&self, address: IpAddr) -> bool {
        within(&self.open, address) || self.restricting(address).next().is_some()
    }

    pub fn is_open(&self, address: IpAddr) -> bool {
        within(&self.open, address) && self.restricting(address).next().is_none()
    }

    /// `asked` is whether the Service names the address.
    pub fn offer(&self, address: IpAddr, namespace: &str, asked: bool) -> bool {
        self.is_open(address) || self.restricting(address).any(|it| it.admits(namespace, asked))
    }

    /// The ranges that a namespace may draw on, its own first.
    pub fn of(&self, namespace: &str, asked: bool) -> impl Iterator<Item = Range> {
        let own = self.restricted.iter().filter(move |pool| pool.admits(namespace, asked));
        own.flat_map(|pool| &pool.ranges).chain(&self.open).copied()
    }

    fn restricting(&self, address: IpAddr) -> impl Iterator<Item = &RestrictedPool> {
        self.restricted.iter().filter(move |pool| within(&pool.ranges, address))
    }
}

//! Which connections a listing or a flush is about.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::config::{IpNet, Protocol, serde_as_text};
use crate::messages::ConnectionRow;

/// The query of `/v1/connections`. A connection must meet all that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConnectionFilter {
    pub network: Option<String>,
    pub service: Option<String>,
    pub backend: Option<String>,
    pub protocol: Option<Protocol>,
    pub client: Option<Endpoints>,
    pub vip: Option<Endpoints>,
}

impl ConnectionFilter {
    pub fn admits(&self, row: &ConnectionRow) -> bool {
        let names = [
            (&self.network, &row.network),
            (&self.service, &row.service),
            (&self.backend, &row.backend),
        ];
        names.iter().all(|(wanted, name)| wanted.as_ref().is_none_or(|wanted| wanted == *name))
            && self.protocol.is_none_or(|wanted| wanted == row.protocol)
            && self.client.is_none_or(|wanted| wanted.contains(row.client))
            && self.vip.is_none_or(|wanted| wanted.contains(row.vip))
    }
}

/// An address, an address with a port, or a prefix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoints {
    One(SocketAddr),
    Within(IpNet),
}

impl Endpoints {
    fn contains(self, endpoint: SocketAddr) -> bool {
        match self {
            Self::One(one) => one == endpoint,
            Self::Within(prefix) => prefix.contains(&endpoint.ip()),
        }
    }
}

impl FromStr for Endpoints {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let prefix = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let endpoints = prefix.map(Self::Within).or_else(|_| text.parse().map(Self::One));
        endpoints
            .map_err(|_| "write it like 10.1.0.9, 10.1.0.9:4000, [fd00::9]:4000 or 10.1.0.0/24")
    }
}

impl fmt::Display for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(one) => one.fmt(f),
            Self::Within(prefix) => prefix.fmt(f),
        }
    }
}

serde_as_text!(Endpoints);

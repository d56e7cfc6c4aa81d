//! Who may reach a service, how much, and whom its backends may reach.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::serde_as_text;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Egress {
    /// The peers' prefixes or addresses, at most 100,000.
    pub to: Vec<Prefix>,
    /// The VIP of each family that peers see, unless a backend sends from a VIP itself. Default:
    /// the first of each family.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<IpAddr>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The most flows that the service may have at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connections: Option<u64>,
    /// The most flows that may open in a second. That many may also open at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_per_second: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    /// The services of a network that give the same name share the quota.
    pub name: String,
    /// The most flows that they may have together.
    pub connections: u64,
}

/// A prefix, which for one host may be written as its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix(pub IpNet);

impl FromStr for Prefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let prefix = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        prefix.map(Self).map_err(|_| {
            let remedy = match text.contains([',', ' ']) {
                true => "write several as a list, like [192.0.2.0/24, 2001:db8::/32]",
                false => "write it like 192.0.2.0/24, 0.0.0.0/0 or 2001:db8::/32",
            };
            format!("`{text}` is not a prefix; {remedy}")
        })
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Prefix);

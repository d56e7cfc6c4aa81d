//! The record of the addresses that the controller gave a Service.
//!
//! It is the message of the condition `sidelane.io/AddressesGranted`, because only controllers
//! can write a status, and `status.loadBalancer` holds neither the network nor external IPs.

use std::fmt;
use std::net::IpAddr;

use super::{items, joined};

#[derive(Clone, Debug, PartialEq)]
pub struct Grant {
    pub network: String,
    pub addresses: Vec<IpAddr>,
}

impl Grant {
    /// The condition's reason, which marks its message as being in this format.
    pub const REASON: &str = "FromPool";

    pub fn parse(message: &str) -> Option<Self> {
        let (network, list) = message.strip_prefix("ServiceNetwork ")?.split_once(" grants ")?;
        let addresses = items(list).map(|item| item.parse().ok()).collect::<Option<_>>()?;
        Some(Self { network: network.into(), addresses })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceNetwork {} grants {}", self.network, joined(&self.addresses))
    }
}

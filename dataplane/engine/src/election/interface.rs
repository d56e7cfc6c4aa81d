//! What the caller tells a [`Candidate`](super::Candidate), and what it gets back.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sidelane_api::config::{self, Mac};

use super::heartbeat::HeartbeatKey;

pub struct Identity {
    /// Shown to people, on the other replicas.
    pub name: String,
    /// Random, and new for each process. Flow sync's id takes its place, if there is one.
    pub incarnation: u64,
    /// With one, flows are taken to be copied to the peers.
    pub key: Option<HeartbeatKey>,
}

/// Whether traffic is welcome.
pub struct Fitness<'a> {
    /// Why the whole replica wants none.
    pub obstacle: Option<&'static str>,
    /// By port: `None` while its link is down, and else how often it has come up.
    pub links: &'a [Option<u64>],
}

/// What the caller is to do or to log.
pub enum Effect<'a> {
    /// A heartbeat, or a question to a next hop on which a fail-over may depend.
    Send { port: usize, frame: &'a [u8] },
    /// ARP or NDP, of which there may be thousands at once.
    Announce { port: usize, frame: &'a [u8] },
    /// A router's BGP or BFD, for the network's tap.
    ToKernel { network: &'a str, frame: &'a [u8] },
    /// A replica is heard for the first time, or again.
    Joined { network: &'a str, name: &'a str, mac: Mac },
    /// A replica has fallen silent.
    Lost { network: &'a str, name: &'a str, mac: Mac },
    /// A balancer whose heartbeats can't be believed.
    Stranger { network: &'a str, mac: Mac, cause: &'a str },
    /// The addresses that this replica has begun and ceased to hold.
    Moved { network: &'a str, taken: &'a [IpAddr], given_up: &'a [IpAddr] },
}

/// By network, the NAT addresses whose ports this replica gives out. A network that isn't listed
/// uses all its addresses.
pub type NatSources = BTreeMap<String, BTreeSet<IpAddr>>;

/// A network that speaks BGP, and what it announces now.
#[derive(Clone, Debug, PartialEq)]
pub struct Speaker {
    pub network: config::Network,
    pub mac: Mac,
    pub routes: BTreeSet<IpAddr>,
}

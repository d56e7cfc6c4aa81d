//! Mistakes, in the words that users see in conditions and Events.

use std::fmt::Display;

use strum::{AsRefStr, VariantNames};

use super::Name;
use super::pod::Pod;

/// In characters, of a cause or a remedy.
const LONGEST_PART: usize = 480;

/// The `reason` of a condition or an Event, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, AsRefStr, VariantNames)]
pub enum Reason {
    UnknownNetwork,
    NetworkNotGranted,
    InvalidSelector,
    EmptySelector,
    InvalidAnnotation,
    InvalidNetwork,
    AddressNotGranted,
    AddressInUse,
    PoolExhausted,
    QuotaExceeded,
    PortMismatch,
    BalancerCannotServe,
    PrimaryAddressesInDNS,
    InvalidNetworkStatus,
    PodNotAttached,
    AddressNotBelieved,
    BackendLeftOut,
    NotHonoured,
    NodePortsIgnored,
    MissingProxyName,
    NatSourceMissing,
    NotServed,
    NoPodSelected,
    NoReadyEndpoints,
    AwaitingSetup,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Warning {
    pub reason: Reason,
    pub message: String,
    /// The name and UID of the pod that it is about.
    pub pod: Option<(Name, String)>,
}

impl Warning {
    pub fn new(reason: Reason, cause: impl Display, remedy: impl Display) -> Self {
        Self { reason, message: format!("{}; {}", brief(cause), brief(remedy)), pod: None }
    }

    /// One that another role has worded.
    pub fn relayed(reason: Reason, message: &str) -> Self {
        let (cause, remedy) = message.split_once("; ").unwrap_or((message, "see the agent's log"));
        Self::new(reason, cause, remedy)
    }

    pub fn about(self, pod: &Pod) -> Self {
        Self { pod: Some((pod.name.clone(), pod.uid.clone())), ..self }
    }
}

/// Messages quote users' text, which may be long or have several lines; a condition holds one
/// message a line, and has a limit.
fn brief(text: impl Display) -> String {
    text.to_string()
        .chars()
        .take(LONGEST_PART)
        .map(|c| if c.is_control() { ' ' } else { c })
        .collect()
}

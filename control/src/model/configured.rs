//! The pod condition `sidelane.io/configured`, by which the node role tells agents what it has
//! set up and the controller what it could not.
//!
//! `True` alone would not do: a pod that is set up for one VIP must wait again for the next. So
//! the message has a line for each VIP, and one for each Service that the pod is left out of:
//!
//! ```text
//! dsr 192.0.2.10 on net1 (10.1.0.11)
//! left out of amf: CAUSE; REMEDY
//! waiting to join smf: CAUSE; REMEDY
//! ```

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};
use sidelane_api::config::Mode;

use super::multus::Attachment;
use super::objects::PodCondition;
use super::{joined, keys};

/// The reasons that mark a message as being in this format.
const SET_UP: &str = "SetUpByNode";
const LEFT_OUT: &str = "LeftOutByNode";
const UNINSTALLED: &str = "Uninstalled";
const REFUSAL: &str = "left out of ";
/// Such a line keeps the readiness gate shut, whatever else is set up.
const WAIT: &str = "waiting to join ";

#[derive(Clone, Debug, PartialEq)]
pub enum Configured {
    Lines(BTreeSet<String>),
    /// Somebody else set the condition, and speaks for every VIP.
    Foreign(bool),
}

impl Configured {
    pub fn read(condition: &PodCondition) -> Self {
        match condition.reason.as_str() {
            SET_UP | LEFT_OUT | UNINSTALLED => {
                Self::Lines(condition.message.lines().map(Into::into).collect())
            }
            _ => Self::Foreign(condition.status == "True"),
        }
    }

    /// The addresses are named so that the line lapses when a new sandbox brings new ones.
    pub fn done_line(mode: Mode, vip: IpAddr, attachment: &Attachment) -> String {
        let interface = attachment.interface.as_deref().unwrap_or_default();
        format!("{mode} {vip} on {interface} ({})", joined(&attachment.addresses))
    }

    pub fn refusal_line(service: &str, why: &str) -> String {
        format!("{REFUSAL}{service}: {}", why.replace('\n', " "))
    }

    pub fn wait_line(service: &str, why: &str) -> String {
        format!("{WAIT}{service}: {why}")
    }

    /// Whether the condition is `True`.
    pub fn holds(&self) -> bool {
        match self {
            Self::Lines(lines) => !has_failed(lines),
            Self::Foreign(configured) => *configured,
        }
    }

    /// Whether the node role says that it has set up any VIP.
    pub fn has_set_up(&self) -> bool {
        let is_done =
            |line: &String| line.split(' ').next().is_some_and(|it| it.parse::<Mode>().is_ok());
        matches!(self, Self::Lines(lines) if lines.iter().any(is_done))
    }

    /// The patch that leaves a gated pod ready, and claims nothing.
    pub fn farewell(now: &str) -> Value {
        json!({
            "type": keys::CONFIGURED, "status": "True", "reason": UNINSTALLED,
            "message": "sidelane is uninstalled; take this readiness gate out of the pod's template",
            "lastTransitionTime": now,
        })
    }

    pub fn covers(&self, mode: Mode, vip: IpAddr, attachment: &Attachment) -> bool {
        match self {
            Self::Lines(lines) => lines.contains(&Self::done_line(mode, vip, attachment)),
            Self::Foreign(configured) => *configured,
        }
    }

    pub fn refusal(&self, service: &str) -> Option<&str> {
        let Self::Lines(lines) = self else { return None };
        lines
            .iter()
            .find_map(|line| line.strip_prefix(REFUSAL)?.strip_prefix(service)?.strip_prefix(": "))
    }

    /// The patch that sets the condition to these lines, or removes it.
    pub fn patch(lines: Option<&BTreeSet<String>>, now: &str) -> Value {
        let Some(lines) = lines else {
            return json!({"type": keys::CONFIGURED, "$patch": "delete"});
        };
        let (status, reason) =
            if has_failed(lines) { ("False", LEFT_OUT) } else { ("True", SET_UP) };
        let message = lines.iter().map(String::as_str).collect::<Vec<_>>().join("\n");
        json!({
            "type": keys::CONFIGURED, "status": status, "reason": reason, "message": message,
            "lastTransitionTime": now,
        })
    }
}

fn has_failed(lines: &BTreeSet<String>) -> bool {
    lines.iter().any(|line| line.starts_with(WAIT))
        || !lines.is_empty() && lines.iter().all(|line| line.starts_with(REFUSAL))
}

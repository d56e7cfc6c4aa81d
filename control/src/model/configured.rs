//! The pod condition `sidelane.io/configured`, by which the node role tells agents what it has
//! set up and the controller what it could not.
//!
//! `True` alone would not do: a pod that is set up for one VIP must wait again for the next. So
//! the message has a line for each VIP, and one for each Service that the pod is left out of:
//!
//! ```text
//! dsr 192.0.2.10 on net1 (10.1.0.11)
//! left out of amf: CAUSE; REMEDY
//! ```

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};
use sidelane_api::config::Mode;

use super::network_status::Attachment;
use super::{joined, keys};
use crate::cluster::objects::PodCondition;

/// The reasons that mark a message as being in this format.
const SET_UP: &str = "SetUpByNode";
const LEFT_OUT: &str = "LeftOutByNode";
const REFUSAL: &str = "left out of ";

#[derive(Clone, Debug, PartialEq)]
pub enum Configured {
    Lines(BTreeSet<String>),
    /// Somebody else set the condition, and speaks for every VIP.
    Foreign(bool),
}

impl Configured {
    pub fn read(condition: &PodCondition) -> Self {
        match condition.reason.as_str() {
            SET_UP | LEFT_OUT => Self::Lines(condition.message.lines().map(Into::into).collect()),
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
        let failed = !lines.is_empty() && lines.iter().all(|line| line.starts_with(REFUSAL));
        let (status, reason) = if failed { ("False", LEFT_OUT) } else { ("True", SET_UP) };
        let message = lines.iter().map(String::as_str).collect::<Vec<_>>().join("\n");
        json!({
            "type": keys::CONFIGURED, "status": status, "reason": reason, "message": message,
            "lastTransitionTime": now,
        })
    }
}

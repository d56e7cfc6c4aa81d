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
use std::fmt;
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
const WAIT: &str = "waiting to join ";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    /// `on` names the interface and its addresses, so that the line lapses when a new sandbox
    /// brings new ones.
    SetUp {
        mode: Mode,
        vip: IpAddr,
        on: String,
    },
    LeftOut {
        service: String,
        why: String,
    },
    /// It keeps the readiness gate shut, whatever else is set up.
    Waiting {
        service: String,
        why: String,
    },
    Other(String),
}

impl Line {
    pub fn set_up(mode: Mode, vip: IpAddr, attachment: &Attachment) -> Self {
        let interface = attachment.interface.as_deref().unwrap_or_default();
        Self::SetUp { mode, vip, on: format!("{interface} ({})", joined(&attachment.addresses)) }
    }

    pub fn left_out(service: &str, why: &str) -> Self {
        Self::LeftOut { service: service.into(), why: why.replace('\n', " ") }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetUp { mode, vip, on } => write!(f, "{mode} {vip} on {on}"),
            Self::LeftOut { service, why } => write!(f, "{REFUSAL}{service}: {why}"),
            Self::Waiting { service, why } => write!(f, "{WAIT}{service}: {why}"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl From<&str> for Line {
    fn from(text: &str) -> Self {
        let about = |prefix| {
            let (service, why) = text.strip_prefix(prefix)?.split_once(": ")?;
            Some((service.into(), why.into()))
        };
        let set_up = || {
            let (what, on) = text.split_once(" on ")?;
            let (mode, vip) = what.split_once(' ')?;
            Some(Self::SetUp { mode: mode.parse().ok()?, vip: vip.parse().ok()?, on: on.into() })
        };
        let left_out = about(REFUSAL).map(|(service, why)| Self::LeftOut { service, why });
        let waiting = || about(WAIT).map(|(service, why)| Self::Waiting { service, why });
        left_out.or_else(waiting).or_else(set_up).unwrap_or_else(|| Self::Other(text.into()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Configured {
    Lines(BTreeSet<Line>),
    /// Somebody else set the condition, and speaks for every VIP.
    Foreign(bool),
}

impl Configured {
    pub fn read(condition: &PodCondition) -> Self {
        match condition.reason.as_str() {
            SET_UP | LEFT_OUT | UNINSTALLED => {
                Self::Lines(condition.message.lines().map(Line::from).collect())
            }
            _ => Self::Foreign(condition.status == "True"),
        }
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
        let is_done = |line: &Line| matches!(line, Line::SetUp { .. });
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
            Self::Lines(lines) => lines.contains(&Line::set_up(mode, vip, attachment)),
            Self::Foreign(configured) => *configured,
        }
    }

    pub fn refusal(&self, service: &str) -> Option<&str> {
        let Self::Lines(lines) = self else { return None };
        lines.iter().find_map(|line| match line {
            Line::LeftOut { service: its, why } if its == service => Some(why.as_str()),
            _ => None,
        })
    }

    /// The patch that sets the condition to these lines, or removes it.
    pub fn patch(lines: Option<&BTreeSet<Line>>, now: &str) -> Value {
        let Some(lines) = lines else {
            return json!({"type": keys::CONFIGURED, "$patch": "delete"});
        };
        let (status, reason) =
            if has_failed(lines) { ("False", LEFT_OUT) } else { ("True", SET_UP) };
        let mut texts: Vec<_> = lines.iter().map(Line::to_string).collect();
        texts.sort();
        let message = texts.join("\n");
        json!({
            "type": keys::CONFIGURED, "status": status, "reason": reason, "message": message,
            "lastTransitionTime": now,
        })
    }
}

fn has_failed(lines: &BTreeSet<Line>) -> bool {
    lines.iter().any(|line| matches!(line, Line::Waiting { .. }))
        || !lines.is_empty() && lines.iter().all(|line| matches!(line, Line::LeftOut { .. }))
}

#[test]
fn each_kind_of_line_is_written_as_it_was_read() {
    let texts = [
        "dsr 192.0.2.10 on net1 (10.1.0.11, fd00::11)",
        "gue 2001:db8::1 on  ()",
        "left out of amf: no room on net1: full; make some",
        "waiting to join smf: it is not on the network yet; wait",
        "sidelane is uninstalled",
    ];
    let lines = texts.map(Line::from);
    assert_eq!(lines.each_ref().map(Line::to_string), texts);
    use Line::*;
    assert!(matches!(
        lines,
        [SetUp { .. }, SetUp { .. }, LeftOut { .. }, Waiting { .. }, Other(_)]
    ));
}

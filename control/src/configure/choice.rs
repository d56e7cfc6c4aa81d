//! Which of a pod's attachments become ports, and under which names. Pure.

use serde_json::Value;

use crate::model::Name;
use crate::model::multus::Attachment;

/// The chart asks for the interfaces `sidelane1` and so on, since Multus gives `net1` to the first
/// of its `defaultNetworks`.
const OUR_INTERFACES: &str = "sidelane";

pub struct PortAttachment {
    pub port: String,
    pub interface: String,
    pub attachment: Attachment,
    /// Its entry in `network-status`.
    pub status: Value,
}

/// `requests` are the pod's own, each with its interface or else `netN`. What it has not asked for
/// is not the balancer's. The error is a request that has not been met.
pub fn choose(
    requests: Vec<(String, Name)>,
    mut attached: Vec<(Attachment, Value)>,
) -> Result<Vec<PortAttachment>, Name> {
    let chosen = |port: String, (attachment, status): (Attachment, Value)| {
        let interface = attachment.interface.clone().unwrap_or_else(|| port.clone());
        PortAttachment { port, interface, attachment, status }
    };
    if requests.is_empty() {
        let name = |it: &Attachment, n| it.interface.clone().unwrap_or_else(|| format!("net{n}"));
        return Ok((1..).zip(attached).map(|(n, it)| chosen(name(&it.0, n), it)).collect());
    }
    let mut all = Vec::new();
    // From the end, because the default networks come first, and may include a requested one.
    for (at, (asked, network)) in requests.into_iter().enumerate().rev() {
        let usual = format!("net{}", at + 1);
        let meets = |(it, _): &(Attachment, Value)| {
            it.network == network && (asked == usual || it.interface.as_ref() == Some(&asked))
        };
        let found = attached.iter().rposition(meets).ok_or(network)?;
        let port = if asked == format!("{OUR_INTERFACES}{}", at + 1) { usual } else { asked };
        all.insert(0, chosen(port, attached.remove(found)));
    }
    Ok(all)
}

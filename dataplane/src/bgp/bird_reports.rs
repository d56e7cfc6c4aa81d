//! Reads what BIRD says of its sessions and routes.

use std::collections::HashMap;
use std::net::IpAddr;

use sidelane_api::config::IpNet;
use sidelane_api::messages::BgpState;

/// By name.
pub type BirdSessions = HashMap<String, BirdSession>;

#[derive(Clone, Debug, PartialEq)]
pub struct BirdSession {
    pub state: BgpState,
    pub error: Option<String>,
    pub imported: usize,
    pub has_hit_limit: bool,
    /// It has a BFD session, and that is not up.
    pub lacks_bfd: bool,
    /// Text that changes whenever the session's routes do.
    pub activity: String,
}

#[derive(Debug, PartialEq)]
pub struct BirdRoute {
    pub to: IpNet,
    pub session: String,
    /// For IPv6, a link-local address may follow the global one.
    pub next_hops: Vec<IpAddr>,
}

/// Reads `show protocols`. With `all`, indented details follow each protocol's row.
pub fn sessions(lines: &[String]) -> BirdSessions {
    let read = |lines: &[String]| {
        let (name, mut session) = session(&lines[0])?;
        for (label, value) in lines[1..].iter().filter_map(|line| line.trim().split_once(':')) {
            if label == "Routes" {
                let count = value.split_whitespace().next().and_then(|it| it.parse().ok());
                session.imported += count.unwrap_or(0);
            }
            session.has_hit_limit |= label == "Import limit" && value.contains("[HIT]");
            if label == "Routes" || label.starts_with("Import ") {
                session.activity.push_str(value);
            }
        }
        Some((name, session))
    };
    lines.chunk_by(|_, next| next.starts_with(' ')).filter_map(read).collect()
}

/// A row has the name, kind, table, state, time, BGP's state, and any error.
fn session(line: &str) -> Option<(String, BirdSession)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [name, "BGP", _, _, since, rest @ ..] = &words[..] else { return None };
    let (state, error) = match rest {
        ["Established", error @ ..] => (BgpState::Established, error),
        ["Down", error @ ..] => (BgpState::Down, error),
        [state, error @ ..] if !state.ends_with(':') => {
            (BgpState::Other(state.to_lowercase()), error)
        }
        error => (BgpState::Down, error),
    };
    let (error, activity) = ((!error.is_empty()).then(|| error.join(" ")), since.to_string());
    let session =
        BirdSession { state, error, imported: 0, has_hit_limit: false, lacks_bfd: false, activity };
    Some((name.to_string(), session))
}

/// Reads `show bfd sessions`, and gives the address and interface of those that are not up.
pub fn without_bfd(lines: &[String]) -> impl Iterator<Item = (IpAddr, &str)> {
    lines.iter().filter_map(|line| {
        let mut words = line.split_whitespace();
        let (peer, interface, state) = (words.next()?.parse().ok()?, words.next()?, words.next()?);
        (state != "Up").then_some((peer, interface))
    })
}

/// Reads `show route primary all`: for each prefix a row with its session, and then its attributes.
pub fn routes(lines: &[String]) -> impl Iterator<Item = BirdRoute> {
    let read = |lines: &[String]| {
        let to = lines[0].split_whitespace().next()?.parse().ok()?;
        let session = lines[0].split_once('[')?.1.split_whitespace().next()?.into();
        let next_hops = lines.iter().find_map(|line| Some(line.split_once("next_hop:")?.1))?;
        let next_hops = next_hops.split_whitespace().filter_map(|it| it.parse().ok()).collect();
        Some(BirdRoute { to, session, next_hops })
    };
    lines.chunk_by(|_, next| next.starts_with(char::is_whitespace)).filter_map(read)
}

//! Who the peers are, and how the connection to each stands.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use sidelane_api::messages::{PeerRow, PeerState};
use sidelane_engine::Time;
use sidelane_engine::flowsync::{PeerDiscovery, Replica, SessionId};

#[derive(Clone, PartialEq)]
pub enum Dial {
    /// The first attempt is under way.
    Connecting,
    Open(SessionId),
    Down(String),
    /// It took the call, and the connection broke or stalled. So it may well be alive.
    Cut(String),
    Itself,
}

#[derive(Default)]
pub struct PeerList {
    pub from_file: Vec<String>,
    pub from_agent: Option<Vec<String>>,
    /// What each listed peer stands for. A name keeps its addresses while it can't be resolved.
    pub resolved: BTreeMap<String, Result<Vec<SocketAddr>, String>>,
    pub dials: BTreeMap<SocketAddr, Dial>,
    /// The connections that peers have made, and where from.
    pub accepted: BTreeMap<SessionId, SocketAddr>,
}

impl PeerList {
    pub fn listed(&self) -> impl Iterator<Item = &String> {
        self.from_file.iter().chain(self.from_agent.iter().flatten())
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.resolved.values().flatten().flatten().copied()
    }

    pub fn discovery(&self) -> PeerDiscovery {
        if self.from_file.is_empty() && self.from_agent.is_none() {
            PeerDiscovery::Unlisted
        } else if self.listed().any(|peer| !self.resolved.contains_key(peer))
            || self.dials.values().any(|dial| *dial == Dial::Connecting)
        {
            PeerDiscovery::Connecting
        } else if self.dials.values().any(|dial| matches!(dial, Dial::Cut(_))) {
            PeerDiscovery::Interrupted
        } else {
            PeerDiscovery::Done
        }
    }

    pub fn rows(&self, listen: SocketAddr, replica: &Replica, now: Time) -> Vec<PeerRow> {
        let bare = |state, error: Option<&String>| PeerRow {
            state,
            error: error.cloned(),
            ..PeerRow::default()
        };
        let (address, digests) = (listen.to_string(), Some(replica.status().digests));
        let mut rows = vec![PeerRow { address, digests, ..bare(PeerState::Itself, None) }];
        let mut shown = BTreeSet::new();
        for (address, dial) in &self.dials {
            let row = match dial {
                Dial::Open(session) if let Some((id, row)) = replica.peer(*session, now) => {
                    shown.insert(id);
                    row
                }
                Dial::Connecting | Dial::Open(_) => bare(PeerState::Connecting, None),
                Dial::Down(error) | Dial::Cut(error) => bare(PeerState::Down, Some(error)),
                Dial::Itself => continue,
            };
            rows.push(PeerRow { address: address.to_string(), ..row });
        }
        for (&session, address) in &self.accepted {
            if let Some((_, row)) = replica.peer(session, now).filter(|(id, _)| shown.insert(*id)) {
                rows.push(PeerRow { address: address.ip().to_canonical().to_string(), ..row });
            }
        }
        for (name, error) in
            self.resolved.iter().filter_map(|(name, found)| Some((name, found.as_ref().err()?)))
        {
            rows.push(PeerRow { address: name.clone(), ..bare(PeerState::Down, Some(error)) });
        }
        rows
    }
}

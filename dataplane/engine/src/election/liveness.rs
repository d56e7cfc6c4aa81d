//! The replicas that are heard on a network, and when they count as gone.

use std::time::Duration;

use sidelane_api::config::Mac;

use super::heartbeat::{Heartbeat, HeartbeatSender};
use super::schedule::INTERVAL;
use crate::Time;

/// Five heartbeats in a row may be lost, and a take-over still has time to spare within a second.
pub const SILENCE: Duration = Duration::from_millis(600);
/// A peer that has lacked flows for longer is not expected to get them soon.
const CATCHING_UP: Duration = Duration::from_secs(120);
const MOST_PEERS: usize = 128;
const MOST_STRANGERS: usize = 16;

/// It is remembered after it has gone, so that a late heartbeat can't bring it back.
struct HeardPeer {
    sender: HeartbeatSender,
    name: String,
    sequence: u64,
    heard: Time,
    is_live: bool,
    /// Since when it has said that it lacks flows.
    behind_since: Option<Time>,
}

pub enum Departure {
    Peer(HeartbeatSender),
    Stranger,
}

#[derive(Default)]
pub struct Liveness {
    peers: Vec<HeardPeer>,
    strangers: Vec<(Mac, Time)>,
    /// When [`Self::departures`] was last called.
    last_look: Option<Time>,
}

impl Liveness {
    /// `None` if the heartbeat is to be ignored, and else whether its sender is new or back. A
    /// sender is listed only once it bids for one of our addresses: others are unrelated balancers.
    pub fn admit(&mut self, heartbeat: &Heartbeat, concerns_us: bool, now: Time) -> Option<bool> {
        let Heartbeat { sender, sequence, .. } = *heartbeat;
        let behind_since = heartbeat.bids.iter().any(|(_, bid)| bid.is_behind).then_some(now);
        if let Some(peer) = self.peers.iter_mut().find(|peer| peer.sender == sender) {
            if sequence <= peer.sequence {
                return None;
            }
            (peer.sequence, peer.heard) = (sequence, now);
            peer.behind_since = behind_since.and(peer.behind_since).or(behind_since);
            return (peer.is_live || concerns_us)
                .then(|| !std::mem::replace(&mut peer.is_live, true));
        }
        if !concerns_us {
            return None;
        }
        if self.peers.len() == MOST_PEERS {
            self.peers.remove(self.peers.iter().position(|peer| !peer.is_live)?);
        }
        let name = heartbeat.name.clone();
        self.peers.push(HeardPeer {
            sender,
            name,
            sequence,
            heard: now,
            is_live: true,
            behind_since,
        });
        Some(true)
    }

    /// Whether it is new.
    pub fn admit_stranger(&mut self, mac: Mac, now: Time) -> bool {
        if let Some((_, heard)) = self.strangers.iter_mut().find(|(known, _)| *known == mac) {
            *heard = now;
            return false;
        }
        let has_room = self.strangers.len() < MOST_STRANGERS;
        self.strangers.extend(has_room.then_some((mac, now)));
        has_room
    }

    /// Those who have just been silent for too long.
    pub fn departures(&mut self, now: Time) -> Vec<Departure> {
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| now.since(last));
        let mut departures = Vec::new();
        for peer in self.peers.iter_mut().filter(|peer| peer.is_live) {
            // While this process stood still, it couldn't have heard anything.
            if gap > 2 * INTERVAL {
                peer.heard = now.min(peer.heard + gap);
            }
            if peer.heard + SILENCE <= now {
                peer.is_live = false;
                departures.push(Departure::Peer(peer.sender));
            }
        }
        let silent = self.strangers.extract_if(.., |(_, heard)| *heard + SILENCE <= now);
        departures.extend(silent.map(|_| Departure::Stranger));
        departures
    }

    pub fn has_never_had_peers(&self) -> bool {
        self.peers.is_empty()
    }

    pub fn live_peers(&self) -> impl Iterator<Item = HeartbeatSender> {
        self.peers.iter().filter(|peer| peer.is_live).map(|peer| peer.sender)
    }

    pub fn has_peer_catching_up(&self, now: Time) -> bool {
        let mut starts = self.peers.iter().filter(|it| it.is_live).filter_map(|it| it.behind_since);
        starts.any(|start| now < start + CATCHING_UP)
    }

    pub fn name_of(&self, sender: HeartbeatSender) -> &str {
        self.peers.iter().find(|peer| peer.sender == sender).map_or("", |peer| &peer.name)
    }
}

//! What the thread that deals with BIRD shares with the others.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use sidelane_api::config::Network;
use sidelane_api::messages::{BgpRow, BgpState, OwnerRow, OwnerState};
use sidelane_engine::election::{HandshakeSegment, LONGEST_FRAME, Speaker};

use super::bird_config;
use super::diagnosis::Handshakes;
use super::tap::Tap;

/// The most frames to take from one tap before the next gets its turn.
const FRAMES_A_TURN: usize = 64;

#[derive(Default)]
pub struct BirdHandle {
    desired: Mutex<Desired>,
    changed: Condvar,
    /// By network.
    pub(super) taps: Mutex<BTreeMap<String, Tap>>,
    rows: Mutex<Vec<BgpRow>>,
    /// What BIRD was running when `rows` were made.
    running: Mutex<Arc<Vec<Speaker>>>,
    /// The networks whose routers are still sending their first routes.
    learning: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct Desired {
    speakers: Arc<Vec<Speaker>>,
    is_closed: bool,
    are_new: bool,
}

impl BirdHandle {
    pub fn want(&self, speakers: Vec<Speaker>) {
        let mut desired = self.desired.lock();
        if !desired.is_closed && *desired.speakers != speakers {
            (desired.speakers, desired.are_new) = (speakers.into(), true);
            self.changed.notify_one();
        }
    }

    /// Ends all sessions for good.
    pub fn close(&self) {
        *self.desired.lock() = Desired { speakers: Arc::default(), is_closed: true, are_new: true };
        self.changed.notify_one();
    }

    /// Waits for new speakers, or until `patience` runs out, and gives the latest.
    pub(super) fn wait(&self, patience: Option<Duration>) -> Arc<Vec<Speaker>> {
        let (mut desired, are_old) = (self.desired.lock(), |it: &mut Desired| !it.are_new);
        match patience {
            Some(patience) => _ = self.changed.wait_while_for(&mut desired, are_old, patience),
            None => self.changed.wait_while(&mut desired, are_old),
        }
        desired.are_new = false;
        desired.speakers.clone()
    }

    pub(super) fn report(
        &self,
        rows: Vec<BgpRow>,
        running: Arc<Vec<Speaker>>,
        learning: BTreeSet<String>,
    ) {
        *self.learning.lock() = learning;
        *self.rows.lock() = rows;
        *self.running.lock() = running;
    }

    /// Those that came before a session was up are forgotten.
    pub(super) fn handshakes(&self, network: &str, peer: IpAddr, is_up: bool) -> Handshakes {
        let mut taps = self.taps.lock();
        let Some(tap) = taps.get_mut(network) else { return Handshakes::default() };
        let handshakes = tap.handshakes.entry(peer).or_default();
        if is_up { std::mem::take(handshakes) } else { *handshakes }
    }

    pub fn write(&self, network: &str, frame: &[u8]) {
        let mut taps = self.taps.lock();
        let Some(tap) = taps.get_mut(network) else { return };
        if let Some(segment) = HandshakeSegment::parse(frame) {
            tap.handshakes.entry(segment.source).and_modify(|it| it.note_received(&segment));
        }
        tap.write(frame);
    }

    /// Passes on what the kernel has sent, with the name of each frame's network.
    pub fn read(&self, mut take: impl FnMut(&str, &[u8])) {
        for (network, tap) in &mut *self.taps.lock() {
            let mut buffer = [0; LONGEST_FRAME];
            for _ in 0..FRAMES_A_TURN {
                let Some(frame) = tap.read(&mut buffer) else { break };
                if let Some(segment) = HandshakeSegment::parse(frame) {
                    tap.handshakes
                        .entry(segment.destination)
                        .and_modify(|it| it.note_sent(&segment));
                }
                take(network, frame);
            }
        }
    }

    pub fn rows(&self) -> Vec<BgpRow> {
        self.rows.lock().clone()
    }

    /// Corrects the rows of VIPs that are to be announced, but that no session carries.
    pub fn mark_unannounced(&self, owners: &mut [OwnerRow]) {
        let (speakers, sessions) = (self.running.lock().clone(), self.rows());
        for row in owners.iter_mut().filter(|row| row.state == OwnerState::Announced) {
            let speaker = speakers.iter().find(|speaker| speaker.network.name == row.network);
            let carries = |session: &BgpRow| {
                session.network == row.network
                    && session.is_established()
                    && speaker
                        .is_some_and(|it| bird_config::announces(it, session.peer, row.address))
            };
            if !sessions.iter().any(carries) {
                row.state = OwnerState::Withdrawn;
                row.reason = Some("no BGP session carries it; see `sidelane show bgp`".into());
                row.owners.clear();
            }
        }
    }

    pub fn is_announcing(&self) -> bool {
        self.rows.lock().iter().any(|row| row.routes > 0)
    }

    /// Whether BIRD runs any session. One that isn't shown as established may be so by now.
    pub fn is_speaking(&self) -> bool {
        self.rows.lock().iter().any(|row| row.state != BgpState::Down)
    }

    pub fn has_networks(&self) -> bool {
        !self.rows.lock().is_empty()
    }

    /// A network needs a session in each family in which it has peers, and any routes that they bring.
    pub fn missing_sessions(&self, networks: &[Network]) -> Vec<String> {
        let rows = self.rows.lock();
        let complaint = |Network { name, bgp, .. }: &Network| {
            let established =
                || rows.iter().filter(|row| &row.network == name && row.is_established());
            let mut peers = bgp.iter().flat_map(|bgp| &bgp.peers).map(|peer| peer.address);
            let peer =
                peers.find(|peer| established().all(|row| row.peer.is_ipv4() != peer.is_ipv4()))?;
            Some(format!(
                "network `{name}` has no BGP session with {peer}; see `sidelane show bgp`"
            ))
        };
        let learning = self.learning.lock();
        let learning =
            learning.iter().map(|name| format!("network `{name}` is learning its routes"));
        networks.iter().filter_map(complaint).chain(learning).collect()
    }
}

//! Which other clusters are alive.
//!
//! Time passes here only when a renewal of our own lease comes back through the watch. That proves
//! that the broker takes writes and that we hear of them, so no outage of the broker or of our way
//! to it counts against anybody, and no two clusters' clocks need agree.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use super::objects::Lease;

/// How often a lease is renewed within its term.
pub const RENEWALS: u32 = 5;
/// After this many renewals without an echo, the watches are taken to be stuck.
const UNHEARD: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    /// It may have died before we began to watch.
    Unproven,
    Alive,
    Dead,
}

pub struct Peers {
    own: String,
    term: Duration,
    known: BTreeMap<String, Peer>,
    /// Stands for every cluster whose lease we have never seen.
    stranger: Peer,
    /// Our renewals since the watch last showed one.
    unheard: u32,
    /// The renewals left to the others for filling a broker that may have lost its data.
    settling: u32,
}

#[derive(Clone)]
struct Peer {
    lease: Lease,
    silence: Duration,
    liveness: Liveness,
}

impl Peers {
    pub fn new(own: String, term: Duration) -> Self {
        let stranger =
            Peer { lease: Lease::default(), silence: Duration::ZERO, liveness: Liveness::Unproven };
        Self { own, term, known: BTreeMap::new(), stranger, unheard: 0, settling: RENEWALS }
    }

    pub fn liveness(&self, cluster: &str) -> Liveness {
        self.known.get(cluster).unwrap_or(&self.stranger).liveness
    }

    pub fn inventory(&self, cluster: &str) -> Option<&str> {
        self.known.get(cluster)?.lease.inventory.as_deref()
    }

    /// After a break in the watch, the others may need as long as we did to reach the broker.
    pub fn forgive_silence(&mut self) {
        self.known.values_mut().for_each(|peer| peer.silence = Duration::ZERO);
    }

    /// Every verdict, with the strangers' under an empty name.
    pub fn verdicts(&self) -> BTreeMap<String, Liveness> {
        let known = self.known.iter().map(|(cluster, peer)| (cluster.clone(), peer.liveness));
        known.chain([(String::new(), self.stranger.liveness)]).collect()
    }

    /// Takes in a lease that was listed, or that the watch saw being written.
    pub fn hear(&mut self, lease: Lease, watched: bool, now: Timestamp) {
        if lease.cluster == self.own {
            if watched {
                self.tick();
            }
            return;
        }
        let old = self.known.get(&lease.cluster).map(|peer| &peer.lease);
        // Clocks can only spare us the wait for a renewal; they never drop a cluster.
        let recent =
            now.duration_since(lease.renewed).unsigned_abs() < lease.term.unwrap_or(self.term);
        let liveness = match old {
            Some(old) if old.renewed == lease.renewed => return,
            None if !watched && !recent => Liveness::Unproven,
            _ => Liveness::Alive,
        };
        self.known.insert(lease.cluster.clone(), Peer { lease, silence: Duration::ZERO, liveness });
    }

    /// What a fresh list of the broker lacks may have been lost rather than withdrawn.
    pub fn begin_settling(&mut self) {
        self.settling = RENEWALS;
    }

    pub fn is_settling(&self) -> bool {
        self.settling > 0
    }

    /// Notes that the broker took a renewal of ours, which the watch should now show.
    pub fn renewed(&mut self) {
        self.unheard += 1;
    }

    /// Whether the watches must start afresh, as after a broker is rebuilt with older versions.
    pub fn take_stuck(&mut self) -> bool {
        let stuck = self.unheard >= UNHEARD;
        if stuck {
            self.unheard = 0;
        }
        stuck
    }

    fn tick(&mut self) {
        self.unheard = 0;
        self.settling = self.settling.saturating_sub(1);
        for peer in self.known.values_mut().chain([&mut self.stranger]) {
            // The first tick may come at once after its renewal, so it counts only from the next.
            if peer.silence >= peer.lease.term.unwrap_or(self.term) {
                peer.liveness = Liveness::Dead;
            }
            peer.silence += self.term / RENEWALS;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TERM: Duration = Duration::from_secs(30);

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn lease(cluster: &str, second: i64) -> Lease {
        Lease { cluster: cluster.into(), renewed: at(second), term: Some(TERM), inventory: None }
    }

    fn tick(peers: &mut Peers, times: u32) {
        (0..times).for_each(|_| peers.hear(lease("east", 0), true, at(0)));
    }

    #[test]
    fn only_our_own_renewals_age_a_lease() {
        let mut peers = Peers::new("east".into(), TERM);
        peers.hear(lease("west", 0), false, at(1));
        peers.hear(lease("west", 0), false, at(86_400));
        tick(&mut peers, RENEWALS);
        assert_eq!(peers.liveness("west"), Liveness::Alive);
        tick(&mut peers, 1);
        assert_eq!([peers.liveness("west"), peers.liveness("unseen")], [Liveness::Dead; 2]);
        peers.hear(lease("west", 0), false, at(1));
        assert_eq!(peers.liveness("west"), Liveness::Dead);
    }

    #[test]
    fn a_wrong_clock_costs_one_renewal() {
        let mut peers = Peers::new("east".into(), TERM);
        peers.hear(lease("west", 0), false, at(86_400));
        assert_eq!(peers.liveness("west"), Liveness::Unproven);
        peers.hear(lease("west", 6), true, at(86_406));
        assert_eq!(peers.liveness("west"), Liveness::Alive);
    }
}

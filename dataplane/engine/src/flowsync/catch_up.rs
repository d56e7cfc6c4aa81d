//! Decides when a replica that has started, or has been away, has its peers' flows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::session::PeerSession;
use super::{PeerDiscovery, SessionId};
use crate::Time;
use crate::peers::{PAUSE, Progress, ReloadRequest, Rivals};

/// How long a configured replica waits to be told its peers.
const LISTING: Duration = Duration::from_secs(2);
/// How long a peer that was cut off gets to come back, unless its heartbeats show that it lives.
const REDIALLING: Duration = Duration::from_secs(10);
/// How long a replica waits in all, before it calls itself ready.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// After a pause, flow sync may run for this long before the election makes its request.
const WAKING: Duration = Duration::from_millis(400);

#[derive(Default)]
pub struct CatchUp {
    pub request: ReloadRequest,
    pub progress: Progress,
    pub discovery: PeerDiscovery,
    /// When it began, or the first configuration came.
    since: Option<Time>,
    /// The peers whose flows may be missing because their connections ended, and when.
    lost: BTreeMap<u64, Time>,
    is_uninformed: bool,
    /// When [`Self::follow`] was last called, and when last after a pause.
    followed: Option<Time>,
    woke: Option<Time>,
}

impl CatchUp {
    pub fn new(request: ReloadRequest) -> Self {
        Self { request, ..Self::default() }
    }

    /// Takes up the latest request, and tells whether it is a new one.
    pub fn follow(&mut self, request: ReloadRequest, now: Time) -> bool {
        if self.followed.replace(now).is_some_and(|before| now.since(before) >= PAUSE) {
            self.woke = Some(now);
        }
        if std::mem::replace(&mut self.request, request) == request {
            return false;
        }
        if self.progress >= Progress::Overdue {
            self.lost.retain(|_, at| now.since(*at) < WAKING);
            (self.progress, self.since) = (Progress::Behind, Some(now));
        }
        (self.is_uninformed, self.woke) = (true, None);
        true
    }

    /// Whether it has been away, and its peers have yet to tell it what happened meanwhile.
    pub fn is_uninformed(&self, now: Time) -> bool {
        self.is_uninformed || self.woke.is_some_and(|woke| now.since(woke) < WAKING)
    }

    pub fn note_closed(&mut self, session: &PeerSession, now: Time) {
        self.lost.retain(|_, at| now.since(*at) < REDIALLING);
        if self.progress == Progress::Current || !session.has_loaded() {
            self.lost.extend(session.peer.map(|peer| (peer, now)));
        }
    }

    /// Call it once the balancer has a configuration.
    pub fn judge(
        &mut self,
        sessions: &BTreeMap<SessionId, PeerSession>,
        rivals: &Rivals,
        now: Time,
    ) {
        if self.progress == Progress::Current {
            return;
        }
        let waited = now.since(*self.since.get_or_insert(now));
        let loaded = sessions.values().filter(|session| session.has_loaded());
        let loaded: BTreeSet<_> = loaded.filter_map(|session| session.peer).collect();
        self.lost.retain(|peer, at| now.since(*at) < REDIALLING && !loaded.contains(peer));
        let is_busy = sessions.values().any(|each| each.peer.is_none() || each.is_loading())
            || match self.discovery {
                PeerDiscovery::Unlisted => waited < LISTING,
                PeerDiscovery::Connecting => true,
                PeerDiscovery::Interrupted | PeerDiscovery::Done => false,
            };
        let lacks_a_peer = !self.lost.is_empty()
            || (self.discovery == PeerDiscovery::Interrupted && waited < REDIALLING)
            || !rivals.are_among(&loaded);
        self.progress = match self.progress {
            _ if !is_busy && !lacks_a_peer => Progress::Current,
            _ if waited >= LONGEST_WAIT => Progress::Overdue,
            Progress::Loading if is_busy => Progress::Loading,
            _ => Progress::Behind,
        };
        // A peer that is neither heard nor connected must not keep news from the others.
        let awaits_news = is_busy || loaded.is_empty() || !rivals.are_among(&loaded);
        self.is_uninformed &= self.progress < Progress::Overdue && awaits_news;
    }
}

//! What flow sync and the election tell each other, so that a
//! replica attracts traffic only while it has its peers' flows.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

/// After a pause of this length, its peers may have taken a replica for dead.
pub const PAUSE: Duration = Duration::from_millis(450);
/// These bits of a replica's id are zero, and its heartbeats' incarnations differ from it only in
/// them. That tells which peer a heartbeat is from.
pub const ELECTION_BITS: u64 = 0xffff;

/// The replicas that are heard on the links and have all flows.
#[derive(Clone)]
pub enum Rivals {
    /// They haven't had time to speak yet.
    Unknown,
    /// By their ids in flow sync.
    Heard(BTreeSet<u64>),
}

impl Default for Rivals {
    fn default() -> Self {
        Self::Heard(BTreeSet::new())
    }
}

impl Rivals {
    /// Whether all are among these peers. A peer whose id has other bits set, as the ids of the
    /// first release have, may be any one of them.
    pub fn are_among(&self, peers: &BTreeSet<u64>) -> bool {
        let nameless = peers.iter().filter(|&id| id & ELECTION_BITS != 0).count();
        match self {
            Self::Unknown => false,
            Self::Heard(rivals) => rivals.difference(peers).count() <= nameless,
        }
    }
}

/// One request to fetch the peers' flows again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReloadRequest(u64);

/// How far a replica has come with its peers' flows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// It has just started, and its first snapshots are on their way. It attracts nothing.
    #[default]
    Loading,
    /// It attracts what no better replica does.
    Behind,
    /// Likewise, but it has waited so long that it no longer holds up routes or readiness.
    Overdue,
    Current,
}

/// Without flow sync, it says that the replica is current.
#[derive(Default)]
pub struct SyncState {
    /// The request that flow sync started with, the latest, and the latest that was met.
    first: AtomicU64,
    latest: AtomicU64,
    met: AtomicU64,
    is_loading: AtomicBool,
    is_overdue: AtomicBool,
    id: AtomicU64,
    /// Workers never take this lock.
    rivals: Mutex<Rivals>,
    is_traffic_leaving: AtomicBool,
}

impl SyncState {
    pub fn start(&self, id: u64) -> ReloadRequest {
        self.id.store(id, SeqCst);
        self.is_loading.store(true, SeqCst);
        self.first.store(self.latest.fetch_add(1, SeqCst) + 1, SeqCst);
        self.latest()
    }

    /// This replica's id, if it has flow sync.
    pub fn id(&self) -> Option<u64> {
        (self.first.load(SeqCst) != 0).then(|| self.id.load(SeqCst))
    }

    /// Asks for all the flows that the peers have now. There is nothing to ask without flow sync.
    pub fn request(&self) -> ReloadRequest {
        if self.id().is_none() {
            return ReloadRequest::default();
        }
        *self.rivals() = Rivals::Unknown;
        self.is_overdue.store(false, SeqCst);
        ReloadRequest(self.latest.fetch_add(1, SeqCst) + 1)
    }

    pub fn latest(&self) -> ReloadRequest {
        ReloadRequest(self.latest.load(SeqCst))
    }

    pub fn report(&self, ReloadRequest(request): ReloadRequest, progress: Progress) {
        if progress == Progress::Current {
            self.met.store(request, SeqCst);
        }
        self.is_overdue.store(progress == Progress::Overdue, SeqCst);
        self.is_loading.store(progress == Progress::Loading, SeqCst);
    }

    /// Of this request, and of the start.
    pub fn progress(&self, ReloadRequest(request): ReloadRequest) -> Progress {
        if self.is_loading.load(SeqCst) {
            Progress::Loading
        } else if self.met.load(SeqCst) >= request.max(self.first.load(SeqCst)) {
            Progress::Current
        } else if self.is_overdue.load(SeqCst) {
            Progress::Overdue
        } else {
            Progress::Behind
        }
    }

    pub fn rivals(&self) -> MutexGuard<'_, Rivals> {
        self.rivals.lock().expect("nothing panics under the lock")
    }

    /// Has the peers told of young flows too, since traffic is moving to them.
    pub fn hurry(&self) {
        self.is_traffic_leaving.store(true, SeqCst);
    }

    pub fn take_hurry(&self) -> bool {
        self.is_traffic_leaving.swap(false, SeqCst)
    }
}

//! Flow sync: copies the connection table between replicas. Like the rest of the engine it does no
//! I/O and reads no clock. The caller connects to peers, and carries bytes in order both ways.
//!
//! A [`Replica`] reads and writes the table beside the workers, on a thread of its own. It finds
//! changes by comparing the table with its shadow, which is what peers know, and sends each to all
//! of them. A snapshot, on connecting or after a gap, is a lap through the table in the same records.
//!
//! From the wire inwards: `message` has the format, `session` one connection, and `protocol` what is
//! done and when. `export` finds what to tell, and `import` applies what is told, by the rules of
//! `conflict`. `names` translates between ids and the names in records. `catch_up` knows whether
//! this replica has its peers' flows, and `repair` whether a peer lacks some of ours.

mod audit;
mod batch;
mod catch_up;
mod clock;
mod conflict;
mod context;
mod digest;
mod export;
mod import;
mod message;
mod names;
mod pending;
mod protocol;
mod receipts;
mod repair;
mod scan;
mod session;
mod shadow;

use std::sync::Arc;
use std::time::Duration;

use clock::VersionClock;
use context::{LocalState, SyncContext};
use message::{SyncMessage, VERSION};
use protocol::{HandoverStage, SyncProtocol};
use session::PeerSession;
use sidelane_api::messages::{PeerRow, PeerState, SyncStatus};

use crate::Time;
use crate::counters::Counters;
use crate::peers::ELECTION_BITS;
pub use crate::peers::Progress;
use crate::snapshot::Tables;
use crate::snapshot::rcu::Reader;
use crate::steer::{Context, Shared};

/// The waits between ticks. Workers may be holding SCTP packets until a peer's record comes.
const TICK: Duration = Duration::from_millis(10);
const TICK_WITH_HINTS: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub struct SyncSettings {
    /// Random, and new for each process.
    pub id: u64,
    /// Secret, and the same on all replicas.
    pub key: u64,
    /// The time of day. It need only be roughly right.
    pub unix_millis: u64,
    /// The bytes of news that may wait for one peer. A snapshot may add a quarter.
    pub queue: usize,
}

/// Names one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionId(u64);

/// Why a connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyncFault {
    #[error("it is this replica")]
    Itself,
    #[error(
        "it speaks versions {oldest} to {newest} of the protocol, and this release {VERSION}; \
         upgrade the older of the two"
    )]
    Version { oldest: u32, newest: u32 },
    #[error("it sent something that is not understood")]
    Garbled,
    #[error("it has fallen silent")]
    Silent,
    #[error("it is too far behind")]
    Slow,
}

/// How far the caller has come with connecting to the peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerDiscovery {
    /// Nobody has said who they are.
    #[default]
    Unlisted,
    Connecting,
    /// Each has been tried, and one took the call but was cut off.
    Interrupted,
    /// Each has been tried.
    Done,
}

pub struct Replica {
    reader: Reader<Tables>,
    shared: Arc<Shared>,
    counters: Arc<Counters>,
    local: LocalState,
    protocol: SyncProtocol,
    last_session: u64,
}

impl Replica {
    pub(crate) fn new(
        reader: Reader<Tables>,
        shared: Arc<Shared>,
        counters: Arc<Counters>,
        settings: SyncSettings,
        now: Time,
    ) -> Self {
        let settings = SyncSettings { id: settings.id & !ELECTION_BITS, ..settings };
        shared.send_queue.open(settings.key);
        let local = LocalState::new(VersionClock::new(settings.unix_millis, now));
        let protocol = SyncProtocol::new(settings, shared.sync_state.start(settings.id), now);
        Self { reader, shared, counters, local, protocol, last_session: 0 }
    }

    fn in_context<T>(
        &mut self,
        now: Time,
        work: impl FnOnce(&mut SyncProtocol, &mut SyncContext) -> T,
    ) -> T {
        let cx = Context::new(self.reader.enter(), &self.shared, &self.counters, now);
        let mut sync = SyncContext::new(cx, &self.shared.sync_state, &mut self.local);
        let outcome = work(&mut self.protocol, &mut sync);
        self.protocol.broadcast(&mut sync);
        self.reader.park();
        outcome
    }

    /// Takes on a connection whose other end is known to have the secret.
    pub fn open(&mut self, now: Time) -> SessionId {
        let (replica, clock) = (self.protocol.settings.id, self.local.clock.read(now));
        let mut session = PeerSession::new(now);
        session.say(&SyncMessage::Hello { oldest: VERSION, newest: VERSION, replica, clock });
        self.last_session += 1;
        self.protocol.sessions.insert(SessionId(self.last_session), session);
        SessionId(self.last_session)
    }

    pub fn close(&mut self, id: SessionId, now: Time) {
        self.protocol.close(id, now);
    }

    /// Takes the next bytes that came on a connection.
    pub fn receive(&mut self, id: SessionId, bytes: &[u8], now: Time) -> Result<(), SyncFault> {
        self.in_context(now, |protocol, sync| protocol.receive(id, bytes, sync))
    }

    /// The next bytes to send on a connection. Ask only when it can take them: this is the queue.
    pub fn transmit(&mut self, id: SessionId, now: Time) -> Result<Option<Vec<u8>>, SyncFault> {
        self.check(id, now)?;
        Ok(self.protocol.sessions.get_mut(&id).and_then(PeerSession::pop))
    }

    /// Whether a connection is still worth having.
    pub fn check(&self, id: SessionId, now: Time) -> Result<(), SyncFault> {
        self.protocol.sessions.get(&id).map_or(Err(SyncFault::Silent), |session| session.check(now))
    }

    pub fn has_output(&self) -> bool {
        self.protocol.sessions.values().any(PeerSession::has_output)
    }

    /// Does a bounded part of the work that is due, and returns how soon to do more.
    pub fn tick(&mut self, now: Time) -> Duration {
        let is_behind = self.in_context(now, SyncProtocol::tick);
        match is_behind {
            true => Duration::ZERO,
            false if self.local.has_reported_kinds() => TICK_WITH_HINTS,
            false => TICK,
        }
    }

    pub fn set_discovery(&mut self, discovery: PeerDiscovery) {
        self.protocol.catch_up.discovery = discovery;
    }

    /// How far it has come with the peers' flows, since it started or was last away.
    pub fn progress(&self) -> Progress {
        let sync_state = &self.shared.sync_state;
        sync_state.progress(sync_state.latest())
    }

    pub fn is_loaded(&self) -> bool {
        self.progress() >= Progress::Overdue
    }

    /// Starts to send all flows however young, and from now on sends new ones without delay.
    pub fn hand_over(&mut self) {
        self.protocol.handover = HandoverStage::Sending(Default::default());
    }

    /// Whether every peer has applied what there was when [`Self::hand_over`] was last called.
    pub fn has_handed_over(&self) -> bool {
        self.protocol.has_handed_over()
    }

    pub fn status(&self) -> SyncStatus {
        SyncStatus {
            loaded: self.is_loaded(),
            digests: digest::digests(&self.protocol.audit.summary),
            waiting: self.local.pending.count() as u64,
            refused: self.local.refused,
            conflicts: self.local.conflicts,
            repairs: self.protocol.repairs,
        }
    }

    /// The id of the peer at the other end, once it has said hello, and its row without an address.
    pub fn peer(&self, id: SessionId, now: Time) -> Option<(u64, PeerRow)> {
        let peer = self.protocol.sessions.get(&id)?.peer?;
        let sessions = || self.protocol.sessions.values().filter(|each| each.peer == Some(peer));
        let is_synced = sessions().any(PeerSession::has_loaded)
            && sessions().any(|each| each.is_subscribed && !each.owes_snapshot());
        let state = if is_synced { PeerState::Synced } else { PeerState::Loading };
        let mut row = PeerRow { state, ..PeerRow::default() };
        sessions().for_each(|session| session.report(&mut row, now));
        Some((peer, row))
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        self.shared.send_queue.set_has_peers(false);
    }
}

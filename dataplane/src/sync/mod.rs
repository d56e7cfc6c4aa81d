//! Flow sync's thread: sockets, TLS and time for the engine's [`Replica`].
//!
//! It shares no lock with the workers or with housekeeping, so no peer can hold up forwarding.

mod connect;
mod peer_list;
mod stream;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use peer_list::PeerList;
use sidelane_api::config::FlowSync;
use sidelane_api::key;
use sidelane_api::messages::{PeerRow, SyncStatus};
use sidelane_api::validate::Problem;
use sidelane_engine::flowsync::{Progress, Replica, SyncSettings};
use sidelane_engine::{Balancer, Time};
use tls::Tls;
use tokio::sync::Notify;

use crate::dpdk::Clock;
use crate::host::random;

/// The bytes that may wait for one peer: some 400,000 records.
const QUEUE: usize = 8 << 20;

/// The secret and the listener, got before the slow part of the start so that a mistake shows at once.
pub struct Prepared {
    config: FlowSync,
    secret: Vec<u8>,
    listener: std::net::TcpListener,
}

impl Prepared {
    pub fn new(config: &FlowSync) -> Result<Self, Problem> {
        let secret = config.secret()?;
        let listener = connect::listen(config.listen).map_err(|error| {
            Problem::new(
                key!(sync.listen),
                format_args!("cannot listen on {}: {error}", config.listen),
                "give a free port on one of the kernel's addresses, or on all as in \"[::]:7946\"",
            )
        })?;
        Ok(Self { config: config.clone(), secret, listener })
    }

    /// Call it before the workers start.
    pub fn start(self, balancer: &mut Balancer, clock: Clock) -> anyhow::Result<FlowSyncer> {
        let key = tls::derive(&self.secret, "associations");
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let settings = SyncSettings {
            id: random::word(),
            key: u64::from_le_bytes(key.as_chunks().0[0]),
            unix_millis: since_1970.as_millis() as u64,
            queue: QUEUE,
        };
        let shared = Arc::new(SyncShared {
            replica: Mutex::new(balancer.replica(settings, clock.now())),
            peers: Mutex::new(PeerList { from_file: self.config.peers, ..PeerList::default() }),
            listen: self.config.listen,
            tls: Tls::new(&self.secret)?,
            clock,
            is_loaded: AtomicBool::new(false),
            output: Notify::new(),
            list_changed: Notify::new(),
            stop: Notify::new(),
        });
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let runtime = builder.enable_all().max_blocking_threads(4).thread_name("sync").build()?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(self.listener)?
        };
        runtime.spawn(connect::accept(shared.clone(), listener));
        runtime.spawn(connect::follow_list(shared.clone(), self.config.listen.port()));
        runtime.spawn(tick(shared.clone()));
        let syncer = FlowSyncer(shared.clone());
        thread::Builder::new().name("sync".into()).spawn(move || {
            runtime.block_on(shared.stop.notified());
            runtime.shutdown_background();
        })?;
        Ok(syncer)
    }
}

/// Of its two locks, that of `peers` is taken first.
struct SyncShared {
    replica: Mutex<Replica>,
    peers: Mutex<PeerList>,
    listen: SocketAddr,
    tls: Tls,
    clock: Clock,
    is_loaded: AtomicBool,
    /// The replica has something to send.
    output: Notify,
    list_changed: Notify,
    stop: Notify,
}

impl SyncShared {
    fn with_replica<T>(&self, work: impl FnOnce(&mut Replica, Time) -> T) -> T {
        let mut replica = self.replica.lock();
        let outcome = work(&mut replica, self.clock.now());
        if replica.has_output() {
            self.output.notify_waiters();
        }
        outcome
    }
}

async fn tick(shared: Arc<SyncShared>) {
    let mut before = Progress::Loading;
    loop {
        let (pause, progress) = {
            let peers = shared.peers.lock();
            shared.with_replica(|replica, now| {
                if replica.progress() != Progress::Current {
                    replica.set_discovery(peers.discovery());
                }
                (replica.tick(now), replica.progress())
            })
        };
        shared.is_loaded.store(progress >= Progress::Overdue, Relaxed);
        match (std::mem::replace(&mut before, progress), progress) {
            (before, now) if before == now => {}
            (_, Progress::Current) => {
                tracing::info!("has the flows of the peers that could be reached")
            }
            (_, Progress::Overdue) => tracing::warn!(
                "still lacks a peer's flows, and waits no longer; see `sidelane show peers`"
            ),
            (Progress::Loading, _) => {}
            _ => tracing::info!("has been away; fetching the peers' flows again"),
        }
        if pause.is_zero() {
            tokio::task::yield_now().await;
        } else {
            tokio::time::sleep(pause).await;
        }
    }
}

/// Dropping this ends the thread.
pub struct FlowSyncer(Arc<SyncShared>);

impl FlowSyncer {
    /// Whether the peers' flows are in, since the start or the last absence.
    pub fn is_loaded(&self) -> bool {
        self.0.is_loaded.load(Relaxed)
    }

    pub fn peers_of_file(&self) -> Vec<String> {
        self.0.peers.lock().from_file.clone()
    }

    pub fn set_peers_of_file(&self, peers: Vec<String>) {
        self.0.peers.lock().from_file = peers;
        self.0.list_changed.notify_one();
    }

    pub fn set_peers_of_agent(&self, peers: Vec<String>) {
        self.0.peers.lock().from_agent = Some(peers);
        self.0.list_changed.notify_one();
    }

    /// Sends all flows however young, and waits until the peers have them. Returns whether they do.
    pub fn hand_over(&self, patience: Duration) -> bool {
        let start = Instant::now();
        self.0.replica.lock().hand_over();
        while !self.0.replica.lock().has_handed_over() {
            if start.elapsed() > patience {
                return false;
            }
            thread::sleep(Duration::from_millis(5));
        }
        true
    }

    pub fn status(&self) -> SyncStatus {
        self.0.replica.lock().status()
    }

    /// The first row is this replica's.
    pub fn rows(&self) -> Vec<PeerRow> {
        self.0.peers.lock().rows(self.0.listen, &self.0.replica.lock(), self.0.clock.now())
    }
}

impl Drop for FlowSyncer {
    fn drop(&mut self) {
        self.0.stop.notify_one();
    }
}

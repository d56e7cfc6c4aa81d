//! The thread that reads, compiles and saves changes, one at a time, and looks after the state
//! directory between them. Being always the same thread, it reuses the memory that it has freed.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use sidelane_engine::Configurator;
use tokio::sync::{Mutex, oneshot};

use super::Dataplane;
use crate::host::sys;

/// How often the state directory is looked after.
const INTERVAL: Duration = Duration::from_secs(1);
/// A job that takes so long has probably freed much memory.
const LONG: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&mut ConfigManager) + Send>;

/// Jobs wait for the lock and not in the channel, so one whose client has left takes no memory.
pub struct ChangeQueue(Arc<Mutex<Sender<Job>>>);

impl ChangeQueue {
    pub(super) fn new() -> (Self, Receiver<Job>) {
        let (sender, receiver) = mpsc::channel();
        (Self(Arc::new(Mutex::new(sender))), receiver)
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ConfigManager) -> T + Send + 'static,
    ) -> T {
        let (turn, (report, outcome)) = (self.0.clone().lock_owned().await, oneshot::channel());
        let sender = turn.clone();
        let _ = sender.send(Box::new(move |manager| {
            let _turn = turn;
            let _ = report.send(work(manager));
        }));
        outcome.await.expect("the thread lasts as long as the process")
    }
}

/// What this thread owns. The configuration changes only through it.
pub struct ConfigManager {
    pub dataplane: Arc<Dataplane>,
    pub(super) configurator: Configurator,
    /// Whether the file has ever had a network. If not, the tables are an agent's.
    pub(super) file_has_tables: bool,
    /// Whether anything has come through the socket since the file was applied.
    pub(super) departs_from_file: bool,
}

impl ConfigManager {
    /// The thread never ends. The state is whole wherever a change is cut off, and to take the
    /// tables apart would only delay the process's exit.
    pub(super) fn spawn(mut self, jobs: Receiver<Job>) -> io::Result<()> {
        self.tend();
        thread::Builder::new().name("compiler".into()).spawn(move || self.serve(&jobs)).map(drop)
    }

    fn serve(mut self, jobs: &Receiver<Job>) {
        let (mut due, mut has_freed_much) = (Instant::now() + INTERVAL, false);
        loop {
            let job = jobs.recv_timeout(due.saturating_duration_since(Instant::now()));
            let start = Instant::now();
            if start >= due {
                self.tend();
                if std::mem::take(&mut has_freed_much) {
                    sys::return_free_memory();
                }
                due = Instant::now() + INTERVAL;
            }
            match job {
                Ok(job) => job(&mut self),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
            has_freed_much |= start.elapsed() > LONG;
        }
    }

    fn tend(&mut self) {
        self.configurator.tend(&self.dataplane.running_config(), self.dataplane.clock.now());
    }
}

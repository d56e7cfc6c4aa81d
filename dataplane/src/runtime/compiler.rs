//! The thread that reads, compiles and saves changes, one at a time, and looks after the state
//! directory between them. Being always the same thread, it reuses the memory that it has freed.

use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use sidelane_api::messages::Applied;
use sidelane_engine::{Draft, Error};
use tokio::sync::{Mutex, oneshot};

use super::Dataplane;
use crate::host::sys;

/// How often the state directory is looked after.
const INTERVAL: Duration = Duration::from_secs(1);
/// A job that takes so long has probably freed much memory.
const LONG: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&Dataplane) + Send>;

/// Jobs wait for the lock and not in the channel, so one whose client has left takes no memory.
pub struct Compiler(Arc<Mutex<Sender<Job>>>);

pub struct Jobs(Receiver<Job>);

impl Compiler {
    pub fn new() -> (Self, Jobs) {
        let (sender, receiver) = mpsc::channel();
        (Self(Arc::new(Mutex::new(sender))), Jobs(receiver))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Dataplane) -> T + Send + 'static,
    ) -> T {
        let (turn, (report, outcome)) = (self.0.clone().lock_owned().await, oneshot::channel());
        let sender = turn.clone();
        let _ = sender.send(Box::new(move |dataplane| {
            let _turn = turn;
            let _ = report.send(work(dataplane));
        }));
        outcome.await.expect("the thread lasts as long as the dataplane")
    }
}

impl Jobs {
    /// Nobody waits for the thread's end: the state is whole wherever a change is cut off.
    pub fn spawn(self, dataplane: Weak<Dataplane>) -> io::Result<()> {
        thread::Builder::new()
            .name("compiler".into())
            .spawn(move || self.serve(&dataplane))
            .map(drop)
    }

    fn serve(self, dataplane: &Weak<Dataplane>) {
        let (mut due, mut has_freed_much) = (Instant::now() + INTERVAL, false);
        loop {
            let job = self.0.recv_timeout(due.saturating_duration_since(Instant::now()));
            let Some(dataplane) = dataplane.upgrade() else { return };
            let start = Instant::now();
            if start >= due {
                dataplane.tend_state();
                if std::mem::take(&mut has_freed_much) {
                    sys::return_free_memory();
                }
                due = Instant::now() + INTERVAL;
            }
            match job {
                Ok(job) => job(&dataplane),
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => return,
            }
            has_freed_much |= start.elapsed() > LONG;
        }
    }
}

impl Dataplane {
    /// Has `write` fill in a draft, and commits that. Only the compiler's thread may call it, or the
    /// start before there is one.
    pub(super) fn with_draft<T>(
        &self,
        write: impl FnOnce(&mut Draft) -> Result<T, Error>,
    ) -> Result<(T, Applied), Error> {
        let mut draft = self.balancer.lock().draft();
        let outcome = write(&mut draft);
        let mut balancer = self.balancer.lock();
        let applied = balancer.commit(draft, self.clock.now());
        loop {
            MutexGuard::bump(&mut balancer);
            if balancer.settle(self.clock.now()) {
                return outcome.map(|outcome| (outcome, applied));
            }
        }
    }

    pub(super) fn tend_state(&self) {
        if self.keeper.is_some() {
            let _ = self.with_draft(|draft| {
                draft.tend_store(self.clock.now());
                Ok(())
            });
        }
    }
}

//! Copies packets out of the workers, for `sidelane capture`.
//!
//! A capture gives each worker a `CaptureSession`: a filter, and rings for the copies. The worker hands
//! it back once nobody reads the rings, so that it is freed elsewhere.

mod filter;
mod pcapng;
mod session;
mod worker;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use pcapng::PcapngWriter;
use session::{CaptureSession, CopyReader};
use sidelane_api::messages::CaptureQuery;
use sidelane_api::validate::Problem;
pub use worker::WorkerCaptures;

use crate::dpdk::Clock;

pub const MOST_CAPTURES: usize = 4;
/// A worker looks for sessions more often than this, even when it sleeps.
const TURN: Duration = Duration::from_millis(1);
/// A worker that is stuck must not hold up the capture of the others.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the workers share with those who start captures.
pub struct Captures {
    /// By worker: the sessions that it has yet to take.
    new: Box<[ArrayQueue<Box<CaptureSession>>]>,
    /// By worker: those that it has handed back.
    ended: Box<[ArrayQueue<Box<CaptureSession>>]>,
    running: AtomicUsize,
}

pub enum CaptureRefusal {
    Invalid(Problem),
    TooMany,
}

impl Captures {
    pub fn new(workers: usize) -> Arc<Self> {
        let queues = || (0..workers).map(|_| ArrayQueue::new(MOST_CAPTURES)).collect();
        Arc::new(Self { new: queues(), ended: queues(), running: AtomicUsize::new(0) })
    }

    /// Frees one session for each worker, as they come back.
    fn collect(&self) {
        for queue in &self.ended {
            while queue.pop().is_none() {
                thread::sleep(TURN);
            }
        }
        self.running.fetch_sub(1, Relaxed);
    }
}

/// A running capture. Dropping it ends it.
pub struct Capture {
    captures: Arc<Captures>,
    /// By worker.
    readers: Vec<CopyReader>,
    /// By port, the packets that the workers had no time or room for.
    missed: Arc<[AtomicU64]>,
    writer: PcapngWriter,
}

impl Capture {
    /// Returns once the workers are copying. `names` are those of all ports.
    pub fn start(
        captures: Arc<Captures>,
        names: &[String],
        clock: Clock,
        query: &CaptureQuery,
    ) -> Result<Self, CaptureRefusal> {
        let find = |name: &String| {
            names.iter().position(|known| known == name).ok_or_else(|| {
                let remedy = format!("choose among {}", names.join(", "));
                Problem::new("port", format_args!("there is no port `{name}`"), remedy)
            })
        };
        // As for tcpdump.
        let is_one = |name: &&String| *name != "any" || names.contains(name);
        let port = query.port.as_ref().filter(is_one).map(find).transpose();
        let port = port.map_err(CaptureRefusal::Invalid)?;
        let missed: Arc<[AtomicU64]> = names.iter().map(|_| AtomicU64::new(0)).collect();
        let pair = |_| {
            Ok(CaptureSession::new(filter::compile(&query.filter)?, port, query, missed.clone()))
        };
        let pairs: Result<(Vec<_>, Vec<_>), _> = captures.new.iter().map(pair).collect();
        let (sessions, readers) = pairs.map_err(CaptureRefusal::Invalid)?;

        let one_more = |running| (running < MOST_CAPTURES).then_some(running + 1);
        if captures.running.fetch_update(Relaxed, Relaxed, one_more).is_err() {
            return Err(CaptureRefusal::TooMany);
        }
        for (queue, session) in captures.new.iter().zip(sessions) {
            assert!(queue.push(session).is_ok(), "there is room for every running capture");
        }
        let start = Instant::now();
        while captures.new.iter().any(|queue| !queue.is_empty()) && start.elapsed() < PATIENCE {
            thread::sleep(TURN);
        }
        let writer = PcapngWriter::new(names, clock);
        Ok(Self { captures, readers, missed, writer })
    }

    /// The next blocks of the pcapng stream, or none if nothing has happened.
    ///
    /// `backend_of` names the backend of a frame, given its port and its snapshot's generation.
    pub fn read(&mut self, backend_of: impl Fn(usize, &[u8], u64) -> Option<String>) -> Vec<u8> {
        for (port, missed) in self.missed.iter().enumerate() {
            self.writer.missed(port, missed.load(Relaxed));
        }
        let mut copies = Vec::new();
        for (worker, reader) in self.readers.iter_mut().enumerate() {
            copies.extend(reader.take().map(|(record, bytes)| (worker, record, bytes)));
        }
        copies.sort_by_key(|(_, record, _)| record.cycles);
        for (worker, record, bytes) in copies {
            let backend = record
                .is_to_be_explained()
                .then(|| backend_of(record.port, &bytes, record.generation));
            self.writer.packet(worker, &record, &bytes, backend.flatten());
        }
        self.writer.take()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let captures = self.captures.clone();
        thread::spawn(move || captures.collect());
    }
}

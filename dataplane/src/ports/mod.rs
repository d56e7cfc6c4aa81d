//! Opens the configured ports, and keeps them connected from a thread of their own.

mod card;
mod device;
pub mod environment;
mod filters;
mod plan;
mod port;
mod rss;
mod variable;
mod virtio_user;
mod watchdog;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
pub use device::Kind;
pub use filters::Filters;
use parking_lot::Mutex;
pub use plan::{Plan, is_on, near_cpus};
pub use port::Facts;
use port::Port;
pub use rss::RssPolicy;

use crate::dpdk::{Counters, Eal, Gate};

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(25);
/// How long to wait for the thread, which a peer that hangs can hold up inside a driver.
const PATIENCE: Duration = Duration::from_secs(2);

/// Names and values.
type Xstats = Vec<(String, u64)>;

enum Request {
    /// Dropping the sender is the answer.
    Count(Sender<()>),
    Close(Sender<()>),
    Filter(usize, Filters),
    Xstats(Sender<Vec<Xstats>>),
}

pub struct Ports {
    pub facts: Vec<Facts>,
    gate: Arc<Gate>,
    counters: Arc<Mutex<Vec<Counters>>>,
    requests: Sender<Request>,
}

impl Ports {
    pub fn open(eal: Eal, gate: &Arc<Gate>, plans: Vec<Plan>) -> Result<Self> {
        for plan in &plans {
            Port::prepare(plan).with_context(|| format!("port `{}`", plan.name))?;
        }
        let open = |(index, plan): (usize, Plan)| {
            let context = format!("port `{}`", plan.name);
            Port::open(eal, gate, index, plan).context(context)
        };
        let (mut ports, facts): (Vec<_>, Vec<_>) =
            plans.into_iter().enumerate().map(open).collect::<Result<_>>()?;
        ports.iter_mut().for_each(Port::maintain);

        let counters = Arc::new(Mutex::new(vec![Counters::default(); ports.len()]));
        let (requests, inbox) = mpsc::channel();
        let published = counters.clone();
        std::thread::Builder::new()
            .name("ports".into())
            .spawn(move || supervise(ports, &inbox, &published))?;
        Ok(Self { facts, gate: gate.clone(), counters, requests })
    }

    pub fn counters(&self) -> Vec<Counters> {
        self.ask(Request::Count);
        self.counters.lock().clone()
    }

    /// By port. Empty if the thread doesn't answer in time.
    pub fn xstats(&self) -> Vec<Xstats> {
        let (reply, answer) = mpsc::channel();
        let _ = self.requests.send(Request::Xstats(reply));
        answer.recv_timeout(PATIENCE).unwrap_or_default()
    }

    pub fn pause(&self, paused: bool) {
        self.gate.pause(paused);
    }

    pub fn is_paused(&self) -> bool {
        self.gate.is_paused()
    }

    /// Whether frames can pass: the link is up, and forwarding hasn't been stopped.
    pub fn is_open(&self, port: usize) -> bool {
        self.facts[port].link.queues() > 0 && !self.is_paused()
    }

    pub fn set_filters(&self, port: usize, filters: Filters) {
        let _ = self.requests.send(Request::Filter(port, filters));
    }

    /// Stops the devices, which tells their peers and removes their socket files.
    pub fn close(&self) {
        if !self.ask(Request::Close) {
            tracing::warn!("a port's peer doesn't answer; leaving it to notice the exit");
        }
    }

    /// Whether the answer came in time.
    fn ask(&self, request: fn(Sender<()>) -> Request) -> bool {
        let (done, answer) = mpsc::channel();
        let _ = self.requests.send(request(done));
        answer.recv_timeout(PATIENCE) != Err(RecvTimeoutError::Timeout)
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        self.ask(Request::Close);
    }
}

fn supervise(mut ports: Vec<Port>, inbox: &Receiver<Request>, counters: &Mutex<Vec<Counters>>) {
    loop {
        match inbox.recv_timeout(MAINTENANCE_INTERVAL) {
            Ok(Request::Count(_done)) => {
                let fresh = ports.iter_mut().map(Port::counters).collect();
                *counters.lock() = fresh;
            }
            Ok(Request::Filter(port, filters)) => ports[port].set_filters(filters),
            Ok(Request::Xstats(reply)) => _ = reply.send(ports.iter().map(Port::xstats).collect()),
            Ok(Request::Close(_done)) => return drop(ports),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        ports.iter_mut().for_each(Port::maintain);
    }
}

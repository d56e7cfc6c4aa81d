//! Opens the configured ports, and keeps them connected from a thread of their own.

mod card;
mod device;
pub mod eal_options;
mod filters;
mod plan;
mod pools;
mod port;
mod rss;
mod variable;
mod virtio_user;
mod watchdog;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result};
pub use device::DeviceKind;
pub use filters::RxFilters;
use parking_lot::Mutex;
pub use plan::{PortPlan, is_on, near_cpus};
pub use pools::PoolPlan;
pub use port::PortFacts;
use port::{OpenPort, PortPool};
pub use rss::RssPolicy;

use crate::dpdk::{Eal, PortAccess, PortCounters};
use crate::host::socket_file;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(25);
/// How long to wait for the thread, which a peer that hangs can hold up inside a driver.
const PATIENCE: Duration = Duration::from_secs(2);

/// Names and values.
type Xstats = Vec<(String, u64)>;

enum PortRequest {
    /// Dropping the sender is the answer.
    Count(Sender<()>),
    Close(Sender<()>),
    Filter(usize, RxFilters),
    Xstats(Sender<Vec<Xstats>>),
}

pub struct OpenPorts {
    pub facts: Vec<PortFacts>,
    pub access: Arc<PortAccess>,
    counters: Arc<Mutex<Vec<PortCounters>>>,
    requests: Sender<PortRequest>,
}

impl OpenPorts {
    pub fn open(eal: Eal, access: &Arc<PortAccess>, plans: Vec<PortPlan>) -> Result<Self> {
        // Ports may share the socket file of an earlier run, so those go before any port opens.
        for plan in &plans {
            let Some(path) = plan.device.listens_on() else { continue };
            socket_file::clear(path).with_context(|| format!("port `{}`", plan.name))?;
        }
        let mut pools: Vec<_> =
            PoolPlan::all(&plans).into_iter().map(|pool| PortPool::new(pool, &plans)).collect();
        let open = |(index, plan): (usize, PortPlan)| {
            let context = format!("port `{}`", plan.name);
            let pool = pools.iter_mut().find(|pool| pool.serves(index)).expect("each has a pool");
            OpenPort::open(eal, access, index, plan, pool).context(context)
        };
        let (mut ports, facts): (Vec<_>, Vec<_>) =
            plans.into_iter().enumerate().map(open).collect::<Result<_>>()?;
        ports.iter_mut().for_each(OpenPort::maintain);

        let counters = Arc::new(Mutex::new(vec![PortCounters::default(); ports.len()]));
        let (requests, inbox) = mpsc::channel();
        let published = counters.clone();
        std::thread::Builder::new()
            .name("ports".into())
            .spawn(move || supervise(ports, &inbox, &published))?;
        Ok(Self { facts, access: access.clone(), counters, requests })
    }

    pub fn counters(&self) -> Vec<PortCounters> {
        self.ask(PortRequest::Count);
        self.counters.lock().clone()
    }

    /// By port. Empty if the thread doesn't answer in time.
    pub fn xstats(&self) -> Vec<Xstats> {
        let (reply, answer) = mpsc::channel();
        let _ = self.requests.send(PortRequest::Xstats(reply));
        answer.recv_timeout(PATIENCE).unwrap_or_default()
    }

    /// Whether frames can pass: the link is up, and forwarding hasn't been stopped.
    pub fn is_open(&self, port: usize) -> bool {
        self.facts[port].link.queues() > 0 && !self.access.is_paused()
    }

    pub fn set_filters(&self, port: usize, filters: RxFilters) {
        let _ = self.requests.send(PortRequest::Filter(port, filters));
    }

    /// Stops the devices, which tells their peers and removes their socket files.
    pub fn close(&self) {
        if !self.ask(PortRequest::Close) {
            tracing::warn!("a port's peer doesn't answer; leaving it to notice the exit");
        }
    }

    /// Whether the answer came in time.
    fn ask(&self, request: fn(Sender<()>) -> PortRequest) -> bool {
        let (done, answer) = mpsc::channel();
        let _ = self.requests.send(request(done));
        answer.recv_timeout(PATIENCE) != Err(RecvTimeoutError::Timeout)
    }
}

impl Drop for OpenPorts {
    fn drop(&mut self) {
        self.ask(PortRequest::Close);
    }
}

fn supervise(
    mut ports: Vec<OpenPort>,
    inbox: &Receiver<PortRequest>,
    counters: &Mutex<Vec<PortCounters>>,
) {
    loop {
        match inbox.recv_timeout(MAINTENANCE_INTERVAL) {
            Ok(PortRequest::Count(_done)) => {
                let fresh = ports.iter_mut().map(OpenPort::counters).collect();
                *counters.lock() = fresh;
            }
            Ok(PortRequest::Filter(port, filters)) => ports[port].set_filters(filters),
            Ok(PortRequest::Xstats(reply)) => {
                _ = reply.send(ports.iter().map(OpenPort::xstats).collect())
            }
            Ok(PortRequest::Close(_done)) => return drop(ports),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {}
        }
        ports.iter_mut().for_each(OpenPort::maintain);
    }
}

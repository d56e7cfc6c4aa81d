//! memif ports that survive their peers.
//!
//! The driver connects and disconnects on DPDK's interrupt thread, and unmaps the rings without
//! regard to a worker that is reading them. `dpdk-sys` routes its handlers through `guard`, which
//! takes the workers out of the memif ports first.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};

use anyhow::{Result, bail, ensure};
use dpdk_sys as sys;
use parking_lot::Mutex;

use super::{Eal, Ethdev, EthdevSetup, PortResources, ProbedDevice};

/// By port number. Every call into the driver but the bursts is made under this lock.
static PORTS: Mutex<BTreeMap<usize, MemifState>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemifRole {
    Server,
    Client,
    ZeroCopyClient,
}

struct MemifState {
    device: Ethdev,
    role: MemifRole,
    setup: EthdevSetup,
    /// The interrupt handles of the receive and the transmit queue, pair by pair.
    handles: Vec<*const sys::rte_intr_handle>,
    /// A client's control channel, and how often the link had come up when it was opened.
    attempt: Option<(u64, u64)>,
    /// What the server said as it hung up.
    farewell: Option<String>,
}

// SAFETY: the handles are read only under the lock, while the device exists.
unsafe impl Send for MemifState {}

impl MemifState {
    /// Opens the queue pairs that the peer has given rings. The driver would read the rest at
    /// offset 0, which is the first queue's ring.
    fn reopen(&self) {
        // SAFETY: the handles of the configured queues live as long as the device.
        let has_ring = |&handle: &_| unsafe { sys::sl_memif_queue_has_ring(handle) };
        let pairs = self.handles.chunks(2).take(self.device.live_queues().into());
        let queues = pairs.take_while(|pair| pair.iter().all(has_ring)).count() as u16;
        let PortResources { access, index, link, .. } = &self.device.resources;
        // SAFETY: the caller has closed the port. The rings stay until a handler runs or the device
        // stops, and both close it first.
        unsafe { access.open(*index, self.device.id, queues) };
        link.set_queues(queues);
    }

    /// The driver leaves a client that has lost its server disconnected for good. This stops such a
    /// one, and returns whether the driver has lost buffers with its rings.
    fn clear_ended_attempt(&mut self) -> Result<bool> {
        // SAFETY: a port is reached only through `PORTS`, whose lock keeps the driver out.
        let has_ended = |(channel, _): &mut _| unsafe { !sys::sl_memif_channel_is_open(*channel) };
        let Some((_, ups_before)) = self.attempt.take_if(has_ended) else { return Ok(false) };
        self.device.stop();
        let farewell = self.farewell.take();
        if self.device.resources.link.ups() == ups_before {
            self.refused(farewell.as_deref().unwrap_or("no reason given"))?;
        }
        Ok(self.role == MemifRole::ZeroCopyClient)
    }

    fn dial(&mut self) -> Result<()> {
        if self.role != MemifRole::Server && self.attempt.is_none() {
            let ups = self.device.resources.link.ups();
            self.device.start()?;
            // SAFETY: the lock is held.
            self.attempt = Some((unsafe { sys::sl_memif_last_channel() }, ups));
        }
        Ok(())
    }

    /// A DPDK server greets with room for 255 queues, then hangs up on more than it has.
    fn refused(&mut self, reason: &str) -> Result<()> {
        let queues = self.device.queues;
        if queues > 1 && reason == "Invalid ring index" {
            self.device.configure(EthdevSetup { queues: queues - 1, ..self.setup })?;
        }
        bail!("the memif server hung up on an offer of {queues} queue pairs: {reason}")
    }

    fn note_farewell(&mut self) {
        let Some((channel, _)) = self.attempt else { return };
        // SAFETY: the lock is held, and the result is null or a terminated string.
        unsafe {
            let reason = sys::sl_memif_farewell(channel);
            if !reason.is_null() {
                self.farewell = Some(CStr::from_ptr(reason).to_string_lossy().into());
            }
        }
    }
}

unsafe extern "C" fn guard(handler: sys::rte_intr_callback_fn, argument: *mut c_void) {
    let mut ports = PORTS.lock();
    // A listener outlives its port, and must not be served once that is gone.
    let (Some(handler), false) = (handler, ports.is_empty()) else { return };
    for MemifState { device, .. } in ports.values() {
        device.resources.access.close(device.resources.index);
    }
    // SAFETY: this is the call that the interrupt thread was about to make.
    unsafe { handler(argument) };
    for port in ports.values_mut() {
        port.note_farewell();
        port.reopen();
    }
}

/// Makes free again the buffers that a stopped zero-copy client did not give back.
fn reclaim_buffers(ports: &BTreeMap<usize, MemifState>, stopped: &PortResources) {
    let sharers = || ports.values().filter(|port| port.device.resources.pool == stopped.pool);
    sharers().for_each(|port| _ = stopped.access.close(port.device.resources.index));
    stopped.access.recall_packets();
    // SAFETY: only zero-copy clients share this pool, all are closed, and the lock keeps their driver
    // out. Other drivers copy its packets or are given copies. Workers have dropped theirs in
    // `follow`, and take new ones only for a packet or an open queue of one of these ports.
    unsafe { sys::sl_pool_reclaim(stopped.pool.as_ptr()) };
    sharers().filter(|port| port.attempt.is_some()).for_each(MemifState::reopen);
}

/// A memif port. Dropping one closes them all, as they may share a listener.
pub struct Memif(usize);

impl Memif {
    pub fn open(
        eal: Eal,
        devargs: &str,
        role: MemifRole,
        resources: PortResources,
        setup: EthdevSetup,
    ) -> Result<Self> {
        let mut ports = PORTS.lock();
        // SAFETY: the lock is held, and `guard` may run on any thread.
        let guarded = unsafe { sys::sl_memif_guard(Some(guard)) };
        ensure!(guarded, "this build lacks the memif guard; link DPDK dynamically");
        // SAFETY: the pool is never freed.
        let addressable = unsafe { sys::sl_pool_in_first_region(resources.pool.as_ptr()) };
        ensure!(
            addressable || role != MemifRole::ZeroCopyClient,
            "zero-copy needs the packet pool on huge pages of one size and NUMA node; reserve \
             more of the smallest size, or drop `zero-copy=yes`"
        );
        let index = resources.index;
        let mut device = Ethdev::new(ProbedDevice::new(eal, devargs)?, resources);
        device.configure(setup)?;
        let mut handles = Vec::new();
        // SAFETY: reads a variable of this thread.
        device.set_up_queues(setup, || handles.push(unsafe { sys::sl_memif_last_queue() }))?;
        if role == MemifRole::Server {
            device.start()?;
        }
        ports.insert(
            index,
            MemifState { device, role, setup, handles, attempt: None, farewell: None },
        );
        Ok(Self(index))
    }

    /// Has a client without a connection try for one.
    pub fn maintain(&self) -> Result<()> {
        let mut ports = PORTS.lock();
        if ports.get_mut(&self.0).map_or(Ok(false), MemifState::clear_ended_attempt)? {
            reclaim_buffers(&ports, &ports[&self.0].device.resources);
        }
        ports.get_mut(&self.0).map_or(Ok(()), MemifState::dial)
    }

    pub fn with_device<T>(&self, read: impl FnOnce(&Ethdev) -> T) -> Option<T> {
        PORTS.lock().get(&self.0).map(|port| read(&port.device))
    }
}

impl Drop for Memif {
    fn drop(&mut self) {
        PORTS.lock().clear();
    }
}

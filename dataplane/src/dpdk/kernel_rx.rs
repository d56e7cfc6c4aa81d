//! Finishes the frames that come from a kernel interface, before a worker sees them.
//!
//! DPDK's drivers pass a frame on without the kernel's notes about it. So on an AF_PACKET port the
//! driver only sends, and a callback on each receive queue reads sockets of ours.

use std::ffi::c_void;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use crossbeam_utils::CachePadded;
use dpdk_sys as sys;
use sidelane_engine::Packet;
use sidelane_engine::offload::{Partial, Pieces};

use super::log::{checked, errno_if};
use super::{Ethdev, Mbuf, Mempool, PortCounters};
use crate::host::packet_socket::{PacketSocket, RxBatch, RxFrame, SocketSetup};

/// What a queue's worker and the port's thread share.
struct KernelRxQueue {
    sockets: Vec<PacketSocket>,
    packets: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    no_buffers: AtomicU64,
}

/// The port's side of its receive queues.
pub struct KernelRx {
    queues: Vec<Arc<CachePadded<KernelRxQueue>>>,
    missed: AtomicU64,
}

impl KernelRx {
    /// Has the device's queues receive through it for as long as the process lasts.
    pub fn attach(ethdev: &Ethdev, setup: SocketSetup) -> Result<Self> {
        let all_sockets = PacketSocket::open(setup).context("cannot receive from the interface")?;
        let mut queues = Vec::new();
        for (queue, sockets) in (0..).zip(all_sockets) {
            let [packets, bytes, errors, no_buffers] = Default::default();
            let shared = KernelRxQueue { sockets, packets, bytes, errors, no_buffers };
            let shared = Arc::new(CachePadded::new(shared));
            queues.push(shared.clone());
            let (pool, batch) = (ethdev.resources.pool, RxBatch::new());
            let reader =
                Box::new(KernelRxReader { shared, setup, pool, batch, turn: 0, current: None });
            // SAFETY: the reader is `Send` and never freed, and only this queue's callback has it.
            unsafe { ethdev.on_receive(queue, Some(read), Box::into_raw(reader).cast())? };
        }
        Ok(Self { queues, missed: AtomicU64::new(0) })
    }

    fn total(&self, counter: impl Fn(&KernelRxQueue) -> &AtomicU64) -> u64 {
        self.queues.iter().map(|shared| counter(shared).load(Relaxed)).sum()
    }

    /// Those of receiving, which the driver knows nothing of.
    pub fn counters(&self) -> PortCounters {
        let sockets = self.queues.iter().flat_map(|shared| &shared.sockets);
        self.missed.fetch_add(sockets.map(PacketSocket::take_missed).sum(), Relaxed);
        let (rx_errors, rx_nombuf) = (self.total(|it| &it.errors), self.total(|it| &it.no_buffers));
        PortCounters {
            rx_packets: self.total(|shared| &shared.packets),
            rx_bytes: self.total(|shared| &shared.bytes),
            rx_dropped: self.missed.load(Relaxed) + rx_errors + rx_nombuf,
            rx_errors,
            rx_nombuf,
            ..PortCounters::default()
        }
    }

    /// Puts its counters in the place of the driver's.
    pub fn amend(&self, xstats: &mut [(String, u64)]) {
        let all = self.counters();
        let mut own = vec![
            ("rx_good_packets".into(), all.rx_packets),
            ("rx_good_bytes".into(), all.rx_bytes),
            ("rx_missed_errors".into(), all.rx_dropped - all.rx_errors - all.rx_nombuf),
            ("rx_errors".into(), all.rx_errors),
            ("rx_mbuf_allocation_errors".into(), all.rx_nombuf),
        ];
        for (queue, shared) in self.queues.iter().enumerate() {
            own.push((format!("rx_q{queue}_packets"), shared.packets.load(Relaxed)));
            own.push((format!("rx_q{queue}_bytes"), shared.bytes.load(Relaxed)));
        }
        for (name, value) in xstats {
            *value = own.iter().find(|(own, _)| own == name).map_or(*value, |(_, own)| *own);
        }
    }
}

/// A worker's side of one receive queue.
struct KernelRxReader {
    shared: Arc<CachePadded<KernelRxQueue>>,
    setup: SocketSetup,
    pool: Mempool,
    batch: RxBatch,
    /// The socket to read next. They take turns, so that a flood on one can't starve the others.
    turn: usize,
    /// A large segment may fill more than one burst.
    current: Option<(RxFrame, Pieces)>,
}

impl KernelRxReader {
    /// Gives `deliver` up to `most` packets.
    fn receive(&mut self, most: usize, mut deliver: impl FnMut(Mbuf)) {
        let (mut packets, mut bytes, sockets) = (0, 0, self.shared.sockets.len());
        // A bit for each socket that may have more.
        let mut undrained = (1_u8 << sockets) - 1;
        // Frames that give no packet count too, so that a flood of them can't keep the worker here.
        let mut lost = 0;
        while packets + lost < most {
            if let Some((arrival, pieces)) = &mut self.current {
                if let Some(packet) = pieces.next(self.batch.frame(arrival), &mut self.pool) {
                    (packets, bytes) = (packets + 1, bytes + packet.length());
                    deliver(packet);
                } else {
                    self.shared.no_buffers.fetch_add(1, Relaxed);
                    lost += 1;
                }
                self.current.take_if(|(_, pieces)| pieces.is_done());
            } else if let Some(arrival) = self.batch.pop() {
                let (frame, SocketSetup { mtu, room, .. }) =
                    (self.batch.frame(&arrival), self.setup);
                let pieces = Pieces::of(frame, arrival.unfinished, mtu.into(), room.into());
                self.current = pieces.map(|pieces| (arrival, pieces));
                if self.current.is_none() {
                    self.shared.errors.fetch_add(1, Relaxed);
                    lost += 1;
                }
            } else if undrained == 0 {
                break;
            } else {
                self.turn = (self.turn + 1) % sockets;
                if undrained & 1 << self.turn == 0 {
                    continue;
                }
                match self.batch.refill(&self.shared.sockets[self.turn]) {
                    Ok(true) => {}
                    Err(error) if error.kind() == ErrorKind::InvalidInput => {
                        self.shared.errors.fetch_add(1, Relaxed);
                        lost += 1;
                    }
                    _ => undrained &= !(1 << self.turn),
                }
            }
        }
        if packets > 0 {
            self.shared.packets.fetch_add(packets as u64, Relaxed);
            self.shared.bytes.fetch_add(bytes as u64, Relaxed);
        }
    }
}

unsafe extern "C" fn read(
    _port: u16,
    _queue: u16,
    packets: *mut *mut sys::rte_mbuf,
    mut count: u16,
    most: u16,
    reader: *mut c_void,
) -> u16 {
    // SAFETY: it is this queue's reader, and one thread at a time polls a queue.
    let reader = unsafe { &mut *reader.cast::<KernelRxReader>() };
    reader.receive((most - count).into(), |packet| {
        // SAFETY: the array has room for `most`, and `Mbuf` is a transparent pointer.
        unsafe { packets.cast::<Mbuf>().add(count.into()).write(packet) };
        count += 1;
    });
    count
}

unsafe extern "C" fn finish_checksums(
    _port: u16,
    _queue: u16,
    packets: *mut *mut sys::rte_mbuf,
    count: u16,
    _most: u16,
    _: *mut c_void,
) -> u16 {
    // SAFETY: the driver has just put so many there, and `Mbuf` is a transparent pointer.
    for packet in unsafe { std::slice::from_raw_parts_mut(packets.cast::<Mbuf>(), count.into()) } {
        if let Some(partial) = Partial::recognize(packet.head()) {
            partial.finish(packet.head_mut());
        }
    }
    count
}

impl Ethdev {
    /// For AF_XDP, which can't be told which checksums are unfinished.
    pub fn recognize_unfinished_checksums(&self) -> Result<()> {
        (0..self.queues).try_for_each(|queue| {
            // SAFETY: the callback ignores its argument.
            unsafe { self.on_receive(queue, Some(finish_checksums), std::ptr::null_mut()) }
        })
    }

    /// # Safety
    /// `argument` must suit `callback` for as long as the device exists.
    unsafe fn on_receive(
        &self,
        queue: u16,
        callback: sys::rte_rx_callback_fn,
        argument: *mut c_void,
    ) -> Result<()> {
        checked(|| {
            // SAFETY: DPDK lets a callback be added to a queue that is being polled.
            let added = unsafe { sys::rte_eth_add_rx_callback(self.id, queue, callback, argument) };
            errno_if(added.is_null())
        })
    }
}

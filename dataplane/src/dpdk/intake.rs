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
use super::{Counters, Ethdev, Mbuf, Mempool};
use crate::host::packet_socket::{Arrival, Batch, PacketSocket, Wish};

#[derive(Clone, Copy)]
pub struct IntakeSetup {
    /// The interface's index.
    pub interface: i32,
    pub mtu: u16,
    /// The longest frame that a packet buffer holds.
    pub room: u16,
    /// What the kernel may keep for each socket.
    pub buffer_bytes: usize,
    /// Whether the port's own frames stay out of sight of packet sockets.
    pub bypasses_qdisc: bool,
}

/// What a queue's worker and the port's thread share.
struct Tap {
    sockets: Vec<PacketSocket>,
    packets: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    no_buffers: AtomicU64,
}

/// The port's side of its receive queues.
pub struct Intake {
    taps: Vec<Arc<CachePadded<Tap>>>,
    missed: AtomicU64,
}

impl Intake {
    /// Has the device's queues receive through it for as long as the process lasts.
    pub fn attach(ethdev: &Ethdev, setup: IntakeSetup) -> Result<Self> {
        let IntakeSetup { interface, buffer_bytes, bypasses_qdisc: outgoing, .. } = setup;
        let wish = Wish { interface, queues: ethdev.queues, buffer_bytes, outgoing };
        let queues = PacketSocket::open(wish).context("cannot receive from the interface")?;
        let mut taps = Vec::new();
        for (queue, sockets) in (0..).zip(queues) {
            let [packets, bytes, errors, no_buffers] = Default::default();
            let tap = Tap { sockets, packets, bytes, errors, no_buffers };
            let tap = Arc::new(CachePadded::new(tap));
            taps.push(tap.clone());
            let (pool, batch) = (ethdev.wiring.pool, Batch::new());
            let reader = Box::new(Reader { tap, setup, pool, batch, turn: 0, current: None });
            // SAFETY: the reader is `Send` and never freed, and only this queue's callback has it.
            unsafe { ethdev.on_receive(queue, Some(read), Box::into_raw(reader).cast())? };
        }
        Ok(Self { taps, missed: AtomicU64::new(0) })
    }

    fn total(&self, counter: impl Fn(&Tap) -> &AtomicU64) -> u64 {
        self.taps.iter().map(|tap| counter(tap).load(Relaxed)).sum()
    }

    /// Those of receiving, which the driver knows nothing of.
    pub fn counters(&self) -> Counters {
        let sockets = self.taps.iter().flat_map(|tap| &tap.sockets);
        self.missed.fetch_add(sockets.map(PacketSocket::take_missed).sum(), Relaxed);
        let (rx_errors, rx_nombuf) = (self.total(|it| &it.errors), self.total(|it| &it.no_buffers));
        Counters {
            rx_packets: self.total(|tap| &tap.packets),
            rx_bytes: self.total(|tap| &tap.bytes),
            rx_dropped: self.missed.load(Relaxed) + rx_errors + rx_nombuf,
            rx_errors,
            rx_nombuf,
            ..Counters::default()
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
        for (queue, tap) in self.taps.iter().enumerate() {
            own.push((format!("rx_q{queue}_packets"), tap.packets.load(Relaxed)));
            own.push((format!("rx_q{queue}_bytes"), tap.bytes.load(Relaxed)));
        }
        for (name, value) in xstats {
            *value = own.iter().find(|(own, _)| own == name).map_or(*value, |(_, own)| *own);
        }
    }
}

/// A worker's side of one receive queue.
struct Reader {
    tap: Arc<CachePadded<Tap>>,
    setup: IntakeSetup,
    pool: Mempool,
    batch: Batch,
    /// The socket to read next. They take turns, so that a flood on one can't starve the others.
    turn: usize,
    /// A large segment may fill more than one burst.
    current: Option<(Arrival, Pieces)>,
}

impl Reader {
    /// Gives `deliver` up to `most` packets.
    fn receive(&mut self, most: usize, mut deliver: impl FnMut(Mbuf)) {
        let (mut packets, mut bytes, sockets) = (0, 0, self.tap.sockets.len());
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
                    self.tap.no_buffers.fetch_add(1, Relaxed);
                    lost += 1;
                }
                self.current.take_if(|(_, pieces)| pieces.is_done());
            } else if let Some(arrival) = self.batch.pop() {
                let (frame, IntakeSetup { mtu, room, .. }) =
                    (self.batch.frame(&arrival), self.setup);
                let pieces = Pieces::of(frame, arrival.unfinished, mtu.into(), room.into());
                self.current = pieces.map(|pieces| (arrival, pieces));
                if self.current.is_none() {
                    self.tap.errors.fetch_add(1, Relaxed);
                    lost += 1;
                }
            } else if undrained == 0 {
                break;
            } else {
                self.turn = (self.turn + 1) % sockets;
                if undrained & 1 << self.turn == 0 {
                    continue;
                }
                match self.batch.refill(&self.tap.sockets[self.turn]) {
                    Ok(true) => {}
                    Err(error) if error.kind() == ErrorKind::InvalidInput => {
                        self.tap.errors.fetch_add(1, Relaxed);
                        lost += 1;
                    }
                    _ => undrained &= !(1 << self.turn),
                }
            }
        }
        if packets > 0 {
            self.tap.packets.fetch_add(packets as u64, Relaxed);
            self.tap.bytes.fetch_add(bytes as u64, Relaxed);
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
    let reader = unsafe { &mut *reader.cast::<Reader>() };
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

//! The generator's end of the link: one queue pair, the port's MAC and a VLAN tag.

use std::sync::Arc;

use sidelane_api::config::Mac;
use sidelane_engine::{Packet, Pool};
use sidelane_packets::{BURST, Stamper};

use crate::dpdk::{LinkState, Mbuf, Mempool, WorkerQueues};
use crate::ports::PortFacts;

/// The bytes of an Ethernet header's two addresses, and of the VLAN tag that may follow them.
const MACS: usize = 12;
const TAG: usize = 4;

pub struct GeneratorLink {
    pub mac: Mac,
    queues: WorkerQueues,
    link: Arc<LinkState>,
    pool: Mempool,
    vlan: Option<u16>,
    /// Empty between calls, so that the port can be taken away at any of them.
    packets: Vec<Mbuf>,
}

impl GeneratorLink {
    pub fn new(queues: WorkerQueues, port: &PortFacts, vlan: Option<u16>) -> Self {
        let packets = Vec::with_capacity(BURST);
        Self { mac: port.mac, queues, link: port.link.clone(), pool: port.pool, vlan, packets }
    }

    pub fn is_up(&self) -> bool {
        self.link.queues() > 0
    }

    /// Shows `take` a burst of frames, and returns how many. The port's thread waits for this
    /// call whenever a peer comes or goes.
    pub fn receive(&mut self, mut take: impl FnMut(&[u8])) -> usize {
        _ = self.queues.follow(|| {});
        if let Some(mut queue) = self.queues.queue(0) {
            queue.receive(&mut self.packets, BURST as u16);
        }
        let count = self.packets.len();
        for packet in self.packets.drain(..) {
            if packet.head().len() == packet.length() {
                take(packet.head());
            } else {
                take(&packet.segments().collect::<Vec<_>>().concat());
            }
        }
        count
    }

    pub fn send_frame(&mut self, frame: &[u8]) {
        if let Some(mut packet) = self.pool.allocate(frame.len()) {
            packet.head_mut().copy_from_slice(frame);
            self.packets.push(packet);
            self.flush();
        }
    }

    /// Sends a frame of each flow, and returns how many of the first the port took.
    pub fn send_flows(&mut self, stamper: &mut Stamper, flows: &[u32], time: u32) -> usize {
        let room = stamper.longest();
        self.packets.extend(flows.iter().map_while(|_| self.pool.allocate(room)));
        let flows = &flows[..self.packets.len()];
        let mut heads = self.packets.iter_mut().map(Mbuf::head_mut);
        let mut buffers: [_; BURST] = std::array::from_fn(|_| heads.next().unwrap_or_default());
        stamper.write(flows, time, &mut buffers);
        let lengths = buffers.map(|buffer| buffer.len());
        for (packet, length) in self.packets.iter_mut().zip(lengths) {
            packet.truncate(length);
            packet.head_mut()[6..MACS].copy_from_slice(&self.mac.0);
        }
        self.flush()
    }

    fn flush(&mut self) -> usize {
        if let Some([high, low]) = self.vlan.map(u16::to_be_bytes) {
            for packet in &mut self.packets {
                assert!(packet.prepend(TAG), "a new buffer has headroom");
                let head = packet.head_mut();
                head.copy_within(TAG..TAG + MACS, 0);
                head[MACS..MACS + TAG].copy_from_slice(&[0x81, 0, high, low]);
            }
        }
        let offered = self.packets.len();
        if let Some(mut queue) = self.queues.queue(0) {
            queue.send(&mut self.packets);
        }
        offered - self.packets.drain(..).count()
    }
}

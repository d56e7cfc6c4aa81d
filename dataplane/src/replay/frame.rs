//! The engine's packets in a replay, where a snap length may have cut their ends off.

use sidelane_engine::{HeapPacket, HeapPool, Packet, Pool};

use super::link::has_headers;

/// The engine sees zeros for the bytes that were not captured. They are left out again when the
/// frame is written.
pub struct ReplayFrame {
    packet: HeapPacket,
    missing: usize,
}

impl ReplayFrame {
    pub fn new(mut bytes: Vec<u8>, missing: usize) -> Self {
        // Zeros in place of headers would be a made-up flow, so such a frame stays short.
        let missing = if has_headers(&bytes) { missing } else { 0 };
        bytes.resize(bytes.len() + missing, 0);
        Self { packet: HeapPacket::new(&bytes), missing }
    }

    pub fn known_bytes(&self) -> Vec<u8> {
        let mut bytes = self.packet.to_vec();
        bytes.truncate(bytes.len() - self.missing);
        bytes
    }
}

impl Packet for ReplayFrame {
    fn head(&self) -> &[u8] {
        self.packet.head()
    }

    fn head_mut(&mut self) -> &mut [u8] {
        self.packet.head_mut()
    }

    fn length(&self) -> usize {
        self.packet.length()
    }

    fn segments(&self) -> impl Iterator<Item = &[u8]> {
        self.packet.segments()
    }

    fn prepend(&mut self, bytes: usize) -> bool {
        self.packet.prepend(bytes)
    }

    fn trim_front(&mut self, bytes: usize) {
        self.packet.trim_front(bytes);
    }

    fn truncate(&mut self, length: usize) {
        self.missing = self.missing.saturating_sub(self.length().saturating_sub(length));
        self.packet.truncate(length);
    }
}

pub struct ReplayPool;

impl Pool for ReplayPool {
    type Packet = ReplayFrame;

    fn allocate(&mut self, length: usize) -> Option<ReplayFrame> {
        HeapPool.allocate(length).map(|packet| ReplayFrame { packet, missing: 0 })
    }
}

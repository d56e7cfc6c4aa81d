//! A packet in any number of segments.

use sidelane_engine::{Packet, Pool};

const HEADROOM: usize = 128;

pub struct Chain {
    buffer: Vec<u8>,
    /// Where each segment starts in `buffer`.
    starts: Vec<usize>,
}

impl Chain {
    pub fn whole(frame: &[u8]) -> Self {
        Self::cut(frame, &[])
    }

    /// A new segment starts at each of the ascending offsets that is inside the frame.
    pub fn cut(frame: &[u8], offsets: &[usize]) -> Self {
        let inside = offsets.iter().copied().filter(|offset| (1..frame.len()).contains(offset));
        let starts = std::iter::once(0).chain(inside).map(|offset| HEADROOM + offset).collect();
        Self { buffer: [&[0; HEADROOM], frame].concat(), starts }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.buffer[self.starts[0]..].to_vec()
    }

    fn segment(&self, index: usize) -> std::ops::Range<usize> {
        self.starts[index]..self.starts.get(index + 1).copied().unwrap_or(self.buffer.len())
    }
}

impl Packet for Chain {
    fn head(&self) -> &[u8] {
        &self.buffer[self.segment(0)]
    }

    fn head_mut(&mut self) -> &mut [u8] {
        let head = self.segment(0);
        &mut self.buffer[head]
    }

    fn length(&self) -> usize {
        self.buffer.len() - self.starts[0]
    }

    fn segments(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.starts.len()).map(|index| &self.buffer[self.segment(index)])
    }

    fn prepend(&mut self, bytes: usize) -> bool {
        self.starts[0].checked_sub(bytes).map(|start| self.starts[0] = start).is_some()
    }

    fn trim_front(&mut self, bytes: usize) {
        self.starts[0] += bytes;
    }

    fn truncate(&mut self, length: usize) {
        let end = self.starts[0] + length;
        self.buffer.truncate(end);
        self.starts.truncate(self.starts.partition_point(|&start| start < end).max(1));
    }
}

pub struct Chains;

impl Pool for Chains {
    type Packet = Chain;

    fn allocate(&mut self, length: usize) -> Option<Chain> {
        Some(Chain::whole(&vec![0xee; length]))
    }
}

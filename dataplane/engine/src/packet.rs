//! Packet buffers, as far as the engine needs to know them.

/// One Ethernet frame, perhaps in several segments. Dropping it frees it.
pub trait Packet: Sized {
    /// The first segment, in which the engine expects all headers.
    fn head(&self) -> &[u8];

    fn head_mut(&mut self) -> &mut [u8];

    /// The length of all segments together.
    fn length(&self) -> usize;

    fn segments(&self) -> impl Iterator<Item = &[u8]>;

    /// Grows the frame at its front. Returns false, with nothing changed, if there is no room.
    fn prepend(&mut self, bytes: usize) -> bool;

    /// Takes bytes off the front of the first segment.
    fn trim_front(&mut self, bytes: usize);

    /// Shortens the frame to `length`.
    fn truncate(&mut self, length: usize);

    /// Starts loading the first bytes of the frame, for writing.
    fn prefetch(&self) {}
}

/// Where the frames that the engine makes come from.
pub trait Pool {
    type Packet: Packet;

    /// A frame of `length` unspecified bytes in one segment.
    fn allocate(&mut self, length: usize) -> Option<Self::Packet>;
}

/// The frame's bytes from `offset` on, piece by piece.
pub(crate) fn pieces_from(packet: &impl Packet, mut offset: usize) -> impl Iterator<Item = &[u8]> {
    packet.segments().map(move |segment| {
        let skipped = offset.min(segment.len());
        offset -= skipped;
        &segment[skipped..]
    })
}

/// Fills `target` with the frame's bytes from `offset` on.
pub(crate) fn copy_from(packet: &impl Packet, offset: usize, mut target: &mut [u8]) {
    for piece in pieces_from(packet, offset) {
        let (filled, rest) = target.split_at_mut(piece.len().min(target.len()));
        filled.copy_from_slice(&piece[..filled.len()]);
        target = rest;
    }
}

/// A frame in ordinary memory, for replay and tests.
#[derive(Clone, Debug)]
pub struct HeapPacket {
    buffer: Vec<u8>,
    start: usize,
}

impl HeapPacket {
    /// As much as DPDK leaves in front of a received frame.
    const HEADROOM: usize = 128;

    pub fn new(frame: &[u8]) -> Self {
        Self { buffer: [&[0; Self::HEADROOM], frame].concat(), start: Self::HEADROOM }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.head().to_vec()
    }
}

impl Packet for HeapPacket {
    #[inline]
    fn head(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    #[inline]
    fn head_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..]
    }

    #[inline]
    fn length(&self) -> usize {
        self.buffer.len() - self.start
    }

    fn segments(&self) -> impl Iterator<Item = &[u8]> {
        std::iter::once(self.head())
    }

    #[inline]
    fn prepend(&mut self, bytes: usize) -> bool {
        self.start.checked_sub(bytes).map(|start| self.start = start).is_some()
    }

    #[inline]
    fn trim_front(&mut self, bytes: usize) {
        self.start += bytes;
    }

    #[inline]
    fn truncate(&mut self, length: usize) {
        self.buffer.truncate(self.start + length);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct HeapPool;

impl Pool for HeapPool {
    type Packet = HeapPacket;

    fn allocate(&mut self, length: usize) -> Option<HeapPacket> {
        let start = HeapPacket::HEADROOM;
        Some(HeapPacket { buffer: vec![0; start + length], start })
    }
}

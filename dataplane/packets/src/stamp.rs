//! Frames that say in their last bytes when they were sent.
//!
//! No forwarding mode touches the end of a packet, so a stamp is found without knowing about
//! tunnels or NAT, and frames may be lost or reordered on the way.

use crate::make::{IP, Maker, Stage, fold, put, sum};
use crate::traffic::{Protocol, Traffic};

const LENGTH: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    /// Tells these frames from other traffic, and from those of an earlier run.
    pub run: u16,
    pub flow: u32,
    /// In the sender's own unit.
    pub time: u32,
}

impl Stamp {
    pub(crate) fn read(frame: &[u8]) -> Option<Self> {
        let &[r0, r1, f0, f1, f2, f3, time @ ..] = frame.last_chunk::<LENGTH>()?;
        Some(Self {
            run: u16::from_be_bytes([r0, r1]),
            flow: u32::from_be_bytes([f0, f1, f2, f3]),
            time: u32::from_be_bytes(time),
        })
    }

    /// Fills the zeros at the end of `segment`, and mends its checksum.
    fn write(self, protocol: Protocol, segment: &mut [u8]) {
        let at = segment.len() - LENGTH;
        put(segment, at, self.run.to_be_bytes());
        put(segment, at + 2, self.flow.to_be_bytes());
        put(segment, at + 6, self.time.to_be_bytes());
        let checksum_at = match protocol {
            Protocol::Udp => 6,
            Protocol::Tcp => 16,
            Protocol::Sctp => {
                put(segment, 8, [0; 4]);
                let crc = crc32c::crc32c(segment);
                return put(segment, 8, crc.to_le_bytes());
            }
        };
        let old = u16::from_ne_bytes([segment[checksum_at], segment[checksum_at + 1]]);
        // The byte before a stamp at an odd offset is payload too, and zero.
        let new = !fold(u32::from(!old) + sum(&segment[at & !1..]));
        let means_none = new == 0 && protocol == Protocol::Udp;
        put(segment, checksum_at, if means_none { u16::MAX } else { new }.to_ne_bytes());
    }
}

/// A [`Maker`] whose frames are stamped.
pub struct Stamper {
    maker: Maker,
    protocol: Protocol,
    transport: usize,
    run: u16,
}

impl Stamper {
    pub fn new(traffic: Traffic, stage: Stage, run: u16) -> Self {
        let transport = IP + if traffic.vip.is_ipv4() { 20 } else { 40 };
        let maker = Maker::with_spare(traffic, stage, LENGTH);
        Self { maker, protocol: traffic.protocol, transport, run }
    }

    /// The room that `write` needs.
    pub fn longest(&self) -> usize {
        self.maker.longest()
    }

    /// Writes a frame of each flow, and shortens each buffer to its frame.
    pub fn write(&mut self, flows: &[u32], time: u32, buffers: &mut [&mut [u8]]) {
        self.maker.write(flows, buffers);
        for (&flow, frame) in flows.iter().zip(buffers) {
            Stamp { run: self.run, flow, time }.write(self.protocol, &mut frame[self.transport..]);
        }
    }
}

//! Notices a client that keeps connecting from one port to a backend that takes no new flows.
//!
//! Without NAT the backend's RST isn't seen, so its entry looks like one running connection with
//! stray SYNs. Only sequence numbers tell them apart: after a real SYN, the client goes on from it.

use crate::conntrack::Signal;

const FLOWS: usize = 1024;
/// An attempt that is older than this has become a connection to protect.
const RECENT_SECONDS: u64 = 60;

#[derive(Clone, Copy, Default)]
struct Attempt {
    /// The hash of its flow.
    flow: u64,
    second: u64,
    sequence: u32,
    was_followed: bool,
}

/// One worker's. A flow that is pushed out takes another attempt to be noticed.
pub struct Reconnects(Box<[Attempt]>);

impl Reconnects {
    pub fn new() -> Self {
        Self(vec![Attempt::default(); FLOWS].into())
    }

    /// Takes a segment of a running connection, and says whether it is the SYN of another.
    #[cold]
    pub fn notice(&mut self, flow: u64, signal: Signal, sequence: u32, second: u64) -> bool {
        let last = &mut self.0[(flow >> 32) as usize % FLOWS];
        let is_known = last.flow == flow && second <= last.second + RECENT_SECONDS;
        if signal != Signal::Open {
            last.was_followed |= is_known && sequence == last.sequence.wrapping_add(1);
        } else if !is_known || sequence != last.sequence {
            let attempt = Attempt { flow, second, sequence, was_followed: false };
            return std::mem::replace(last, attempt).was_followed && is_known;
        }
        false
    }
}

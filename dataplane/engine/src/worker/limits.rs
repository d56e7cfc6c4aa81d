//! Rate limits on the answers that one worker makes.

use crate::Time;
use crate::snapshot::NetworkId;

/// After a burst of this many answers, one is allowed each millisecond.
const BURST: u64 = 200;

/// Each kind has its own allowance on each network, so that a flood of pings, say, can't silence
/// path MTU discovery.
#[derive(Clone, Copy)]
pub enum AnswerClass {
    Ping,
    Refusal,
    TimeExceeded,
    TooBig,
}

const KINDS: usize = 4;

/// Holds, for each allowance, the millisecond at which it will be whole again.
pub struct RateLimits(Box<[u64]>);

impl RateLimits {
    pub fn new() -> Self {
        Self(vec![0; NetworkId::LIMIT as usize * KINDS].into())
    }

    pub fn allows(&mut self, network: NetworkId, answer: AnswerClass, now: Time) -> bool {
        let now = now.as_millis();
        let whole_at = &mut self.0[network.index() * KINDS + answer as usize];
        let allowed = whole_at.saturating_sub(now) < BURST;
        if allowed {
            *whole_at = (*whole_at).max(now).saturating_add(1);
        }
        allowed
    }
}

//! What an operator does by hand: stopping and starting, and flushing.

use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::CounterSet;
use sidelane_engine::Flush;

use super::Dataplane;

impl Dataplane {
    /// Returns whether that is a change. To the other threads a stopped port has no link, so the
    /// balancer gives up its VIPs as it would then.
    pub fn set_forwarding(&self, running: bool) -> bool {
        let _switch = self.forwarding_switch.lock();
        if self.ports.access.is_paused() != running {
            return false;
        }
        if running {
            self.clear_counters(CounterSet::Forwarding, None);
            tracing::info!("forwarding was started again");
        } else {
            tracing::warn!("forwarding was stopped through the socket");
        }
        self.ports.access.pause(!running);
        for port in (0..self.ports.facts.len()).filter(|_| running) {
            self.balancer.lock().link_up(port, self.clock.now());
        }
        true
    }

    /// Returns the connections that it removed. The lock is held for a slice at a time.
    pub fn flush(&self, filter: &ConnectionFilter) -> u64 {
        let mut flush = Flush::default();
        let mut balancer = self.balancer.lock();
        while balancer.flush(&mut flush, filter, self.clock.now()) {
            parking_lot::MutexGuard::bump(&mut balancer);
        }
        drop(balancer);
        tracing::info!(connections = flush.connections, "flushed through the socket");
        flush.connections
    }
}

//! A graceful stop: the flows go to the peers first, and the traffic after them.

use std::io;
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use super::Dataplane;

const POLL: Duration = Duration::from_millis(10);
/// For peers to take the addresses, for the last flows to reach them, and for BIRD's farewell.
const PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_HANDOVER: Duration = Duration::from_secs(10);
/// Traffic has left when nothing was forwarded for this long. A router takes longer to act on a
/// withdrawal than a neighbour on an announcement.
const QUIET_AFTER_ARP: Duration = Duration::from_millis(300);
const QUIET_AFTER_BGP: Duration = Duration::from_secs(1);
/// Some traffic never leaves, such as that of a VIP that no other replica has.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

impl Dataplane {
    /// Returns when the process may end, which for a lone balancer is at once.
    pub async fn leave(self: Arc<Self>) -> io::Result<()> {
        // Not a blocking task, for which the runtime would wait even after a second signal.
        let leaving = thread::Builder::new().name("stop".into()).spawn(move || self.step_down())?;
        while !leaving.is_finished() {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    fn step_down(&self) {
        let failover = &self.failover;
        self.hand_over(LONGEST_HANDOVER);
        let quiet = match (failover.bgp.is_speaking(), failover.has_addresses_to_hand_over()) {
            (true, _) => Some(QUIET_AFTER_BGP),
            (false, true) => Some(QUIET_AFTER_ARP),
            (false, false) => None,
        };
        failover.withdraw();
        if let Some(quiet) = quiet {
            tracing::info!("withdrawing; a second signal stops at once");
            if !within(PATIENCE, || {
                !failover.has_addresses_to_hand_over() && !failover.bgp.is_announcing()
            }) {
                tracing::warn!("not every address was taken over or withdrawn in time");
            }
            self.drain(quiet);
            self.hand_over(PATIENCE);
        }
        failover.bgp.close();
        within(PATIENCE, || !failover.bgp.has_networks());
    }

    /// Gives the peers every flow, however young.
    fn hand_over(&self, patience: Duration) {
        if self.sync.as_ref().is_some_and(|sync| !sync.hand_over(patience)) {
            tracing::warn!("not every peer has confirmed that it has this replica's flows");
        }
    }

    /// Goes on forwarding what still comes.
    fn drain(&self, quiet: Duration) {
        let mut last = (None, Instant::now());
        within(LONGEST_DRAIN, || {
            let forwarded = Some(self.balancer.lock().totals().forwarded);
            if last.0 != forwarded {
                last = (forwarded, Instant::now());
            }
            last.1.elapsed() >= quiet
        });
    }
}

/// Whether the condition came true in time.
fn within(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(POLL);
    }
    true
}

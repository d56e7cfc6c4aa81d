//! Notices when a replica comes back to a network after others may have served its traffic, and
//! whether it has fetched their flows since.

use std::time::Duration;

use sidelane_api::config::{Bgp, BgpPeer};

use crate::Time;
use crate::peers::{PAUSE, Progress, ReloadRequest, SyncState};

#[derive(Default)]
pub struct AbsenceWatch {
    /// When it was last able to take traffic, if it ever was.
    present: Option<Time>,
    has_been_unfit: bool,
    /// The last request for flows, and the last after an absence that the routers may have noticed.
    request: ReloadRequest,
    request_for_routes: ReloadRequest,
}

impl AbsenceWatch {
    /// Call it at every tick. At the end of an absence, it returns the length of that.
    pub fn mark(
        &mut self,
        is_fit: bool,
        bgp: Option<&Bgp>,
        sync_state: &SyncState,
        now: Time,
    ) -> Option<Duration> {
        let was_unfit = std::mem::replace(&mut self.has_been_unfit, !is_fit);
        if !is_fit {
            return None;
        }
        let absence = now.since(self.present.replace(now).unwrap_or(now));
        if !was_unfit && absence < PAUSE {
            return None;
        }
        self.request = sync_state.request();
        // While the routers have sent the traffic here all along, to withdraw would only move it.
        if was_unfit || bgp.is_some_and(|bgp| may_end_a_session(absence, bgp)) {
            self.request_for_routes = self.request;
        }
        (self.request != ReloadRequest::default()).then_some(absence)
    }

    pub fn progress(&self, sync_state: &SyncState) -> Progress {
        sync_state.progress(self.request)
    }

    pub fn may_announce(&self, sync_state: &SyncState) -> bool {
        sync_state.progress(self.request_for_routes) >= Progress::Overdue
    }
}

/// A pause may begin just before a packet is due: the first of five for BFD, or of three for BGP.
fn may_end_a_session(pause: Duration, bgp: &Bgp) -> bool {
    let notices = |peer: &BgpPeer| peer.bfd && pause >= 4 * bgp.bfd_interval();
    pause >= bgp.hold_time() * 2 / 3 || bgp.peers.iter().any(notices)
}

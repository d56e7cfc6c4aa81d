//! Where flow sync meets the configuration.

use sidelane_api::config::{Config, FlowSync};

use super::Dataplane;

impl Dataplane {
    /// The list of peers is the one part of `sync` that can change while the balancer runs.
    pub(super) fn follow_peers(&self, new: Option<FlowSync>) {
        if let Some((syncer, new)) = self.sync.as_ref().zip(new) {
            syncer.set_peers_of_file(new.peers);
        }
    }

    pub(super) fn sync_setting(&self) -> Option<FlowSync> {
        let peers = self.sync.as_ref()?.peers_of_file();
        Some(FlowSync { peers, ..self.settings.sync.clone()? })
    }
}

/// The part of `sync` that is fixed at start.
pub fn fixed_part(config: &Config) -> Option<impl PartialEq> {
    config.sync.as_ref().map(|sync| (sync.listen, &sync.secret_file))
}

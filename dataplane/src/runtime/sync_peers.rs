//! Where flow sync meets the configuration.

use sidelane_api::config::{Config, FlowSync};
use sidelane_api::difference::Difference;

use super::Dataplane;

impl Dataplane {
    /// The list of peers is the one part of `sync` that can change while the balancer runs.
    pub(super) fn follow_peers(&self, new: Option<FlowSync>) {
        if let Some((syncer, new)) = self.sync.as_ref().zip(new) {
            syncer.set_peers_of_file(new.peers);
        }
    }

    /// What [`Self::follow_peers`] would change.
    pub(super) fn other_peers(&self, new: Option<&FlowSync>) -> Vec<Difference> {
        let both = self.sync_setting().zip(new).filter(|(old, new)| old.peers != new.peers);
        Vec::from_iter(both.map(|(old, new)| Difference {
            key: "sync.peers".into(),
            old: old.peers.into(),
            new: new.peers.clone().into(),
        }))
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

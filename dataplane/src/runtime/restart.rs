//! Which configuration a balancer starts with.

use sidelane_api::config::Config;
use sidelane_api::messages::Applied;
use sidelane_engine::Error;

use super::{Dataplane, Omitted};
use crate::state::FileDigest;

impl Dataplane {
    /// Applies the file, unless what was restored outranks it and still fits the ports.
    pub(super) fn begin(&self, file: Config, restored_outranks_file: bool) -> Result<(), Error> {
        if restored_outranks_file {
            let restored = self.config();
            let differs = !file.networks.is_empty() && !is_same(&restored, &file);
            match self.apply(restored, Omitted::Keeps) {
                Ok(_) if differs => {
                    tracing::info!(
                        "keeping the changes made through the socket; SIGHUP undoes them"
                    );
                    return Ok(());
                }
                Ok(_) => return Ok(()),
                Err(error) => tracing::warn!(
                    "the configuration that was applied last no longer fits the ports, so the \
                     file's replaces it:\n{error}"
                ),
            }
        }
        self.apply_from_file(file, Omitted::Keeps).map(drop)
    }

    /// Also notes what the file has, so that the next start can tell whether it has changed.
    pub(super) fn apply_from_file(&self, file: Config, omitted: Omitted) -> Result<Applied, Error> {
        let note = self.keeper.as_ref().map(|keeper| (keeper, FileDigest::of(&file)));
        let applied = self.apply(file, omitted)?;
        note.inspect(|(keeper, digest)| keeper.note_file(*digest));
        Ok(applied)
    }
}

/// `restored` has its services in the order of their names.
fn is_same(restored: &Config, file: &Config) -> bool {
    let mut services: Vec<_> = file.services.iter().collect();
    services.sort_by_key(|service| &service.name);
    restored.networks == file.networks && restored.services.iter().eq(services)
}

//! The configuration file against what came through the socket, at the start and on SIGHUP.

use std::path::Path;

use sidelane_api::config::Config;
use sidelane_api::difference::{self, Difference};
use sidelane_api::load::ConfigSource;
use sidelane_api::messages::Applied;
use sidelane_api::validate::{Problem, legible};
use sidelane_engine::{Author, Error, FreeMemory, RunningConfig};

use super::changes::{MOST_LOGGED, Omitted};
use super::{ConfigManager, revisions};
use crate::host::memory;
use crate::state::FileDigest;

type Amended = Result<Config, Vec<Problem>>;

impl ConfigManager {
    /// Applies the file, unless what was restored outranks it and still fits the ports.
    pub(super) fn begin(
        &mut self,
        file: Config,
        restored_outranks_file: bool,
    ) -> Result<(), Error> {
        let restored = self.dataplane.config();
        self.dataplane.revisions.note(revisions::of(&file, None));
        self.dataplane.revisions.note(revisions::of(&restored, None));
        // Whether they came from an earlier file is not known any more.
        self.departs_from_file = !restored.networks.is_empty();
        if restored_outranks_file {
            let differs = !file.networks.is_empty()
                && (!difference::of_networks(&restored.networks, &file.networks).is_empty()
                    || difference::of_services(restored.services.iter(), file.services.iter())
                        .next()
                        .is_some());
            let fits = self.check_settings(&restored, Omitted::Keeps);
            match fits
                .and_then(|()| self.replace(restored, Author::Operator, FreeMemory::UNLIMITED))
            {
                Ok(_) => {
                    self.departs_from_file = differs || file.networks.is_empty();
                    if differs {
                        tracing::info!(
                            "keeping the changes made through the socket; SIGHUP undoes all but drains"
                        );
                    }
                    return Ok(());
                }
                Err(error) => tracing::warn!(
                    "the configuration that was applied last no longer fits the ports, so the \
                     file's replaces it:\n{error}"
                ),
            }
        }
        // There is no traffic yet that a refusal would save.
        self.apply_from_file(file, Omitted::Keeps, FreeMemory::UNLIMITED).map(drop)
    }

    /// Reads the file again, and logs what came of it. `amend` applies the command line to it.
    pub fn reload(&mut self, path: &Path, amend: impl Fn(Config) -> Amended) {
        match self.read_again(path, amend) {
            Ok(Some(Applied { generation, services_changed, .. })) => {
                tracing::info!(generation, services_changed, "reloaded {}", path.display());
            }
            Ok(None) => tracing::info!("the file has no networks; those from the socket stay"),
            Err(error) => tracing::error!("not reloaded, and nothing has changed:\n{error}"),
        }
    }

    /// `None` if the file leaves the tables to the socket.
    fn read_again(
        &mut self,
        path: &Path,
        amend: impl Fn(Config) -> Amended,
    ) -> anyhow::Result<Option<Applied>> {
        let source = ConfigSource::file(path)?;
        let config = source.config_within(memory::room().heap())?;
        let config = amend(config).map_err(|problems| source.locate(problems))?;
        let outcome = if !self.file_has_tables && config.networks.is_empty() {
            self.check_settings(&config, Omitted::IsDefault).map(|()| {
                self.dataplane.follow_peers(config.sync);
                None
            })
        } else {
            let revision = revisions::of(&config, Some(path));
            self.apply_from_file(config, Omitted::IsDefault, memory::room())
                .inspect(|_| self.dataplane.revisions.note(revision))
                .inspect(|_| self.file_has_tables = true)
                .map(Some)
        };
        outcome.map_err(|error| match error {
            Error::Invalid(problems) => source.locate(problems).into(),
            other => other.into(),
        })
    }

    /// Also notes what the file has, so that the next start can tell whether it has changed.
    fn apply_from_file(
        &mut self,
        file: Config,
        omitted: Omitted,
        free: FreeMemory,
    ) -> Result<Applied, Error> {
        self.check_settings(&file, omitted)?;
        let note = self.dataplane.store.clone().map(|store| (store, FileDigest::of(&file)));
        let before = self.dataplane.running_config();
        let applied = self.replace(file, Author::File, free)?;
        note.inspect(|(store, digest)| store.note_file(*digest));
        if std::mem::take(&mut self.departs_from_file) {
            let after = self.dataplane.running_config();
            log_overridden(&before, &after);
        }
        Ok(applied)
    }
}

fn log_overridden(before: &RunningConfig, after: &RunningConfig) {
    let mut all = difference::of_networks(&before.networks(), &after.networks())
        .into_iter()
        .chain(difference::of_services(before.services(), after.services()));
    let log = |difference: Difference| {
        tracing::warn!("the file undoes what was in force: {}", legible(difference));
    };
    all.by_ref().take(MOST_LOGGED).for_each(log);
    if all.next().is_some() {
        tracing::warn!("the file undoes more than these {MOST_LOGGED} settings");
    }
}

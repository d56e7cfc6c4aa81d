//! The configuration file against what came through the socket, at the start and on SIGHUP.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use sidelane_api::config::Config;
use sidelane_api::difference::{self, Difference};
use sidelane_api::load::Source;
use sidelane_api::messages::Applied;
use sidelane_api::validate::{Problem, legible};
use sidelane_engine::{Author, Error, InForce, Room};

use super::changes::{MOST_LOGGED, Omitted};
use super::{Dataplane, revisions};
use crate::host::memory;
use crate::state::FileDigest;

type Amended = Result<Config, Vec<Problem>>;

impl Dataplane {
    /// Applies the file, unless what was restored outranks it and still fits the ports.
    pub(super) fn begin(&self, file: Config, restored_outranks_file: bool) -> Result<(), Error> {
        let restored = self.config();
        self.revisions.note(revisions::of(&file, None));
        self.revisions.note(revisions::of(&restored, None));
        // Whether they came from an earlier file is not known any more.
        self.departs_from_file.store(!restored.networks.is_empty(), Relaxed);
        if restored_outranks_file {
            let differs = !file.networks.is_empty()
                && (!difference::of_networks(&restored.networks, &file.networks).is_empty()
                    || difference::of_services(restored.services.iter(), file.services.iter())
                        .next()
                        .is_some());
            let fits = self.check_settings(&restored, Omitted::Keeps);
            match fits.and_then(|()| self.replace(restored, Author::Operator, Room::UNLIMITED)) {
                Ok(_) => {
                    self.departs_from_file.store(differs || file.networks.is_empty(), Relaxed);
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
        self.apply_from_file(file, Omitted::Keeps, Room::UNLIMITED).map(drop)
    }

    /// Reads the file again, and logs what came of it. `amend` applies the command line to it.
    pub fn reload(&self, path: &Path, amend: impl Fn(Config) -> Amended) {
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
        &self,
        path: &Path,
        amend: impl Fn(Config) -> Amended,
    ) -> anyhow::Result<Option<Applied>> {
        let source = Source::file(path)?;
        let config = source.config_within(memory::room().heap())?;
        let config = amend(config).map_err(|problems| source.locate(problems))?;
        let outcome = if !self.file_has_tables.load(Relaxed) && config.networks.is_empty() {
            self.check_settings(&config, Omitted::IsDefault).map(|()| {
                self.follow_peers(config.sync);
                None
            })
        } else {
            let revision = revisions::of(&config, Some(path));
            self.apply_from_file(config, Omitted::IsDefault, memory::room())
                .inspect(|_| self.revisions.note(revision))
                .inspect(|_| self.file_has_tables.store(true, Relaxed))
                .map(Some)
        };
        outcome.map_err(|error| match error {
            Error::Invalid(problems) => source.locate(problems).into(),
            other => other.into(),
        })
    }

    /// Also notes what the file has, so that the next start can tell whether it has changed.
    fn apply_from_file(
        &self,
        file: Config,
        omitted: Omitted,
        room: Room,
    ) -> Result<Applied, Error> {
        self.check_settings(&file, omitted)?;
        let note = self.keeper.as_ref().map(|keeper| (keeper, FileDigest::of(&file)));
        let before = self.balancer.lock().in_force();
        let applied = self.replace(file, Author::File, room)?;
        note.inspect(|(keeper, digest)| keeper.note_file(*digest));
        if self.departs_from_file.swap(false, Relaxed) {
            let after = self.balancer.lock().in_force();
            log_overridden(&before, &after);
        }
        Ok(applied)
    }
}

fn log_overridden(before: &InForce, after: &InForce) {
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

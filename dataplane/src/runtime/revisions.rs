//! What files held when they were applied or saved. By this `save` tells a file that is merely
//! behind the balancer from one with edits that it would undo.

use std::path::Path;

use parking_lot::Mutex;
use sidelane_api::config::Config;
use sidelane_api::messages::Revision;

use crate::state::FileDigest;

const MOST_REVISIONS: usize = 1000;

/// The oldest first, and only the latest of each file.
#[derive(Default)]
pub struct Revisions(Mutex<Vec<Revision>>);

impl Revisions {
    pub fn note(&self, new: Revision) {
        let mut all = self.0.lock();
        all.retain(|old| old.file != new.file || (new.file.is_none() && old.digest != new.digest));
        if all.len() == MOST_REVISIONS {
            // The first is that of the balancer's own file.
            all.remove(1);
        }
        all.push(new);
    }

    pub fn list(&self) -> Vec<Revision> {
        self.0.lock().clone()
    }
}

pub fn of(config: &Config, file: Option<&Path>) -> Revision {
    let file = file.and_then(|path| path.canonicalize().ok());
    Revision {
        digest: FileDigest::of(config).hex(),
        file: file.map(|path| path.to_string_lossy().into()),
    }
}

/// To put back what a file had before its latest revision is an edit too.
pub fn is_known(revision: &Revision, all: &[Revision]) -> bool {
    let latest = all.iter().rposition(|it| it.file.is_some() && it.file == revision.file);
    all[latest.unwrap_or(0)..].iter().any(|it| it.digest == revision.digest)
}

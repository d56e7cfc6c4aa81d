//! A configuration's bytes, kept so that what is found wrong later can be given its line too.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Error, MAX_BYTES, read};
use crate::config::Config;
use crate::validate::{self, Problem};

pub struct Source {
    name: String,
    content: Vec<u8>,
    /// Where relative paths in it start, unless that is the working directory.
    directory: Option<PathBuf>,
}

impl Source {
    pub fn file(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let absolute = std::path::absolute(path).ok();
        let directory = absolute.and_then(|path| path.parent()?.canonicalize().ok());
        match File::open(path) {
            Ok(file) => Ok(Self { directory, ..Self::stream(&name, file)? }),
            Err(cause) => Err(unreadable(&name, cause)),
        }
    }

    /// Reads a pipe or the like. Errors call it `name`.
    pub fn stream(name: &str, source: impl Read) -> Result<Self, Error> {
        let mut content = Vec::new();
        match source.take(MAX_BYTES as u64 + 1).read_to_end(&mut content) {
            Ok(_) => Ok(Self { name: name.into(), content, directory: None }),
            Err(cause) => Err(unreadable(name, cause)),
        }
    }

    /// Parses and validates it.
    pub fn config(&self) -> Result<Config, Error> {
        self.config_within(u64::MAX)
    }

    /// Likewise, unless that would take more than `room` bytes of memory.
    pub fn config_within(&self, room: u64) -> Result<Config, Error> {
        let mut config: Config = read(&self.name, &self.content, room, validate::config)?;
        if let (Some(sync), Some(directory)) = (&mut config.sync, &self.directory) {
            sync.secret_file = directory.join(&sync.secret_file);
        }
        Ok(config)
    }

    /// Gives their lines to the problems that a machine or a balancer has with [`Self::config`].
    pub fn locate(&self, problems: Vec<Problem>) -> Error {
        let outcome = read(&self.name, &self.content, u64::MAX, |_: &Config| problems);
        outcome.err().unwrap_or_else(|| Error::new(&self.name, "", []))
    }
}

fn unreadable(name: &str, cause: std::io::Error) -> Error {
    let cause = format!("cannot read it: {cause}");
    Error::of_whole(name, Problem::new("", cause, "give the path of a readable YAML or JSON file"))
}

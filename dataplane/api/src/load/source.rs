//! A configuration's bytes, kept so that what is found wrong later can be given its line too.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::{Error, MAX_BYTES, read, rewrite};
use crate::config::Config;
use crate::difference;
use crate::validate::{self, Problem};

/// Of a rewrite: one for the change, and more for the aliases that it has reached.
const MOST_STEPS: usize = 5;

pub struct ConfigSource {
    name: String,
    content: Vec<u8>,
    /// Where relative paths in it start, unless that is the working directory.
    directory: Option<PathBuf>,
}

impl ConfigSource {
    pub fn file(path: &Path) -> Result<Self, Error> {
        let name = path.display().to_string();
        let absolute = std::path::absolute(path).ok();
        let directory = absolute.and_then(|path| path.parent()?.canonicalize().ok());
        let file = File::open(path).map_err(|cause| unreadable(&name, cause))?;
        Ok(Self { directory, ..Self::stream(&name, file)? })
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
        if let Some(directory) = &self.directory {
            let bgp = config.networks.iter_mut().filter_map(|network| network.bgp.as_mut());
            let passwords = bgp.flat_map(|bgp| &mut bgp.peers).flat_map(|it| &mut it.password_file);
            for path in passwords.chain(config.sync.as_mut().map(|sync| &mut sync.secret_file)) {
                *path = directory.join(&path);
            }
        }
        Ok(config)
    }

    /// The content with `config` in the place of its own, and all else that a person wrote.
    /// With it comes `config` as that content has it, which may be in another order.
    pub fn rewritten(&self, config: &Config) -> Result<(Vec<u8>, Config), Error> {
        let refusal = |cause| {
            let remedy = "save to a new file, and carry the changes over by hand";
            Error::of_whole(&self.name, Problem::new("", cause, remedy))
        };
        let (mut content, mut current) = (self.content.clone(), self.config()?);
        for _ in 0..MOST_STEPS {
            if difference::is_none(&current, config) {
                return Ok((content, current));
            }
            let text = str::from_utf8(&content).map_err(|_| refusal("only UTF-8 can be edited"))?;
            let (mark, text) =
                text.split_at(text.len() - text.trim_start_matches('\u{feff}').len());
            let Some(text) = rewrite::step(text, &json!(current), &json!(config)) else { break };
            let (name, directory) = (self.name.clone(), self.directory.clone());
            let edited = Self { name, content: format!("{mark}{text}").into(), directory };
            let Ok(next) = edited.config() else { break };
            (content, current) = (edited.content, next);
        }
        Err(refusal("the changes can't be made without losing its anchors or its layout"))
    }

    pub fn content(&self) -> &[u8] {
        &self.content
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

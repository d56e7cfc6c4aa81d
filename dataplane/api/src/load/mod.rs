//! Reads configuration files and the socket's request bodies, as YAML or JSON.
//!
//! Bytes become text, text becomes a tree that knows its lines, and the model is read from the
//! tree. Whichever step objects names a key, and the tree gives that key's line.

mod error;
mod lenient;
mod scalars;
mod text;
mod tree;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use error::{Error, Located, Place};
use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::validate::{self, Problem};

/// The largest file or request body, and the most text that aliases may expand to.
pub const MAX_BYTES: usize = 32 << 20;
/// The most keys and values, counting each alias as what it stands for.
pub const MAX_VALUES: usize = 2_000_000;
/// How deep lists and mappings may nest.
pub const MAX_DEPTH: usize = 32;

/// Reads and validates a configuration file.
pub fn file(path: &Path) -> Result<Config, Error> {
    let name = path.display().to_string();
    match File::open(path) {
        Ok(file) => stream(&name, file),
        Err(cause) => Err(unreadable(&name, cause)),
    }
}

/// Reads and validates a configuration from a pipe or the like. Errors call it `name`.
pub fn stream(name: &str, source: impl Read) -> Result<Config, Error> {
    let mut content = Vec::new();
    match source.take(MAX_BYTES as u64 + 1).read_to_end(&mut content) {
        Ok(_) => bytes(name, &content),
        Err(cause) => Err(unreadable(name, cause)),
    }
}

/// Reads and validates a configuration. Errors call it `name`.
pub fn bytes(name: &str, content: &[u8]) -> Result<Config, Error> {
    read(name, content, validate::config)
}

/// Reads a request's body, without validating it.
pub fn body<T: DeserializeOwned>(content: &[u8]) -> Result<T, Error> {
    read("body", content, |_| Vec::new())
}

fn read<T: DeserializeOwned>(
    name: &str,
    content: &[u8],
    validate: impl FnOnce(&T) -> Vec<Problem>,
) -> Result<T, Error> {
    let text = text::decode(content).map_err(|problem| Error::of_whole(name, problem))?;
    let root = tree::parse(&text).map_err(|fault| Error::new(name, &text, [*fault]))?;
    let problems = match lenient::read(&root) {
        Ok(value) => match validate(&value) {
            none if none.is_empty() => return Ok(value),
            problems => problems,
        },
        Err(problem) => vec![problem],
    };
    let locate = |problem: Problem| Located { place: Some(root.locate(&problem.key)), problem };
    Err(Error::new(name, &text, problems.into_iter().map(locate)))
}

fn unreadable(name: &str, cause: std::io::Error) -> Error {
    let cause = format!("cannot read it: {cause}");
    Error::of_whole(name, Problem::new("", cause, "give the path of a readable YAML or JSON file"))
}

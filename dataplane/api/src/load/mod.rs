//! Reads configuration files and the socket's request bodies, as YAML or JSON.
//!
//! Bytes become text, text becomes a tree that knows its lines, and the model is read from the
//! tree. Whichever step objects names a key, and the tree gives that key's line.

mod error;
mod lenient;
mod rewrite;
mod scalars;
mod size;
mod source;
mod text;
mod tree;

pub use error::{Error, LineColumn, Located};
use serde::de::DeserializeOwned;
use size::Excess;
pub use source::ConfigSource;
use tree::ParseError;

use crate::config::Config;
use crate::validate::{self, Problem};

/// The largest file or request body, and the most text that aliases may expand to.
pub const MAX_BYTES: usize = 32 << 20;
/// The most keys and values, counting each alias as what it stands for.
const MAX_VALUES: usize = 2_000_000;
/// The most bytes of a name, or of any other single value.
const MAX_TEXT: usize = 4096;
/// How deep lists and mappings may nest.
const MAX_DEPTH: usize = 32;

/// Reads and validates a configuration. Errors call it `name`.
pub fn bytes(name: &str, content: &[u8]) -> Result<Config, Error> {
    read(name, content, u64::MAX, validate::config)
}

/// Reads a request's body, without validating it.
pub fn body<T: DeserializeOwned>(content: &[u8]) -> Result<T, Error> {
    body_within(content, u64::MAX)
}

/// Likewise, unless that would take more than `room` bytes of memory.
pub fn body_within<T: DeserializeOwned>(content: &[u8], room: u64) -> Result<T, Error> {
    // What programs send is plain JSON, which is read several times faster this way.
    if size::is_plain_json(content, room).map_err(|excess| Error::of_excess("body", excess))?
        && let Ok(value) = serde_json::from_slice(content)
    {
        return Ok(value);
    }
    read("body", content, room, |_| Vec::new())
}

fn read<T: DeserializeOwned>(
    name: &str,
    content: &[u8],
    room: u64,
    validate: impl FnOnce(&T) -> Vec<Problem>,
) -> Result<T, Error> {
    // Decoding holds two copies at a time.
    if 2 * content.len() as u64 > room {
        return Err(Error::of_excess(name, Excess::Memory(room)));
    }
    let text = text::decode(content).map_err(|problem| Error::of_whole(name, problem))?;
    let root = tree::parse(&text, room).map_err(|fault| match *fault {
        ParseError::At(located) => Error::new(name, &text, [located]),
        ParseError::Memory => Error::of_excess(name, Excess::Memory(room)),
    })?;
    let problems = match lenient::read(&root) {
        Ok(value) => match validate(&value) {
            none if none.is_empty() => return Ok(value),
            problems => validate::abridged(problems),
        },
        Err(problem) => vec![problem],
    };
    let locate = |problem: Problem| Located { place: Some(root.locate(&problem.key)), problem };
    Err(Error::new(name, &text, problems.into_iter().map(locate)))
}

//! Reads configuration files and the socket's request bodies.

use std::fmt;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::config::Config;
use crate::validate::{self, Problem};

/// The largest file or request body.
pub const MAX_BYTES: usize = 32 << 20;

/// Why a file or a body was refused.
#[derive(Debug)]
pub struct Error {
    file: String,
    problems: Vec<Problem>,
}

impl Error {
    pub fn into_problems(self) -> Vec<Problem> {
        self.problems
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.problems.iter().try_for_each(|problem| writeln!(f, "{}: {problem}", self.file))
    }
}

impl std::error::Error for Error {}

/// Reads and validates a configuration file.
pub fn file(path: &Path) -> Result<Config, Error> {
    let file = path.display().to_string();
    match std::fs::read(path) {
        Ok(content) => bytes(&file, &content),
        Err(cause) => {
            Err(Error { file, problems: vec![Problem::new("", cause, "check the path")] })
        }
    }
}

/// Reads and validates a configuration. Errors call it `name`.
pub fn bytes(name: &str, content: &[u8]) -> Result<Config, Error> {
    let config = body(content).map_err(|error| Error { file: name.into(), ..error })?;
    let problems = validate::config(&config);
    if problems.is_empty() { Ok(config) } else { Err(Error { file: name.into(), problems }) }
}

/// Reads a request's body, without validating it.
pub fn body<T: DeserializeOwned>(content: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(content).map_err(|cause| Error {
        file: "body".into(),
        problems: vec![Problem::new("", cause, "correct it")],
    })
}

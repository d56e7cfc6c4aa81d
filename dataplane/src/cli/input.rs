//! What the commands that read a configuration share.

use std::io;
use std::path::Path;

use sidelane_api::config::{Config, Network};
use sidelane_api::load::{self, ConfigSource};

use super::Failure;

/// Reads a file, or standard input if the path is `-`.
pub fn read_source(path: &Path) -> Result<ConfigSource, load::Error> {
    if path == "-" {
        ConfigSource::stream("standard input", io::stdin().lock())
    } else {
        ConfigSource::file(path)
    }
}

pub fn read_config(path: &Path) -> Result<Config, Failure> {
    read_source(path).and_then(|source| source.config()).map_err(Failure::invalid)
}

/// What the engine finds invalid is invalid input.
pub fn engine_failure(error: sidelane_engine::Error) -> Failure {
    match error {
        sidelane_engine::Error::Invalid(_) => Failure::invalid(error),
        other => other.into(),
    }
}

/// Checks the name that `--network` gives.
pub fn require_network<'a>(
    name: &str,
    networks: impl IntoIterator<Item = &'a Network>,
) -> Result<(), Failure> {
    let names: Vec<&str> = networks.into_iter().map(|network| network.name.as_str()).collect();
    if names.contains(&name) {
        return Ok(());
    }
    let names = names.join(", ");
    Err(Failure::invalid(format_args!(
        "there is no network `{name}`; give --network one of {names}"
    )))
}

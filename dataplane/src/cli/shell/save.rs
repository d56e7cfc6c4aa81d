//! `save`: writes the configuration in force to a file, and loses nothing that a person wrote there.

use std::fmt::Display;
use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use sidelane_api::config::Config;
use sidelane_api::load::ConfigSource;
use sidelane_api::{difference, validate};

use super::Shell;
use crate::cli::Failure;
use crate::cli::output::OutputFormat;
use crate::runtime::revisions;

pub fn save(session: &mut Shell, words: &[String]) -> Result<(), Failure> {
    let (config, name) = (session.config()?, &words[0]);
    let cannot = |error| anyhow::anyhow!("cannot write {name}: {error}; choose another path");
    let path =
        Path::new(name).canonicalize().or_else(|_| std::path::absolute(name)).map_err(cannot)?;
    let existing = path.metadata().ok();
    let (content, saved) = match &existing {
        Some(found) if !found.is_file() => {
            Err(cannot(io::Error::other("it is not a regular file")))?
        }
        Some(found) if found.len() > 0 => edited(session, Path::new(name), config)?,
        _ => {
            check(&config)?;
            (as_json(&config)?, config)
        }
    };
    replace(&path, existing, &content).map_err(cannot)?;
    let revision = revisions::of(&saved, Some(&path));
    session.remote.wait(session.remote.client.note_revision(&revision)).map(drop)
}

fn as_json(config: &Config) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    OutputFormat { json: true }.write(config, &mut text)?;
    Ok(text)
}

/// The file's new content, and the configuration that is in it.
fn edited(session: &Shell, path: &Path, in_force: Config) -> Result<(Vec<u8>, Config), Failure> {
    let source = ConfigSource::file(path).map_err(refusal)?;
    let written = source.config().map_err(refusal)?;
    // What is fixed at start may come from flags, or be meant for the next start.
    let wanted =
        Config { networks: in_force.networks, services: in_force.services, ..written.clone() };
    check(&wanted)?;
    let is_blank = written.networks.is_empty() && written.services.is_empty();
    if !is_blank && !difference::is_none(&written, &wanted) {
        let known = session.remote.wait(session.remote.client.revisions())?;
        if !revisions::is_known(&revisions::of(&written, Some(path)), &known) {
            let name = path.display();
            return Err(refusal(format_args!(
                "{name} has networks or services that this balancer has not applied, and saving \
                 would undo them; compare with `sidelane apply --dry-run {name}` and apply it, or \
                 save to a new file"
            )));
        }
    }
    // It has the layout of an earlier `save`, and so no comments.
    if as_json(&written)? == source.content() {
        return Ok((as_json(&wanted)?, wanted));
    }
    source.rewritten(&wanted).map_err(refusal)
}

/// The socket takes some things that a file must not have.
fn check(config: &Config) -> Result<(), Failure> {
    match validate::config(config).first() {
        None => Ok(()),
        Some(problem) => Err(refusal(format_args!(
            "`check` would refuse what is in force, so change that first: {problem}"
        ))),
    }
}

fn refusal(cause: impl Display) -> Failure {
    Failure::invalid(format!("{cause}\nthe file is left as it is"))
}

/// A file that is there already is replaced only by a whole one.
fn replace(path: &Path, existing: Option<Metadata>, content: &[u8]) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(content)?;
    if let Some(found) = existing {
        // Only root can give a file away.
        let _ = fchown(draft.as_file(), Some(found.uid()), Some(found.gid()));
        draft.as_file().set_permissions(found.permissions())?;
    }
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

//! `save`: writes the configuration in force to a file, and loses nothing that a person wrote there.

use std::fs::Metadata;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use sidelane_api::config::Config;
use sidelane_api::load::Source;

use super::Session;
use crate::cli::Failure;
use crate::cli::output::Format;

pub fn save(session: &mut Session, words: &[String]) -> Result<(), Failure> {
    let (config, name) = (session.config()?, &words[0]);
    let cannot = |error| anyhow::anyhow!("cannot write {name}: {error}; choose another path");
    let path =
        Path::new(name).canonicalize().or_else(|_| std::path::absolute(name)).map_err(cannot)?;
    let existing = path.metadata().ok();
    let content = match &existing {
        Some(found) if !found.is_file() => {
            Err(cannot(io::Error::other("it is not a regular file")))?
        }
        Some(found) if found.len() > 0 => edited(Path::new(name), &config)?,
        _ => as_json(&config)?,
    };
    Ok(replace(&path, existing, &content).map_err(cannot)?)
}

fn as_json(config: &Config) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    Format { json: true }.write(config, &mut text)?;
    Ok(text)
}

fn edited(path: &Path, config: &Config) -> Result<Vec<u8>, Failure> {
    let refusal = |error| Failure::invalid(format!("{error}\nthe file is left as it is"));
    let source = Source::file(path).map_err(refusal)?;
    // What an earlier `save` made has nothing of a person's.
    if as_json(&source.config().map_err(refusal)?)? == source.content() {
        return Ok(as_json(config)?);
    }
    source.rewritten(config).map_err(refusal)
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

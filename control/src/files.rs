//! Files that outlast the process that writes them.

use std::path::Path;
use std::{fs, io};

/// A reader finds the old content or the new, even if this is killed midway.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, content)?;
    fs::rename(&draft, path)
}

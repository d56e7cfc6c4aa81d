//! The file that a killed listener leaves behind.

use std::io::ErrorKind;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

/// Makes `path` free to listen on, unless it is in use or is not a socket.
pub fn clear(path: &Path) -> Result<()> {
    let shown = path.display();
    if let Some(parent) = path.parent() {
        std::fs::create_dir_all(parent).map_err(|error| {
            anyhow!("cannot make the directory of {shown}: {error}; choose another path")
        })?;
    }
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if !found.file_type().is_socket() {
        bail!("{shown} exists and is not a socket; move it or choose another path");
    }
    // A listener is of another type, so the kernel turns this down without disturbing it.
    match UnixDatagram::unbound()?.connect(path).map_err(|error| error.kind()) {
        Err(ErrorKind::ConnectionRefused) => std::fs::remove_file(path)
            .with_context(|| format!("cannot remove the stale socket {shown}")),
        Err(ErrorKind::PermissionDenied) => {
            bail!("{shown} belongs to another user; choose another path")
        }
        _ => bail!("another process is listening on {shown}; stop it or choose another path"),
    }
}

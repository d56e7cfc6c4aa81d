//! The JSON API on a Unix socket that only its owner, and perhaps one group, can open.

mod capture;
mod operator;
mod peers;
mod refusal;
mod routes;

use std::fs::{Permissions, set_permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use axum::response::IntoResponse;
use sidelane_api::load;
use sidelane_telemetry::http::{self, HttpLimits};

use self::refusal::Refusal;
pub use self::routes::aside;
use crate::host::{memory, socket_file, sys};
use crate::runtime::Dataplane;

const LIMITS: HttpLimits = HttpLimits {
    connections: 128,
    body: load::MAX_BYTES,
    free_memory: || memory::room().heap(),
    refuse: |status, error| Refusal::new(status, error).into_response(),
};

/// Dropping this removes the file.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    /// Clients can connect from here on, and are answered once `serve` runs.
    pub fn bind(path: &Path, group: Option<u32>) -> Result<Self> {
        socket_file::clear(path).context("--socket")?;
        let listener = sys::owner_only(|| UnixListener::bind(path)).map_err(|error| {
            anyhow!(
                "cannot listen on {}: {error}; choose another path with --socket",
                path.display()
            )
        })?;
        listener.set_nonblocking(true)?;
        let socket = Self { listener, path: path.into() };
        if let Some(group) = group {
            chown(path, None, Some(group))
                .and_then(|()| set_permissions(path, Permissions::from_mode(0o660)))
                .with_context(|| {
                    format!("cannot give the socket to --socket-group {group}; join that group")
                })?;
        }
        Ok(socket)
    }

    pub async fn serve(&self, dataplane: Arc<Dataplane>) -> Result<()> {
        let listener = tokio::net::UnixListener::from_std(self.listener.try_clone()?)?;
        http::serve(|| listener.accept(), routes::router(dataplane), LIMITS).await
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

//! What the commands that talk to a running balancer share.

use std::path::PathBuf;

use sidelane_api::client::{Client, Error};
use sidelane_api::routes::DEFAULT_SOCKET;
use tokio::runtime::Runtime;

use super::Failure;

#[derive(clap::Args)]
pub struct SocketFlag {
    /// The running balancer's socket
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
}

/// A client, and a way to wait for its answers.
pub struct Remote {
    pub client: Client,
    runtime: Runtime,
}

impl Remote {
    pub fn new(SocketFlag { socket }: SocketFlag) -> Result<Self, Failure> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { client: Client::new(socket), runtime })
    }

    /// For after a change.
    pub fn warn_of_agent(&self) {
        if self.wait(self.client.status()).is_ok_and(|status| status.has_agent) {
            eprintln!(
                "warning: Kubernetes configures this balancer, and the agent will undo the change; \
                 make it on the Service or pod instead"
            );
        }
    }

    pub fn wait<T>(&self, request: impl Future<Output = Result<T, Error>>) -> Result<T, Failure> {
        self.runtime.block_on(request).map_err(|error| match error {
            Error::Refused { status: 400..500, body } => Failure::invalid(body),
            other => other.into(),
        })
    }
}

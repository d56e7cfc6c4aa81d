//! What the commands share: their output, their way of ending, and the error of a wrong argument.

use std::io::Write;

use tokio::signal::unix::{SignalKind, signal};

/// An error in what the user gave, as opposed to a failure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidInput(pub String);

/// Prints a result. A reader that has had enough, such as `head`, is no failure.
pub fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Runs until SIGTERM or SIGINT, which a container's first process would otherwise ignore.
pub async fn until_stopped(
    work: impl Future<Output = anyhow::Result<()>>,
    if_stopped: anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    tokio::select! {
        outcome = work => outcome,
        _ = terminate.recv() => if_stopped,
        _ = interrupt.recv() => if_stopped,
    }
}

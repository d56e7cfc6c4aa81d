//! The command line: one module a command, and the exit statuses that they share.

mod apply;
mod bind;
mod check;
mod doctor;
mod explain;
mod output;
mod remote;
mod replay;
mod run;
mod show;

use std::fmt::Display;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A DPDK load balancer for Kubernetes' secondary networks.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Forward traffic; SIGHUP reloads the configuration
    Run(run::Args),
    /// Validate a configuration
    Check(check::Args),
    /// Replace a running balancer's networks and services, all or nothing
    Apply(apply::Args),
    /// Print a running balancer's state
    Show(show::Args),
    /// Say which backend a flow gets, and why
    Explain(explain::Args),
    /// Run a capture through the engine, and write what it would send
    Replay(replay::Args),
    /// Check that this machine and its devices are ready, and say how to mend what isn't
    Doctor(doctor::Args),
    /// Move network cards from their kernel drivers to vfio-pci
    Bind(bind::BindArgs),
    /// Give network cards back to their kernel drivers
    Unbind(bind::UnbindArgs),
}

/// Why a command ended badly. `?` on any error gives `Failed`.
pub enum Failure {
    /// Exit status 1.
    Failed(anyhow::Error),
    /// Exit status 2: wrong usage or invalid input.
    Invalid(String),
}

impl Failure {
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid(message.to_string())
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(args),
        Command::Check(args) => check::main(args),
        Command::Apply(args) => apply::main(args),
        Command::Show(args) => show::main(args),
        Command::Explain(args) => explain::main(args),
        Command::Replay(args) => replay::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Bind(args) => bind::bind(args),
        Command::Unbind(args) => bind::unbind(args),
    };
    let (status, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Failed(error)) => (1, format!("{error:#}")),
        Err(Failure::Invalid(message)) => (2, message),
    };
    // A rendered configuration error brings its own heading.
    let heading = if message.starts_with("error") { "" } else { "error: " };
    eprintln!("{heading}{message}");
    ExitCode::from(status)
}

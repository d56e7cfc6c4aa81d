//! The command line: one module a command, and the exit statuses that they share.

mod apply;
mod bind;
mod bird;
mod capture;
mod check;
mod doctor;
mod eal_flags;
mod explain;
mod filter;
mod flush;
mod input;
mod output;
mod pktgen;
mod remote;
mod replay;
mod run;
mod shell;
mod show;
mod top;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};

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
    Run(Box<run::Args>),
    /// Run BIRD beside a balancer that announces by BGP
    Bird(bird::Args),
    /// Validate a configuration
    Check(check::Args),
    /// Replace a running balancer's networks and services, all or nothing
    Apply(apply::Args),
    /// Print a running balancer's state
    Show(show::Args),
    /// Say which backend a flow gets, and why
    Explain(explain::Args),
    /// Have a running balancer forget connections, so that they choose again
    Flush(flush::Args),
    /// Give a prompt in the manner of testpmd, or run a script of its commands
    Shell(shell::Args),
    /// Watch a running balancer's rates and state
    Top(top::Args),
    /// Save a running balancer's packets as pcapng, each with its verdict
    Capture(capture::Args),
    /// Run a capture through the engine, and write what it would send
    Replay(replay::Args),
    /// Check that this machine and its devices are ready, and say how to mend what isn't
    Doctor(doctor::Args),
    /// Move network cards from their kernel drivers to vfio-pci
    Bind(bind::BindArgs),
    /// Give network cards back to their kernel drivers
    Unbind(bind::UnbindArgs),
    /// Send test traffic to a VIP, and report rate, loss, latency and the spread over backends
    Pktgen(pktgen::Args),
    /// Print the completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Write the man pages, one for each command, into a directory
    Man {
        /// Where to write them
        directory: PathBuf,
    },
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

    /// Prints it, and gives its exit status.
    fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Failed(error) => (1, format!("{error:#}")),
            Self::Invalid(message) => (2, message),
        };
        // A rendered configuration error brings its own heading.
        let heading = if message.starts_with("error") { "" } else { "error: " };
        let lines: Vec<_> = message.lines().map(output::harmless).collect();
        eprintln!("{heading}{}", lines.join("\n"));
        ExitCode::from(status)
    }
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Command {
    fn run(self) -> Result<(), Failure> {
        match self {
            Command::Run(args) => run::main(*args),
            Command::Bird(args) => bird::main(args),
            Command::Check(args) => check::main(args),
            Command::Apply(args) => apply::main(args),
            Command::Show(args) => show::main(args),
            Command::Explain(args) => explain::main(args),
            Command::Flush(args) => flush::main(args),
            Command::Shell(args) => shell::main(args),
            Command::Top(args) => top::main(args),
            Command::Capture(args) => capture::main(args),
            Command::Replay(args) => replay::main(args),
            Command::Doctor(args) => doctor::main(args),
            Command::Bind(args) => bind::bind(args),
            Command::Unbind(args) => bind::unbind(args),
            Command::Pktgen(args) => pktgen::main(args),
            Command::Completions { shell } => completions(shell),
            Command::Man { directory } => man_pages(&directory),
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Result<(), Failure> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sidelane", &mut script);
    Ok(output::print(|out| out.write_all(&script))?)
}

fn man_pages(directory: &Path) -> Result<(), Failure> {
    let advice = || format!("cannot write to {}; name another directory", directory.display());
    std::fs::create_dir_all(directory).with_context(advice)?;
    Ok(clap_mangen::generate_to(Cli::command(), directory).with_context(advice)?)
}

pub fn main() -> ExitCode {
    Cli::parse().command.run().map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

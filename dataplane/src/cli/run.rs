//! `sidelane run`: starts the balancer, then serves its socket and signals until told to stop.

use std::io::IsTerminal;
use std::path::PathBuf;

use sidelane_api::{load, routes};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::Failure;
use crate::monitor::{self, Monitor};
use crate::runtime::{Runtime, StartError};
use crate::socket::Socket;
use crate::state::{OpenError, State};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Where to listen for the other commands and for an agent
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = routes::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Lets this group use the socket too, and not only its owner
    #[arg(long, value_name = "GID")]
    socket_group: Option<u32>,
    /// Where to serve /livez and /readyz over HTTP, as 127.0.0.1:9464 or :9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<monitor::Address>,
    /// What to log: a level, or levels by part, as in `info,dpdk=debug`
    #[arg(long, value_name = "LEVELS", env = "SIDELANE_LOG", default_value = "info")]
    log: String,
    /// Keeps flows and the configuration over a restart, in a directory on tmpfs or hugetlbfs
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    #[arg(short, hide = true)]
    interactive: bool,
}

pub fn main(args: Args) -> Result<(), Failure> {
    if args.interactive {
        return Err(Failure::invalid("-i is not supported by this release; remove it"));
    }
    start_logging(&args.log)?;
    abort_on_panic();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(2).thread_name("socket");
    builder.build()?.block_on(run(args))
}

async fn run(args: Args) -> Result<(), Failure> {
    // Before the slow start, so that a signal during it waits instead of killing the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let source = load::Source::file(&args.config).map_err(Failure::invalid)?;
    let config = source.config().map_err(Failure::invalid)?;
    let state =
        args.state_dir.as_deref().map(State::open).transpose().map_err(|error| match error {
            OpenError::Unsuitable(message) => Failure::Invalid(message),
            OpenError::Failed(error) => Failure::Failed(error),
        })?;
    let socket = Socket::bind(&args.socket, args.socket_group)?;
    let monitor = args.metrics.map(Monitor::bind).transpose()?;
    let runtime = Runtime::start(config, state).map_err(move |error| match error {
        StartError::Invalid(problems) => Failure::invalid(source.locate(problems)),
        StartError::Failed(error) => Failure::Failed(error),
    })?;
    let reload = async {
        while hangup.recv().await.is_some() {
            let (dataplane, path) = (runtime.dataplane.clone(), args.config.clone());
            let _ = tokio::task::spawn_blocking(move || dataplane.reload(&path)).await;
        }
    };
    tokio::select! {
        served = socket.serve(runtime.dataplane.clone()) => served?,
        served = Monitor::serve(monitor, runtime.dataplane.clone()) => served?,
        () = reload => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    drop(runtime);
    tracing::info!("stopped");
    Ok(())
}

fn start_logging(levels: &str) -> Result<(), Failure> {
    // A word that is no level would be taken for a part's name, and silence all the others.
    let parsed = levels.parse::<Targets>().ok().filter(|targets| targets.default_level().is_some());
    let targets = parsed.ok_or_else(|| {
        Failure::invalid(format!(
            "--log {levels} is not understood; start with one of error, warn, info or debug, as in \
             `info,dpdk=debug`"
        ))
    })?;
    let format = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false)
        .with_target(false);
    tracing_subscriber::registry().with(format).with(targets).init();
    Ok(())
}

/// A balancer that has lost a thread would look alive and forward nothing.
fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

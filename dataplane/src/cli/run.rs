//! `sidelane run`: starts the balancer, then serves its socket and signals until told to stop.

use std::path::{Path, PathBuf};
use std::thread;

use sidelane_api::{load, routes};
use sidelane_engine::Error;
use sidelane_telemetry::{ListenAddress, logs};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::filter::Targets;

use super::eal_flags::EalFlags;
use super::remote::SocketFlag;
use super::{Failure, shell};
use crate::host::signals::StopSignals;
use crate::host::terminal;
use crate::monitor;
use crate::runtime::Runtime;
use crate::socket::Socket;
use crate::state::{SavedState, Unsuitable};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, in YAML or JSON
    #[arg(long, value_name = "FILE", required_unless_present_any = ["allow", "vdev"])]
    config: Option<PathBuf>,
    /// Where to listen for the other commands and for an agent
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = routes::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// Lets this group use the socket too, and not only its owner
    #[arg(long, value_name = "GID")]
    socket_group: Option<u32>,
    /// Where to serve /metrics, /livez and /readyz over HTTP, as 127.0.0.1:9464 or :9464
    #[arg(long, value_name = "ADDR")]
    metrics: Option<ListenAddress>,
    /// What to log: a level, or levels by part, as in `info,dpdk=debug`
    #[arg(long, value_name = "LEVELS", env = "SIDELANE_LOG", default_value = "info")]
    log: String,
    /// How to log: text or json
    #[arg(long, value_name = "FORMAT", env = "SIDELANE_LOG_FORMAT", default_value = "text")]
    log_format: logs::Format,
    /// Where flows and the configuration outlast a restart, on tmpfs or hugetlbfs [default: a
    /// directory for each socket in /dev/shm/sidelane-UID]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Keeps nothing over a restart
    #[arg(long, conflicts_with = "state_dir")]
    no_state: bool,
    /// Gives the shell's prompt, whose end stops the balancer
    #[arg(short, long)]
    interactive: bool,
    /// testpmd has its own flags after `--`
    #[arg(last = true, hide = true, value_parser = ["-i", "--interactive"])]
    after_dashes: Vec<String>,
    #[command(flatten)]
    eal: EalFlags,
}

pub fn main(mut args: Args) -> Result<(), Failure> {
    args.interactive |= !args.after_dashes.is_empty();
    let _terminal = args.interactive.then(terminal::save);
    start_logging(&args.log, args.log_format)?;
    args.eal.pin()?;
    abort_on_panic();
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(2).thread_name("socket");
    builder.build()?.block_on(run(args))
}

async fn run(args: Args) -> Result<(), Failure> {
    // Before the slow start, so that a signal during it waits instead of killing the process.
    let mut hangup = signal(SignalKind::hangup())?;
    let mut stop_signals = StopSignals::new()?;

    let source = match &args.config {
        Some(path) => load::ConfigSource::file(path),
        None => load::ConfigSource::stream("the command line", &b"{}"[..]),
    };
    let source = source.map_err(Failure::invalid)?;
    let config = args.eal.amend(source.config().map_err(Failure::invalid)?);
    let config = config.map_err(|problems| Failure::invalid(source.locate(problems)))?;
    let state = args.state_dir.as_deref().map(SavedState::open).transpose();
    let state = state.map_err(|error| match error.downcast() {
        Ok(Unsuitable(message)) => Failure::Invalid(message),
        Err(error) => Failure::Failed(error),
    })?;
    let socket = Socket::bind(&args.socket, args.socket_group)?;
    let monitor = args.metrics.map(ListenAddress::listen).transpose()?;
    let default =
        (state.is_none() && !args.no_state).then(|| SavedState::open_default(&args.socket));
    let (state, obstacle) = match default.transpose() {
        Ok(default) => (state.or(default), None),
        Err(cause) => (None, Some(cause)),
    };
    let runtime =
        Runtime::start(config, state).map_err(move |error| match error.downcast_ref() {
            Some(Error::Invalid(problems)) => Failure::invalid(source.locate(problems.clone())),
            _ => Failure::Failed(error),
        })?;
    // Only now, so that a start that fails says nothing but why.
    if let Some(cause) = obstacle {
        tracing::warn!(
            "no flow will survive a restart: {cause:#}; or give --state-dir or --no-state"
        );
    }
    runtime.dataplane.start_bgp(&args.socket)?;
    let reload = async {
        while hangup.recv().await.is_some() {
            let Some(path) = args.config.clone() else {
                tracing::warn!("there is no --config to read again");
                continue;
            };
            let (changes, flags) = (&runtime.dataplane.changes, args.eal.clone());
            changes.run(move |manager| manager.reload(&path, |it| flags.amend(it))).await;
        }
    };
    let life = async {
        tokio::select! {
            ended = prompt(&args.socket), if args.interactive => ended?,
            () = stop_signals.next() => {}
        }
        tokio::select! {
            left = runtime.dataplane.clone().leave() => left?,
            () = stop_signals.next() => {}
        }
        Ok::<_, Failure>(())
    };
    tokio::select! {
        served = socket.serve(runtime.dataplane.clone()) => served?,
        served = monitor::serve(monitor, runtime.dataplane.clone()) => served?,
        () = reload => {}
        ended = life => ended?,
    }
    drop(runtime);
    tracing::info!("stopped");
    Ok(())
}

/// Not a blocking task, for which the runtime would wait until a line is typed.
async fn prompt(socket: &Path) -> Result<(), Failure> {
    let (socket, (report, ended)) = (socket.into(), tokio::sync::oneshot::channel());
    thread::Builder::new()
        .name("shell".into())
        .spawn(move || _ = report.send(shell::attend(SocketFlag { socket })))?;
    ended.await?
}

fn start_logging(levels: &str, format: logs::Format) -> Result<(), Failure> {
    // A word that is no level would be taken for a part's name, and silence all the others.
    let parsed = levels.parse::<Targets>().ok().filter(|targets| targets.default_level().is_some());
    let targets = parsed.ok_or_else(|| {
        Failure::invalid(format!(
            "--log {levels} is not understood; start with one of error, warn, info or debug, as in \
             `info,dpdk=debug`"
        ))
    })?;
    logs::start(targets, format);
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

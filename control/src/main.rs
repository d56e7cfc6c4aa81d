//! sidelane's Kubernetes control plane.
//!
//! Watches ([`cluster::watch`]) fill an [`index::Index`] with the [`model`]'s records, the pure
//! functions of [`compute`] derive what should be, and each role writes its part of that.

mod agent;
mod cli;
mod cluster;
mod clusterset;
mod compute;
mod configure;
mod controller;
mod explain;
mod files;
mod host;
mod index;
mod metrics;
mod model;
mod node;
mod probes;
mod setup;
#[cfg(test)]
mod testing;
mod uninstall;
mod whois;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use clap::{CommandFactory, Parser, Subcommand};
use sidelane_telemetry::logs;
use tracing_subscriber::EnvFilter;

use self::cli::{InvalidInput, print, until_stopped};

/// Planning a large Service is mostly small allocations, for which the C library's is slow.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CRDS: &str = include_str!("../../deploy/crds.yaml");
const MULTI_CLUSTER_CRDS: &str = include_str!("../../deploy/multi-cluster/crds.yaml");

/// Kubernetes Services on secondary networks. The cluster is KUBECONFIG's, or the pod's own.
#[derive(Parser)]
#[command(name = "sidelane-control", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How logs are written: text or json. RUST_LOG sets their levels
    #[arg(long, global = true, value_name = "FORMAT")]
    #[arg(env = "SIDELANE_LOG_FORMAT", default_value = "text")]
    log_format: logs::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Writes EndpointSlices, VIPs, conditions and Events
    Controller(controller::Options),
    /// Configures the dataplane beside it with the Services of its ServiceNetworks
    Agent(agent::Options),
    /// Writes the dataplane's ports and addresses from the attachments of the pod that it runs in
    Configure(configure::Options),
    /// Sets up the backends and clients among one node's pods
    Node(node::Options),
    /// Sets up this machine or pod as a backend
    Host(host::Options),
    /// Names the pod that has an address on a network
    Whois(whois::Options),
    /// Says which pods are a Service's endpoints, which are left out, and why
    Explain(explain::Options),
    /// Prints the networks and services that an agent would push
    Render(agent::RenderOptions),
    /// Stops the controller and the node role, and takes back what they have written
    Uninstall(uninstall::Options),
    /// Prints the CustomResourceDefinitions
    Crds {
        /// Prints JSON instead of YAML
        #[arg(long)]
        json: bool,
        /// Leaves out ServiceExport and ServiceImport, for a cluster that has them or needs none
        #[arg(long)]
        without_multi_cluster: bool,
    },
    /// Prints the completion script for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    /// Writes the man pages, one for each command, into a directory
    Man {
        /// Where to write them
        directory: PathBuf,
    },
}

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let levels = EnvFilter::try_from_default_env().unwrap_or("info,kube=off".into());
    logs::start(levels, arguments.log_format);
    let outcome = match arguments.command {
        Command::Controller(options) => controller::run(options).await,
        Command::Agent(options) => agent::run(options).await,
        Command::Configure(options) => {
            let unfinished = anyhow!("stopped before the files were written; run it again");
            until_stopped(configure::run(options), Err(unfinished)).await
        }
        Command::Node(options) => until_stopped(node::run(options), Ok(())).await,
        Command::Host(options) => host::run(options),
        Command::Whois(options) => whois::run(options).await,
        Command::Explain(options) => explain::run(options).await,
        Command::Render(options) => agent::render(options).await,
        Command::Uninstall(options) => {
            let unfinished = anyhow!("stopped before all was taken back; run it again");
            until_stopped(uninstall::run(options), Err(unfinished)).await
        }
        Command::Crds { json, without_multi_cluster } => crds(json, without_multi_cluster),
        Command::Completions { shell } => completions(shell),
        Command::Man { directory } => man(&directory),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::from(if error.is::<InvalidInput>() { 2 } else { 1 })
}

fn crds(json: bool, without_multi_cluster: bool) -> anyhow::Result<()> {
    let yaml =
        if without_multi_cluster { CRDS } else { &format!("{CRDS}---\n{MULTI_CLUSTER_CRDS}") };
    if !json {
        return print(yaml);
    }
    let items: Vec<serde_json::Value> =
        yaml.split("\n---\n").map(serde_saphyr::from_str).collect::<Result<_, _>>()?;
    let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items});
    print(&serde_json::to_string_pretty(&list)?)
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "sidelane-control", &mut script);
    print(str::from_utf8(&script)?)
}

fn man(directory: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), directory))
        .with_context(|| format!("cannot write to {}; name another directory", directory.display()))
}

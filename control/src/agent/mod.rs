//! The agent, which configures one dataplane, and `render`, which prints what it would push.

mod admitted;
mod bgp;
mod bindings;
mod clients;
mod egress;
mod gateways;
mod peers;
mod ports;
mod pusher;
mod reporter;
mod table;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use sidelane_api::client::Client;
use sidelane_api::config::Config;
use sidelane_api::routes::DEFAULT_SOCKET;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tracing::{info, warn};

use self::bindings::{BindingOptions, NetworkBindings};
use self::peers::{PeerOptions, Replicas};
use self::pusher::Pusher;
use self::reporter::{OwnedReport, Reporter};
use self::table::Table;
use crate::cli::{InvalidInput, print, until_stopped};
use crate::cluster;
use crate::cluster::watch::{Scope, Watches};
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};

/// A restarted dataplane forwards nothing until we notice it.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    bindings: BindingOptions,
    #[command(flatten)]
    peers: PeerOptions,
    /// The dataplane's socket
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The controller's namespace, where it reads this balancer's report [default: the pod's own;
    /// outside a pod, sidelane-system if it exists, else default]
    #[arg(long, value_name = "NAMESPACE")]
    lease_namespace: Option<String>,
    #[command(flatten)]
    metrics: metrics::Options,
}

#[derive(clap::Args)]
pub struct RenderOptions {
    #[command(flatten)]
    bindings: BindingOptions,
    /// Prints JSON instead of YAML
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let bindings = options.bindings.bindings()?;
    let replicas = Replicas::new(options.peers)?;
    let client = cluster::connect().await?;
    options.metrics.serve(Role::Agent)?;
    let mut reporter = Reporter::new(client.clone(), options.lease_namespace, &options.socket);
    let pusher = Pusher::new(Client::for_agent(options.socket), replicas);
    let (reports, to_report) = watch::channel(OwnedReport::default());
    let serving = serve(client, bindings, pusher, reporter.clone(), reports);
    let work = async {
        tokio::join!(serving, reporter.run(to_report));
        Ok(())
    };
    let outcome = until_stopped(work, Ok(())).await;
    reporter.withdraw().await;
    outcome
}

fn index_for(bindings: &NetworkBindings) -> Index {
    Index::for_balancer(
        bindings.iter().map(|(name, binding)| (name.as_str(), binding.addresses.as_slice())),
    )
}

async fn serve(
    client: kube::Client,
    bindings: NetworkBindings,
    mut pusher: Pusher,
    reporter: Reporter,
    reports: watch::Sender<OwnedReport>,
) {
    let mut index = index_for(&bindings);
    let mut watches = Watches::start(&client, Scope::Agent);
    // A push from partial caches would take backends away from a running dataplane.
    watches.list(&mut index).await;
    info!("caches are whole");
    let mut table = Table::default();
    let (mut absent, mut reported_health) = (Vec::new(), None);
    let mut checks = tokio::time::interval(CHECK_INTERVAL);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let dirty = index.take_dirty();
        pusher.replicas.update(&index);
        table.knows_its_node = pusher.knows_its_node;
        let difference = table.update(&index, &bindings, pusher.ports(), dirty);
        pusher.push(&table, &difference).await;
        METRICS.networks_left_out.set(table.absent.len() as i64);
        METRICS.dataplane_configured.set(pusher.has_pushed().into());
        if absent != table.absent {
            absent.clone_from(&table.absent);
            absent.iter().for_each(|why| warn!("{why}"));
        }
        for (name, warning) in &difference.new_troubles {
            warn!("{name}: {}", warning.message);
        }
        if difference.concerns_report {
            reported_health = None;
        }
        if table.ports.as_ref() == pusher.ports() {
            let is_known = pusher.has_pushed() || pusher.health.failure.is_some();
            if is_known && reported_health.as_ref() != Some(&pusher.health) {
                reported_health = Some(pusher.health.clone());
                let report =
                    (reporter::report(&table, &bindings, &pusher.health), reporter.own_pod(&index));
                reports.send_if_modified(|last| std::mem::replace(last, report) != *last);
            }
            tokio::select! {
                () = watches.follow(&mut index) => {}
                _ = checks.tick() => pusher.check(&table).await,
            }
        }
        if table.ports.as_ref() != pusher.ports() {
            index.touch_networks();
        }
    }
}

pub async fn render(options: RenderOptions) -> anyhow::Result<()> {
    let bindings = options.bindings.bindings()?;
    let mut index = index_for(&bindings);
    Watches::start(&cluster::connect().await?, Scope::Agent).try_list(&mut index).await?;
    let (mut table, dirty) = (Table::default(), index.take_dirty());
    let warnings = table.update(&index, &bindings, None, dirty).warnings;
    if !table.absent.is_empty() {
        return Err(InvalidInput(table.absent.join("\n")).into());
    }
    for (service, warnings) in warnings {
        warnings.iter().for_each(|warning| warn!("{service}: {}", warning.message));
    }
    let (networks, _) = table.networks_with_clients(usize::MAX);
    let services = table.services.values().cloned().collect();
    let config = Config { networks, services, ..Config::default() };
    if options.json {
        print(&serde_json::to_string_pretty(&config)?)
    } else {
        print(&serde_saphyr::to_string(&config)?)
    }
}

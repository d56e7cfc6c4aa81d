//! The agent, which configures one dataplane, and `render`, which prints what it would push.

mod bgp;
mod clients;
mod links;
mod peers;
mod ports;
mod pusher;
mod table;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use sidelane_api::client::Client;
use sidelane_api::config::Config;
use sidelane_api::routes::DEFAULT_SOCKET;
use tokio::time::MissedTickBehavior;
use tracing::{info, warn};

use self::links::LinkOptions;
use self::peers::{PeerOptions, Replicas};
use self::pusher::Pusher;
use self::table::Table;
use crate::cluster::watch::{Scope, Watches};
use crate::cluster::write::Write;
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};
use crate::model::{Name, Notice, Reason};
use crate::{InvalidInput, cluster, print};

/// A restarted dataplane forwards nothing until we notice it.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    links: LinkOptions,
    #[command(flatten)]
    peers: PeerOptions,
    /// The dataplane's socket
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    #[command(flatten)]
    metrics: metrics::Options,
}

#[derive(clap::Args)]
pub struct RenderOptions {
    #[command(flatten)]
    links: LinkOptions,
    /// Prints JSON instead of YAML
    #[arg(long)]
    json: bool,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let links = options.links.links()?;
    let replicas = Replicas::new(options.peers)?;
    let client = cluster::connect().await?;
    options.metrics.serve(Role::Agent)?;
    let mut index = Index::default();
    let mut watches = Watches::start(&client, Scope::Agent);
    // A push from partial caches would take backends away from a running dataplane.
    watches.list(&mut index).await;
    info!("caches are whole");
    let mut table = Table::default();
    let mut pusher = Pusher::new(Client::for_agent(options.socket), replicas);
    let mut reporter = Reporter { client, absent: Vec::new(), reported: HashMap::new() };
    let mut checks = tokio::time::interval(CHECK_INTERVAL);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let dirty = index.take_dirty();
        pusher.replicas.update(&index);
        table.knows_its_node = pusher.knows_its_node();
        let difference = table.update(&index, &links, pusher.ports(), dirty);
        pusher.push(&table, &difference).await;
        METRICS.networks_left_out.set(table.absent.len() as i64);
        METRICS.dataplane_configured.set(pusher.has_pushed().into());
        reporter.report(&index, &table, difference.notices);
        if table.ports.as_ref() == pusher.ports() {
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
    let links = options.links.links()?;
    let mut index = Index::default();
    Watches::start(&cluster::connect().await?, Scope::Agent).try_list(&mut index).await?;
    let (mut table, dirty) = (Table::default(), index.take_dirty());
    let notices = table.update(&index, &links, None, dirty).notices;
    if !table.absent.is_empty() {
        return Err(InvalidInput(table.absent.join("\n")).into());
    }
    for (service, notices) in notices {
        notices.iter().for_each(|notice| warn!("{service}: {}", notice.message));
    }
    let (networks, _) = table.networks_with_clients(usize::MAX);
    let services = table.services.into_values().collect();
    let config = Config { networks, services, ..Config::default() };
    if options.json {
        print(&serde_json::to_string_pretty(&config)?)
    } else {
        print(&serde_saphyr::to_string(&config)?)
    }
}

/// Tells, once each, of the mistakes that only a balancer can know. The controller tells the rest.
struct Reporter {
    client: kube::Client,
    absent: Vec<String>,
    reported: HashMap<Name, Vec<Notice>>,
}

impl Reporter {
    fn report(&mut self, index: &Index, table: &Table, notices: BTreeMap<Name, Vec<Notice>>) {
        if self.absent != table.absent {
            self.absent.clone_from(&table.absent);
            self.absent.iter().for_each(|why| warn!("{why}"));
        }
        let mut events = Vec::new();
        for (name, mut notices) in notices {
            notices.retain(|notice| notice.reason == Reason::BalancerCannotServe);
            let known = self.reported.remove(&name).unwrap_or_default();
            let Some(service) = index.services.get(&name).filter(|_| !notices.is_empty()) else {
                continue;
            };
            for notice in notices.iter().filter(|notice| !known.contains(notice)) {
                warn!("{name}: {}", notice.message);
                events.extend(Write::events(service, notice, "agent", Timestamp::now()));
            }
            self.reported.insert(name, notices);
        }
        if events.is_empty() {
            return;
        }
        // Forwarding never waits for the API server.
        let client = self.client.clone();
        tokio::spawn(async move {
            for event in events {
                if let Err(error) = event.send(&client).await {
                    warn!("cannot write an Event: {error}");
                }
            }
        });
    }
}

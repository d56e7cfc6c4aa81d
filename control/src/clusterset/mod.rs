//! The Multi-Cluster Services API (KEP-1645): the controller's part when it has a broker.
//!
//! The broker holds only EndpointSlices and Leases, so any API server can be one. This runs beside
//! the rest of the controller with watches of its own, and a broker's troubles delay nothing else.

mod export;
mod export_info;
mod import;
mod inventory;
mod merge;
mod objects;
mod peers;
mod sources;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::path::PathBuf;
use std::time::Duration;

use k8s_openapi::api::coordination::v1 as coordination;
use k8s_openapi::api::core::v1::{Namespace, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ListParams, Patch};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use tracing::{info, warn};

use self::objects::{ServiceExport, ServiceImport};
use self::peers::RENEWALS;
use self::view::{Update, View};
use self::writer::Writer;
use crate::cli::InvalidInput;
use crate::cluster;
use crate::cluster::api::{self, Error};
use crate::cluster::lease::Lease;
use crate::cluster::watch::{BACKLOG, Feed, everything};
use crate::model::{Labels, Name, keys};

const BROKER_ACCESS: &str =
    "check --broker-kubeconfig, and the role in deploy/multi-cluster/broker.yaml";

#[derive(clap::Args)]
#[command(next_help_heading = "Several clusters")]
#[group(id = "clusterset")]
pub struct Options {
    /// This cluster's name among those that share the broker; a DNS label
    #[arg(long, value_name = "ID", value_parser = dns_label)]
    #[arg(requires_all = ["broker_kubeconfig", "broker_namespace"])]
    cluster_id: Option<String>,
    /// The kubeconfig of the API server through which clusters exchange endpoints
    #[arg(long, value_name = "FILE", requires = "cluster_id")]
    broker_kubeconfig: Option<PathBuf>,
    /// The one namespace that is used there
    #[arg(long, value_name = "NS", requires = "cluster_id", value_parser = dns_label)]
    broker_namespace: Option<String>,
    /// How long the other clusters keep this one's endpoints after it has gone silent
    #[arg(long, value_name = "SECONDS", default_value_t = 30, requires = "cluster_id")]
    #[arg(value_parser = clap::value_parser!(u16).range(2..))]
    cluster_lease_seconds: u16,
}

fn dns_label(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    if (1..=63).contains(&text.len()) && text.chars().all(allowed) && text.trim_matches('-') == text
    {
        return Ok(text.into());
    }
    Err("use up to 63 lower-case letters, digits and inner dashes")
}

/// This cluster's place in the set.
#[derive(Clone)]
pub struct Membership {
    cluster: String,
    broker: Client,
    namespace: String,
    term: Duration,
}

impl Options {
    /// Reads the kubeconfig. The broker need not be up.
    pub async fn membership(self) -> anyhow::Result<Option<Membership>> {
        let (Some(cluster), Some(path), Some(namespace)) =
            (self.cluster_id, self.broker_kubeconfig, self.broker_namespace)
        else {
            return Ok(None);
        };
        let connect = async {
            let file = Kubeconfig::read_from(&path)?;
            let options = KubeConfigOptions::default();
            cluster::client(kube::Config::from_custom_kubeconfig(file, &options).await?)
        };
        let broker = connect.await.map_err(|error: anyhow::Error| {
            InvalidInput(format!("--broker-kubeconfig {}: {error}", path.display()))
        })?;
        let term = Duration::from_secs(self.cluster_lease_seconds.into());
        Ok(Some(Membership { cluster, broker, namespace, term }))
    }
}

/// Exports and imports for one term of leadership.
pub async fn run(local: Client, member: Membership) {
    let (sender, mut updates) = mpsc::channel(BACKLOG);
    let mut view = View::new(member.cluster.clone(), member.term);
    let mut tasks = watch_cluster(&local, &sender);
    // A lease that is renewed vouches for the exports, so it waits until those are known.
    while !view.is_whole() {
        view.apply(updates.recv().await.expect("a sender is held"), Timestamp::now());
    }
    info!("exporting and importing as cluster {}", member.cluster);
    let (inventory, to_renew) = watch::channel(inventory::exported(&view));
    tasks.spawn(renew(member.clone(), view.identity(), to_renew, sender.clone()));
    let mut broker_watches = watch_broker(&member, &sender);
    let (mut exporter, mut importer) = (Writer::new(member.broker.clone()), Writer::new(local));
    let mut batch = Vec::new();
    loop {
        let dirty = view.take_dirty();
        exporter.queue.extend(dirty.iter().cloned());
        importer.queue.extend(dirty);
        exporter.start(|name| export::publish(&view, name, &member.namespace));
        importer.start(|name| {
            let (sources, now) = (sources::of(&view, name), Timestamp::now());
            let mut steps = import::plan(&view, name, &sources, now);
            steps.extend(export::status(&view, name, &sources, exporter.failure(name), now));
            steps
        });
        tokio::select! {
            _ = updates.recv_many(&mut batch, BACKLOG) => {}
            published = exporter.progress() => importer.queue.extend(published),
            _ = importer.progress() => {}
            ended = tasks.join_next() => panic!("a watch has ended: {ended:?}"),
            ended = broker_watches.join_next() => panic!("a watch has ended: {ended:?}"),
        }
        let has_renewed = batch.iter().any(|update| matches!(update, Update::Renewal(_)));
        batch.drain(..).for_each(|update| view.apply(update, Timestamp::now()));
        if has_renewed {
            inventory.send_replace(inventory::exported(&view));
        }
        if view.peers.take_stuck() {
            info!("the broker's watches are silent; listing again");
            broker_watches = watch_broker(&member, &sender);
        }
    }
}

fn watch_cluster(client: &Client, updates: &mpsc::Sender<Update>) -> JoinSet<()> {
    let feed = || Feed::new(client, updates, "apply deploy/multi-cluster/member.yaml");
    let mut tasks = JoinSet::new();
    tasks.spawn(feed().run::<Namespace, _>(everything(), Update::Namespace));
    tasks.spawn(feed().run::<ServiceExport, _>(everything(), Update::Export));
    tasks.spawn(feed().run::<ServiceImport, _>(everything(), Update::Import));
    tasks.spawn(feed().run::<Service, _>(everything(), Update::Service));
    tasks.spawn(feed().run::<EndpointSlice, _>(everything(), Update::Slice));
    tasks
}

/// What others keep in the broker's namespace is not even read.
fn watch_broker(member: &Membership, updates: &mpsc::Sender<Update>) -> JoinSet<()> {
    let Membership { broker, namespace, .. } = member;
    let feed = || Feed::new(broker, updates, BROKER_ACCESS).on_broker();
    let ours = || everything().labels(&format!("{},{}", keys::OWNER, keys::SOURCE_CLUSTER));
    let slices = api::within::<EndpointSlice>(broker, namespace);
    let leases = api::within::<coordination::Lease>(broker, namespace);
    let mut tasks = JoinSet::new();
    tasks.spawn(feed().run_on(slices, ours(), Update::Published));
    tasks.spawn(feed().run_on(leases, ours(), Update::Lease));
    tasks
}

/// Keeps this cluster's lease in the broker. `identity` tells apart two clusters with one id.
async fn renew(
    member: Membership,
    identity: String,
    inventory: watch::Receiver<String>,
    updates: mpsc::Sender<Update>,
) {
    let Membership { cluster, broker, namespace, term } = member;
    let labels = [keys::OWNER, keys::SOURCE_CLUSTER].map(|key| (key.into(), cluster.clone()));
    let name = Name::new(&namespace, &format!("sidelane-cluster-{cluster}"));
    let mut lease = Lease::new(broker, name, Labels::from(labels), identity, term);
    let mut ticks = tokio::time::interval(term / RENEWALS);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last = None;
    loop {
        ticks.tick().await;
        lease.annotations.insert(keys::INVENTORY.into(), inventory.borrow().clone());
        let outcome = match lease.claim().await {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!(
                "another cluster has the id {cluster} in the broker; give each its own --cluster-id"
            )),
            Err(Error::Conflict) => continue,
            Err(Error::NotFound) => Err(format!(
                "the broker has no namespace {namespace}; create it, or correct --broker-namespace"
            )),
            Err(Error::Other(cause)) => {
                Err(format!("the broker is down or refuses us: {cause}; {BROKER_ACCESS}"))
            }
        };
        match &outcome {
            _ if last.as_ref() == Some(&outcome) => {}
            Ok(()) => info!("holding the lease in the broker"),
            Err(trouble) => warn!("{trouble}"),
        }
        last = Some(outcome.clone());
        let _ = updates.send(Update::Renewal(outcome)).await;
    }
}

/// Takes back the status of our exports and imports. A controller that could not read them has not
/// written them either.
pub async fn clear_status(client: &Client) -> Result<(), Error> {
    let (all, ours) =
        (Api::<ServiceImport>::all(client.clone()), ListParams::default().labels(keys::OWNER));
    let Ok(imports) = api::read(all.list(&ours)).await else { return Ok(()) };
    let patch = &Patch::Merge(json!({"status": null}));
    // Each export of ours has its import here. Others may be another implementation's.
    for import in imports {
        let name = Name::of(&import.metadata);
        api::found(api::patch_status::<ServiceExport>(client, &name, patch).await)?;
        api::found(api::patch_status::<ServiceImport>(client, &name, patch).await)?;
    }
    Ok(())
}

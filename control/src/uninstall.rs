//! `uninstall`: stops the roles that write, and takes back what would otherwise stay and be false.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use kube::Api;
use kube::api::{DeleteParams, PartialObjectMeta};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cluster::api::{self, Error};
use crate::cluster::queue::NAMES_AT_ONCE;
use crate::cluster::watch::{Scope, Watches};
use crate::cluster::{self, lease};
use crate::clusterset;
use crate::compute::network_status::{NetworkStatus, SERVED};
use crate::compute::status::Status;
use crate::index::Index;
use crate::model::Name;
use crate::model::addressing::Addressing;
use crate::model::condition::Condition;
use crate::model::configured::Configured;
use crate::model::network::ServiceNetwork;
use crate::model::pod::Pod;
use crate::model::slice::{Origin, Slice};
use crate::model::write::{Write, seconds};

/// For each wait. A node that is down must not hold up the rest.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(250);
/// The node role reports on backends. Clients' routes go in the same pass, and get this long.
const FOR_CLIENTS: Duration = Duration::from_secs(3);
/// Of writing, where objects change meanwhile.
const ROUNDS: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// Where sidelane is installed [default: the pod's own namespace, else sidelane-system]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (client, (home, _)) = (cluster::connect().await?, lease::home(options.namespace));
    // First, so that nothing is stopped by somebody who lacks the rights to finish.
    let (mut index, mut watches) = list(&client, &home).await?;
    stop::<Deployment>(api::within(&client, &home), "sidelane-controller").await?;
    let election = Name::new(&home, lease::ELECTION);
    api::delete::<Lease>(&client, &election, None)
        .await
        .context("cannot delete the controller's Lease")?;

    write(&client, &home, |index| index.networks.iter().filter_map(retire).collect()).await?;
    let undone = async {
        let is_set_up = |pod: &Pod| pod.configured.as_ref().is_some_and(Configured::has_set_up);
        while index.pods.iter().any(is_set_up) {
            watches.follow(&mut index).await;
        }
    };
    if timeout(PATIENCE, undone).await.is_err() {
        warn!("some pods are still set up; recreate them, or run `sidelane-control node --undo`");
    }
    drop((index, watches));
    sleep(FOR_CLIENTS).await;
    stop::<DaemonSet>(api::within(&client, &home), "sidelane-node").await?;

    write(&client, &home, |index| leftovers(index, Timestamp::now())).await?;
    clusterset::clear_status(&client)
        .await
        .context("cannot clear the status of exports and imports")?;
    info!("sidelane's status is gone; take its readiness gate out of your pods' templates");
    Ok(())
}

async fn list(client: &kube::Client, home: &str) -> anyhow::Result<(Index, Watches)> {
    let (mut index, mut watches) =
        (Index::default(), Watches::start(client, Scope::Controller(home)));
    watches.try_list(&mut index).await?;
    Ok((index, watches))
}

/// Deletes a workload, and waits for its pods to end.
async fn stop<K: Clone + Debug>(
    workloads: Api<PartialObjectMeta<K>>,
    name: &str,
) -> anyhow::Result<()> {
    let deleted = api::write(workloads.delete(name, &DeleteParams::foreground())).await;
    if api::found(deleted).context("cannot stop a role; run this as an administrator")?.is_none() {
        return Ok(());
    }
    let gone = async {
        while !matches!(api::read(workloads.get(name)).await, Err(Error::NotFound)) {
            sleep(POLL).await;
        }
    };
    if timeout(PATIENCE, gone).await.is_err() {
        warn!("some pods of {name} have not ended; check their nodes");
    }
    Ok(())
}

/// Plans from fresh lists until every write has gone through.
async fn write(
    client: &kube::Client,
    home: &str,
    plan: impl Fn(&Index) -> Vec<Write>,
) -> anyhow::Result<()> {
    let mut failures = Vec::<Error>::new();
    for _ in 0..ROUNDS {
        let writes = plan(&list(client, home).await?.0);
        let outcomes =
            stream::iter(&writes).map(|it| it.send(client)).buffer_unordered(NAMES_AT_ONCE);
        failures = outcomes.filter_map(async |outcome| outcome.err()).collect().await;
        if failures.is_empty() {
            return Ok(());
        }
    }
    bail!("{} writes failed, as: {}; run this again", failures.len(), failures[0])
}

/// The status on which the node role undoes its work, and agents stop forwarding. It keeps the NAT
/// addresses for a later installation.
fn retire(network: &ServiceNetwork) -> Option<Write> {
    let served = Condition::new(SERVED, false, "Uninstalled", "sidelane is uninstalled");
    let nat_addresses = network.addressing.nat_addresses.clone();
    let status = NetworkStatus {
        conditions: vec![served.over(&[], network.stored.generation, Timestamp::now())],
        addressing: Addressing { nat_addresses, uninstalled: true, ..Addressing::default() },
        ..NetworkStatus::default()
    };
    (!network.addressing.uninstalled)
        .then(|| Write::NetworkStatus(network.name.clone(), json!(status)))
}

fn leftovers(index: &Index, now: Timestamp) -> Vec<Write> {
    let mut writes = Vec::new();
    for service in index.services.iter() {
        writes.extend(Status::uninstalled(service).patch(service, now));
        writes.extend(
            index.events_of(&service.name).map(|(name, _)| Write::DeleteEvent(name.clone())),
        );
    }
    let slices =
        index.slices.iter().filter(|it| matches!(it.origin, Origin::Ours | Origin::Imported));
    writes.extend(slices.map(Slice::deletion));
    for pod in index.pods.iter().filter(|pod| matches!(pod.configured, Some(Configured::Lines(_))))
    {
        // Without the condition, a gated pod would turn unready for its other Services too.
        let now = seconds(now);
        let condition =
            if pod.gated { Configured::farewell(&now) } else { Configured::patch(None, &now) };
        let (name, uid) = (pod.name.clone(), pod.uid.clone());
        writes.push(Write::PodCondition { name, uid, condition });
    }
    writes
}

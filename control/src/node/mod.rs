//! The node role: sets up the network namespaces of one node's pods.

mod cri;
mod pods;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use self::pods::Pods;
use crate::cluster;
use crate::cluster::watch::{Scope, Watches};
use crate::compute::duties::{self, Assignment, Offer};
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};
use crate::model::Name;

const RETRY: Duration = Duration::from_secs(1);
/// The kernel drops routes without telling us, as when a link goes down and up.
const AUDIT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    /// This node's name in Kubernetes
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: String,
    /// The container runtime's socket [default: containerd's, CRI-O's or k3s's]
    #[arg(long, env = "CONTAINER_RUNTIME_ENDPOINT", value_name = "PATH")]
    runtime_endpoint: Option<String>,
    /// Where to record what has been changed in each pod; it must outlast this process
    #[arg(long, value_name = "DIR", default_value = "/run/sidelane/node")]
    state_dir: PathBuf,
    /// Undoes every change in this node's pods, and ends
    #[arg(long)]
    undo: bool,
    #[command(flatten)]
    metrics: metrics::Options,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let client = cluster::connect().await?;
    options.metrics.serve(Role::Node)?;
    let runtime = cri::Runtime::new(options.runtime_endpoint.as_deref())?;
    let mut pods = Pods::new(client.clone(), runtime, options.state_dir)?;
    let mut index = Index::default();
    let mut watches = Watches::start(&client, Scope::Node(&options.node_name));
    if options.undo {
        watches.try_list(&mut index).await?;
        return undo(&index, &mut pods).await;
    }
    watches.list(&mut index).await;
    info!("caches are whole");
    let mut offers = HashMap::<Name, Offer>::new();
    let mut failed = BTreeSet::new();
    let (mut next_retry, mut next_audit) = (Instant::now(), Instant::now());
    loop {
        let dirty = index.take_dirty();
        let mut due = dirty.pods;
        let mut everyone = dirty.networks;
        for name in dirty.services {
            let new = index.services.get(&name).and_then(|service| duties::offer(&index, service));
            everyone |= offers.remove(&name) != new;
            offers.extend(new.map(|new| (name, new)));
        }
        let now = Instant::now();
        if next_retry <= now {
            next_retry = now + RETRY;
            due.append(&mut failed);
        }
        if next_audit <= now {
            next_audit = now + AUDIT;
            pods.distrust(&index);
            everyone = true;
        }
        if everyone {
            due.extend(index.pods.iter().map(|pod| pod.name.clone()));
        }
        if !due.is_empty() {
            let mut by_age: Vec<_> = offers.iter().collect();
            by_age
                .sort_by_cached_key(|(name, _)| index.services.get(name).map(|it| it.seniority()));
            let by_age: Vec<_> = by_age.into_iter().map(|(_, offer)| offer).collect();
            for pod in due.iter().filter_map(|name| index.pods.get(name)) {
                if !pods.serve(pod, duties::assign(&index, pod, &by_age)).await {
                    failed.insert(pod.name.clone());
                }
            }
        }
        METRICS.failed_pods.set(failed.len() as i64);
        tokio::select! {
            () = watches.follow(&mut index) => {}
            () = sleep_until(if failed.is_empty() { next_audit } else { next_retry }) => {}
        }
    }
}

async fn undo(index: &Index, pods: &mut Pods) -> anyhow::Result<()> {
    let mut all = true;
    for pod in index.pods.iter() {
        if !pods.serve(pod, Assignment::default()).await {
            warn!("pod {} is not undone", pod.name);
            all = false;
        }
    }
    ensure!(all, "some pods could not be undone; see above, and run this again");
    Ok(())
}

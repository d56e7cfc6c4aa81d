//! The node role: sets up the network namespaces of one node's pods.

mod cri;
mod pods;
mod queue;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use self::pods::Pods;
use self::queue::{Queue, Urgency};
use crate::cluster::watch::{Scope, Watches};
use crate::compute::pod_setup::{self, PodSetup, ServiceSetup};
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};
use crate::model::Name;
use crate::{cluster, probes};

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
    let mut services = HashMap::<Name, ServiceSetup>::new();
    let mut by_age = Vec::new();
    let (mut queue, mut jobs) = (Queue::default(), JoinSet::new());
    let (mut failed, mut next_retry, mut next_audit) =
        (BTreeSet::new(), Instant::now(), Instant::now());
    // Most of the pods that are there at the start have been set up before.
    let mut of_a_change = Urgency::Service;
    loop {
        probes::beat(AUDIT);
        let dirty = index.take_dirty();
        dirty.pods.iter().for_each(|pod| queue.push(pod, of_a_change));
        of_a_change = Urgency::Pod;
        let mut everyone = dirty.networks.then_some(Urgency::Service);
        for name in &dirty.services {
            let service = index.services.get(name);
            let new = service.and_then(|service| pod_setup::service_setup(&index, service));
            if services.remove(name) != new {
                everyone = Some(Urgency::Service);
            }
            services.extend(new.map(|new| (name.clone(), new)));
        }
        if !dirty.services.is_empty() {
            // Even a Service that asks for no set-up may keep a pod at its readiness gate.
            let gated = index.pods.iter().filter(|pod| pod.is_at_the_gate());
            gated.for_each(|pod| queue.push(&pod.name, Urgency::Service));
            by_age = services.keys().cloned().collect();
            by_age.sort_by_cached_key(|name| index.services.get(name).map(|it| it.seniority()));
        }
        let now = Instant::now();
        if next_retry <= now {
            next_retry = now + RETRY;
            failed.retain(|pod| index.pods.get(pod).is_some());
            failed.iter().for_each(|pod| queue.push(pod, Urgency::Service));
        }
        if next_audit <= now {
            next_audit = now + AUDIT;
            pods.distrust(&index);
            everyone.get_or_insert(Urgency::Audit);
        }
        if let Some(urgency) = everyone {
            index.pods.iter().for_each(|pod| queue.push(&pod.name, urgency));
        }
        while let Some(name) = queue.start() {
            let Some(pod) = index.pods.get(&name) else {
                queue.finish(&name);
                continue;
            };
            let services: Vec<_> = by_age.iter().map(|name| &services[name]).collect();
            jobs.spawn(pods.serve(pod, pod_setup::for_pod(&index, pod, &services)));
        }
        METRICS.failed_pods.set(failed.len() as i64);
        tokio::select! {
            () = watches.follow(&mut index) => {}
            Some(served) = jobs.join_next() => {
                let served = served?;
                let name = served.name.clone();
                queue.finish(&name);
                if pods.finish(served) { failed.remove(&name) } else { failed.insert(name) };
            }
            () = sleep_until(if failed.is_empty() { next_audit } else { next_retry }) => {}
        }
    }
}

async fn undo(index: &Index, pods: &mut Pods) -> anyhow::Result<()> {
    let mut all = true;
    for pod in index.pods.iter() {
        let served = pods.serve(pod, PodSetup::default()).await;
        if !pods.finish(served) {
            warn!("pod {} is not undone", pod.name);
            all = false;
        }
    }
    ensure!(all, "some pods could not be undone; see above, and run this again");
    Ok(())
}

//! The controller: slices, VIPs, conditions and Events.

mod networks;
pub mod planner;
mod throttle;
mod writer;

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use self::networks::StatusWriter;
use self::planner::Planner;
use self::writer::Writer;
use crate::cli::until_stopped;
use crate::cluster::lease::Lease;
use crate::cluster::watch::{Scope, Watches};
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};
use crate::{cluster, clusterset};

#[derive(clap::Args)]
pub struct Options {
    /// The namespace of the Lease by which replicas elect their leader, and of the agents' reports
    /// [default: the pod's own; outside a pod, sidelane-system if it exists, else default]
    #[arg(long, value_name = "NAMESPACE")]
    lease_namespace: Option<String>,
    /// How long a standby waits for a leader that has gone silent
    #[arg(long, value_name = "SECONDS", default_value_t = 15)]
    #[arg(value_parser = clap::value_parser!(u16).range(2..))]
    lease_seconds: u16,
    #[command(flatten)]
    metrics: metrics::Options,
    #[command(flatten)]
    clusterset: clusterset::Options,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let membership = options.clusterset.membership().await?;
    let client = cluster::connect().await?;
    options.metrics.serve(Role::Controller)?;
    let duration = Duration::from_secs(options.lease_seconds.into());
    let mut lease = Lease::election(client.clone(), options.lease_namespace, duration);
    let work = async {
        loop {
            let acquired = lease.acquire().await;
            info!("leading");
            METRICS.leader.set(1);
            // Each term starts from fresh lists, which hold all that the last leader wrote. It
            // is a task of its own so that long computing cannot delay a renewal.
            let mut term = tokio::task::JoinSet::new();
            term.spawn(lead(client.clone(), lease.namespace().to_owned()));
            if let Some(membership) = &membership {
                term.spawn(clusterset::run(client.clone(), membership.clone()));
            }
            tokio::select! {
                () = lease.hold(acquired) => warn!("lost the lease; standing by"),
                Some(ended) = term.join_next() => ended?,
            }
            term.shutdown().await;
            METRICS.leader.set(0);
            METRICS.queued_services.set(0);
            METRICS.unserved_services.set(0);
            METRICS.clear_networks();
        }
    };
    let outcome = until_stopped(work, Ok(())).await;
    lease.release().await;
    outcome
}

async fn lead(client: kube::Client, home: String) {
    let mut index = Index::default();
    let mut watches = Watches::start(&client, Scope::Controller(&home));
    watches.list(&mut index).await;
    info!("caches are whole");
    let mut planner = Planner::new(&mut index);
    let (mut writer, mut statuses) = (Writer::new(client.clone()), StatusWriter::new(client));
    loop {
        writer.queue.extend(planner.due(&mut index, Timestamp::now()));
        while let Some(name) = writer.next_service(&index) {
            let began = Instant::now();
            let writes = planner.plan(&index, &name, Timestamp::now());
            let cost = began.elapsed();
            METRICS.plan_seconds.observe(cost.as_secs_f64());
            writer.start(name, writes, cost, &index);
            tokio::task::coop::consume_budget().await;
        }
        if planner.has_more(Timestamp::now()) {
            continue;
        }
        statuses.start(&index, &mut planner.networks, &planner.allocator);
        METRICS.queued_services.set(writer.backlog() as i64);
        METRICS.unserved_services.set(planner.unserved.len() as i64);
        tokio::select! {
            () = watches.follow(&mut index) => {}
            () = writer.progress() => {}
            () = statuses.progress(&mut planner.networks) => {}
        }
    }
}

//! The controller: slices, VIPs, conditions and Events.

mod rests;
mod writer;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use tracing::{info, warn};

use self::writer::Writer;
use crate::cluster::lease::Lease;
use crate::cluster::watch::{Scope, Watches};
use crate::cluster::write::Write;
use crate::compute::allocation::Ledger;
use crate::compute::members::resolve;
use crate::compute::slices;
use crate::compute::status::Status;
use crate::index::Index;
use crate::metrics::{self, METRICS, Role};
use crate::model::Name;
use crate::{cluster, clusterset, until_stopped};

#[derive(clap::Args)]
pub struct Options {
    /// The namespace of the Lease by which replicas elect their leader [default: the pod's own;
    /// outside a pod, sidelane-system if it exists, else default]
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
            term.spawn(lead(client.clone()));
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
        }
    };
    let outcome = until_stopped(work, Ok(())).await;
    lease.release().await;
    outcome
}

async fn lead(client: kube::Client) {
    let mut index = Index::default();
    let mut watches = Watches::start(&client, Scope::Controller);
    watches.list(&mut index).await;
    info!("caches are whole");
    let mut planner = Planner { ledger: Ledger::load(&index), ..Planner::default() };
    let mut writer = Writer::new(client);
    loop {
        writer.enqueue(index.take_dirty().services);
        while let Some(name) = writer.next_service(&index) {
            let began = Instant::now();
            let writes = planner.plan(&index, &name, Timestamp::now());
            let cost = began.elapsed();
            METRICS.plan_seconds.observe(cost.as_secs_f64());
            writer.start(name, writes, cost, &index);
            writer.enqueue(std::mem::take(&mut planner.woken));
            tokio::task::coop::consume_budget().await;
        }
        METRICS.queued_services.set(writer.backlog() as i64);
        tokio::select! {
            () = watches.follow(&mut index) => {}
            () = writer.progress() => {}
        }
    }
}

#[derive(Default)]
struct Planner {
    ledger: Ledger,
    /// Services that were refused an address.
    wanting: HashSet<Name>,
    /// Those of them that may fare better now.
    woken: Vec<Name>,
}

impl Planner {
    /// The writes that one Service needs, in order.
    fn plan(&mut self, index: &Index, name: &Name, now: Timestamp) -> Vec<Write> {
        let service = index.services.get(name);
        self.wanting.remove(name);
        let mut terms_changed = false;
        let (mut writes, status) = match service.and_then(|service| resolve(index, service)) {
            // The garbage collector is removing its slices, and would fight over new ones.
            Some(resolved) if resolved.service.deleted => return Vec::new(),
            Some(resolved) => {
                let before = self.ledger.terms(name);
                let allocation =
                    self.ledger.allocate(resolved.service, resolved.spec, resolved.access);
                terms_changed = !before.is_empty() && before != self.ledger.terms(name);
                if !allocation.notices.is_empty() {
                    self.wanting.insert(name.clone());
                }
                let notices = slices::strangers(index, &resolved).into_iter().collect();
                (slices::update(index, &resolved), Status::of(&resolved, allocation, notices))
            }
            None => (slices::remove(index, name), Status::default()),
        };
        let mut freed = false;
        match service.and_then(|service| Some((service, status.patch(service, now)?))) {
            Some((service, patch)) => {
                writes.extend(status.events(service, now));
                writes.push(patch);
            }
            None => freed = self.ledger.release(name, service.and_then(|it| it.grant()).as_ref()),
        }
        if freed || terms_changed {
            self.woken.extend(self.wanting.drain());
        }
        writes
    }
}

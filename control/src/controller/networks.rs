//! Keeps up each ServiceNetwork's addressing, coverage and status, and drops stale reports.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, warn};

use crate::cluster::api::Error;
use crate::compute::addressing::{self, Families};
use crate::compute::allocation::VipAllocator;
use crate::compute::coverage::Coverage;
use crate::compute::network_status::NetworkStatus;
use crate::index::Index;
use crate::metrics::METRICS;
use crate::model::write::Write;
use crate::model::{IpFamily, Name};

/// Changes to a status within this time are written together.
const TICK: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Networks {
    pub coverage: HashMap<String, Coverage>,
    /// The families in which Services have used `full-nat`.
    nat_families: HashMap<String, Families>,
    /// Whether those have grown since the addressing was worked out.
    pub addressing_is_stale: bool,
    /// Those whose status may be out of date.
    pub due: BTreeSet<String>,
}

impl Networks {
    pub fn need_nat(&mut self, network: &str, families: impl Iterator<Item = IpFamily>) {
        let known = self.nat_families.entry(network.into()).or_default();
        families.for_each(|family| self.addressing_is_stale |= known.insert(family));
    }

    /// Works out every network's addressing, and marks the Services that this concerns.
    pub fn update_addressing(&mut self, index: &mut Index, allocator: &VipAllocator) {
        self.addressing_is_stale = false;
        let names: BTreeSet<_> = index.networks.iter().map(|it| it.name.clone()).collect();
        self.coverage.retain(|name, _| names.contains(name));
        self.nat_families.retain(|name, _| names.contains(name));
        for name in &names {
            let key = Name::new("", name);
            let Some(network) = index.networks.get(&key) else { continue };
            let mut found = addressing::of(index, network);
            let wanted = self.nat_families.entry(name.clone()).or_default();
            let lacking =
                addressing::add_nat_addresses(index, network, allocator, wanted, &mut found);
            index.set_addressing(&key, found);
            let Some(network) = index.networks.get(&key) else { continue };
            let new = Coverage::of(index, network, &lacking);
            let old = self.coverage.remove(name).unwrap_or_default();
            if old.common != new.common {
                index.touch_services_of(name);
            }
            let named = old.refused.keys().chain(new.refused.keys());
            index.touch_services(
                named.filter(|it| old.refused.get(it) != new.refused.get(it)).cloned(),
            );
            self.coverage.insert(name.clone(), new);
        }
        self.due.extend(names);
    }

    /// Whether one of them is short of NAT addresses, and so may gain from one that is freed.
    pub fn lack_nat(&self) -> bool {
        self.coverage.values().any(|it| it.common.lacks_nat.is_some())
    }

    pub fn writes(
        &mut self,
        index: &Index,
        allocator: &VipAllocator,
        now: Timestamp,
    ) -> Vec<Write> {
        let mut writes = Vec::new();
        for name in std::mem::take(&mut self.due) {
            let known = index.networks.get(&Name::new("", &name)).zip(self.coverage.get(&name));
            let Some((network, coverage)) = known else {
                METRICS.set_network(&name, None);
                continue;
            };
            let status = NetworkStatus::of(index, network, coverage, allocator, now);
            METRICS.set_network(&name, Some(&status));
            let status = json!(status);
            if status != network.stored.status {
                writes.push(Write::NetworkStatus(name, status));
            }
        }
        writes
    }
}

/// Writes for the networks, one batch at a time.
pub struct StatusWriter {
    client: kube::Client,
    /// The version of each report, and since when we have known it. Only our own clock counts.
    heard: BTreeMap<Name, (String, Instant)>,
    /// Gives the networks whose writes failed.
    batch: JoinSet<Vec<String>>,
    next_tick: Instant,
}

impl StatusWriter {
    pub fn new(client: kube::Client) -> Self {
        Self { client, heard: BTreeMap::new(), batch: JoinSet::new(), next_tick: Instant::now() }
    }

    /// Waits until [`Self::start`] is due. Cancel-safe.
    pub async fn progress(&mut self, networks: &mut Networks) {
        if let Some(failed) = self.batch.join_next().await {
            let failed = failed.expect("writing cannot panic");
            if !failed.is_empty() {
                self.next_tick = Instant::now() + PAUSE_AFTER_FAILURE;
            }
            networks.due.extend(failed);
        }
        sleep_until(self.next_tick).await;
    }

    pub fn start(&mut self, index: &Index, networks: &mut Networks, allocator: &VipAllocator) {
        let now = Instant::now();
        if now < self.next_tick || !self.batch.is_empty() {
            return;
        }
        self.next_tick = now + TICK;
        let mut writes = networks.writes(index, allocator, Timestamp::now());
        self.heard.retain(|name, (version, _)| {
            index.balancers.get(name).is_some_and(|it| it.version == *version)
        });
        for (name, balancer) in index.balancers.named() {
            let entry = self.heard.entry(name.clone());
            let (version, since) = entry.or_insert_with(|| (balancer.version.clone(), now));
            if *since + balancer.term < now {
                warn!("the balancer {} has stopped reporting", balancer.name);
                *since = now;
                writes.push(Write::DeleteLease { name: name.clone(), version: version.clone() });
            }
        }
        if !writes.is_empty() {
            self.batch.spawn(carry_out(self.client.clone(), writes));
        }
    }
}

async fn carry_out(client: kube::Client, writes: Vec<Write>) -> Vec<String> {
    let mut failed = Vec::new();
    for write in writes {
        match (write.send(&client).await, write) {
            (Ok(()), _) => {}
            (Err(error), Write::NetworkStatus(name, _)) => {
                let remedy =
                    "unless it was just deleted, apply deploy/crds.yaml and deploy/rbac.yaml";
                warn!("cannot write the status of ServiceNetwork {name}: {error}; {remedy}");
                failed.push(name);
            }
            (Err(error @ Error::Other(_)), _) => warn!("cannot delete a report: {error}"),
            (Err(error), _) => debug!("a report has been renewed after all: {error}"),
        }
    }
    failed
}

//! What the roles count, and the listener of `--metrics`. `scripts/reference` makes the manual's
//! table from the list in this file.

use std::hash::Hash;
use std::sync::LazyLock;

use axum::http::header;
use axum::routing::get;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sidelane_telemetry::ListenAddress;
use sidelane_telemetry::metrics::{CONTENT_TYPE, Sheet};

use crate::compute::network_status::NetworkStatus;
use crate::model::{IpFamily, family};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// Declares each metric under the roles that serve it, with its help as its comment.
macro_rules! metrics {
    ($($roles:pat => { $(#[doc = $help:literal] $name:ident: $type:ty = $new:expr,)* })*) => {
        pub struct Metrics {
            $($(#[doc = $help] pub $name: $type,)*)*
        }

        impl Metrics {
            fn unused() -> Self {
                Self { $($($name: $new,)*)* }
            }

            fn register(&self, registry: &mut Registry, role: Role) {
                $(if matches!(role, $roles) {
                    $(registry.register(stringify!($name), $help.trim(), self.$name.clone());)*
                })*
            }
        }
    };
}

// No label has a name that a tenant chose, so the series don't grow with the cluster.
metrics! {
    Role::Controller | Role::Agent | Role::Node => {
        /// Changes, and whole lists, that watches have brought
        watch_events: Family<ByResource, Counter> = Family::default(),
        /// Lists and watches that failed
        watch_errors: Family<ByResource, Counter> = Family::default(),
        /// Writes to the API server: done, failed, or outdated and so planned again
        writes: Family<ByResult, Counter> = Family::default(),
    }
    Role::Controller => {
        /// 1 on the replica that holds the lease
        leader: Gauge = Gauge::default(),
        /// Services whose writes are waiting, under way or to be tried again
        queued_services: Gauge = Gauge::default(),
        /// The time to work out one Service's writes
        plan_seconds: Histogram = seconds(),
        /// Services that could be forwarded, and that no balancer serves
        unserved_services: Gauge = Gauge::default(),
        /// The balancers that serve a ServiceNetwork
        network_balancers: Family<ByNetwork, Gauge> = Family::default(),
        /// A ServiceNetwork's mistakes, and its balancers that fail or that it doesn't fit
        network_errors: Family<ByNetwork, Gauge> = Family::default(),
        /// The addresses in a ServiceNetwork's pools
        pool_addresses: Family<ByPool, Gauge> = Family::default(),
        /// The pools' addresses that are VIPs or NAT sources
        pool_used_addresses: Family<ByPool, Gauge> = Family::default(),
    }
    Role::Agent => {
        /// 1 if the dataplane has what the agent last computed
        dataplane_configured: Gauge = Gauge::default(),
        /// The time that the dataplane took to accept a change
        push_seconds: Histogram = seconds(),
        /// Failed tries to reach or change the dataplane
        push_errors: Counter = Counter::default(),
        /// ServiceNetworks that are missing or don't fit the dataplane
        networks_left_out: Gauge = Gauge::default(),
    }
    Role::Node => {
        /// Pods whose set-up is being tried again
        failed_pods: Gauge = Gauge::default(),
    }
}

#[derive(Clone, PartialEq, Eq, Hash, Debug, EncodeLabelSet)]
pub struct ByResource {
    resource: String,
}

#[derive(Clone, PartialEq, Eq, Hash, Debug, EncodeLabelSet)]
pub struct ByResult {
    result: String,
}

#[derive(Clone, PartialEq, Eq, Hash, Debug, EncodeLabelSet)]
pub struct ByNetwork {
    network: String,
}

#[derive(Clone, PartialEq, Eq, Hash, Debug, EncodeLabelSet)]
pub struct ByPool {
    network: String,
    family: &'static str,
}

/// From 100 µs to 26 s.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(1e-4, 4.0, 10))
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Controller,
    Agent,
    Node,
}

#[derive(clap::Args)]
#[group(id = "monitoring")]
pub struct Options {
    /// Where to serve /metrics, /livez and /readyz over HTTP, as 127.0.0.1:9465 or :9465
    #[arg(long, value_name = "ADDR")]
    metrics: Option<ListenAddress>,
}

impl Options {
    /// Answers scrapes in the background.
    pub fn serve(&self, role: Role) -> anyhow::Result<()> {
        let Some(address) = self.metrics else { return Ok(()) };
        let listener = tokio::net::TcpListener::from_std(address.listen()?)?;
        let scrape =
            move || async move { ([(header::CONTENT_TYPE, CONTENT_TYPE)], sheet(role).text()) };
        let router = crate::probes::routes().route("/metrics", get(scrape));
        tokio::spawn(sidelane_telemetry::http::serve_metrics(listener, router));
        Ok(())
    }
}

impl Metrics {
    fn new() -> Self {
        let metrics = Self::unused();
        // A rate misses the first step of a series that doesn't start at 0.
        for result in ["done", "outdated", "failed"] {
            metrics.writes(result);
        }
        metrics
    }

    /// The counters of a watch's events and of its errors.
    pub fn watch(&self, resource: &str) -> [Counter; 2] {
        let labels = ByResource { resource: resource.to_owned() };
        [&self.watch_events, &self.watch_errors].map(|family| family.get_or_create(&labels).clone())
    }

    pub fn writes(&self, result: &str) -> Counter {
        self.writes.get_or_create(&ByResult { result: result.to_owned() }).clone()
    }

    /// Follows a ServiceNetwork's status, which is `None` if the network is gone.
    pub fn set_network(&self, network: &str, status: Option<&NetworkStatus>) {
        fn set<L: Clone + Eq + Hash>(all: &Family<L, Gauge>, labels: &L, value: Option<i64>) {
            match value {
                Some(value) => _ = all.get_or_create(labels).set(value),
                None => _ = all.remove(labels),
            }
        }
        let labels = ByNetwork { network: network.to_owned() };
        set(&self.network_balancers, &labels, status.map(|it| it.serving_balancers as i64));
        set(&self.network_errors, &labels, status.map(|it| it.errors as i64));
        for wanted in IpFamily::BOTH {
            let pools = status.iter().flat_map(|it| &it.pools);
            let pools = pools.filter(|pool| family(pool.addresses.first()) == wanted);
            let labels = ByPool { network: network.to_owned(), family: wanted.into() };
            let size = pools.clone().map(|it| it.size).reduce(i64::saturating_add);
            let used = pools.map(|it| it.used).reduce(i64::saturating_add);
            set(&self.pool_addresses, &labels, size);
            set(&self.pool_used_addresses, &labels, used);
        }
    }

    pub fn clear_networks(&self) {
        self.network_balancers.clear();
        self.network_errors.clear();
        self.pool_addresses.clear();
        self.pool_used_addresses.clear();
    }
}

fn sheet(role: Role) -> Sheet {
    let mut sheet = Sheet::new(role.into());
    METRICS.register(sheet.0.sub_registry_with_prefix("sidelane_control"), role);
    sheet
}

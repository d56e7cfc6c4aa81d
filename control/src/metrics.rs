//! What the roles count, and the listener of `--metrics`. `docs/reference/metrics.md` is the reference.

use std::sync::LazyLock;

use axum::http::header;
use axum::routing::get;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sidelane_telemetry::Address;
use sidelane_telemetry::metrics::{CONTENT_TYPE, Sheet};

use crate::compute::network_status::NetworkStatus;
use crate::model::family;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

/// No label has a name that a tenant chose, so the series don't grow with the cluster.
pub struct Metrics {
    watch_events: Counters,
    watch_errors: Counters,
    writes: Counters,
    pub leader: Gauge,
    pub queued_services: Gauge,
    pub plan_seconds: Histogram,
    pub unserved_services: Gauge,
    pub networks: NetworkGauges,
    pub dataplane_configured: Gauge,
    pub push_seconds: Histogram,
    pub push_errors: Counter,
    pub networks_left_out: Gauge,
    pub failed_pods: Gauge,
}

type Counters = Family<[(&'static str, String); 1], Counter>;

type Gauges<const LABELS: usize> = Family<[(&'static str, String); LABELS], Gauge>;

/// The figures of each ServiceNetwork's status.
#[derive(Default)]
pub struct NetworkGauges {
    balancers: Gauges<1>,
    errors: Gauges<1>,
    size: Gauges<2>,
    used: Gauges<2>,
}

impl NetworkGauges {
    /// `None` if the network is gone.
    pub fn set(&self, network: &str, status: Option<&NetworkStatus>) {
        fn set<const N: usize>(
            all: &Gauges<N>,
            labels: [(&'static str, String); N],
            value: Option<i64>,
        ) {
            match value {
                Some(value) => _ = all.get_or_create(&labels).set(value),
                None => _ = all.remove(&labels),
            }
        }
        let name = || ("network", network.to_owned());
        set(&self.balancers, [name()], status.map(|it| it.serving_balancers as i64));
        set(&self.errors, [name()], status.map(|it| it.errors as i64));
        for wanted in ["IPv4", "IPv6"] {
            let pools = status.iter().flat_map(|it| &it.pools);
            let pools = pools.filter(|pool| family(pool.addresses.first()) == wanted);
            let labels = || [name(), ("family", wanted.to_owned())];
            set(&self.size, labels(), pools.clone().map(|it| it.size).reduce(i64::saturating_add));
            set(&self.used, labels(), pools.map(|it| it.used).reduce(i64::saturating_add));
        }
    }

    pub fn clear(&self) {
        self.balancers.clear();
        self.errors.clear();
        self.size.clear();
        self.used.clear();
    }

    fn register(&self, registry: &mut Registry) {
        let Self { balancers, errors, size, used } = self;
        registry.register("network_balancers", "The balancers that serve it", balancers.clone());
        registry.register(
            "network_errors",
            "Its mistakes, and its balancers that fail",
            errors.clone(),
        );
        registry.register("pool_addresses", "The addresses in its pools", size.clone());
        registry.register(
            "pool_used_addresses",
            "Those that are VIPs or NAT sources",
            used.clone(),
        );
    }
}

#[derive(Clone, Copy)]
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
    metrics: Option<Address>,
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
        // From 100 µs to 26 s.
        let seconds = || Histogram::new(exponential_buckets(1e-4, 4.0, 10));
        let metrics = Self {
            watch_events: Counters::default(),
            watch_errors: Counters::default(),
            writes: Counters::default(),
            leader: Gauge::default(),
            queued_services: Gauge::default(),
            plan_seconds: seconds(),
            unserved_services: Gauge::default(),
            networks: NetworkGauges::default(),
            dataplane_configured: Gauge::default(),
            push_seconds: seconds(),
            push_errors: Counter::default(),
            networks_left_out: Gauge::default(),
            failed_pods: Gauge::default(),
        };
        // A rate misses the first step of a series that doesn't start at 0.
        for result in ["done", "outdated", "failed"] {
            metrics.writes(result);
        }
        metrics
    }

    /// The counters of a watch's events and of its errors.
    pub fn watch(&self, resource: &str) -> [Counter; 2] {
        let labels = [("resource", resource.to_owned())];
        [&self.watch_events, &self.watch_errors].map(|family| family.get_or_create(&labels).clone())
    }

    pub fn writes(&self, result: &str) -> Counter {
        self.writes.get_or_create(&[("result", result.to_owned())]).clone()
    }

    fn register(&self, registry: &mut Registry, role: Role) {
        macro_rules! register {
            ($($field:ident: $help:literal),* $(,)?) => {{
                $(registry.register(stringify!($field), $help, self.$field.clone());)*
            }};
        }
        register! {
            watch_events: "Changes and whole lists that watches have brought",
            watch_errors: "Lists and watches that failed",
            writes: "Writes to the API server",
        }
        if matches!(role, Role::Controller) {
            self.networks.register(registry);
        }
        match role {
            Role::Controller => register! {
                unserved_services: "Services that could be forwarded, and that no balancer serves",
                leader: "Whether this replica holds the lease",
                queued_services: "Services whose writes are waiting, under way or to be tried again",
                plan_seconds: "The time to work out one Service's writes",
            },
            Role::Agent => register! {
                dataplane_configured: "Whether the dataplane has what the agent last computed",
                push_seconds: "The time that the dataplane took to accept a change",
                push_errors: "Failed tries to reach or change the dataplane",
                networks_left_out: "ServiceNetworks that are missing or don't fit the dataplane",
            },
            Role::Node => register! { failed_pods: "Pods whose set-up is being tried again" },
        }
    }
}

fn sheet(role: Role) -> Sheet {
    let mut sheet = Sheet::new(match role {
        Role::Controller => "controller",
        Role::Agent => "agent",
        Role::Node => "node",
    });
    METRICS.register(sheet.0.sub_registry_with_prefix("sidelane_control"), role);
    sheet
}

//! The balancer's metrics, made at each scrape from what the socket shows. `scripts/reference`
//! makes the manual's table from the names, labels and help in this file.

use std::collections::BTreeMap;

use sidelane_api::config::Service;
use sidelane_api::messages::{
    BackendRow, BgpRow, DropRow, Health, OwnerRole, OwnerRow, OwnerState, PeerRow, PeerState,
    PortRow, ServiceRow, Status, SyncStatus, TableRow,
};
use sidelane_telemetry::metrics::{MetricLabels, Sheet};

use crate::runtime::Dataplane;

/// With labels only from the configuration, these keep a scrape below about 70,000 series.
const MOST_SERVICES: usize = 4000;
const MOST_BACKENDS: usize = 4000;

/// One family a line: its kind, name and help, and a row's value if that has one.
macro_rules! families {
    ($sheet:expr, { $($kind:ident $name:literal $help:literal: $value:expr),* $(,)? }) => {$(
        if let Some(value) = SampleValue::value($value) {
            $sheet.$kind($name, $help, value);
        }
    )*};
    ($sheet:expr, $rows:expr, |$row:ident| $labels:expr, {
        $($kind:ident $name:literal $help:literal: $value:expr),* $(,)?
    }) => {$(
        $sheet.$kind($name, $help, $rows.iter().filter_map(|$row| {
            let labels: MetricLabels = $labels.into();
            Some((labels, SampleValue::value($value)?))
        }));
    )*};
}

/// What a sample can be made from.
trait SampleValue {
    fn value(self) -> Option<f64>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl SampleValue for $type {
            fn value(self) -> Option<f64> {
                Some(self as f64)
            }
        }
    )*};
}
numbers!(u64, usize, f64);

impl SampleValue for bool {
    fn value(self) -> Option<f64> {
        Some(self.into())
    }
}

impl<T: SampleValue> SampleValue for Option<T> {
    fn value(self) -> Option<f64> {
        self?.value()
    }
}

#[derive(Default)]
pub struct Exporter {
    /// A worker takes back from these two counts what its port then refuses, and Prometheus
    /// would read any fall as a restart.
    forwarded: u64,
    answered: u64,
}

impl Exporter {
    pub fn scrape(&mut self, dataplane: &Dataplane) -> String {
        let mut sheet = Sheet::new("dataplane");
        let mut status = dataplane.status();
        self.forwarded = self.forwarded.max(status.totals.forwarded);
        self.answered = self.answered.max(status.totals.answered);
        (status.totals.forwarded, status.totals.answered) = (self.forwarded, self.answered);
        totals(&mut sheet, &status);
        sheet.gauge("sidelane_ready", "1 if /readyz passes", dataplane.unready().is_empty().into());
        ports(&mut sheet, &dataplane.port_rows());

        failover(&mut sheet, dataplane.failover.owners(), &dataplane.failover.bgp.rows());
        if let (Some(syncer), Some(status)) = (&dataplane.sync, &status.sync) {
            sync(&mut sheet, status, syncer.rows());
        }

        // The lock is let go between listings, so that housekeeping isn't held up.
        let rows = dataplane.balancer.lock().drops();
        drops(&mut sheet, &rows);
        let rows = dataplane.balancer.lock().fill(dataplane.clock.now());
        tables(&mut sheet, &rows);
        let all = dataplane.balancer.lock().services();
        let listed = &all[..all.len().min(MOST_SERVICES)];
        services(&mut sheet, listed);
        let running = dataplane.running_config();
        limits(&mut sheet, all.iter().filter_map(|row| Some((row, running.service(&row.name)?))));
        let rows = dataplane.balancer.lock().backends_up_to(MOST_BACKENDS);
        backends(&mut sheet, &rows);

        let all_backends: usize = all.iter().map(|service| service.backends).sum();
        let omitted = [
            ("service", all.len() - listed.len()),
            ("backend", all_backends.saturating_sub(rows.len())),
        ];
        families!(sheet, omitted, |row| [("kind", row.0.into())], {
            gauges "sidelane_metrics_omitted" "Services or backends that are too many to have series": row.1,
        });
        sheet.text()
    }
}

fn totals(sheet: &mut Sheet, status: &Status) {
    let Status { totals, tables, .. } = status;
    families!(sheet, {
        counter "sidelane_received_packets" "Packets received: the sum of those forwarded, answered, dropped and held": totals.received,
        counter "sidelane_forwarded_packets" "Packets sent on to a backend, or back to a client": totals.forwarded,
        counter "sidelane_answered_packets" "Packets answered with ARP, NDP, a ping's reply, a refusal or an error": totals.answered,
        counter "sidelane_generated_packets" "Packets sent unprompted: solicitations, announcements, probes and extra fragments": totals.generated,
        counter "sidelane_untracked_packets" "Packets sent by their hash alone, because the table had no room": totals.untracked,
        counter "sidelane_evicted_connections" "Entries that gave way to new flows": totals.evicted,
        counter "sidelane_config_changes" "Accepted changes to networks and services": tables.generation,
        gauge "sidelane_held_packets" "Packets that are waiting, as for a next hop or a first fragment": totals.held,
        gauge "sidelane_huge_pages" "1 if packet buffers are on huge pages": status.huge_pages,
        gauge "sidelane_state_unsaved" "Tables, or the configuration, that found no room in the state directory":
            status.state.as_ref().map(|state| state.unsaved.len()),
    });
    families!(sheet, status.workers, |row| [("core", row.core.to_string())], {
        counters "sidelane_worker_packets" "Packets that the worker has handled": row.packets,
        counters "sidelane_worker_busy_seconds" "Time spent on packets. Its rate is the worker's real load": row.busy_seconds,
    });
}

fn ports(sheet: &mut Sheet, rows: &[PortRow]) {
    families!(sheet, rows, |row| [("port", row.name.clone())], {
        gauges "sidelane_port_up" "1 if the link is up": row.link_up,
        counters "sidelane_port_link_ups" "How often the link has come up": row.link_ups,
        counters "sidelane_port_receive_packets" "Frames received": row.rx_packets,
        counters "sidelane_port_receive_bytes" "Bytes received": row.rx_bytes,
        counters "sidelane_port_receive_drops" "Frames that the device lost before a worker saw them": row.rx_dropped,
        counters "sidelane_port_transmit_packets" "Frames sent": row.tx_packets,
        counters "sidelane_port_transmit_bytes" "Bytes sent": row.tx_bytes,
        counters "sidelane_port_transmit_errors" "Frames that the device failed to send": row.tx_errors,
    });
}

fn drops(sheet: &mut Sheet, rows: &[DropRow]) {
    let labels = |row: &DropRow| {
        [("network", row.network.clone().unwrap_or_default()), ("reason", row.reason.clone())]
    };
    families!(sheet, rows, |row| labels(row), {
        counters "sidelane_dropped_packets" "Packets dropped. The network is empty for frames that belong to none": row.packets,
    });
}

fn tables(sheet: &mut Sheet, rows: &[TableRow]) {
    families!(sheet, rows, |row| [("table", row.name.clone())], {
        gauges "sidelane_table_entries" "Live entries, estimated from a sample": row.entries,
        gauges "sidelane_table_capacity_entries" "The entries that the table is sized for": row.capacity,
    });
}

/// How many of a network's addresses are of each kind.
#[derive(Default)]
struct AddressCounts {
    held: usize,
    unowned: usize,
}

fn failover(sheet: &mut Sheet, addresses: Vec<OwnerRow>, sessions: &[BgpRow]) {
    let mut networks = BTreeMap::<String, AddressCounts>::new();
    for row in addresses {
        // Who else announces a route, only the router knows.
        let is_routed =
            row.role == OwnerRole::Vip && sessions.iter().any(|it| it.network == row.network);
        let AddressCounts { held, unowned } = networks.entry(row.network).or_default();
        *held += usize::from(matches!(row.state, OwnerState::Owner | OwnerState::Announced));
        *unowned += usize::from(row.owners.is_empty() && !is_routed);
    }
    families!(sheet, networks, |row| [("network", row.0.clone())], {
        gauges "sidelane_held_addresses" "VIPs, NAT and gateway addresses that this replica owns or announces": row.1.held,
        gauges "sidelane_unowned_addresses" "Addresses for which this replica knows of no owner. VIPs under BGP don't count": row.1.unowned,
    });
    let labels = |row: &BgpRow| [("network", row.network.clone()), ("peer", row.peer.to_string())];
    families!(sheet, sessions, |row| labels(row), {
        gauges "sidelane_bgp_session_up" "1 if the session is established": row.is_established(),
        gauges "sidelane_bgp_routes" "The addresses that the session announces": row.routes,
        gauges "sidelane_bgp_learned_routes" "The routes that the router has sent, under `learn_routes`": row.learned,
    });
}

fn sync(sheet: &mut Sheet, status: &SyncStatus, mut peers: Vec<PeerRow>) {
    families!(sheet, [status], |row| [], {
        gauges "sidelane_sync_waiting_records" "Peers' records that name a service or backend which this replica lacks": row.waiting,
        counters "sidelane_sync_refused_records" "Peers' records that found no room": row.refused,
        counters "sidelane_sync_conflicts" "Flows that two replicas had on different backends": row.conflicts,
        counters "sidelane_sync_repairs" "Snapshots sent because a peer's digest of flows stayed different": row.repairs,
    });
    peers.retain(|peer| peer.state != PeerState::Itself);
    families!(sheet, peers, |row| [("peer", row.address.clone())], {
        gauges "sidelane_peer_synced" "1 if flows are being shared with the peer": row.state == PeerState::Synced,
        gauges "sidelane_peer_same_services" "1 if the peer would send new flows where this replica does":
            row.digests.as_ref().map(|theirs| theirs.services == status.digests.services),
        gauges "sidelane_peer_lag_seconds" "The time that the peer takes to apply and acknowledge a change": row.lag_seconds,
        counters "sidelane_peer_sent_records" "Records sent to the peer": row.sent,
        counters "sidelane_peer_received_records" "Records received from the peer": row.received,
        counters "sidelane_peer_gaps" "How often the peer's queue ran over, so that it was sent a snapshot": row.gaps,
    });
}

// Prometheus's operator gives every target a label `service`, so ours has another name.

fn services(sheet: &mut Sheet, rows: &[ServiceRow]) {
    let labels =
        |row: &ServiceRow| [("network", row.network.clone()), ("service_name", row.name.clone())];
    families!(sheet, rows, |row| labels(row), {
        counters "sidelane_service_packets" "Packets sent to the service's backends, past and present": row.packets,
        counters "sidelane_service_bytes" "IP bytes sent to the service's backends": row.bytes,
        gauges "sidelane_service_backends" "Backends in any state": row.backends,
        gauges "sidelane_service_ready_backends" "Backends that are ready, and that no health check has taken out": row.ready,
        gauges "sidelane_service_failing_backends" "Backends that fail the health check": row.failing,
        gauges "sidelane_service_fails_open" "1 if all backends fail the health check, so that all are used": row.fails_open,
        gauges "sidelane_service_connections" "The service's flows, as `limits` and `quota` count them": row.connections,
        counters "sidelane_service_limited_flows" "New flows that the service's `limits` or `quota` have refused": row.limited,
        counters "sidelane_service_not_allowed_packets" "Packets of clients that the service's `allow` excludes": row.not_allowed,
        counters "sidelane_service_egress_packets" "Packets that the service's backends have sent out as egress": row.egress_packets,
    });
}

#[derive(Default)]
struct QuotaUse {
    connections: u64,
    limit: u64,
}

fn limits<'a>(sheet: &mut Sheet, services: impl Iterator<Item = (&'a ServiceRow, &'a Service)>) {
    let (mut limited, mut quotas) = (Vec::new(), BTreeMap::<_, QuotaUse>::new());
    for (index, (row, service)) in services.enumerate() {
        let limit = service.limits.and_then(|limits| limits.connections);
        limited.extend(limit.filter(|_| index < MOST_SERVICES).map(|limit| (row, limit)));
        if let Some(quota) = &service.quota {
            let shared = quotas.entry((&row.network, &quota.name)).or_default();
            shared.connections += row.connections;
            shared.limit = shared.limit.max(quota.connections);
        }
    }
    families!(sheet, limited, |row| [("network", row.0.network.clone()), ("service_name", row.0.name.clone())], {
        gauges "sidelane_service_connection_limit" "The service's `limits.connections`; absent without one": row.1,
    });
    let quotas: Vec<_> = quotas.into_iter().take(MOST_SERVICES).collect();
    families!(sheet, quotas, |row| [("network", row.0.0.clone()), ("quota", row.0.1.clone())], {
        gauges "sidelane_quota_connections" "The flows of the services that share the quota": row.1.connections,
        gauges "sidelane_quota_connection_limit" "The most flows that they may have together": row.1.limit,
    });
}

fn backends(sheet: &mut Sheet, rows: &[BackendRow]) {
    let labels =
        |row: &BackendRow| [("service_name", row.service.clone()), ("backend", row.name.clone())];
    families!(sheet, rows, |row| labels(row), {
        counters "sidelane_backend_packets" "Packets sent to the backend": row.packets,
        counters "sidelane_backend_bytes" "IP bytes sent to the backend": row.bytes,
        gauges "sidelane_backend_share_ratio" "The backend's share of its service's new flows": row.share,
        gauges "sidelane_backend_failing" "1 if the backend fails its health check; absent without a check":
            row.health.as_ref().map(|health| health.state == Health::Failing),
    });
}

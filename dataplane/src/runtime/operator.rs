//! What an operator does by hand: stopping and starting, flushing, and clearing counters. The real
//! counters never fall, since metrics and `top` read them too.

use std::collections::HashMap;

use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::{CounterRow, CounterSet, DropRow};
use sidelane_engine::{DropReason, Flush};

use super::Dataplane;

/// By set, port and name: the counters as they were when they were cleared.
pub type ClearedCounters = HashMap<(CounterSet, Option<String>, String), u64>;

impl Dataplane {
    /// Returns whether that is a change. To the other threads a stopped port has no link, so the
    /// balancer gives up its VIPs as it would then.
    pub fn set_forwarding(&self, running: bool) -> bool {
        let _switch = self.forwarding_switch.lock();
        if self.ports.access.is_paused() != running {
            return false;
        }
        if running {
            self.clear_counters(CounterSet::Forwarding, None);
            tracing::info!("forwarding was started again");
        } else {
            tracing::warn!("forwarding was stopped through the socket");
        }
        self.ports.access.pause(!running);
        for port in (0..self.ports.facts.len()).filter(|_| running) {
            self.balancer.lock().link_up(port, self.clock.now());
        }
        true
    }

    /// Returns the connections that it removed. The lock is held for a slice at a time.
    pub fn flush(&self, filter: &ConnectionFilter) -> u64 {
        let mut flush = Flush::default();
        let mut balancer = self.balancer.lock();
        while balancer.flush(&mut flush, filter, self.clock.now()) {
            parking_lot::MutexGuard::bump(&mut balancer);
        }
        drop(balancer);
        tracing::info!(connections = flush.connections, "flushed through the socket");
        flush.connections
    }

    /// Since they were last cleared.
    pub fn counters(&self, set: CounterSet) -> Vec<CounterRow> {
        let (mut rows, cleared) = (self.whole_counters(set), self.cleared_counters.lock());
        for row in &mut rows {
            let before = cleared.get(&(set, row.port.clone(), row.name.clone()));
            // A device that was reset counts from zero again.
            row.value -= before.copied().filter(|&before| before <= row.value).unwrap_or(0);
        }
        rows
    }

    pub fn clear_counters(&self, set: CounterSet, port: Option<&str>) {
        let rows = self.whole_counters(set).into_iter();
        let rows = rows.filter(|row| port.is_none() || row.port.as_deref() == port);
        self.cleared_counters.lock().extend(rows.map(|row| ((set, row.port, row.name), row.value)));
    }

    fn whole_counters(&self, set: CounterSet) -> Vec<CounterRow> {
        let mut rows = Vec::new();
        let mut add = |port: Option<&String>, counters: &[(&str, u64)]| {
            let row = |&(name, value): &(&str, _)| CounterRow {
                port: port.cloned(),
                name: name.into(),
                value,
            };
            rows.extend(counters.iter().map(row));
        };
        let names = self.ports.facts.iter().map(|port| Some(&port.name));
        match set {
            CounterSet::Ports => {
                for (port, it) in names.zip(self.ports.counters()) {
                    let missed = it.rx_dropped.saturating_sub(it.rx_errors + it.rx_nombuf);
                    add(port, &[("rx_packets", it.rx_packets), ("rx_bytes", it.rx_bytes)]);
                    add(port, &[("rx_missed", missed), ("rx_errors", it.rx_errors)]);
                    add(port, &[("rx_nombuf", it.rx_nombuf), ("tx_errors", it.tx_errors)]);
                    add(port, &[("tx_packets", it.tx_packets), ("tx_bytes", it.tx_bytes)]);
                }
            }
            CounterSet::Xstats => {
                for (port, xstats) in names.zip(self.ports.xstats()) {
                    xstats.iter().for_each(|(name, value)| add(port, &[(name, *value)]));
                }
            }
            CounterSet::Forwarding => {
                let ports = self.port_rows();
                let balancer = self.balancer.lock();
                let (totals, mut unsent) = (balancer.totals(), balancer.drops());
                unsent.retain(|row| row.reason == DropReason::TxFull.name());
                for it in ports {
                    let is_own =
                        |row: &&DropRow| row.network.iter().any(|n| it.networks.contains(n));
                    let own = unsent.iter().filter(is_own);
                    let lost = it.tx_errors + own.map(|row| row.packets).sum::<u64>();
                    let port = Some(&it.name);
                    add(port, &[("rx_packets", it.rx_packets), ("rx_dropped", it.rx_dropped)]);
                    add(port, &[("tx_packets", it.tx_packets), ("tx_dropped", lost)]);
                }
                add(None, &[("forwarded", totals.forwarded), ("answered", totals.answered)]);
                add(None, &[("dropped", totals.dropped)]);
            }
        }
        rows
    }
}

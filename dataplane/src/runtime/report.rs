//! What the running balancer tells of itself and its ports.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;
use sidelane_api::config::Config;
use sidelane_api::messages::{PortRow, Status, WorkerRow};
use sidelane_engine::RunningConfig;
use sidelane_engine::election::LACKS_FLOWS;

use super::Dataplane;
use super::worker::WorkerLoad;
use crate::ports::is_on;
use crate::state::DirectoryStore;
use crate::sync::FlowSyncer;

impl Dataplane {
    pub fn status(&self) -> Status {
        let row = |(core, load): &(u32, Arc<CachePadded<WorkerLoad>>)| WorkerRow {
            core: *core,
            packets: load.packets.load(Relaxed),
            busy_seconds: self.clock.seconds(load.busy_cycles.load(Relaxed)),
        };
        let sync = self.sync.as_ref().map(FlowSyncer::status);
        let balancer = self.balancer.lock();
        Status {
            instance: self.instance.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            huge_pages: self.huge_pages,
            topology: self.settings.topology.clone(),
            totals: balancer.totals(),
            tables: balancer.status(),
            workers: self.workers.iter().map(row).collect(),
            state: self.store.as_ref().map(DirectoryStore::status),
            stopped: self.ports.access.is_paused(),
            has_agent: self.has_agent.load(Relaxed),
            sync,
        }
    }

    pub fn running_config(&self) -> RunningConfig {
        self.balancer.lock().running_config()
    }

    pub fn config(&self) -> Config {
        let running = self.running_config();
        Config {
            networks: running.networks(),
            services: running.services().cloned().collect(),
            sync: self.sync_setting(),
            ..self.settings.clone()
        }
    }

    pub fn port_names(&self) -> Vec<String> {
        self.ports.facts.iter().map(|port| port.name.clone()).collect()
    }

    pub fn port_rows(&self) -> Vec<PortRow> {
        let counters = self.ports.counters();
        let balancer = self.balancer.lock();
        let ports = self.ports.facts.iter().zip(&self.settings.ports).zip(counters);
        let rows = ports.map(|((port, configured), counters)| {
            let networks = balancer.networks().iter().filter(|each| is_on(each, &port.name));
            let queues = port.link.queues();
            PortRow {
                name: port.name.clone(),
                device: configured.device.clone(),
                driver: port.driver.clone(),
                mac: port.mac,
                mtu: port.mtu,
                link_up: queues > 0,
                link_ups: port.link.ups(),
                queues,
                rss: port.rss.with(queues, self.workers.len()),
                numa_node: port.numa_node,
                resets: port.link.resets(),
                networks: networks.map(|network| network.name.clone()).collect(),
                rx_packets: counters.rx_packets,
                rx_bytes: counters.rx_bytes,
                rx_dropped: counters.rx_dropped,
                tx_packets: counters.tx_packets,
                tx_bytes: counters.tx_bytes,
                tx_errors: counters.tx_errors,
            }
        });
        rows.collect()
    }

    /// Every reason why it could not take over from another balancer. A rolling update waits for that.
    pub fn unready(&self) -> Vec<String> {
        let mut reasons = Vec::new();
        if self.ports.access.is_paused() {
            reasons.push("forwarding has been stopped; `start` it in the shell".into());
        }
        reasons.extend(self.obstacle().map(Into::into));
        if self.sync.as_ref().is_some_and(|sync| !sync.is_loaded()) {
            reasons.push(LACKS_FLOWS.into());
        }
        reasons.extend(self.failover.unready(self.clock.now()));
        let balancer = self.balancer.lock();
        for port in &self.ports.facts {
            if port.link.queues() == 0 {
                reasons.push(format!("the link of port `{}` is down", port.name));
            }
            // Port by port, so that an update whose agent has lost one network goes no further.
            if !balancer.networks().iter().any(|network| is_on(network, &port.name)) {
                reasons.push(format!("port `{}` has been given no network yet", port.name));
            }
        }
        reasons.extend(self.failover.bgp.missing_sessions(balancer.networks()));
        reasons
    }
}

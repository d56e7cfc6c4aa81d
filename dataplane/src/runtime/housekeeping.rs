//! The thread that does the engine's slow work: neighbours, probes, sweeping and freeing snapshots.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use sidelane_engine::HealthNews;

use super::Dataplane;
use super::inject::InjectQueue;

const INTERVAL: Duration = Duration::from_millis(5);

/// Runs until the sender of `stop` is dropped.
pub fn run(dataplane: &Dataplane, inject_queues: &[Arc<InjectQueue>], stop: &Receiver<()>) {
    let ports = &dataplane.ports.facts;
    let mut ups = vec![0; ports.len()];
    let mut was_losing = false;
    loop {
        let mut balancer = dataplane.balancer.lock();
        let now = dataplane.clock.now();
        for (index, (port, seen)) in ports.iter().zip(&mut ups).enumerate() {
            let count = port.link.ups();
            if std::mem::replace(seen, count) != count {
                balancer.link_up(index, now);
            }
        }
        let mut lost = 0;
        balancer.tick(now, &mut |port, frame| {
            // What a dead link misses is sent again when it comes up.
            if dataplane.ports.is_open(port) && !inject_queues[port].push(frame) {
                lost += 1;
            }
        });
        let news: Vec<_> = balancer.health_news().collect();
        drop(balancer);
        news.into_iter().for_each(log_health);
        if lost > 0 && !was_losing {
            tracing::warn!(
                "{lost} ARP, NDP or probe frames found no room on the way to their port"
            );
        }
        was_losing = lost > 0;
        if stop.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

fn log_health(news: HealthNews) {
    match news {
        HealthNews::Fails { service, backend, trouble } => {
            tracing::warn!(service, backend, trouble, "a backend fails its health check");
        }
        HealthNews::Recovers { service, backend } => {
            tracing::info!(service, backend, "a backend no longer fails its health check");
        }
        HealthNews::FailsOpen { service } => tracing::warn!(
            service,
            "all backends fail the health check, so the service fails open and uses them all; \
             see `sidelane show backends`"
        ),
        HealthNews::NoLongerFailsOpen { service } => {
            tracing::info!(service, "the service no longer fails open");
        }
    }
}

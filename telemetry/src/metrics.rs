//! Metrics in Prometheus's text format.

use std::sync::atomic::AtomicU64;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::logs;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The unit of times in /proc, which is the same on every Linux.
const TICKS_A_SECOND: f64 = 100.0;

pub type MetricLabels = Vec<(&'static str, String)>;

/// The values of one scrape. Since it is made afresh, what is removed leaves no series behind.
pub struct Sheet(pub Registry);

impl Sheet {
    /// Starts with what every process has.
    pub fn new(program: &str) -> Self {
        let mut sheet = Self(Registry::default());
        let build =
            vec![("program", program.into()), ("version", env!("CARGO_PKG_VERSION").into())];
        sheet.gauges(
            "sidelane_build_info",
            "Always 1. The program is the dataplane or a role",
            [(build, 1.0)],
        );
        let suppressed = logs::suppressed() as f64;
        sheet.counter("sidelane_log_messages_suppressed", "Log lines left out", suppressed);
        if let Some((seconds, bytes)) = usage() {
            sheet.counter("process_cpu_seconds", "CPU time of all threads", seconds);
            sheet.gauge("process_resident_memory_bytes", "Memory outside huge pages", bytes);
        }
        sheet
    }

    /// The name gets `_total` added, here and in [`Self::counters`].
    pub fn counter(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstCounter::new(value));
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.0.register(name, help, ConstGauge::new(value));
    }

    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (MetricLabels, f64)>,
    ) {
        let family = Family::<MetricLabels, Counter<f64, AtomicU64>>::default();
        all.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.0.register(name, help, family);
    }

    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (MetricLabels, f64)>,
    ) {
        let family = Family::<MetricLabels, Gauge<f64, AtomicU64>>::default();
        all.into_iter().for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value));
        self.0.register(name, help, family);
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.0).expect("a string takes whatever is written");
        text
    }
}

/// This process's CPU seconds and resident bytes.
fn usage() -> Option<(f64, f64)> {
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    // The fields after the program's name, which may hold spaces. The 12th and 13th are the times.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: Option<f64> = times.map(|field| field.parse::<f64>().ok()).sum();
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let resident = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some((ticks? / TICKS_A_SECOND, resident.parse::<f64>().ok()? * 1024.0))
}

//! `sidelane pktgen`: reads the job, lets a signal end it early, and prints the result.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use clap::value_parser;
use sidelane_api::config::Port;
use sidelane_telemetry::logs;
use tracing::level_filters::LevelFilter;

use super::Failure;
use super::output::{Columns, OutputFormat, Printable};
use crate::host::signals::StopSignals;
use crate::host::sys;
use crate::pktgen::{GeneratorPort, RoundTrips, TrafficJob, TrafficResult};

const ETHERNET_HEADER: u16 = 14;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    job: TrafficJob,
    /// The port's MTU [default: a kernel interface's own, else 1500]
    #[arg(long, value_name = "BYTES", value_parser = value_parser!(u16).range(576..=9216))]
    mtu: Option<u16>,
    /// The CPU to run on [default: any]
    #[arg(long, value_name = "CPU")]
    core: Option<u32>,
    /// Leave the machine's huge pages alone
    #[arg(long)]
    no_huge: bool,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn main(Args { job, mtu, core, no_huge, format }: Args) -> Result<(), Failure> {
    if job.backends.contains(&job.vip.ip()) {
        return Err(Failure::invalid("--backends has the VIP; list the backends' own addresses"));
    }
    let port = Port { name: "pktgen".into(), device: job.device.clone(), mtu, ..Port::default() };
    let generator = GeneratorPort::new(port, core, no_huge.then_some(false), sys::allowed_cpus()?)
        .map_err(|problem| Failure::invalid(format!("{}; {}", problem.cause, problem.remedy)))?;
    let most = generator.mtu() + ETHERNET_HEADER;
    if job.size.longest() > most.into() {
        return Err(Failure::invalid(format!(
            "the port's MTU allows frames of only {most} bytes; lower --size, or raise --mtu"
        )));
    }

    logs::start(LevelFilter::INFO, logs::Format::Text);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run(generator, job))?;
    if outcome.received == 0 {
        tracing::warn!(
            "nothing came back: see `sidelane show drops` on the balancer, and name its backends \
             with --backends"
        );
    }
    Ok(format.print(&outcome)?)
}

async fn run(generator: GeneratorPort, job: TrafficJob) -> anyhow::Result<TrafficResult> {
    let stop = Arc::new(AtomicBool::new(false));
    let (mut signals, signalled) = (StopSignals::new()?, stop.clone());
    tokio::spawn(async move {
        signals.next().await;
        signalled.store(true, Relaxed);
    });
    tokio::task::spawn_blocking(move || generator.run(&job, &stop)).await?
}

impl Printable for TrafficResult {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { seconds, sent, sent_pps, received, received_pps, lost, .. } = self;
        writeln!(out, "sent      {sent} in {seconds:.2} s, {sent_pps:.0} a second")?;
        writeln!(out, "received  {received}, {received_pps:.0} a second")?;
        writeln!(out, "lost      {lost} ({:.3}%)", self.loss_percent)?;
        for (name, count, meaning) in [
            ("unsent", self.unsent, "due while this port's queue was full or its link down"),
            ("missed", self.missed, "dropped by this port on the way in"),
            ("answered", self.answered, "refusals, errors or replies from the VIP"),
            ("moved", self.moved, "times that a flow changed its backend"),
        ] {
            if count > 0 {
                writeln!(out, "{name:10}{count} ({meaning})")?;
            }
        }
        let Some(RoundTrips { min_us, p50_us, p90_us, p99_us, p999_us, max_us }) = self.latency
        else {
            return Ok(());
        };
        writeln!(
            out,
            "latency   min {min_us:.1}, p50 {p50_us:.1}, p90 {p90_us:.1}, p99 {p99_us:.1}, \
             p99.9 {p999_us:.1}, max {max_us:.1} µs\n"
        )?;
        let mut rows =
            vec![["BACKEND", "MAC", "FLOWS", "PACKETS", "SHARE"].map(String::from).into()];
        rows.extend(self.backends.iter().map(|backend| {
            vec![
                backend.address.map_or("-".into(), |address| address.to_string()),
                backend.mac.to_string(),
                backend.flows.to_string(),
                backend.packets.to_string(),
                format!("{:.1}%", backend.percent),
            ]
        }));
        Columns::default().write(&rows, out)
    }
}

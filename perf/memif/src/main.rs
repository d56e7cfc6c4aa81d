//! A packet generator that is a memif server, without DPDK.

mod generator;
mod handshake;
mod pace;
mod rings;
mod step;

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use sidelane_packets::{Expectation, Protocol, Sizes, Stage, Traffic};
use signal_hook::consts::SIGINT;

use crate::generator::Generator;
use crate::step::{Check, Order, Outcome, Step};

/// Loads a memif client that sends every frame back, and prints JSON.
///
/// Frames go from 02:00:00:00:00:01 to 02:00:00:00:00:02, and from clients in 100.64.0.0/10 or
/// 2001:db8:c::/96. ARP is not answered, so give the subject static MACs. Every flow is opened
/// and then confirmed before the measurement. Standard error says "listening", "connected" and
/// "measuring". SIGINT ends a measurement early, with its report.
#[derive(Parser)]
#[command(name = "sidelane-load")]
struct Options {
    /// Where to listen: a path, or @name for an abstract socket.
    #[arg(long)]
    socket: String,
    /// Where a second port of the client connects, by which it sends the frames back.
    #[arg(long)]
    return_socket: Option<String>,
    /// The CPU to stay on.
    #[arg(long)]
    cpu: Option<usize>,
    /// Reads steps as JSON lines from standard input, and answers each with a line.
    #[arg(long, conflicts_with = "Measurement")]
    steps: bool,
    #[command(flatten)]
    measurement: Measurement,
}

#[derive(clap::Args)]
struct Measurement {
    /// tcp, udp or sctp.
    #[arg(long, default_value = "udp", value_parser = word::<Protocol>)]
    protocol: Protocol,
    /// The first VIP, IPv4 or IPv6.
    #[arg(long, default_value_t = Traffic::default().vip)]
    vip: IpAddr,
    /// How many consecutive VIPs to spread the flows over.
    #[arg(long, default_value_t = 1)]
    vips: u16,
    #[arg(long, default_value_t = Traffic::default().port)]
    port: u16,
    /// small or mix.
    #[arg(long, default_value = "small", value_parser = word::<Sizes>)]
    sizes: Sizes,
    /// What to expect back: dsr, ipip, gre, gue, dnat, full-nat or l3dsr.
    #[arg(long, default_value = "dsr", value_parser = word::<Expectation>)]
    mode: Expectation,
    #[arg(long, default_value_t = 65_536)]
    flows: u32,
    /// Measures frames that each open a flow of their own.
    #[arg(long, conflicts_with = "flows")]
    new_flows: bool,
    #[arg(long, default_value_t = 1.0)]
    seconds: f64,
    /// Sends at this rate and measures latency, instead of as fast as frames come back.
    #[arg(long)]
    mpps: Option<f64>,
    /// The most frames in flight.
    #[arg(long, default_value_t = Step::default().window)]
    window: u16,
    /// Which returned frames to check: sample or all.
    #[arg(long, default_value = "sample", value_parser = word::<Check>)]
    check: Check,
}

fn word<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.into_deserializer())
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(cpu) = options.cpu {
        let mut cpus = CpuSet::new();
        (cpus.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus)))
            .with_context(|| format!("cannot run on CPU {cpu}"))?;
    }
    let mut generator = Generator::listen(&options.socket, options.return_socket.as_deref())?;
    let stop = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGINT, stop.clone())?;
    eprintln!("connected");

    if !options.steps {
        return report(&options.measurement.take(&mut generator, &stop)?);
    }
    for line in std::io::stdin().lines() {
        let step = serde_json::from_str(&line?).context("a step is malformed")?;
        report(&generator.run(&step, &stop)?)?;
        stop.store(false, Ordering::Relaxed);
    }
    Ok(())
}

fn report(outcome: &Outcome) -> Result<()> {
    println!("{}", serde_json::to_string(outcome)?);
    ensure!(!outcome.disconnected, "the client hung up");
    Ok(())
}

impl Measurement {
    fn take(&self, generator: &mut Generator, stop: &AtomicBool) -> Result<Outcome> {
        let Self { protocol, vip, vips, port, sizes, mode, flows, window, check, .. } = *self;
        let traffic = Traffic { protocol, vip, vips, port, sizes, ..Traffic::default() };
        let base = Step { traffic, mode, flows, window, check, ..Step::default() };
        let once = Step { order: Order::Once, ..base };
        let opening = Step { stage: Stage::Opening, ..once };
        let measured = if self.new_flows {
            Step { flows: u32::MAX, ..opening }
        } else {
            generator.run(&opening, stop)?;
            // A balancer confirms a flow when it sees it again in a later second.
            generator.run(&Step { seconds: 1.05, ..base }, stop)?;
            generator.run(&Step { check: Check::All, ..once }, stop)?;
            base
        };
        eprintln!("measuring");
        generator.run(&Step { seconds: self.seconds, mpps: self.mpps, ..measured }, stop)
    }
}

//! `sidelane pktgen`: reads the job, lets a signal end it early, and prints the result.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::value_parser;
use sidelane_api::config::{Mac, Port, Protocol};
use sidelane_packets::{self as packets, Sizes};
use sidelane_telemetry::logs;
use tracing::level_filters::LevelFilter;

use super::Failure;
use super::output::{Columns, OutputFormat, Printable};
use crate::host::signals::StopSignals;
use crate::host::sys;
use crate::pktgen::{GeneratorPort, RoundTrips, TrafficJob, TrafficResult};

const ETHERNET_HEADER: u16 = 14;
const LONGEST: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct Args {
    /// tcp, udp or sctp
    protocol: Protocol,
    /// The service to send to
    #[arg(value_name = "VIP:PORT", value_parser = service)]
    vip: SocketAddr,
    /// The port to send from: a PCI address, a kernel interface or a DPDK vdev string
    #[arg(long)]
    device: String,
    /// The MAC to send to [default: that of the VIP, by ARP or NDP]
    #[arg(long, value_parser = unicast_mac)]
    mac: Option<Mac>,
    /// Stand in for these backends, by answering ARP and NDP for them
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',', value_parser = host)]
    backends: Vec<IpAddr>,
    /// Tag every frame
    #[arg(long, value_name = "ID", value_parser = value_parser!(u16).range(1..=4094))]
    vlan: Option<u16>,
    /// How many flows the packets belong to
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000_000))]
    flows: u32,
    /// Bytes a frame, without FCS and tag, or `mix` for 64, 570 and 1400 as 7:4:1
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = sizes)]
    size: Sizes,
    /// Packets a second, as 500, 10k or 1.5M, or `max` for all that the port takes
    #[arg(long, value_name = "PPS", default_value = "10k", value_parser = rate)]
    rate: f64,
    /// Stop after this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    duration: Duration,
    /// Stop after this many packets, if that comes first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// How long to wait for the link and the VIP's MAC
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    wait: Duration,
    /// How long to wait at the end for frames that are still out
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
    linger: Duration,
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

pub fn main(args: Args) -> Result<(), Failure> {
    let Args { vip, mac, backends, vlan, flows, duration, count, wait, linger, .. } = args;
    if backends.contains(&vip.ip()) {
        return Err(Failure::invalid("--backends has the VIP; list the backends' own addresses"));
    }
    let port =
        Port { name: "pktgen".into(), device: args.device, mtu: args.mtu, ..Port::default() };
    let generator =
        GeneratorPort::new(port, args.core, args.no_huge.then_some(false), sys::allowed_cpus()?)
            .map_err(|problem| {
                Failure::invalid(format!("{}; {}", problem.cause, problem.remedy))
            })?;
    let (sizes, most) = (args.size, generator.mtu() + ETHERNET_HEADER);
    if sizes.longest() > most.into() {
        return Err(Failure::invalid(format!(
            "the port's MTU allows frames of only {most} bytes; lower --size, or raise --mtu"
        )));
    }
    let protocol = match args.protocol {
        Protocol::Tcp => packets::Protocol::Tcp,
        Protocol::Udp => packets::Protocol::Udp,
        Protocol::Sctp => packets::Protocol::Sctp,
    };
    let rate = args.rate.is_finite().then_some(args.rate);
    let job = TrafficJob {
        protocol,
        vip,
        mac,
        vlan,
        backends,
        flows,
        sizes,
        rate,
        duration,
        count,
        wait,
        linger,
    };

    logs::start(LevelFilter::INFO, logs::Format::Text);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run(generator, job))?;
    if outcome.received == 0 {
        tracing::warn!(
            "nothing came back: see `sidelane show drops` on the balancer, and name its backends \
             with --backends"
        );
    }
    Ok(args.format.print(&outcome)?)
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

fn is_host(address: IpAddr) -> bool {
    !address.is_unspecified() && !address.is_multicast() && address != Ipv4Addr::BROADCAST
}

fn host(text: &str) -> Result<IpAddr, &'static str> {
    let address = text.parse().ok().filter(|&address| is_host(address));
    address.ok_or("write unicast addresses, like 10.1.0.11,10.1.0.12")
}

fn service(text: &str) -> Result<SocketAddr, &'static str> {
    let vip = text.parse().ok().filter(|vip: &SocketAddr| is_host(vip.ip()) && vip.port() != 0);
    vip.ok_or("write a unicast address and a port, like 192.0.2.10:80 or [2001:db8::10]:80")
}

fn unicast_mac(text: &str) -> Result<Mac, &'static str> {
    let mac = text.parse().ok().filter(|mac: &Mac| mac.is_unicast());
    mac.ok_or("write a unicast MAC address, like 02:00:00:00:00:02")
}

fn sizes(text: &str) -> Result<Sizes, &'static str> {
    match text.parse() {
        Ok(bytes @ 64..) => Ok(Sizes::Exactly(bytes)),
        _ if text.eq_ignore_ascii_case("mix") => Ok(Sizes::Mix),
        _ => Err("write a number from 64 up to the MTU plus 14, or `mix`"),
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    if text.eq_ignore_ascii_case("max") {
        return Ok(f64::INFINITY);
    }
    let scaled =
        |suffix, factor: f64| Some(text.strip_suffix(suffix)?.parse::<f64>().ok()? * factor);
    let units = [("", 1.0), ("k", 1e3), ("K", 1e3), ("M", 1e6)];
    let pps = units.into_iter().find_map(|(suffix, factor)| scaled(suffix, factor));
    pps.filter(|pps| (1.0..=1e9).contains(pps)).ok_or("write it like 500, 10k or 1.5M, or `max`")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|it| !it.is_zero() && *it <= LONGEST);
    time.ok_or("write a time above 0 and up to 24h, like 500ms, 10s or 5m")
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

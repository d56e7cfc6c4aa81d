//! What to send, and for how long, as the command line gives it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use clap::value_parser;
use sidelane_api::config::{Mac, Protocol};
use sidelane_packets::Sizes;

const LONGEST: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct TrafficJob {
    /// tcp, udp or sctp
    pub protocol: Protocol,
    /// The service to send to
    #[arg(value_name = "VIP:PORT", value_parser = service)]
    pub vip: SocketAddr,
    /// The port to send from: a PCI address, a kernel interface or a DPDK vdev string
    #[arg(long)]
    pub device: String,
    /// The MAC to send to [default: that of the VIP, by ARP or NDP]
    #[arg(long, value_parser = unicast_mac)]
    pub mac: Option<Mac>,
    /// Stand in for these backends, by answering ARP and NDP for them
    #[arg(long, value_name = "ADDRESSES", value_delimiter = ',', value_parser = host)]
    pub backends: Vec<IpAddr>,
    /// Tag every frame
    #[arg(long, value_name = "ID", value_parser = value_parser!(u16).range(1..=4094))]
    pub vlan: Option<u16>,
    /// How many flows the packets belong to
    #[arg(long, value_name = "N", default_value_t = 1000)]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000_000))]
    pub flows: u32,
    /// Bytes a frame, without FCS and tag, or `mix` for 64, 570 and 1400 as 7:4:1
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = sizes)]
    pub size: Sizes,
    /// Packets a second, as 500, 10k or 1.5M, or `max` for all that the port takes
    #[arg(long, value_name = "PPS", default_value = "10k", value_parser = rate)]
    pub rate: f64,
    /// Stop after this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub duration: Duration,
    /// Stop after this many packets, if that comes first
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// How long to wait for the link and the VIP's MAC
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub wait: Duration,
    /// How long to wait at the end for frames that are still out
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = time)]
    pub linger: Duration,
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

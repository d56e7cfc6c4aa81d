//! Sends the memif generator's default traffic out of a kernel interface.

use std::io::IoSlice;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, LinkAddr, MsgFlags, MultiHeaders, SockFlag, SockProtocol, SockType,
    sockopt,
};
use nix::sys::time::TimeVal;
use nix::time::ClockId;
use sidelane_packets::{BURST, Checker, Expectation, Maker, Scramble, Stage, Traffic};

/// Loads a kernel that does DNAT between two veth pairs, and prints JSON.
#[derive(Parser)]
#[command(name = "sidelane-veth-load")]
struct Options {
    /// The interface to send from.
    interface: String,
    #[arg(long)]
    flows: u32,
    /// Sends scrambled flows for this long, as fast as the kernel takes them.
    #[arg(long, required_unless_present = "check")]
    seconds: Option<f64>,
    /// Sends every flow twice, and checks what arrives on this interface.
    #[arg(long, value_name = "INTERFACE", conflicts_with = "seconds")]
    check: Option<String>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut sender = Sender {
        socket: open(&options.interface, None)?,
        maker: Maker::new(Traffic::default(), Stage::Established),
        headers: MultiHeaders::preallocate(BURST, None),
    };
    let report = match &options.check {
        Some(interface) => check(&mut sender, interface, options.flows)?,
        None => flood(&mut sender, options.flows, options.seconds.unwrap_or_default())?,
    };
    println!("{report}");
    Ok(())
}

fn flood(sender: &mut Sender, flows: u32, seconds: f64) -> Result<serde_json::Value> {
    let (mut scramble, mut sent, start) = (Scramble::default(), 0, Instant::now());
    while start.elapsed().as_secs_f64() < seconds {
        sent += sender.send(&[(); BURST].map(|()| scramble.below(flows)))?;
    }
    let seconds = start.elapsed().as_secs_f64();
    // Sending sleeps while the socket's frames wait for the forwarding core.
    let busy = Duration::from(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?).as_secs_f64();
    let idle = (1.0 - busy / seconds).max(0.0);
    Ok(serde_json::json!({"sent": sent, "seconds": seconds, "idle": idle}))
}

fn check(sender: &mut Sender, interface: &str, flows: u32) -> Result<serde_json::Value> {
    let receiver = open(interface, Some(SockProtocol::EthAll))?;
    socket::setsockopt(&receiver, sockopt::ReceiveTimeout, &TimeVal::new(5, 0))?;
    let mut checker = Checker::new(Traffic::default(), Expectation::Dnat);
    checker.remember(flows as usize);
    let mut frame = [0; 2048];
    for burst in (0..flows).chain(0..flows).collect::<Vec<_>>().chunks(BURST) {
        let mut outstanding = sender.send(burst)?;
        while outstanding > 0 {
            let length = socket::recv(receiver.as_raw_fd(), &mut frame, MsgFlags::empty())
                .with_context(|| format!("frames did not arrive on {interface}"))?;
            outstanding -= usize::from(checker.check(&frame[..length]));
        }
    }
    Ok(serde_json::to_value(checker.take_findings())?)
}

/// A packet socket on an interface. Without a protocol it receives nothing.
fn open(interface: &str, protocol: Option<SockProtocol>) -> Result<OwnedFd> {
    let address = nix::ifaddrs::getifaddrs()?
        .filter(|found| found.interface_name == interface)
        .find_map(|found| found.address?.as_link_addr().copied())
        .with_context(|| format!("there is no interface {interface}"))?;
    let socket = socket::socket(AddressFamily::Packet, SockType::Raw, SockFlag::empty(), protocol)
        .context("cannot open a packet socket; run as root")?;
    socket::bind(socket.as_raw_fd(), &address)?;
    Ok(socket)
}

struct Sender {
    socket: OwnedFd,
    maker: Maker,
    headers: MultiHeaders<LinkAddr>,
}

impl Sender {
    /// Returns how many frames were offered. The kernel stops at the first that it must drop.
    fn send(&mut self, flows: &[u32]) -> Result<usize> {
        let mut room = [[0; 64]; BURST];
        let mut frames = room.each_mut().map(|frame| &mut frame[..]);
        self.maker.write(flows, &mut frames);
        let parts = frames.each_ref().map(|frame| [IoSlice::new(frame)]);
        let (socket, parts) = (self.socket.as_raw_fd(), &parts[..flows.len()]);
        let headers = &mut self.headers;
        match socket::sendmmsg(socket, headers, parts, [None; BURST], [], MsgFlags::empty()) {
            Ok(taken) => Ok(flows.len().min(taken.count() + 1)),
            Err(Errno::ENOBUFS) => Ok(1),
            Err(error) => Err(error).context("cannot send"),
        }
    }
}

//! Decides a port's queues, MTU and buffers before DPDK starts, since its memory depends on them.

use std::io;
use std::path::Path;

use sidelane_api::config::{Config, Mac, Network, Port};
use sidelane_api::key;
use sidelane_api::validate::Problem;

use super::device::{Device, DeviceKind, MEMIF_ARGUMENTS};
use super::variable;
use crate::dpdk::{EthdevSetup, MemifRole};
use crate::host::sys::KernelInterface;
use crate::host::{numa, random};

const DESCRIPTORS: u16 = 1024;
const LARGEST_MTU: u16 = 16_000;
/// What a buffer holds beyond the MTU: Ethernet, VLAN tags, and the headers of AF_PACKET or virtio.
const FRAMING: u16 = 128;

pub struct PortPlan {
    pub name: String,
    pub device: Device,
    pub interface: Option<KernelInterface>,
    pub relayed_from: Option<KernelInterface>,
    pub mtu: u16,
    pub setup: EthdevSetup,
    /// The longest frame that one of its buffers must hold.
    pub frame: u16,
    pub numa_node: Option<u32>,
    pub workers: u16,
    pub software_rss: Option<bool>,
}

/// Whether `network` is on the port `name`. One that names none is on the only port.
pub fn is_on(network: &Network, name: &str) -> bool {
    network.port.as_deref().is_none_or(|port| port == name)
}

/// The CPUs on the NUMA nodes of the ports' cards.
pub fn near_cpus(config: &Config) -> Vec<u32> {
    let root = Path::new("/");
    let devices = config.ports.iter().filter_map(|port| variable::expand(&port.device).ok());
    let nodes = devices.filter_map(|device| Device::parse(&device, 0).card(root)?.numa_node());
    nodes.flat_map(|node| numa::cpus(root, node)).collect()
}

impl PortPlan {
    pub fn new(config: &Config, index: usize, workers: u16) -> Result<Self, Problem> {
        let port = &config.ports[index];
        let of_device = |problem: Problem| problem.under(key!(ports[index].device));
        let mut device = Device::parse(&variable::expand(&port.device).map_err(of_device)?, index);
        check_arguments(&device).map_err(of_device)?;
        let kernel = device.interface().map(open_interface).transpose().map_err(of_device)?;
        let (interface, kernel_mtu) = kernel.unzip();
        let relayed_from = port.relayed_from.as_deref().map(open_interface).transpose();
        let relayed_from = relayed_from.map_err(|Problem { cause, .. }| {
            Problem::new(key!(ports[index].relayed_from), cause, "name one that `ip link` lists")
        })?;
        let relayed_from = relayed_from.map(|(interface, _)| interface);
        let mtu =
            choose_mtu(config, port, kernel_mtu).map_err(|it| it.under(key!(ports[index].mtu)))?;

        let frame = frame_size(mtu + FRAMING);
        fill_in_arguments(&mut device, frame, workers);
        let queues = count_queues(&device, workers).map_err(of_device)?;
        // af_packet refuses buffers that are smaller than its ring's slots.
        let frame = frame.max(device.number("framesz").unwrap_or(0).min(frame_size(LARGEST_MTU)));
        let numa_node = device.card(Path::new("/")).and_then(|card| card.numa_node());
        let setup = EthdevSetup {
            queues,
            descriptors: DESCRIPTORS,
            mtu: Some(mtu)
                .filter(|_| !matches!(device.kind, DeviceKind::Memif(_) | DeviceKind::AfPacket)),
            link_interrupt: device.kind == DeviceKind::VirtioUser,
        };
        Ok(Self {
            name: port.name.clone(),
            device,
            interface,
            relayed_from,
            mtu,
            setup,
            frame,
            numa_node,
            workers,
            software_rss: port.software_rss,
        })
    }

    /// The memory that AF_PACKET's receive and transmit rings lock.
    pub fn kernel_ring_bytes(&self) -> u64 {
        let number = |key| u64::from(self.device.number(key).unwrap_or(0));
        let is_mapped = self.device.kind == DeviceKind::AfPacket;
        if is_mapped { 2 * number("qpairs") * number("framecnt") * number("framesz") } else { 0 }
    }
}

fn choose_mtu(config: &Config, port: &Port, kernel_mtu: Option<u16>) -> Result<u16, Problem> {
    if let Some(actual) = kernel_mtu.filter(|&actual| port.mtu.is_some_and(|mtu| mtu > actual)) {
        let cause = format!("the interface has an MTU of only {actual}");
        return Err(Problem::new("", cause, "raise that with `ip link set`, or lower this"));
    }
    let networks = config.networks.iter().filter(|network| is_on(network, &port.name));
    let wanted = networks.map(Network::mtu).fold(1500, u16::max);
    Ok(port.mtu.or(kernel_mtu).unwrap_or(wanted).min(LARGEST_MTU))
}

/// The queue pairs to ask for.
fn count_queues(device: &Device, workers: u16) -> Result<u16, Problem> {
    let queues = match device.kind {
        DeviceKind::AfPacket => device.number("qpairs").unwrap_or(1),
        DeviceKind::AfXdp => device.number("queue_count").unwrap_or(1),
        DeviceKind::Vhost | DeviceKind::VirtioUser => device.number("queues").unwrap_or(1),
        _ => workers,
    };
    if queues > workers {
        let cause = format!("the device has {queues} queues, but only {workers} can have a worker");
        return Err(Problem::new("", cause, "ask for fewer queues, or list more `cores`"));
    }
    Ok(queues)
}

/// AF_PACKET's larger slots must be whole pages.
fn frame_size(least: u16) -> u16 {
    if least <= 2048 { 2048 } else { least.next_multiple_of(4096) }
}

fn check_arguments(device: &Device) -> Result<(), Problem> {
    if let Some(argument) = device.unknown_memif_argument() {
        let remedy = format!("write KEY=VALUE with one of {}", MEMIF_ARGUMENTS.join(", "));
        return Err(Problem::new("", format!("memif does not know `{argument}`"), remedy));
    }
    if let Some(mac) = device.get("mac").filter(|_| device.kind != DeviceKind::OtherVirtual) {
        // The drivers would fall back on a random address.
        if !mac.contains(':') || !mac.parse().is_ok_and(Mac::is_unicast) {
            let remedy = "write it like 02:00:00:00:00:01";
            return Err(Problem::new("", format!("`{mac}` is not a unicast MAC address"), remedy));
        }
    }
    if device.kind == DeviceKind::VirtioUser && device.get("path").is_none() {
        return Err(Problem::new("", "virtio-user has no `path`", "add path=SOCKET"));
    }
    Ok(())
}

fn fill_in_arguments(device: &mut Device, frame: u16, workers: u16) {
    match device.kind {
        DeviceKind::AfPacket => {
            device.default_to("qpairs", workers);
            device.default_to("framecnt", DESCRIPTORS);
            if device.get("blocksz").is_none() && device.get("framesz").is_none() {
                device.default_to("framesz", frame);
                device.default_to("blocksz", frame.max(4096));
            }
        }
        // The driver corrupts its ring once it has had to split a frame.
        DeviceKind::Memif(MemifRole::Client) => device.default_to("bsize", frame),
        // The address is needed before the peer comes, and must outlast the device.
        DeviceKind::VirtioUser => {
            let [a, b, c, d, e, ..] = random::word().to_le_bytes();
            device.default_to("mac", Mac([2, a, b, c, d, e]));
        }
        _ => {}
    }
}

fn open_interface(name: &str) -> Result<(KernelInterface, u16), Problem> {
    let open = || {
        let interface = KernelInterface::open(name)?;
        let mtu = interface.mtu()?.try_into().unwrap_or(u16::MAX);
        Ok((interface, mtu))
    };
    open().map_err(|error: io::Error| {
        let remedy = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as root, or with CAP_NET_RAW",
            _ => "name one that `ip link` lists, a PCI address or a DPDK vdev string",
        };
        Problem::new("", format!("cannot open the interface `{name}`: {error}"), remedy)
    })
}

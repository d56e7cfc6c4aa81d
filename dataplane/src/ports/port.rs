//! One port, whatever its driver.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use sidelane_api::config::Mac;

use super::card::Card;
use super::device::{Device, DeviceKind};
use super::plan::PortPlan;
use super::pools::{self, PoolPlan};
use super::virtio_user::VirtioUser;
use super::{RssPolicy, RxFilters};
use crate::dpdk::{
    Eal, Ethdev, KernelRx, LinkState, Memif, Mempool, PortAccess, PortCounters, PortResources,
    ProbedDevice, RssCoverage, TxGuard,
};
use crate::host::offloads;
use crate::host::packet_socket::SocketSetup;
use crate::host::sys::KernelInterface;

/// What is known of a port from the start.
pub struct PortFacts {
    pub name: String,
    pub driver: String,
    pub mac: Mac,
    pub mtu: u16,
    pub is_kernel_interface: bool,
    pub is_card: bool,
    pub numa_node: Option<u32>,
    pub rss: RssPolicy,
    pub pool: Mempool,
    pub link: Arc<LinkState>,
}

/// A pool that the first of its ports makes, since only a probed card may know its NUMA node.
pub struct PortPool {
    plan: PoolPlan,
    needs_guard: bool,
    made: Option<Mempool>,
}

impl PortPool {
    pub fn new(plan: PoolPlan, ports: &[PortPlan]) -> Self {
        Self { needs_guard: !plan.needs_no_guard(ports), plan, made: None }
    }

    pub fn serves(&self, port: usize) -> bool {
        self.plan.ports.contains(&port)
    }

    fn get(&mut self, eal: Eal, probed_node: Option<i32>) -> Result<Mempool> {
        let PoolPlan { ports, size, numa_node } = &self.plan;
        let node = numa_node.map(u32::cast_signed).or(probed_node);
        let make = || Mempool::new(eal, &format!("port{}", ports[0]), *size, node);
        let pool = self.made.map_or_else(make, Ok).context("no memory for its packet buffers")?;
        Ok(*self.made.insert(pool))
    }
}

enum Driver {
    /// Keeps its link up by itself.
    Plain(Ethdev),
    Card(Box<Card>),
    Memif(Memif),
    VirtioUser(Box<VirtioUser>),
}

pub struct OpenPort {
    name: String,
    kind: DeviceKind,
    driver: Driver,
    /// Receives in the place of AF_PACKET's driver.
    kernel_rx: Option<KernelRx>,
    interface: Option<KernelInterface>,
    relayed_from: Option<KernelInterface>,
    link: Arc<LinkState>,
    /// The link's queues and count of ups, as last logged.
    logged: (u16, u64),
    /// Why the peer can't be reached, as last logged.
    complaint: String,
    counters: PortCounters,
    promiscuous: bool,
}

impl OpenPort {
    pub fn open(
        eal: Eal,
        access: &Arc<PortAccess>,
        index: usize,
        plan: PortPlan,
        shared: &mut PortPool,
    ) -> Result<(Self, PortFacts)> {
        let PortPlan { name, device, interface, relayed_from, mtu, setup, frame, .. } = plan;
        let PortPlan { numa_node, software_rss, .. } = plan;
        let (kind, devargs) = (device.kind, device.to_string());
        let card = device.card(Path::new("/"));
        let mut wire = |node| -> Result<PortResources> {
            let pool = shared.get(eal, node)?;
            if shared.needs_guard {
                access.guard(index, TxGuard { pool, frame, habits: pools::tx_habits(kind) });
            }
            Ok(PortResources { access: access.clone(), index, pool, link: Arc::default() })
        };
        let (resources, driver) = match kind {
            DeviceKind::Memif(role) => {
                let resources = wire(None)?;
                let port = Memif::open(eal, &devargs, role, resources.clone(), setup)?;
                (resources, Driver::Memif(port))
            }
            DeviceKind::VirtioUser => {
                let resources = wire(None)?;
                let port = VirtioUser::open(eal, device.clone(), resources.clone(), setup)?;
                (resources, Driver::VirtioUser(Box::new(port)))
            }
            _ => {
                let probed = ProbedDevice::new(eal, &devargs).context(probe_remedy(kind))?;
                let resources = wire(probed.numa_node())?;
                let mut ethdev = Ethdev::new(probed, resources.clone());
                if kind == DeviceKind::Pci {
                    let has_pf = card.is_some_and(|card| card.physical_function().is_some());
                    (resources, Driver::Card(Box::new(Card::open(&name, ethdev, setup, has_pf)?)))
                } else {
                    ethdev.bring_up(setup)?;
                    (resources, Driver::Plain(ethdev))
                }
            }
        };
        let kernel_rx = match (&driver, &interface) {
            (Driver::Plain(ethdev), Some(interface)) => {
                take_offloads(ethdev, &device, interface, mtu, frame)?
            }
            _ => None,
        };
        let PortResources { pool, link, .. } = resources;
        let is_kernel_interface = interface.is_some();
        let port = Self {
            name: name.clone(),
            kind,
            driver,
            kernel_rx,
            interface,
            relayed_from,
            link: link.clone(),
            logged: (0, 0),
            complaint: String::new(),
            counters: PortCounters::default(),
            promiscuous: false,
        };
        let (driver, mac) = match port.with_device(|ethdev| (ethdev.limits().driver, ethdev.mac()))
        {
            Some(known) => known,
            None => {
                let mac = device.get("mac").and_then(|mac| mac.parse().ok());
                ("net_virtio_user".into(), mac.context("the device has no MAC address")?)
            }
        };
        port.accept_multicast();
        tracing::info!(port = name, driver, %mac, mtu, "opened");
        // With the others it is the kernel or the peer that picks a queue for each flow.
        let is_card = kind == DeviceKind::Pci;
        let spreads = port.with_device(|ethdev| ethdev.limits().spreads()).filter(|_| is_card);
        let rss =
            RssPolicy { device: spreads.unwrap_or(RssCoverage::Everything), wish: software_rss };
        let facts = PortFacts {
            name,
            driver,
            mac,
            mtu,
            is_kernel_interface,
            is_card,
            numa_node,
            rss,
            pool,
            link,
        };
        Ok((port, facts))
    }

    fn with_device<T>(&self, read: impl FnOnce(&Ethdev) -> T) -> Option<T> {
        match &self.driver {
            Driver::Plain(ethdev) => Some(read(ethdev)),
            Driver::Card(card) => card.ethdev().map(read),
            Driver::Memif(memif) => memif.with_device(read),
            Driver::VirtioUser(port) => port.ethdev().map(read),
        }
    }

    /// Follows the link, and reconnects where the driver doesn't.
    pub fn maintain(&mut self) {
        let outcome = match &mut self.driver {
            Driver::Card(card) => card.maintain(),
            Driver::Plain(ethdev) => {
                let mut interfaces = self.interface.iter().chain(&self.relayed_from);
                let running = interfaces.all(KernelInterface::is_running);
                self.link.set_queues(if running { ethdev.live_queues() } else { 0 });
                Ok(())
            }
            Driver::Memif(memif) => memif.maintain(),
            Driver::VirtioUser(port) => port.maintain(),
        };
        let (port, state) = (&self.name, (self.link.queues(), self.link.ups()));
        if std::mem::replace(&mut self.logged, state) != state {
            self.complaint.clear();
            match state {
                (0, _) => tracing::warn!(port, "link down"),
                (queues, _) => tracing::info!(port, queues, "link up"),
            }
        }
        let cause = outcome.err().map(|error| format!("{error:#}").replace("\n ", ""));
        if let Some(cause) = cause.filter(|cause| *cause != self.complaint) {
            match self.kind {
                DeviceKind::Pci => tracing::warn!(port, "the device is not back yet ({cause})"),
                _ => tracing::info!(port, "waiting for the peer ({cause})"),
            }
            self.complaint = cause;
        }
    }

    pub fn counters(&mut self) -> PortCounters {
        if let Driver::Card(card) = &mut self.driver {
            return card.counters();
        }
        let mut now = self.with_device(Ethdev::counters).unwrap_or_default();
        if let Driver::VirtioUser(port) = &self.driver {
            now = now.merge(port.earlier, u64::saturating_add);
        }
        if let Some(kernel_rx) = &self.kernel_rx {
            now = now.merge(kernel_rx.counters(), u64::saturating_add);
        }
        // memif reports zeros while it is disconnected.
        self.counters = self.counters.merge(now, u64::max);
        self.counters
    }

    pub fn xstats(&self) -> Vec<(String, u64)> {
        let mut xstats = self.with_device(Ethdev::xstats).unwrap_or_default();
        self.kernel_rx.iter().for_each(|kernel_rx| kernel_rx.amend(&mut xstats));
        xstats
    }

    /// Neighbour solicitations go to a multicast group for each address, and VIPs come and go.
    fn accept_multicast(&self) {
        let opened =
            self.open_filter(KernelInterface::accept_all_multicast, Ethdev::accept_all_multicast);
        if let Err(error) = opened {
            tracing::warn!(
                port = self.name,
                "the device refuses all-multicast mode, so IPv6 neighbours may not find the VIPs \
                 ({error:#})"
            );
        }
    }

    pub fn set_filters(&mut self, filters: RxFilters) {
        match &mut self.driver {
            Driver::Card(card) => card.set_filters(filters),
            _ if filters.macs.is_empty() => {}
            _ => self.accept_other_macs(),
        }
    }

    /// For networks with a `mac` of their own. It stays on until the process ends.
    fn accept_other_macs(&mut self) {
        if std::mem::replace(&mut self.promiscuous, true) {
            return;
        }
        let opened =
            self.open_filter(KernelInterface::accept_all_unicast, Ethdev::accept_all_unicast);
        if let Err(error) = opened {
            tracing::warn!(
                port = self.name,
                "the device refuses promiscuous mode, so a network with its own `mac` gets no \
                 traffic; remove `mac` ({error:#})"
            );
        }
    }

    fn open_filter(
        &self,
        in_kernel: fn(&KernelInterface) -> std::io::Result<()>,
        in_device: fn(&Ethdev) -> Result<()>,
    ) -> Result<()> {
        match (&self.interface, &self.driver) {
            (Some(interface), _) => Ok(in_kernel(interface)?),
            (None, Driver::Plain(ethdev)) if self.kind != DeviceKind::Vhost => in_device(ethdev),
            // Shared memory has no filter, and a card keeps its own.
            _ => Ok(()),
        }
    }
}

/// Has a kernel interface's unfinished checksums and large segments finished as they come in.
fn take_offloads(
    ethdev: &Ethdev,
    device: &Device,
    interface: &KernelInterface,
    mtu: u16,
    room: u16,
) -> Result<Option<KernelRx>> {
    if device.kind == DeviceKind::AfXdp {
        if offloads::software_link(interface).is_some() {
            ethdev.recognize_unfinished_checksums()?;
        }
        return Ok(None);
    }
    let setup = SocketSetup {
        queues: ethdev.queues(),
        interface: interface.index()?,
        mtu,
        room,
        buffer_bytes: usize::from(device.number("framecnt").unwrap_or(u16::MAX))
            * usize::from(room),
        bypasses_qdisc: device.number("qdisc_bypass") != Some(0),
    };
    KernelRx::attach(ethdev, setup).map(Some)
}

fn probe_remedy(kind: DeviceKind) -> &'static str {
    match kind {
        DeviceKind::Pci => {
            "no driver took the device; check that DPDK's driver for it is installed, and that a \
             VF's PF is up"
        }
        DeviceKind::AfXdp => {
            "AF_XDP did not attach; run as root, or name the interface alone for AF_PACKET"
        }
        _ => "no driver took the device; check its arguments, and that the driver is installed",
    }
}

//! One port, whatever its driver.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sidelane_api::config::Mac;

use super::device::Kind;
use super::plan::Plan;
use super::virtio_user::VirtioUser;
use crate::dpdk::{Counters, Eal, Ethdev, Gate, Link, Memif, Mempool, Probed, Wiring};
use crate::host::sys::Interface;
use crate::host::{offloads, socket_file};

/// Asking a VF for its link is a round trip to the PF.
const PCI_LINK_INTERVAL: Duration = Duration::from_millis(500);

/// What is known of a port from the start.
pub struct Facts {
    pub name: String,
    pub driver: String,
    pub mac: Mac,
    pub mtu: u16,
    pub is_kernel_interface: bool,
    pub pool: Mempool,
    pub link: Arc<Link>,
}

enum Driver {
    /// Keeps its link up by itself.
    Plain(Ethdev),
    Memif(Memif),
    VirtioUser(Box<VirtioUser>),
}

pub struct Port {
    name: String,
    kind: Kind,
    driver: Driver,
    interface: Option<Interface>,
    link: Arc<Link>,
    next_link_check: Instant,
    /// The link's queues and count of ups, as last logged.
    logged: (u16, u64),
    /// Why the peer can't be reached, as last logged.
    complaint: String,
    counters: Counters,
    promiscuous: bool,
}

impl Port {
    pub fn open(eal: Eal, gate: &Arc<Gate>, index: usize, plan: Plan) -> Result<(Self, Facts)> {
        let Plan { name, device, interface, mtu, setup, pool } = plan;
        let (kind, devargs) = (device.kind, device.to_string());
        if let Some((kernel_name, interface)) = device.interface().zip(interface.as_ref()) {
            for hazard in offloads::hazards(kernel_name, interface) {
                tracing::warn!(port = name, "{hazard}");
            }
        }
        let wire = |node| -> Result<Wiring> {
            let pool = Mempool::new(eal, &format!("port{index}"), pool, node)
                .context("no memory for its packet buffers")?;
            Ok(Wiring { gate: gate.clone(), index, pool, link: Arc::default() })
        };
        let (wiring, driver) = match kind {
            Kind::Memif(role) => {
                let wiring = wire(None)?;
                (wiring.clone(), Driver::Memif(Memif::open(eal, &devargs, role, wiring, setup)?))
            }
            Kind::VirtioUser => {
                let wiring = wire(None)?;
                let port = VirtioUser::open(eal, device.clone(), wiring.clone(), setup)?;
                (wiring, Driver::VirtioUser(Box::new(port)))
            }
            _ => {
                let probed = Probed::new(eal, &devargs).context(probe_remedy(kind))?;
                let wiring = wire(probed.numa_node())?;
                let mut ethdev = Ethdev::new(probed, wiring.clone());
                ethdev.bring_up(setup)?;
                (wiring, Driver::Plain(ethdev))
            }
        };
        let Wiring { pool, link, .. } = wiring;
        let is_kernel_interface = interface.is_some();
        let port = Self {
            name: name.clone(),
            kind,
            driver,
            interface,
            link: link.clone(),
            next_link_check: Instant::now(),
            logged: (0, 0),
            complaint: String::new(),
            counters: Counters::default(),
            promiscuous: false,
        };
        let (driver, mac) = match port.with_device(|ethdev| (ethdev.driver(), ethdev.mac())) {
            Some(known) => known,
            None => {
                let mac = device.get("mac").and_then(|mac| mac.parse().ok());
                ("net_virtio_user".into(), mac.context("the device has no MAC address")?)
            }
        };
        port.accept_multicast();
        tracing::info!(port = name, driver, %mac, mtu, "opened");
        Ok((port, Facts { name, driver, mac, mtu, is_kernel_interface, pool, link }))
    }

    /// Removes the socket file of an earlier run. Ports may share one, so this comes before any opens.
    pub fn prepare(plan: &Plan) -> Result<()> {
        plan.device.listens_on().map_or(Ok(()), socket_file::clear)
    }

    fn with_device<T>(&self, read: impl FnOnce(&Ethdev) -> T) -> Option<T> {
        match &self.driver {
            Driver::Plain(ethdev) => Some(read(ethdev)),
            Driver::Memif(memif) => memif.with_device(read),
            Driver::VirtioUser(port) => port.ethdev().map(read),
        }
    }

    /// Follows the link, and reconnects where the driver doesn't.
    pub fn maintain(&mut self) {
        let outcome = match &mut self.driver {
            Driver::Plain(_) if Instant::now() < self.next_link_check => Ok(()),
            Driver::Plain(ethdev) => {
                let running = self.interface.as_ref().is_none_or(Interface::is_running);
                self.link.set_queues(if running { ethdev.live_queues() } else { 0 });
                if self.kind == Kind::Pci {
                    self.next_link_check = Instant::now() + PCI_LINK_INTERVAL;
                }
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
            tracing::info!(port, "waiting for the peer ({cause})");
            self.complaint = cause;
        }
    }

    pub fn counters(&mut self) -> Counters {
        let mut now = self.with_device(Ethdev::counters).unwrap_or_default();
        if let Driver::VirtioUser(port) = &self.driver {
            now = now.merge(port.earlier, u64::saturating_add);
        }
        // memif reports zeros while it is disconnected.
        self.counters = self.counters.merge(now, u64::max);
        self.counters
    }

    /// Neighbour solicitations go to a multicast group for each address, and VIPs come and go.
    fn accept_multicast(&self) {
        if let Err(error) = self
            .open_filter(Interface::accept_all_multicast, |ethdev| ethdev.accept_all_multicast())
        {
            tracing::warn!(
                port = self.name,
                "the device refuses all-multicast mode, so IPv6 neighbours may not find the VIPs; \
                 for a VF, run `ip link set PF vf N trust on` ({error:#})"
            );
        }
    }

    /// For networks with a `mac` of their own. It stays on until the process ends.
    pub fn accept_other_macs(&mut self) {
        if std::mem::replace(&mut self.promiscuous, true) {
            return;
        }
        if let Err(error) =
            self.open_filter(Interface::accept_all_unicast, |ethdev| ethdev.accept_all_unicast())
        {
            tracing::warn!(
                port = self.name,
                "the device refuses promiscuous mode, so a network with its own `mac` gets no \
                 traffic; remove `mac`, or for a VF run `ip link set PF vf N trust on spoofchk off` \
                 ({error:#})"
            );
        }
    }

    fn open_filter(
        &self,
        in_kernel: fn(&Interface) -> std::io::Result<()>,
        in_device: fn(&Ethdev) -> Result<()>,
    ) -> Result<()> {
        match (&self.interface, &self.driver) {
            (Some(interface), _) => Ok(in_kernel(interface)?),
            (None, Driver::Plain(ethdev)) if self.kind != Kind::Vhost => in_device(ethdev),
            // Shared memory has no filter.
            _ => Ok(()),
        }
    }
}

fn probe_remedy(kind: Kind) -> &'static str {
    match kind {
        Kind::Pci => {
            "no driver took the device; check that it exists and is bound to vfio-pci \
             (`dpdk-devbind.py --status`), and that its DPDK driver is installed"
        }
        Kind::AfXdp => {
            "AF_XDP did not attach; run as root, or name the interface alone for AF_PACKET"
        }
        _ => "no driver took the device; check its arguments, and that the driver is installed",
    }
}

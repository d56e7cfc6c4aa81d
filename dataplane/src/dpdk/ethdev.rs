//! One Ethernet device, from probe to removal.

use std::ffi::CString;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

use anyhow::{Context, Result};
use dpdk_sys as sys;
use sidelane_api::config::Mac;

use super::log::checked;
use super::{DriverLimits, Eal, Mempool, PortAccess};

/// The state of a port's link, for any thread to read.
#[derive(Default)]
pub struct LinkState {
    queues: AtomicU16,
    ups: AtomicU64,
    resets: AtomicU64,
}

impl LinkState {
    /// The queue pairs in use: none while the link is down.
    pub fn queues(&self) -> u16 {
        self.queues.load(Relaxed)
    }

    /// How often the link has come up.
    pub fn ups(&self) -> u64 {
        self.ups.load(Relaxed)
    }

    /// How often the device has had to be restarted.
    pub fn resets(&self) -> u64 {
        self.resets.load(Relaxed)
    }

    pub fn count_reset(&self) {
        self.resets.fetch_add(1, Relaxed);
    }

    pub fn set_queues(&self, queues: u16) {
        if self.queues.swap(queues, Relaxed) == 0 && queues > 0 {
            self.ups.fetch_add(1, Relaxed);
        }
    }
}

/// What belongs to a port and outlasts its device.
#[derive(Clone)]
pub struct PortResources {
    pub access: Arc<PortAccess>,
    /// The port's number in `access`.
    pub index: usize,
    /// What it receives into. Other ports may too.
    pub pool: Mempool,
    pub link: Arc<LinkState>,
}

#[derive(Clone, Copy)]
pub struct EthdevSetup {
    /// The most queue pairs to use.
    pub queues: u16,
    pub descriptors: u16,
    /// `None` for drivers that take whatever fits a buffer, but refuse to be told so.
    pub mtu: Option<u16>,
    /// Has the driver keep the link's state, so that asking for it does no work.
    pub link_interrupt: bool,
}

#[derive(Clone, Copy, Default)]
pub struct PortCounters {
    pub rx_packets: u64,
    pub rx_bytes: u64,
    /// All that the device lost, of which the next two are part.
    pub rx_dropped: u64,
    pub rx_errors: u64,
    pub rx_nombuf: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub tx_errors: u64,
}

impl PortCounters {
    pub fn merge(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            rx_packets: with(self.rx_packets, other.rx_packets),
            rx_bytes: with(self.rx_bytes, other.rx_bytes),
            rx_dropped: with(self.rx_dropped, other.rx_dropped),
            rx_errors: with(self.rx_errors, other.rx_errors),
            rx_nombuf: with(self.rx_nombuf, other.rx_nombuf),
            tx_packets: with(self.tx_packets, other.tx_packets),
            tx_bytes: with(self.tx_bytes, other.tx_bytes),
            tx_errors: with(self.tx_errors, other.tx_errors),
        }
    }
}

/// A device that its driver has accepted.
pub struct ProbedDevice {
    id: u16,
    name: CString,
}

impl ProbedDevice {
    /// Finds the device that `devargs` names, or else creates it.
    pub fn new(_: Eal, devargs: &str) -> Result<Self> {
        let name = CString::new(devargs.split(',').next().unwrap_or_default())?;
        let devargs = CString::new(devargs)?;
        let mut id = 0;
        // SAFETY: EAL is initialised, and the pointers outlive the call.
        let mut find = || unsafe { sys::rte_eth_dev_get_port_by_name(name.as_ptr(), &mut id) };
        if find() != 0 {
            // SAFETY: as above.
            checked(|| unsafe { sys::rte_dev_probe(devargs.as_ptr()) })?;
            checked(find).context("it is not an Ethernet device")?;
        }
        Ok(Self { id, name })
    }

    pub fn numa_node(&self) -> Option<i32> {
        // SAFETY: takes any id.
        Some(unsafe { sys::rte_eth_dev_socket_id(self.id) }).filter(|&node| node >= 0)
    }
}

pub struct Ethdev {
    pub(super) id: u16,
    name: CString,
    pub(super) resources: PortResources,
    pub(super) queues: u16,
}

impl Ethdev {
    pub fn new(probed: ProbedDevice, resources: PortResources) -> Self {
        Self { id: probed.id, name: probed.name, resources, queues: 0 }
    }

    /// Configures the device, starts it and opens it to the workers.
    pub fn bring_up(&mut self, setup: EthdevSetup) -> Result<()> {
        self.configure(setup)?;
        self.set_up_queues(setup, || {})?;
        if let Some(mtu) = setup.mtu.filter(|&mtu| mtu > 1500 && self.limits().needs_mtu_set()) {
            // SAFETY: the device is configured.
            checked(|| unsafe { sys::rte_eth_dev_set_mtu(self.id, mtu) })
                .context("the device refused its MTU; raise that of its PF")?;
        }
        self.start()?;
        // SAFETY: the port was closed, as a started device can't be configured. Now the device is
        // started, and `stop` closes the port before it stops the device.
        unsafe { self.resources.access.open(self.resources.index, self.id, self.queues) };
        Ok(())
    }

    fn info(&self) -> sys::rte_eth_dev_info {
        let mut info = sys::rte_eth_dev_info::default();
        // SAFETY: fills the structure, or leaves it zero.
        unsafe { sys::rte_eth_dev_info_get(self.id, &mut info) };
        info
    }

    pub fn limits(&self) -> DriverLimits {
        DriverLimits::of(&self.info())
    }

    pub fn queues(&self) -> u16 {
        self.queues
    }

    pub fn link(&self) -> Arc<LinkState> {
        self.resources.link.clone()
    }

    pub(super) fn configure(&mut self, setup: EthdevSetup) -> Result<()> {
        let (info, limits) = (self.info(), self.limits());
        let queues = setup.queues.clamp(1, limits.queues);
        let mut conf = sys::rte_eth_conf::default();
        conf.rxmode.mtu = setup.mtu.unwrap_or(0).into();
        conf.txmode.offloads = limits.tx_offloads;
        if limits.filters_vlans() {
            conf.rxmode.offloads = sys::SL_RX_VLAN_FILTER;
        }
        if queues > 1 && limits.rss != 0 {
            conf.rxmode.mq_mode = sys::rte_eth_rx_mq_mode_RTE_ETH_MQ_RX_RSS;
            conf.rx_adv_conf.rss_conf.rss_hf = limits.rss;
        }
        // SAFETY: the pointer is null or points into the device's data.
        let flags = unsafe { info.dev_flags.as_ref() }.copied().unwrap_or(0);
        conf.intr_conf
            .set_lsc((setup.link_interrupt && flags & sys::SL_LINK_INTERRUPT != 0).into());
        // SAFETY: DPDK copies the structure, and refuses a started device.
        checked(|| unsafe { sys::rte_eth_dev_configure(self.id, queues, queues, &conf) })
            .context("the device refused its settings")?;
        self.queues = queues;
        Ok(())
    }

    /// Calls `done` after each queue: receive, then transmit, pair by pair.
    pub(super) fn set_up_queues(
        &mut self,
        setup: EthdevSetup,
        mut done: impl FnMut(),
    ) -> Result<()> {
        let (id, pool) = (self.id, self.resources.pool.as_ptr());
        let (mut rx, mut tx) = (setup.descriptors, setup.descriptors);
        let mut rx_conf = self.info().default_rxconf;
        // Otherwise a full queue holds up the card's others.
        rx_conf.rx_drop_en |= u8::from(self.queues > 1);
        // SAFETY: the device is configured and stopped, the pool is never freed, and null asks for
        // the driver's defaults.
        unsafe {
            let node = sys::rte_eth_dev_socket_id(id).cast_unsigned();
            checked(|| sys::rte_eth_dev_adjust_nb_rx_tx_desc(id, &mut rx, &mut tx))?;
            for queue in 0..self.queues {
                checked(|| sys::rte_eth_rx_queue_setup(id, queue, rx, node, &rx_conf, pool))
                    .context("a receive queue could not be set up")?;
                done();
                checked(|| sys::rte_eth_tx_queue_setup(id, queue, tx, node, null()))
                    .context("a transmit queue could not be set up")?;
                done();
            }
        }
        Ok(())
    }

    pub(super) fn start(&mut self) -> Result<()> {
        // SAFETY: DPDK refuses a device that is not configured.
        checked(|| unsafe { sys::rte_eth_dev_start(self.id) }).context("the device did not start")
    }

    pub(super) fn stop(&mut self) {
        self.resources.access.close(self.resources.index);
        self.resources.link.set_queues(0);
        // SAFETY: no worker is in the driver. A failure leaves nothing to be done.
        let _ = checked(|| unsafe { sys::rte_eth_dev_stop(self.id) });
    }

    /// The queue pairs in use if the link is up, else 0.
    pub fn live_queues(&self) -> u16 {
        // SAFETY: the device exists.
        if unsafe { sys::sl_link_is_up(self.id) } { self.queues } else { 0 }
    }

    pub fn mac(&self) -> Mac {
        let mut address = sys::rte_ether_addr::default();
        // SAFETY: fills the structure.
        unsafe { sys::rte_eth_macaddr_get(self.id, &mut address) };
        Mac(address.addr_bytes)
    }

    pub fn counters(&self) -> PortCounters {
        let mut stats = sys::rte_eth_stats::default();
        // SAFETY: fills the structure, or leaves it zero.
        unsafe { sys::rte_eth_stats_get(self.id, &mut stats) };
        PortCounters {
            rx_packets: stats.ipackets,
            rx_bytes: stats.ibytes,
            rx_dropped: stats.imissed + stats.ierrors + stats.rx_nombuf,
            rx_errors: stats.ierrors,
            rx_nombuf: stats.rx_nombuf,
            tx_packets: stats.opackets,
            tx_bytes: stats.obytes,
            tx_errors: stats.oerrors,
        }
    }

    /// The names and values of the driver's own counters. Empty if it won't tell.
    pub fn xstats(&self) -> Vec<(String, u64)> {
        // SAFETY: without an array it only counts.
        let count = unsafe { sys::rte_eth_xstats_get_names(self.id, null_mut(), 0) }.max(0);
        let mut names = vec![sys::rte_eth_xstat_name::default(); count as usize];
        let mut values = vec![sys::rte_eth_xstat::default(); count as usize];
        // SAFETY: each call is told how long its array is.
        let filled = unsafe {
            [
                sys::rte_eth_xstats_get_names(self.id, names.as_mut_ptr(), count.cast_unsigned()),
                sys::rte_eth_xstats_get(self.id, values.as_mut_ptr(), count.cast_unsigned()),
            ]
        };
        let named = |value: &sys::rte_eth_xstat| {
            let letters = names.get(value.id as usize)?.name.iter().take_while(|&&it| it != 0);
            Some((letters.map(|&letter| char::from(letter as u8)).collect(), value.value))
        };
        if filled == [count; 2] { values.iter().filter_map(named).collect() } else { Vec::new() }
    }
}

impl Drop for Ethdev {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: the device is stopped and its id is not used again. Removal is refused for a
        // device on another bus, which needs none.
        let _ = checked(|| unsafe {
            sys::rte_eth_dev_close(self.id);
            sys::rte_eal_hotplug_remove(c"vdev".as_ptr(), self.name.as_ptr())
        });
    }
}

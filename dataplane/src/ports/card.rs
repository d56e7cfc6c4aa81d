//! A PCI card or VF: its filters, its link, and its return from a reset.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidelane_api::config::Mac;

use super::filters::RxFilters;
use super::watchdog::{Watchdog, WatchdogAdvice};
use crate::dpdk::{Ethdev, EthdevSetup, LinkState, PortCounters};

/// Asking a VF for its link or its counters is a round trip to the PF.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// More packets than a VF passes between two checks. A reset clears its 32-bit registers, which
/// its driver takes for an overflow.
const IMPOSSIBLE_STEP: u64 = 1 << 28;
/// Ethernet's loopback protocol, which switches use as a keepalive.
const LOOPBACK: [u8; 2] = [0x90, 0x00];

pub struct Card {
    name: String,
    ethdev: Ethdev,
    link: Arc<LinkState>,
    setup: EthdevSetup,
    mac: Mac,
    is_vf: bool,
    filters: RxFilters,
    restores_tags: bool,
    needs_restart: &'static AtomicBool,
    /// For the drivers of VFs, which count in hardware.
    watchdog: Option<Watchdog>,
    /// Whether the last restart failed.
    is_stopped: bool,
    next_check: Instant,
    /// Its counters as last read, and what it has counted across resets.
    reading: PortCounters,
    total: PortCounters,
}

impl Card {
    pub fn open(
        name: &str,
        mut ethdev: Ethdev,
        mut setup: EthdevSetup,
        has_pf: bool,
    ) -> Result<Self> {
        let (limits, needs_restart) = (ethdev.limits(), ethdev.watch_for_resets()?);
        let mtu = setup.mtu.unwrap_or(0);
        ensure!(
            mtu <= limits.mtu,
            "the device's MTU is at most {}, not {mtu}; lower the port's and its networks' `mtu`",
            limits.mtu
        );
        setup.queues = setup.queues.min(limits.queues);
        // iavf offers more queues than its PF may grant, and an ixgbe VF wants a power of two.
        while let Err(error) = ethdev.bring_up(setup) {
            if setup.queues <= 1 {
                return Err(error);
            }
            tracing::info!(port = name, "{} queues were refused ({error:#})", setup.queues);
            setup.queues = setup.queues.next_power_of_two() / 2;
        }
        Ok(Self {
            name: name.into(),
            link: ethdev.link(),
            setup,
            mac: ethdev.mac(),
            is_vf: has_pf || limits.is_vf(),
            filters: RxFilters::default(),
            restores_tags: false,
            needs_restart,
            watchdog: limits.is_vf().then(Watchdog::default),
            is_stopped: false,
            next_check: Instant::now(),
            reading: PortCounters::default(),
            total: PortCounters::default(),
            ethdev,
        })
    }

    /// None while a failed reset may have left the driver without its state.
    pub fn ethdev(&self) -> Option<&Ethdev> {
        Some(&self.ethdev).filter(|_| !self.is_stopped)
    }

    pub fn counters(&mut self) -> PortCounters {
        if let Some(now) = self.ethdev().map(Ethdev::counters) {
            let step = now.merge(std::mem::replace(&mut self.reading, now), u64::saturating_sub);
            if !self.is_vf || step.rx_packets.max(step.tx_packets) < IMPOSSIBLE_STEP {
                self.total = self.total.merge(step, u64::saturating_add);
            }
        }
        self.total
    }

    pub fn set_filters(&mut self, filters: RxFilters) {
        let old = std::mem::replace(&mut self.filters, filters);
        if !self.is_stopped {
            self.program_filters(&old)
                .iter()
                .for_each(|it| tracing::warn!(port = self.name, "{it}"));
        }
    }

    fn program_filters(&mut self, old: &RxFilters) -> Vec<String> {
        let mut warnings = self.filters.program(old, &self.ethdev, self.is_vf);
        // Some PFs strip the tags that a VF asks for, whatever it says about stripping.
        if self.is_vf && self.filters.has_vlans() && !self.restores_tags {
            self.restores_tags = true;
            let failure = self.ethdev.restore_vlan_tags().err();
            warnings.extend(failure.map(|error| format!("stripped tags stay lost ({error:#})")));
        }
        warnings
    }

    pub fn maintain(&mut self) -> Result<()> {
        if Instant::now() < self.next_check {
            return Ok(());
        }
        let outcome = self.check();
        self.next_check = Instant::now() + CHECK_INTERVAL;
        outcome
    }

    fn check(&mut self) -> Result<()> {
        if self.needs_restart.swap(false, Relaxed) || self.is_stopped {
            return self.restart("the driver reports a reset");
        }
        let (queues, packets) = (self.ethdev.live_queues(), self.packets());
        let watchdog = self.watchdog.as_mut().filter(|_| queues > 0);
        match watchdog.map_or(WatchdogAdvice::Rest, |watchdog| watchdog.check(packets)) {
            WatchdogAdvice::Rest => {}
            WatchdogAdvice::Probe => self.probe(),
            WatchdogAdvice::Restart => return self.restart("the VF has a link but sends nothing"),
        }
        self.link.set_queues(if self.is_doubtful() { 0 } else { queues });
        Ok(())
    }

    fn is_doubtful(&self) -> bool {
        self.watchdog.as_ref().is_some_and(Watchdog::is_doubtful)
    }

    fn packets(&mut self) -> u64 {
        let PortCounters { rx_packets, tx_packets, .. } = self.counters();
        rx_packets.wrapping_add(tx_packets)
    }

    /// A frame to the card's own MAC, which no switch passes on.
    fn probe(&mut self) {
        self.ethdev.send_aside(&[&self.mac.0[..], &self.mac.0, &LOOPBACK, &[0; 46]].concat());
    }

    fn restart(&mut self, cause: &str) -> Result<()> {
        if !self.is_stopped && !self.is_doubtful() {
            tracing::warn!(port = self.name, "{cause}; restarting the device");
            self.link.count_reset();
        }
        self.counters();
        self.is_stopped = true;
        self.ethdev.restart(self.setup)?;
        // A VF that has not been assigned a MAC makes up another.
        let found = self.ethdev.mac();
        if found != self.mac {
            self.ethdev.set_mac(self.mac).with_context(|| {
                format!("the device's MAC is now {found}; restart the balancer to use that")
            })?;
        }
        self.is_stopped = false;
        self.reading = self.ethdev.counters();
        self.program_filters(&RxFilters::default());
        let packets = self.packets();
        if let Some(watchdog) = &mut self.watchdog {
            watchdog.doubt(packets);
            self.probe();
        }
        Ok(())
    }
}

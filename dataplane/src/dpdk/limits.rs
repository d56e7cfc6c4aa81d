//! What a driver says that it can do, and what is known of it beyond that.

use std::ffi::CStr;

use dpdk_sys as sys;

/// The traffic that a device spreads over its queues flow by flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RssCoverage {
    Nothing,
    /// SCTP goes by its addresses at best, so one peer's associations share a queue.
    AllButSctp,
    Everything,
}

pub struct DriverLimits {
    pub driver: String,
    pub queues: u16,
    pub mtu: u16,
    /// The kinds of flow that it is asked to hash.
    pub(super) rss: u64,
    pub(super) tx_offloads: u64,
    offers_vlan_filter: bool,
}

impl DriverLimits {
    pub(super) fn of(info: &sys::rte_eth_dev_info) -> Self {
        let name = info.driver_name;
        // SAFETY: a driver's name is a static string.
        let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
        // A driver that states no largest MTU is held to its longest frame, less Ethernet and CRC.
        let in_frame = info.max_rx_pktlen.saturating_sub(18).try_into().unwrap_or(u16::MAX);
        Self {
            driver: name.unwrap_or_default().to_string_lossy().into(),
            queues: info.max_rx_queues.min(info.max_tx_queues).max(1),
            mtu: info.max_mtu.min(in_frame),
            rss: info.flow_type_rss_offloads & (sys::SL_RSS_FLOWS | sys::SL_RSS_SCTP),
            // Its conditions hold: `QueuePair::send` gives a card only its own pool, and no mbuf is shared.
            tx_offloads: info.tx_offload_capa & sys::SL_TX_FAST_FREE,
            offers_vlan_filter: info.rx_offload_capa & sys::SL_RX_VLAN_FILTER != 0,
        }
    }

    /// By the name, since a virtual machine's sysfs doesn't tell.
    pub fn is_vf(&self) -> bool {
        self.driver.ends_with("vf")
    }

    fn is_virtio(&self) -> bool {
        self.driver == "net_virtio"
    }

    /// Whether tagged frames arrive only for VLANs that were asked for. Other cards pass them all
    /// while their filter is off, and mlx5 stops passing untagged frames once it has an entry.
    pub fn filters_vlans(&self) -> bool {
        self.offers_vlan_filter && (self.is_vf() || self.is_virtio())
    }

    /// These take the MTU from their kernel interface, which configuring leaves as it is.
    pub(super) fn needs_mtu_set(&self) -> bool {
        self.driver.contains("mlx")
    }

    pub fn spreads(&self) -> RssCoverage {
        match self.rss {
            // The hypervisor picks a queue for each flow.
            0 if self.is_virtio() => RssCoverage::Everything,
            0 => RssCoverage::Nothing,
            rss if rss & sys::SL_RSS_SCTP == sys::SL_RSS_SCTP => RssCoverage::Everything,
            _ => RssCoverage::AllButSctp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_driver_is_asked_only_for_what_suits_it() {
        let (flows, sctp) = (sys::SL_RSS_FLOWS, sys::SL_RSS_SCTP);
        for (driver, rss, spreads, filters_vlans) in [
            (c"net_iavf", flows | sctp, RssCoverage::Everything, true),
            (c"net_ixgbe_vf", flows, RssCoverage::AllButSctp, true),
            (c"net_ixgbe", flows, RssCoverage::AllButSctp, false),
            (c"mlx5_pci", flows, RssCoverage::AllButSctp, false),
            (c"net_e1000_igb_vf", 0, RssCoverage::Nothing, true),
            (c"net_virtio", 0, RssCoverage::Everything, true),
        ] {
            let limits = DriverLimits::of(&sys::rte_eth_dev_info {
                driver_name: driver.as_ptr(),
                flow_type_rss_offloads: rss,
                rx_offload_capa: sys::SL_RX_VLAN_FILTER,
                max_mtu: u16::MAX,
                max_rx_pktlen: 9728,
                ..Default::default()
            });
            assert_eq!((limits.spreads(), limits.filters_vlans()), (spreads, filters_vlans));
            assert_eq!((limits.rss, limits.mtu), (rss, 9710), "{driver:?}");
        }
    }
}

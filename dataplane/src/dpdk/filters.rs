//! Which frames a device lets in.

use anyhow::Result;
use dpdk_sys as sys;
use sidelane_api::config::Mac;

use super::Ethdev;
use super::log::{checked, errno_if};

fn address(Mac(addr_bytes): Mac) -> sys::rte_ether_addr {
    sys::rte_ether_addr { addr_bytes }
}

impl Ethdev {
    pub fn accept_all_multicast(&self) -> Result<()> {
        // SAFETY: the device exists.
        checked(|| unsafe { sys::rte_eth_allmulticast_enable(self.id) })
    }

    pub fn accept_all_unicast(&self) -> Result<()> {
        // SAFETY: the device exists.
        checked(|| unsafe { sys::rte_eth_promiscuous_enable(self.id) })
    }

    /// Replaces the list of multicast groups.
    pub fn accept_groups(&self, groups: impl IntoIterator<Item = Mac>) -> Result<()> {
        let mut groups: Vec<_> = groups.into_iter().map(address).collect();
        let count = groups.len().try_into()?;
        // SAFETY: the device exists, and the driver copies the list.
        checked(|| unsafe {
            sys::rte_eth_dev_set_mc_addr_list(self.id, groups.as_mut_ptr(), count)
        })
    }

    pub fn accept_mac(&self, mac: Mac, accept: bool) -> Result<()> {
        let mut mac = address(mac);
        // SAFETY: the device exists, and DPDK copies the address.
        checked(|| unsafe {
            if accept {
                sys::rte_eth_dev_mac_addr_add(self.id, &mut mac, 0)
            } else {
                sys::rte_eth_dev_mac_addr_remove(self.id, &mut mac)
            }
        })
    }

    pub fn set_mac(&self, mac: Mac) -> Result<()> {
        // SAFETY: the device exists, and DPDK copies the address.
        checked(|| unsafe { sys::rte_eth_dev_default_mac_addr_set(self.id, &mut address(mac)) })
    }

    pub fn accept_vlan(&self, vlan: u16, accept: bool) -> Result<()> {
        // SAFETY: the device exists.
        checked(|| unsafe { sys::rte_eth_dev_vlan_filter(self.id, vlan, accept.into()) })
    }

    /// Has the tags that the device strips unasked put back, until the device is removed.
    pub fn restore_vlan_tags(&self) -> Result<()> {
        (0..self.queues).try_for_each(|queue| {
            // SAFETY: DPDK lets a callback be added to a queue that is being polled.
            checked(|| errno_if(!unsafe { sys::sl_restore_vlan_tags(self.id, queue) }))
        })
    }
}

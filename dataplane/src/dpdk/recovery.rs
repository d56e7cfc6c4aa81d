//! Finding out that a device has been reset, and bringing it back.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use dpdk_sys as sys;
use sidelane_engine::{Packet, Pool};

use super::log::checked;
use super::{Ethdev, EthdevSetup, PortResources, QueuePair};

unsafe extern "C" fn raise(_: u16, _: u32, flag: *mut c_void, _: *mut c_void) -> c_int {
    // SAFETY: the argument is the leaked flag that was registered.
    unsafe { &*flag.cast::<AtomicBool>() }.store(true, Relaxed);
    0
}

impl Ethdev {
    /// A flag that the driver raises when the device needs a restart.
    pub fn watch_for_resets(&self) -> Result<&'static AtomicBool> {
        let flag: &AtomicBool = Box::leak(Box::default());
        let (event, argument) = (sys::rte_eth_event_type_RTE_ETH_EVENT_INTR_RESET, flag.as_ptr());
        // SAFETY: the flag is never freed, and any thread may raise it.
        checked(|| unsafe {
            sys::rte_eth_dev_callback_register(self.id, event, Some(raise), argument.cast())
        })?;
        Ok(flag)
    }

    /// Stops the device, resets it if its driver can, and starts it. It stays closed on failure.
    pub fn restart(&mut self, setup: EthdevSetup) -> Result<()> {
        self.stop();
        // SAFETY: the device is stopped, and is configured anew before it is used.
        checked(|| match unsafe { sys::rte_eth_dev_reset(self.id) } {
            result if result == -libc::ENOTSUP => 0,
            result => result,
        })
        .context("the device could not be reset")?;
        self.bring_up(setup)
    }

    /// Sends one frame on a started device, taking it from the workers meanwhile.
    pub fn send_aside(&mut self, frame: &[u8]) {
        let Some(mut packet) = self.resources.pool.allocate(frame.len()) else { return };
        packet.head_mut().copy_from_slice(frame);
        let PortResources { access, index, .. } = &self.resources;
        if access.close(*index) {
            // SAFETY: the port was open, so the device is started, and no worker is in it now.
            unsafe {
                QueuePair::first_of(access, *index, self.id).send(&mut vec![packet]);
                access.open(*index, self.id, self.queues);
            }
        }
    }
}

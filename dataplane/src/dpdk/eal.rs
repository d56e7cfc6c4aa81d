//! DPDK's environment: once a process.

use std::ffi::{CString, c_char, c_void};
use std::marker::PhantomData;
use std::sync::mpsc;

use anyhow::{Context, Result};

use super::log::{self, checked, errno_if};

/// Proof that DPDK is initialised. It stays so until the process ends: all of its memory is
/// anonymous, so the kernel then takes back the huge pages, even after a crash.
#[derive(Clone, Copy)]
pub struct Eal(());

impl Eal {
    /// Also confines the calling thread, and those that it starts later, to the main lcore's CPUs.
    pub fn init(arguments: &[String]) -> Result<Self> {
        log::install();
        let mut pointers = vec![CString::new("sidelane")?.into_raw()];
        for argument in arguments {
            pointers.push(CString::new(argument.as_str())?.into_raw());
        }
        let count = pointers.len().try_into()?;
        pointers.push(std::ptr::null_mut());
        let pointers: *mut *mut c_char = pointers.leak().as_mut_ptr();
        // SAFETY: the array and its strings are leaked, as EAL reorders and keeps them. A second
        // initialisation fails cleanly.
        checked(|| errno_if(unsafe { dpdk_sys::rte_eal_init(count, pointers) } < 0))
            .with_context(|| format!("DPDK did not start with `{}`", arguments.join(" ")))?;
        Ok(Self(()))
    }

    /// Gives this thread an lcore id, and with it a cache in every pool.
    pub fn register_thread(self) -> Result<RegisteredThread> {
        // SAFETY: EAL is initialised.
        checked(|| errno_if(unsafe { dpdk_sys::rte_thread_register() } < 0))?;
        Ok(RegisteredThread(PhantomData))
    }

    /// Returns once the interrupt thread has done the work that drivers have deferred to it.
    pub fn await_deferred_work(self) {
        const DELAY_MICROS: u64 = 1000;
        unsafe extern "C" fn ring(sender: *mut c_void) {
            // SAFETY: the alarm fires once, with the box made below.
            drop(unsafe { Box::from_raw(sender.cast::<mpsc::Sender<()>>()) });
        }
        let (sender, receiver) = mpsc::channel::<()>();
        let sender = Box::into_raw(Box::new(sender)).cast();
        // SAFETY: `ring` takes over the box. Alarms fire in the order of their deadlines.
        if unsafe { dpdk_sys::rte_eal_alarm_set(DELAY_MICROS, Some(ring), sender) } == 0 {
            let _ = receiver.recv();
        }
    }
}

pub struct RegisteredThread(PhantomData<*const ()>);

impl Drop for RegisteredThread {
    fn drop(&mut self) {
        // SAFETY: this value can't leave the thread that registered.
        unsafe { dpdk_sys::rte_thread_unregister() }
    }
}

//! The engine's time, from the CPU's cycle counter.

use sidelane_engine::Time;

use super::Eal;

#[derive(Clone, Copy)]
pub struct Clock {
    origin: u64,
    /// What it read when it was made.
    first_millis: u64,
    /// Milliseconds a cycle, as a fraction of 2^64: a multiplication is cheaper than a division.
    scale: u64,
}

impl Clock {
    pub fn new(_: &Eal, now: Time) -> Self {
        // SAFETY: EAL has measured the frequency, and this only reads it.
        let hertz = unsafe { dpdk_sys::rte_get_tsc_hz() };
        let scale = ((1000 << 64) / u128::from(hertz)) as u64;
        Self { origin: cycles(), first_millis: now.as_millis(), scale }
    }

    /// Cycles since the clock was made.
    #[inline]
    pub fn cycles(&self) -> u64 {
        cycles().saturating_sub(self.origin)
    }

    #[inline]
    pub fn millis(&self, cycles: u64) -> u64 {
        self.first_millis + ((u128::from(cycles) * u128::from(self.scale)) >> 64) as u64
    }

    pub fn seconds(&self, cycles: u64) -> f64 {
        cycles as f64 * self.scale as f64 / 2_f64.powi(64) / 1000.0
    }

    pub fn now(&self) -> Time {
        Time::from_millis(self.millis(self.cycles()))
    }
}

#[inline]
fn cycles() -> u64 {
    // SAFETY: reads a register.
    unsafe { dpdk_sys::sl_cycles() }
}

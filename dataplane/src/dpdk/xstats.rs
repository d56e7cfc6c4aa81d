//! The counters that a driver keeps beyond the common ones.

use std::ptr::null_mut;

use dpdk_sys as sys;

use super::Ethdev;

impl Ethdev {
    /// Names and values. Empty if the driver won't tell.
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

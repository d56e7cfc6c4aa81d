//! Joins DPDK's log to ours, and turns it into the causes of errors.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int};

use anyhow::anyhow;

/// `RTE_LOG_WARNING`. Graver levels have lower numbers.
const WARNING: u32 = 5;

thread_local! {
    /// Where this thread's complaints go during `checked`.
    static COMPLAINTS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

pub fn install() {
    // SAFETY: `sink` may be called from any thread.
    unsafe { dpdk_sys::sl_log_to(Some(sink)) }
}

unsafe extern "C" fn sink(level: u32, text: *const c_char, length: usize) {
    // SAFETY: stdio passes `length` bytes that outlive this call.
    let text = unsafe { std::slice::from_raw_parts(text.cast(), length) };
    for line in String::from_utf8_lossy(text).lines().map(str::trim) {
        let keep = |kept: &mut Option<Vec<String>>| kept.as_mut().map(|k| k.push(line.into()));
        if level <= WARNING && COMPLAINTS.with_borrow_mut(keep).is_none() {
            tracing::warn!(target: "dpdk", "{line}");
        } else {
            tracing::debug!(target: "dpdk", "{line}");
        }
    }
}

/// Runs a call that gives a negative errno on failure. A driver tells the real cause only to the
/// log, so what it logs becomes the error, and a retry that fails as expected stays quiet.
pub fn checked(call: impl FnOnce() -> c_int) -> anyhow::Result<()> {
    COMPLAINTS.set(Some(Vec::new()));
    let result = call();
    let complaints = COMPLAINTS.take().unwrap_or_default();
    if result >= 0 {
        Ok(())
    } else if complaints.is_empty() {
        // SAFETY: the result is a string that lasts until this thread asks for the next.
        let text = unsafe { CStr::from_ptr(dpdk_sys::rte_strerror(-result)) };
        Err(anyhow!("{}", text.to_string_lossy()))
    } else {
        Err(anyhow!("DPDK says:\n  {}", complaints.join("\n  ")))
    }
}

/// The result, for `checked`, of a call that reports through `rte_errno`.
pub fn errno_if(failed: bool) -> c_int {
    // SAFETY: reads a variable of this thread.
    if failed { -unsafe { dpdk_sys::sl_errno() }.max(1) } else { 0 }
}

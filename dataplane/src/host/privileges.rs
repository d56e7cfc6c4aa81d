//! What this process is allowed.

use std::fs;
use std::path::Path;

const CAP_IPC_LOCK: u32 = 14;

/// The bytes that it may lock into memory, or `None` if there is no limit.
pub fn lockable_memory(root: &Path) -> Option<u64> {
    let field = |file: &str, label: &str| {
        let text = fs::read_to_string(root.join("proc/self").join(file)).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(String::from)
    };
    let capabilities = u64::from_str_radix(&field("status", "CapEff:")?, 16).ok()?;
    field("limits", "Max locked memory")?
        .parse()
        .ok()
        .filter(|_| capabilities >> CAP_IPC_LOCK & 1 == 0)
}

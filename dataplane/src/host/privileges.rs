//! What this process is allowed.

use std::fs;
use std::path::Path;

const CAP_NET_ADMIN: u32 = 12;
const CAP_IPC_LOCK: u32 = 14;

/// The bytes that it may lock into memory, or `None` if there is no limit.
pub fn lockable_memory(root: &Path) -> Option<u64> {
    field(root, "limits", "Max locked memory")?.parse().ok().filter(|_| lacks(root, CAP_IPC_LOCK))
}

pub fn may_configure_interfaces(root: &Path) -> bool {
    !lacks(root, CAP_NET_ADMIN)
}

/// False unless it is certain.
fn lacks(root: &Path, capability: u32) -> bool {
    let held = field(root, "status", "CapEff:").and_then(|it| u64::from_str_radix(&it, 16).ok());
    held.is_some_and(|held| held >> capability & 1 == 0)
}

fn field(root: &Path, file: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(root.join("proc/self").join(file)).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next().map(String::from)
}

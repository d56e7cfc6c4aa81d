//! The machine's NUMA nodes.

use std::fs;
use std::path::{Path, PathBuf};

use super::pci::names_in;

fn directory(root: &Path, node: u32) -> PathBuf {
    root.join(format!("sys/devices/system/node/node{node}"))
}

pub fn cpus(root: &Path, node: u32) -> Vec<u32> {
    let list = fs::read_to_string(directory(root, node).join("cpulist")).unwrap_or_default();
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// In bytes, of all page sizes.
pub fn free_huge_pages(root: &Path, node: u32) -> u64 {
    let sizes = directory(root, node).join("hugepages");
    let free = |name: &String| {
        let size: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        let pages = fs::read_to_string(sizes.join(name).join("free_hugepages")).ok()?;
        Some(pages.trim().parse::<u64>().ok()? * (size << 10))
    };
    names_in(&sizes).iter().filter_map(free).sum()
}

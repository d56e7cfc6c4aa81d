//! The machine's NUMA nodes.

use std::fs;
use std::path::{Path, PathBuf};

use super::{cores, huge_pages, sysfs};

fn directory(root: &Path, node: u32) -> PathBuf {
    root.join(format!("sys/devices/system/node/node{node}"))
}

pub fn cpus(root: &Path, node: u32) -> Vec<u32> {
    let list = fs::read_to_string(directory(root, node).join("cpulist")).unwrap_or_default();
    list.trim().split(',').filter_map(cores::range).flatten().collect()
}

/// In bytes, of all page sizes.
pub fn free_huge_pages(root: &Path, node: u32) -> u64 {
    let sizes = huge_pages::sizes_in(&directory(root, node).join("hugepages"));
    let free =
        |(page, size): (u64, PathBuf)| Some(page * sysfs::number(size.join("free_hugepages"))?);
    sizes.into_iter().filter_map(free).sum()
}

//! How much more memory this process can take before an allocation fails or the kernel kills it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sidelane_engine::FreeMemory;

use super::sysfs::{cgroups, number};

/// Left for answers, housekeeping and the errors of estimates.
const SPARE: u64 = 32 << 20;

pub fn room() -> FreeMemory {
    static CGROUPS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| cgroups(Path::new("/"), "memory"));
    room_under(Path::new("/proc"), &CGROUPS)
}

fn room_under(proc: &Path, cgroups: &[PathBuf]) -> FreeMemory {
    let read = |file| fs::read_to_string(proc.join(file)).unwrap_or_default();
    let on_host = field(&read("meminfo"), "MemAvailable:").map(|kibibytes| kibibytes << 10);
    let memory = cgroups.iter().filter_map(|cgroup| left_in(cgroup)).chain(on_host).min();

    let limits = read("self/limits");
    let left = |(limit, used)| {
        Some(field(&limits, limit)?.saturating_sub(field(&read("self/status"), used)? << 10))
    };
    let kinds = [("Max address space", "VmSize:"), ("Max data size", "VmData:")];
    let address_space = kinds.into_iter().filter_map(left).min();
    // However little there is, a small change gets some of it.
    let usable = |free: Option<u64>| free.map_or(u64::MAX, |free| free - SPARE.min(free / 2));
    FreeMemory { memory: usable(memory), address_space: usable(address_space) }
}

/// Cached files count as free, since the kernel drops them before it kills.
fn left_in(cgroup: &Path) -> Option<u64> {
    let versions = [("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")];
    versions.into_iter().find_map(|(limit, used, prefix)| {
        let read = |file| number(cgroup.join(format!("memory.{file}")));
        // Version 1 has a number for no limit.
        let limit = read(limit).filter(|&limit| limit < 1 << 62)?;
        let statistics = fs::read_to_string(cgroup.join("memory.stat")).unwrap_or_default();
        let cached = |list| field(&statistics, &format!("{prefix}{list}_file ")).unwrap_or(0);
        Some((limit + cached("active") + cached("inactive")).saturating_sub(read(used)?))
    })
}

/// The first number on the line that starts with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_in_either_version_of_cgroups() {
        let mebibytes = |count: u64| (count << 20).to_string();
        let root = tempfile::tempdir().unwrap();
        for (name, content) in [
            ("meminfo", "MemFree: 1 kB\nMemAvailable:   1048576 kB\n".into()),
            (
                "self/limits",
                format!("Max data size unlimited\nMax address space {}", mebibytes(500)),
            ),
            ("self/status", "VmSize:\t  102400 kB\n".into()),
            ("open/memory.max", "max".into()),
            ("two/memory.max", mebibytes(300)),
            ("two/memory.current", mebibytes(200)),
            ("two/memory.stat", format!("file 1\ninactive_file {}\n", mebibytes(50))),
            ("one/memory.limit_in_bytes", mebibytes(100)),
            ("one/memory.usage_in_bytes", mebibytes(100)),
            ("one/memory.stat", format!("active_file 1\ntotal_active_file {}\n", mebibytes(8))),
        ] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        for (cgroups, free) in
            [(["open", "open"], 992), (["open", "two"], 118), (["one", "two"], 4)]
        {
            let room = room_under(root.path(), &cgroups.map(|name| root.path().join(name)));
            assert_eq!((room.memory >> 20, room.address_space >> 20), (free, 368));
        }
    }
}

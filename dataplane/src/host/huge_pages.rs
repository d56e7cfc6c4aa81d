//! How much memory this process can get on huge pages.
//!
//! DPDK looks only at the host's free pages. A cgroup's limit shows up later, as SIGBUS.

use std::path::{Path, PathBuf};

use sidelane_api::validate::Problem;

use super::sysfs::{cgroups, names_in, number};

/// What is to be had of one page size, in bytes.
#[derive(Debug, PartialEq)]
struct HugePageSupply {
    page: u64,
    free_on_host: u64,
    left_in_cgroup: Option<u64>,
}

impl HugePageSupply {
    fn available(&self) -> u64 {
        self.free_on_host.min(self.left_in_cgroup.unwrap_or(u64::MAX)) / self.page * self.page
    }
}

/// Says, if `need` bytes can't be had, why not and what to do.
pub fn shortage(root: &Path, need: u64) -> Option<Problem> {
    let supplies = supplies(root);
    if supplies.iter().any(|supply| supply.available() >= need) {
        return None;
    }
    let best = supplies.iter().max_by_key(|s| (s.available(), s.free_on_host, u64::MAX - s.page));
    let Some(best) = best else {
        let remedy = "use one with CONFIG_HUGETLBFS";
        return Some(Problem::new("", "this kernel offers no huge pages", remedy));
    };
    let (unit, count) = size_name(best.page);
    let needed = format!("the packet buffers need {} MiB of huge pages", need.div_ceil(1 << 20));
    Some(match best.left_in_cgroup {
        Some(left) if left < best.free_on_host => Problem::new(
            "",
            format!("{needed}, but the cgroup's limit leaves {} MiB", left >> 20),
            format!("raise the pod's hugepages-{count}{unit}i limit"),
        ),
        _ => Problem::new(
            "",
            format!("{needed}, but {} MiB is free", best.free_on_host >> 20),
            format!(
                "add {} to /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages",
                (need - best.available()).div_ceil(best.page),
                best.page >> 10,
            ),
        ),
    })
}

fn size_name(page: u64) -> (char, u64) {
    match page {
        0..0x10_0000 => ('K', page >> 10),
        0x10_0000..0x4000_0000 => ('M', page >> 20),
        _ => ('G', page >> 30),
    }
}

/// Each page size, in bytes, with its directory in the `hugepages` of the machine or of a node.
pub(super) fn sizes_in(hugepages: &Path) -> Vec<(u64, PathBuf)> {
    let size = |name: String| {
        let kibibytes: u64 = name.strip_prefix("hugepages-")?.strip_suffix("kB")?.parse().ok()?;
        Some((kibibytes << 10, hugepages.join(name)))
    };
    names_in(hugepages).into_iter().filter_map(size).collect()
}

fn supplies(root: &Path) -> Vec<HugePageSupply> {
    let cgroups = cgroups(root, "hugetlb");
    let supply = |(page, directory): (u64, PathBuf)| {
        let promised = number(directory.join("resv_hugepages")).unwrap_or(0);
        let free = number(directory.join("free_hugepages"))?.saturating_sub(promised);
        let left_in_cgroup = cgroups.iter().filter_map(|cgroup| left_in(cgroup, page)).min();
        Some(HugePageSupply { page, free_on_host: free * page, left_in_cgroup })
    };
    sizes_in(&root.join("sys/kernel/mm/hugepages")).into_iter().filter_map(supply).collect()
}

fn left_in(cgroup: &Path, page: u64) -> Option<u64> {
    let (unit, count) = size_name(page);
    let read = |file| number(cgroup.join(format!("hugetlb.{count}{unit}B.{file}")));
    [("max", "current"), ("rsvd.max", "rsvd.current"), ("limit_in_bytes", "usage_in_bytes")]
        .into_iter()
        .filter_map(|(limit, used)| Some(read(limit)?.saturating_sub(read(used).unwrap_or(0))))
        .min()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const FREE: (&str, &str) = ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "512");

    fn shortage_with(files: &[(&str, &str)], need_mib: u64) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        shortage(root.path(), need_mib << 20).map(|problem| problem.to_string())
    }

    #[test]
    fn the_hosts_free_pages_count_without_a_cgroup() {
        assert_eq!(shortage_with(&[FREE], 1024), None);
        assert!(shortage_with(&[FREE], 1028).unwrap().contains("1024 MiB is free; add 2 to"));
    }

    #[test]
    fn a_parent_cgroups_limit_counts() {
        let files = [
            FREE,
            ("proc/self/cgroup", "0::/pod/container\n"),
            ("proc/self/mountinfo", "3 2 0:2 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"),
            ("cg/pod/container/hugetlb.2MB.max", "max"),
            ("cg/pod/hugetlb.2MB.max", "67108864"),
            ("cg/pod/hugetlb.2MB.current", "4194304"),
        ];
        assert_eq!(shortage_with(&files, 60), None);
        assert!(shortage_with(&files, 62).unwrap().contains("leaves 60 MiB"));
    }

    #[test]
    fn a_version_1_cgroup_mounted_at_its_own_root_counts() {
        let files = [
            FREE,
            ("proc/self/cgroup", "5:cpu:/other\n4:hugetlb:/pod\n"),
            ("proc/self/mountinfo", "3 2 0:2 /pod /cg rw - cgroup cgroup rw,hugetlb\n"),
            ("cg/hugetlb.2MB.limit_in_bytes", "0"),
        ];
        assert!(shortage_with(&files, 2).unwrap().contains("hugepages-2Mi limit"));
    }
}

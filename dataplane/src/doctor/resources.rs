//! Whether there are CPUs and memory enough, and whether they are near the cards.

use sidelane_api::validate::Problem;

use super::{CheckResult, Checkup};
use crate::host::cores::{Cores, list};
use crate::host::{huge_pages, numa, privileges};
use crate::ports::eal_options::{declines_huge_pages, memory_needed};
use crate::ports::{DeviceKind, PoolPlan, PortPlan};

const PIN_POD: &str = "give a pod whole CPUs, Guaranteed QoS and the kubelet's static CPU policy";

fn mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

pub fn cpuset(cores: &Cores, allowed: &[u32], quota: usize) -> CheckResult {
    let workers = list(&cores.workers);
    if quota < allowed.len() {
        let message = format!(
            "this process may run on {} CPUs but has time for {quota}, so it shares them and may \
             be throttled",
            allowed.len()
        );
        CheckResult::warning("cpuset", message, format!("lift the CPU quota, or {PIN_POD}"))
    } else if cores.housekeeping.iter().any(|core| cores.workers.contains(core)) {
        let message =
            format!("workers take every CPU ({workers}), so other threads interrupt them");
        CheckResult::warning("cpuset", message, "allow one CPU more than there are `cores`")
    } else {
        let others = list(&cores.housekeeping);
        CheckResult::ok("cpuset", format!("workers on CPU {workers}, other threads on {others}"))
    }
}

pub fn huge_pages(case: &Checkup) -> CheckResult {
    let need = memory_needed(case.plans);
    if declines_huge_pages(case.config) {
        return CheckResult::ok("hugepages", "the configuration does without");
    }
    match huge_pages::shortage(case.root, need) {
        None => {
            CheckResult::ok("hugepages", format!("the {} MiB needed are free", mebibytes(need)))
        }
        Some(Problem { cause, remedy, .. }) if case.config.huge_pages == Some(true) => {
            let remedy = format!("{remedy}, or set `huge_pages: false`");
            CheckResult::failure("hugepages", cause, remedy)
        }
        Some(Problem { cause, remedy, .. }) => CheckResult::warning("hugepages", cause, remedy),
    }
}

pub fn locked_memory(case: &Checkup) -> CheckResult {
    let is_on_vfio = |plan: &PortPlan| {
        plan.device.kind == DeviceKind::Pci
            && plan.device.card(case.root).is_some_and(|it| it.is_on_vfio())
    };
    // vfio pins all of DPDK's memory.
    let pinned = if case.plans.iter().any(is_on_vfio) { memory_needed(case.plans) } else { 0 };
    let need = pinned + case.plans.iter().map(PortPlan::kernel_ring_bytes).sum::<u64>();
    match privileges::lockable_memory(case.root) {
        None => CheckResult::ok("memlock", "locked memory has no limit"),
        Some(limit) if limit >= need => {
            let (need, limit) = (mebibytes(need), limit >> 20);
            CheckResult::ok("memlock", format!("the ports lock {need} of the {limit} MiB allowed"))
        }
        Some(limit) => CheckResult::failure(
            "memlock",
            format!(
                "the ports must lock {} MiB of memory, but the limit is {} KiB",
                mebibytes(need),
                limit >> 10
            ),
            "grant CAP_IPC_LOCK, or raise the limit with `ulimit -l` or systemd's LimitMEMLOCK",
        ),
    }
}

/// For a port whose card is on `node`.
pub fn numa(case: &Checkup, plan: &PortPlan, node: u32) -> Vec<CheckResult> {
    let mut findings = Vec::new();
    let near = numa::cpus(case.root, node);
    let far: Vec<u32> =
        case.cores.workers.iter().copied().filter(|it| !near.contains(it)).collect();
    if !near.is_empty() && !far.is_empty() {
        findings.push(CheckResult::warning(
            "numa",
            format!("the card is on node {node}, but the workers on CPU {} are not", list(&far)),
            format!(
                "choose `cores` among {}; for a pod, set the kubelet's topology policy to \
                 single-numa-node",
                list(&near)
            ),
        ));
    }
    let is_its = |pool: &&PoolPlan| pool.ports.iter().any(|&it| case.plans[it].name == plan.name);
    let need = PoolPlan::all(case.plans).iter().filter(is_its).map(|pool| pool.size.bytes()).sum();
    let free = numa::free_huge_pages(case.root, node);
    let uses_huge_pages = !declines_huge_pages(case.config)
        && huge_pages::shortage(case.root, memory_needed(case.plans)).is_none();
    if uses_huge_pages && free < need {
        findings.push(CheckResult::warning(
            "numa",
            format!(
                "the card's node {node} has {} MiB of huge pages free, and its buffers need {}",
                free >> 20,
                mebibytes(need)
            ),
            format!("reserve more under /sys/devices/system/node/node{node}/hugepages"),
        ));
    }
    if findings.is_empty() {
        findings
            .push(CheckResult::ok("numa", format!("the card and the workers are on node {node}")));
    }
    findings
}

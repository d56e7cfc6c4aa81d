//! Machines that the emulated guest can't be.

use std::fs;

use sidelane_api::config::Port;

use super::*;
use crate::host::fake_machine::{CARD, FakeMachine};

const PAGES: &str = "hugepages/hugepages-2048kB/free_hugepages";

/// Two NUMA nodes, with a card on the second that is ready for DPDK.
fn machine(driver: &str) -> FakeMachine {
    let machine = FakeMachine::with_card(driver);
    machine.in_card("numa_node", "1\n");
    for (file, text) in [
        ("dev/vfio/vfio", ""),
        ("dev/vfio/7", ""),
        ("proc/self/status", "CapEff:\t0000000000004000\n"),
        ("proc/self/limits", "Max locked memory         65536      65536      bytes\n"),
        ("sys/devices/system/node/node1/cpulist", "2-3,6\n"),
        (&format!("sys/devices/system/node/node1/{PAGES}"), "100\n"),
        (&format!("sys/kernel/mm/{PAGES}"), "200\n"),
    ] {
        machine.write(file, text);
    }
    machine
}

/// The findings that are not good.
fn faults(machine: &FakeMachine) -> Vec<CheckResult> {
    let port = Port { name: "a".into(), device: CARD.into(), ..Port::default() };
    let config = Config { ports: vec![port], huge_pages: Some(true), ..Config::default() };
    let case = Checkup {
        root: machine.root(),
        links: KernelLinks::default(),
        config: &config,
        cores: &Cores { workers: vec![3, 6], housekeeping: vec![0] },
        plans: &[PortPlan::new(&config, 0, 2).unwrap()],
        is_starting: false,
    };
    case.findings().into_iter().filter(|finding| finding.level != Level::Ok).collect()
}

#[track_caller]
fn assert_only(machine: &FakeMachine, level: Level, check: &str, words: &str) {
    let faults = faults(machine);
    let [fault] = &faults[..] else { panic!("{faults:#?}") };
    assert_eq!((fault.level, fault.check), (level, check));
    assert!(fault.to_string().contains(words), "{fault}");
}

#[test]
fn each_fault_is_named_alone_with_its_remedy() {
    assert!(faults(&machine("vfio-pci")).is_empty());
    let node = "sys/devices/system/node/node1";
    for (file, text, level, check, words) in [
        ("proc/self/status", "CapEff:\t0\n", Level::Failure, "memlock", "64 KiB; grant CAP_IPC"),
        (&format!("sys/kernel/mm/{PAGES}"), "1", Level::Failure, "hugepages", "nr_hugepages"),
        (&format!("{node}/cpulist"), "2-3", Level::Warning, "numa", "CPU 6 are not; choose"),
        (&format!("{node}/{PAGES}"), "1", Level::Warning, "numa", "node1/hugepages"),
    ] {
        let machine = machine("vfio-pci");
        machine.write(file, text);
        assert_only(&machine, level, check, words);
    }
    assert_only(&machine("iavf"), Level::Failure, "driver", "`sidelane bind 0000:3b:02.1`");
    assert_only(&machine("igb_uio"), Level::Warning, "driver", "uses no IOMMU");
}

#[test]
fn a_group_is_usable_only_without_the_kernels_devices() {
    let machine = machine("vfio-pci");
    machine.add_card("0000:3a:00.0", "pcieport", 7);
    assert!(faults(&machine).is_empty());
    machine.add_card("0000:3b:02.0", "ixgbe", 7);
    assert_only(&machine, Level::Failure, "iommu", "0000:3b:02.0 is bound to ixgbe");
}

#[test]
fn a_container_needs_the_groups_file() {
    let machine = machine("vfio-pci");
    fs::remove_file(machine.root().join("dev/vfio/7")).unwrap();
    assert_only(&machine, Level::Failure, "permissions", "cannot open /dev/vfio/7");
    machine.write("sys/kernel/iommu_groups/7/name", "vfio-noiommu\n");
    machine.write("dev/vfio/noiommu-7", "");
    assert_only(&machine, Level::Warning, "iommu", "without an IOMMU");
}

#[test]
fn mlx5_needs_its_verbs_file_and_no_iommu() {
    let machine = machine("mlx5_core");
    fs::remove_file(machine.card().path("iommu_group")).unwrap();
    machine.in_card("infiniband_verbs/uverbs4/dev", "231:196\n");
    assert_only(&machine, Level::Failure, "permissions", "/dev/infiniband/uverbs4");
    machine.write("dev/infiniband/uverbs4", "");
    assert!(faults(&machine).is_empty());
}

#[test]
fn cpus_that_are_shared_are_warned_of() {
    let level = |wanted: &[u32], quota| {
        let cores = Cores::choose(wanted, &[4, 5], quota, &[]).unwrap();
        resources::cpuset(&cores, &[4, 5], quota).level
    };
    assert_eq!(
        [level(&[], 2), level(&[], 1), level(&[4, 5], 2)],
        [Level::Ok, Level::Warning, Level::Warning]
    );
}

//! Whether DPDK can take a PCI card: its driver, its IOMMU group and its device files.

use std::io::ErrorKind;
use std::path::Path;

use super::{CheckResult, Checkup};
use crate::host::binding::ENABLE_IOMMU;
use crate::host::pci::{self, PciDevice};
use crate::host::sysfs;

pub const LIST_CARDS: &str = "`sidelane doctor` lists the cards";
const UIO_DRIVERS: [&str; 2] = ["igb_uio", "uio_pci_generic"];
/// The kernel lets a group go to a process although devices in it have these.
const HARMLESS_DRIVERS: [&str; 2] = ["pci-stub", "pcieport"];

/// Such as "0000:3b:00.0 (eth2) is bound to ixgbe".
pub fn whereabouts(card: &PciDevice) -> String {
    let names: String = card.interfaces().iter().map(|name| format!(" ({name})")).collect();
    let driver = card.driver().unwrap_or_else(|| "no driver".into());
    format!("{}{names} is bound to {driver}", card.address)
}

pub fn check(case: &Checkup, card: &PciDevice) -> Vec<CheckResult> {
    let (address, bound) = (&card.address, whereabouts(card));
    let bind = format!("run `sidelane bind {address}`");
    if !card.is_network_card() {
        let message = format!("{address} is not a network card");
        vec![CheckResult::failure("driver", message, LIST_CARDS)]
    } else if card.keeps_kernel_driver() {
        let verbs = sysfs::names_in(card.path("infiniband_verbs"));
        let access = match verbs.first() {
            Some(name) => permissions(case, &[&case.root.join("dev/infiniband").join(name)]),
            None => CheckResult::warning(
                "permissions",
                format!("{address} shows no verbs device, through which DPDK would use it"),
                "load the card's RDMA module, as with `modprobe mlx5_ib`",
            ),
        };
        vec![CheckResult::ok("driver", format!("{bound}, which DPDK works through")), access]
    } else if card.driver().is_some_and(|driver| UIO_DRIVERS.contains(&driver.as_str())) {
        let message = format!("{bound}, which needs root and uses no IOMMU");
        vec![CheckResult::warning("driver", message, bind)]
    } else if let Some(group) = card.vfio_file().filter(|_| card.is_on_vfio()) {
        let access = permissions(case, &[&case.root.join("dev/vfio/vfio"), &group]);
        vec![CheckResult::ok("driver", bound), iommu(card), access]
    } else {
        vec![CheckResult::failure("driver", format!("{bound}, not to vfio-pci"), bind), iommu(card)]
    }
}

fn iommu(card: &PciDevice) -> CheckResult {
    let address = &card.address;
    let Some(group) = card.iommu_group() else {
        let message = format!("{address} is behind no IOMMU");
        return CheckResult::failure("iommu", message, ENABLE_IOMMU);
    };
    let is_in_the_way = |mate: &PciDevice| {
        !mate.is_on_vfio() && mate.driver().is_some_and(|it| !HARMLESS_DRIVERS.contains(&&*it))
    };
    if let Some(mate) = card.group_mates().into_iter().find(is_in_the_way) {
        return CheckResult::failure(
            "iommu",
            format!("IOMMU group {group} has another device, and {}", whereabouts(&mate)),
            "bind the whole group to vfio-pci, or use a VF, or a slot with ACS",
        );
    }
    if card.vfio_file().is_some_and(|file| file.to_string_lossy().contains("noiommu-")) {
        let message = "vfio runs without an IOMMU, so the card can write anywhere in memory";
        return CheckResult::warning("iommu", message, ENABLE_IOMMU);
    }
    CheckResult::ok("iommu", format!("group {group} has no device that the kernel uses"))
}

fn permissions(case: &Checkup, files: &[&Path]) -> CheckResult {
    let shown = |file: &Path| Path::new("/").join(file.strip_prefix(case.root).unwrap_or(file));
    for file in files {
        let Err(error) = pci::open_device_file(file) else { continue };
        let file = shown(file).display().to_string();
        let remedy = match error.kind() {
            ErrorKind::ResourceBusy => {
                let level =
                    if case.is_starting { CheckResult::failure } else { CheckResult::warning };
                let message = format!("another process has the card, through {file}");
                return level("permissions", message, "stop it before you start another balancer");
            }
            ErrorKind::NotFound => {
                "have the pod request the card's resource, or make it privileged"
            }
            _ => "run as root or give this user the file; a pod must request the card's resource",
        };
        return CheckResult::failure("permissions", format!("cannot open {file}: {error}"), remedy);
    }
    let names: Vec<_> = files.iter().map(|file| shown(file).display().to_string()).collect();
    CheckResult::ok("permissions", format!("this process may open {}", names.join(" and ")))
}

//! Moves network cards between their kernel drivers and vfio-pci.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::links::KernelLinks;
use super::pci::{PciDevice, VFIO};

pub const ENABLE_IOMMU: &str = "turn on VT-d or AMD-Vi in the firmware and boot with \
    `intel_iommu=on iommu=pt`; give a virtual machine a virtual IOMMU";

/// Refuses a card that vfio-pci can't take, or that DPDK doesn't want there.
pub fn check_fit(root: &Path, device: &PciDevice) -> Result<()> {
    let address = &device.address;
    ensure!(
        !device.keeps_kernel_driver(),
        "DPDK uses {address} through its kernel driver, so it needs no binding; \
         name it as a port's `device` as it is"
    );
    let switch = root.join("sys/module/vfio/parameters/enable_unsafe_noiommu_mode");
    let does_without = fs::read_to_string(switch).is_ok_and(|value| value.starts_with('Y'));
    ensure!(
        device.iommu_group().is_some() || does_without,
        "{address} is behind no IOMMU, so vfio-pci would not take it; {ENABLE_IOMMU}"
    );
    Ok(())
}

/// What the machine would lose with this card's kernel driver.
pub fn dependence(device: &PciDevice, links: &KernelLinks) -> Option<String> {
    let (address, names) = (&device.address, device.interfaces());
    let known: Vec<_> = names.iter().filter_map(|name| links.named(name)).collect();
    if let Some((link, (route, exit))) =
        known.iter().find_map(|link| Some((link, links.route_over(link)?)))
    {
        return Some(format!(
            "{address} is {}, which carries this machine's route `{} dev {}`; move its addresses \
             and routes to another interface",
            link.name, route.to, exit.name
        ));
    }
    if device.has_interface() && (known.is_empty() || known.len() < names.len()) {
        return Some(format!(
            "the interface of {address} is in another network namespace, whose routes can't be \
             seen from here; run this there"
        ));
    }
    let functions = device.virtual_functions();
    (functions > 0).then(|| {
        format!("{address} has {functions} VFs, which need its kernel driver; bind one of them")
    })
}

pub fn bind(root: &Path, device: &PciDevice) -> Result<()> {
    let driver = root.join("sys/bus/pci/drivers").join(VFIO);
    if !driver.exists() {
        let _ = Command::new("modprobe").arg(VFIO).output();
    }
    ensure!(driver.exists(), "the kernel's {VFIO} module is not loaded; run `modprobe {VFIO}`");
    let (had_driver, old_override) = (device.driver().is_some(), device.driver_override());
    hand_over(root, device, Some(VFIO))?;
    if !device.is_on_vfio() {
        set_override(device, old_override.as_deref())?;
        if had_driver {
            probe(root, device)?;
        }
        bail!("{VFIO} did not take {}, so it was put back; `dmesg` says why", device.address);
    }
    Ok(())
}

/// Without `driver`, it goes to whichever the kernel would choose.
pub fn hand_over(root: &Path, device: &PciDevice, driver: Option<&str>) -> Result<()> {
    set_override(device, driver)?;
    if device.driver().is_some() {
        write(&device.path("driver/unbind"), &device.address)?;
    }
    probe(root, device)
}

fn set_override(device: &PciDevice, driver: Option<&str>) -> Result<()> {
    write(&device.path("driver_override"), driver.unwrap_or("\n"))
}

fn probe(root: &Path, device: &PciDevice) -> Result<()> {
    write(&root.join("sys/bus/pci/drivers_probe"), &device.address)
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| {
        format!(
            "cannot write {}; run this as root, on the host or in a privileged pod",
            path.display()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::super::fake_machine::{CARD, FakeMachine};
    use super::super::links::{InterfaceRoute, KernelLink};
    use super::*;

    /// eth0 is in bond0, which has the VLAN bond0.7.
    fn links_with_route_on(link: u32) -> KernelLinks {
        let named =
            |index, name: &str| KernelLink { index, name: name.into(), ..KernelLink::default() };
        let links = vec![
            KernelLink { master: Some(2), ..named(1, "eth0") },
            named(2, "bond0"),
            KernelLink { parent: Some(2), ..named(3, "bond0.7") },
            KernelLink { master: Some(2), ..named(4, "eth1") },
        ];
        KernelLinks { links, routes: vec![InterfaceRoute { to: "default".into(), link }] }
    }

    #[test]
    fn routes_count_on_the_card_and_on_what_is_built_on_it() {
        let machine = FakeMachine::with_card("ixgbe");
        machine.in_card("net/eth0/ifindex", "1");
        for (link, route) in [(1, "dev eth0"), (2, "dev bond0`"), (3, "dev bond0.7")] {
            assert!(
                dependence(&machine.card(), &links_with_route_on(link)).unwrap().contains(route)
            );
        }
        assert_eq!(dependence(&machine.card(), &links_with_route_on(4)), None);
    }

    #[test]
    fn an_interface_out_of_sight_is_taken_to_be_in_use() {
        let machine = FakeMachine::with_card("virtio-pci");
        fs::create_dir_all(machine.card().path("virtio3/net")).unwrap();
        let found = dependence(&machine.card(), &links_with_route_on(4));
        assert!(found.unwrap().contains("another network namespace"));
    }

    #[test]
    fn cards_that_do_not_belong_on_vfio_are_refused() {
        let refusal = |machine: &FakeMachine| {
            check_fit(machine.root(), &machine.card()).err().map(|error| error.to_string())
        };
        assert!(
            refusal(&FakeMachine::with_card("mlx5_core")).unwrap().contains("needs no binding")
        );
        let machine = FakeMachine::with_card("ixgbe");
        assert_eq!(refusal(&machine), None);
        fs::remove_file(machine.card().path("iommu_group")).unwrap();
        assert!(refusal(&machine).unwrap().contains("intel_iommu=on"));
        machine.write("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y\n");
        assert_eq!(refusal(&machine), None);
    }

    #[test]
    fn a_card_that_vfio_does_not_take_is_put_back() {
        let machine = FakeMachine::with_card("ixgbe");
        machine.write("sys/bus/pci/drivers/vfio-pci/bind", "");
        let error = bind(machine.root(), &machine.card()).unwrap_err().to_string();
        assert!(error.contains(&format!("did not take {CARD}")));
        assert_eq!(machine.card().driver_override(), None);
    }
}

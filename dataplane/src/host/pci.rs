//! PCI devices, as sysfs shows them.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::sysfs::names_in;

pub const VFIO: &str = "vfio-pci";
/// DPDK reaches these cards through the kernel's driver, which must stay bound.
const SHARED_DRIVERS: [&str; 3] = ["mlx5_core", "mlx4_core", "mana"];
const NETWORK_CLASS: &str = "0x02";

/// The address in full, as the kernel and DPDK name the device.
pub fn address(text: &str) -> Option<String> {
    let (rest, function) = text.rsplit_once('.')?;
    let fields = rest.split(':').chain([function]).map(|field| u32::from_str_radix(field, 16).ok());
    let (domain, bus, slot, function) = match fields.collect::<Option<Vec<_>>>()?[..] {
        [domain, bus, slot, function] => (domain, bus, slot, function),
        [bus, slot, function] => (0, bus, slot, function),
        _ => return None,
    };
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
}

#[derive(Clone, Debug)]
pub struct PciDevice {
    pub address: String,
    /// Where `sys` and `dev` are.
    root: PathBuf,
}

impl PciDevice {
    pub fn find(root: &Path, address: &str) -> Option<Self> {
        Some(Self { address: address.into(), root: root.into() }).filter(|it| it.path("").exists())
    }

    pub fn network_cards(root: &Path) -> Vec<Self> {
        let all = names_in(root.join("sys/bus/pci/devices"));
        all.iter().filter_map(|name| Self::find(root, name)).filter(Self::is_network_card).collect()
    }

    pub fn behind_interface(root: &Path, name: &str) -> Option<Self> {
        Self::network_cards(root).into_iter().find(|it| it.interfaces().iter().any(|n| n == name))
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.root.join("sys/bus/pci/devices").join(&self.address).join(file)
    }

    fn read(&self, file: &str) -> Option<String> {
        Some(fs::read_to_string(self.path(file)).ok()?.trim().into())
    }

    /// The last part of a symbolic link's target.
    fn target(&self, link: &str) -> Option<String> {
        Some(fs::read_link(self.path(link)).ok()?.file_name()?.to_str()?.into())
    }

    pub fn is_network_card(&self) -> bool {
        self.read("class").is_some_and(|class| class.starts_with(NETWORK_CLASS))
    }

    pub fn driver(&self) -> Option<String> {
        self.target("driver")
    }

    pub fn driver_override(&self) -> Option<String> {
        self.read("driver_override").filter(|name| !matches!(name.as_str(), "" | "(null)"))
    }

    /// Vendors have variants of the driver, such as `mlx5_vfio_pci`.
    pub fn is_on_vfio(&self) -> bool {
        self.driver().is_some_and(|driver| driver.contains("vfio"))
    }

    pub fn keeps_kernel_driver(&self) -> bool {
        self.driver().is_some_and(|driver| SHARED_DRIVERS.contains(&driver.as_str()))
    }

    pub fn numa_node(&self) -> Option<u32> {
        self.read("numa_node")?.parse().ok()
    }

    pub fn iommu_group(&self) -> Option<String> {
        self.target("iommu_group")
    }

    /// The other devices of its IOMMU group.
    pub fn group_mates(&self) -> Vec<Self> {
        let members = names_in(self.path("iommu_group/devices"));
        let others = members.iter().filter(|member| **member != self.address);
        others.filter_map(|member| Self::find(&self.root, member)).collect()
    }

    /// The file through which a process takes the device's group.
    pub fn vfio_file(&self) -> Option<PathBuf> {
        let is_real = self.read("iommu_group/name").is_none_or(|name| name != "vfio-noiommu");
        let prefix = if is_real { "" } else { "noiommu-" };
        Some(self.root.join(format!("dev/vfio/{prefix}{}", self.iommu_group()?)))
    }

    /// The kernel lets only one process at a time open a group.
    pub fn is_in_use(&self) -> bool {
        let opened = self.vfio_file().map(|path| open_device_file(&path));
        opened.is_some_and(|it| it.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy))
    }

    /// For a VF, its PF and its number there.
    pub fn physical_function(&self) -> Option<(Self, u32)> {
        let parent = Self::find(&self.root, &self.target("physfn")?)?;
        let is_this =
            |n: &u32| parent.target(&format!("virtfn{n}")).as_ref() == Some(&self.address);
        let number = (0..parent.virtual_functions()).find(is_this)?;
        Some((parent, number))
    }

    pub fn virtual_functions(&self) -> u32 {
        self.read("sriov_numvfs").and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    /// Exists while the device has a kernel interface, but lists only this network namespace's.
    fn net_directory(&self) -> Option<PathBuf> {
        let children = names_in(self.path("")).into_iter().filter(|it| it.starts_with("virtio"));
        let places = children.map(|child| format!("{child}/net")).chain(["net".into()]);
        places.map(|place| self.path(&place)).find(|path| path.exists())
    }

    pub fn has_interface(&self) -> bool {
        self.net_directory().is_some()
    }

    pub fn interfaces(&self) -> Vec<String> {
        self.net_directory().map(names_in).unwrap_or_default()
    }
}

/// Finds out whether this process may use it.
pub fn open_device_file(path: &Path) -> io::Result<()> {
    File::options().read(true).write(true).open(path).map(drop)
}

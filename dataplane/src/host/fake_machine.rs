//! The `sys`, `proc` and `dev` of a machine that doesn't exist, for tests.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::pci::PciDevice;

pub const CARD: &str = "0000:3b:02.1";

pub struct FakeMachine(tempfile::TempDir);

impl FakeMachine {
    /// With one network card, alone in IOMMU group 7.
    pub fn with_card(driver: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.add_card(CARD, driver, 7);
        machine
    }

    pub fn add_card(&self, address: &str, driver: &str, group: u32) {
        let card = format!("sys/bus/pci/devices/{address}");
        let (driver, group) =
            (format!("sys/bus/pci/drivers/{driver}"), format!("sys/kernel/iommu_groups/{group}"));
        self.write(&format!("{card}/class"), "0x020000\n");
        self.write(&format!("{driver}/unbind"), "");
        self.link(&format!("{card}/driver"), &driver);
        self.link(&format!("{group}/devices/{address}"), &card);
        self.link(&format!("{card}/iommu_group"), &group);
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn card(&self) -> PciDevice {
        PciDevice::find(self.root(), CARD).unwrap()
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.place(file), text).unwrap();
    }

    pub fn in_card(&self, file: &str, text: &str) {
        self.write(&format!("sys/bus/pci/devices/{CARD}/{file}"), text);
    }

    pub fn link(&self, file: &str, target: &str) {
        symlink(self.root().join(target), self.place(file)).unwrap();
    }

    fn place(&self, file: &str) -> PathBuf {
        let path = self.root().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }
}

//! Reads a port's `device`: a PCI address, a kernel interface or a vdev string.

use std::fmt::{self, Display};
use std::path::Path;

use crate::dpdk::MemifRole;
use crate::host::pci::{self, PciDevice};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceKind {
    Pci,
    AfPacket,
    AfXdp,
    Memif(MemifRole),
    Vhost,
    VirtioUser,
    OtherVirtual,
}

/// A device as DPDK names it.
#[derive(Clone, Debug)]
pub struct Device {
    pub kind: DeviceKind,
    name: String,
    arguments: Vec<String>,
}

impl Device {
    /// `index` makes the name of a device that the user didn't name unique.
    pub fn parse(text: &str, index: usize) -> Self {
        let mut parts = text.split(',').map(str::trim).filter(|part| !part.is_empty());
        let name = parts.next().unwrap_or_default().to_owned();
        let arguments = parts.map(String::from).collect();
        let mut device = Self { kind: DeviceKind::OtherVirtual, name, arguments };
        let is = |driver: &str| device.name.starts_with(driver);
        if let Some(address) = pci::address(&device.name) {
            (device.kind, device.name) = (DeviceKind::Pci, address);
        } else if is("net_memif") {
            device.kind = DeviceKind::Memif(device.memif_role());
        } else if is("net_af_packet") || is("eth_af_packet") {
            device.kind = DeviceKind::AfPacket;
        } else if is("net_af_xdp") {
            device.kind = DeviceKind::AfXdp;
        } else if is("net_vhost") || is("eth_vhost") {
            device.kind = DeviceKind::Vhost;
        } else if is("net_virtio_user") || is("virtio_user") {
            device.kind = DeviceKind::VirtioUser;
        } else if !is("net_") && device.arguments.is_empty() {
            device.arguments.push(format!("iface={}", device.name));
            (device.kind, device.name) =
                (DeviceKind::AfPacket, format!("net_af_packet_port{index}"));
        }
        device
    }

    fn memif_role(&self) -> MemifRole {
        match (self.get("role"), self.get("zero-copy")) {
            (Some("server" | "master"), _) => MemifRole::Server,
            (_, Some("yes")) => MemifRole::ZeroCopyClient,
            _ => MemifRole::Client,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The PCI card that it is, or whose kernel interface it attaches to.
    pub fn card(&self, root: &Path) -> Option<PciDevice> {
        match self.interface() {
            Some(name) => PciDevice::behind_interface(root, name),
            None => PciDevice::find(root, &self.name).filter(|_| self.kind == DeviceKind::Pci),
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.arguments.iter().find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn number(&self, key: &str) -> Option<u16> {
        self.get(key)?.parse().ok()
    }

    /// Sets an argument that the user left out.
    pub fn default_to(&mut self, key: &str, value: impl Display) {
        if self.get(key).is_none() {
            self.arguments.push(format!("{key}={value}"));
        }
    }

    /// The kernel interface that it attaches to.
    pub fn interface(&self) -> Option<&str> {
        self.get("iface").filter(|_| matches!(self.kind, DeviceKind::AfPacket | DeviceKind::AfXdp))
    }

    /// The socket file that the driver creates.
    pub fn listens_on(&self) -> Option<&Path> {
        let path = match self.kind {
            DeviceKind::Memif(MemifRole::Server) if self.get("socket-abstract") == Some("no") => {
                self.get("socket").or(Some("/run/memif.sock"))
            }
            DeviceKind::Vhost if self.number("client").unwrap_or(0) == 0 => self.get("iface"),
            DeviceKind::VirtioUser if self.number("server").unwrap_or(0) != 0 => self.get("path"),
            _ => None,
        };
        path.map(Path::new)
    }

    /// The arguments that memif would answer by ignoring all of them.
    pub fn unknown_memif_argument(&self) -> Option<&str> {
        let known = |key: &str| MEMIF_ARGUMENTS.contains(&key);
        let mut arguments = self.arguments.iter().map(String::as_str);
        let unknown =
            arguments.find(|pair| !pair.split_once('=').is_some_and(|(key, _)| known(key)));
        unknown.filter(|_| matches!(self.kind, DeviceKind::Memif(_)))
    }
}

pub const MEMIF_ARGUMENTS: [&str; 9] =
    ["id", "role", "bsize", "rsize", "socket", "socket-abstract", "mac", "zero-copy", "secret"];

/// DPDK's device arguments.
impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.arguments.iter().try_for_each(|argument| write!(f, ",{argument}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_finds_its_driver() {
        let zero_copy = "net_memif0,zero-copy=yes";
        for (text, kind, devargs) in [
            ("3B:02.1", DeviceKind::Pci, "0000:3b:02.1"),
            ("0000:3b:02.1, rxq_cqe_comp_en=0", DeviceKind::Pci, "0000:3b:02.1,rxq_cqe_comp_en=0"),
            ("net1", DeviceKind::AfPacket, "net_af_packet_port2,iface=net1"),
            ("eth0.100", DeviceKind::AfPacket, "net_af_packet_port2,iface=eth0.100"),
            ("net_af_xdp0,iface=eth0", DeviceKind::AfXdp, "net_af_xdp0,iface=eth0"),
            ("net_memif0", DeviceKind::Memif(MemifRole::Client), "net_memif0"),
            (zero_copy, DeviceKind::Memif(MemifRole::ZeroCopyClient), zero_copy),
            ("net_null0", DeviceKind::OtherVirtual, "net_null0"),
        ] {
            let device = Device::parse(text, 2);
            assert_eq!((device.kind, device.to_string().as_str()), (kind, devargs));
        }
    }

    #[test]
    fn only_listeners_own_their_socket_file() {
        for (text, listens) in [
            ("net_memif0,role=server,socket=/s,socket-abstract=no", true),
            ("net_memif0,role=server,socket=/s", false),
            ("net_memif0,socket=/s,socket-abstract=no", false),
            ("net_vhost0,iface=/s", true),
            ("net_vhost0,iface=/s,client=1", false),
            ("net_virtio_user0,path=/s,server=1", true),
            ("net_virtio_user0,path=/s", false),
        ] {
            assert_eq!(Device::parse(text, 0).listens_on().is_some(), listens, "{text}");
        }
    }
}

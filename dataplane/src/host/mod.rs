//! What the machine, and the container around this process, allow.

pub mod binding;
pub mod cores;
#[cfg(test)]
pub mod fake_machine;
pub mod huge_pages;
pub mod links;
pub mod memory;
pub mod numa;
pub mod offloads;
pub mod packet_socket;
pub mod pci;
pub mod privileges;
pub mod random;
pub mod signals;
pub mod socket_file;
pub mod sys;
pub mod sysfs;
pub mod terminal;

//! Finds the kernel's offloads that a port on a kernel interface can't take.

use std::path::Path;

use super::sys::KernelInterface;

/// Drivers whose frames may come straight from a socket on this machine.
const SOFTWARE_LINKS: [&str; 5] = ["veth", "macvlan", "ipvlan", "bridge", "netkit"];
/// The first Linux that tells a packet socket the size of a large UDP segment's datagrams.
const DESCRIBES_UDP_SEGMENTS: [u32; 2] = [6, 2];

/// The interface's driver, if its frames may come straight from a socket on this machine.
pub fn software_link(interface: &KernelInterface) -> Option<&'static str> {
    let driver = interface.driver()?;
    SOFTWARE_LINKS.into_iter().find(|link| *link == driver)
}

/// Whether the kernel withholds what is sent with `UDP_SEGMENT`. `root` is where `proc` is.
pub fn withholds_udp_segments(root: &Path) -> bool {
    let release = std::fs::read_to_string(root.join("proc/sys/kernel/osrelease"));
    release.is_ok_and(|release| {
        let numbers = release.split(|letter: char| !letter.is_ascii_digit());
        numbers.map_while(|number| number.parse::<u32>().ok()).lt(DESCRIBES_UDP_SEGMENTS)
    })
}

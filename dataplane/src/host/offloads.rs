//! Finds the kernel's offloads that would silently break traffic through a kernel interface.
//!
//! DPDK's drivers pass a frame on without the kernel's notes about it. One whose checksum was left
//! to the device then has a bad checksum, and one that was merged or never split is too long.

#![allow(unsafe_code)]

use std::ffi::CStr;

use sidelane_api::validate::Problem;

use super::sys::Interface;

const GET_DRIVER: u32 = 0x03;
const GET_GRO: u32 = 0x2b;
/// The size of `struct ethtool_drvinfo`, the larger of the two answers.
const ANSWER: usize = 196;
/// Drivers whose frames may come straight from a socket on this machine.
const SOFTWARE_LINKS: [&str; 5] = ["veth", "macvlan", "ipvlan", "bridge", "netkit"];

/// What to warn of, each with its remedy.
pub fn hazards(name: &str, interface: &Interface) -> Vec<Problem> {
    let driver = ask(interface, GET_DRIVER);
    let driver = driver.as_ref().and_then(|it| CStr::from_bytes_until_nul(&it[4..]).ok());
    let driver = driver.and_then(|it| it.to_str().ok()).unwrap_or_default();
    let mut hazards = Vec::new();
    // The senders are in other namespaces, so their settings can't be read from here.
    if SOFTWARE_LINKS.contains(&driver) {
        hazards.push(Problem::new(
            "",
            format!(
                "{name} is a {driver}, so TCP, UDP and SCTP from this machine time out unless the \
                 sender finishes its own checksums"
            ),
            "run `ethtool -K IFACE tx off` on each client and backend",
        ));
    }
    // A macvlan or ipvlan has the flag, but only its parent merges frames.
    let merges = !driver.ends_with("vlan") && !matches!(driver, "bridge" | "tun");
    if merges && ask(interface, GET_GRO).is_some_and(|answer| answer[4..8] != [0; 4]) {
        hazards.push(Problem::new(
            "",
            format!("{name} merges TCP segments into frames too long to forward"),
            format!("run `ethtool -K {name} gro off lro off`"),
        ));
    }
    hazards
}

fn ask(interface: &Interface, command: u32) -> Option<[u8; ANSWER]> {
    let mut answer = [0; ANSWER];
    answer[..4].copy_from_slice(&command.to_ne_bytes());
    // SAFETY: the answer to either command fits.
    unsafe { interface.ethtool(&mut answer) }.ok().map(|()| answer)
}

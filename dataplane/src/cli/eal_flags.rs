//! The flags of `run` that testpmd and every other DPDK program have. They override the file.

use std::collections::BTreeSet;

use sidelane_api::config::{Config, Port};
use sidelane_api::validate;

use super::Failure;
use crate::host::{cores, sys};

/// As many as an affinity mask holds.
const CORES: u32 = 1024;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "DPDK's flags")]
pub struct EalFlags {
    /// The cores to use, as in 0-3,8. The first does the housekeeping and the others forward
    #[arg(short = 'l', value_name = "LIST", value_parser = core_list)]
    cores: Option<BTreeSet<u32>>,
    /// The cores of -l as a hexadecimal mask
    #[arg(short = 'c', value_name = "MASK", value_parser = core_mask, conflicts_with = "cores")]
    mask: Option<BTreeSet<u32>>,
    /// A PCI device for the next port
    #[arg(short = 'a', long, value_name = "PCI")]
    allow: Vec<String>,
    /// A virtual device for the next port, after those of -a
    #[arg(long, value_name = "DEVICE")]
    vdev: Vec<String>,
    /// Keeps packet buffers on ordinary pages
    #[arg(long)]
    no_huge: bool,
    /// The number of memory channels
    #[arg(short = 'n', value_name = "CHANNELS")]
    channels: Option<u8>,
    /// Megabytes for DPDK to take at once
    #[arg(short = 'm', value_name = "MB")]
    memory: Option<u32>,
    /// Megabytes to take on each NUMA node, as in 1024,0
    #[arg(long, value_name = "MB,...")]
    socket_mem: Option<String>,
    /// How devices address memory: pa or va
    #[arg(long, value_name = "MODE")]
    iova_mode: Option<String>,
    // Scripts for testpmd have these, and sidelane always acts as they ask.
    #[arg(long, hide = true)]
    no_pci: bool,
    #[arg(long, hide = true)]
    in_memory: bool,
    #[arg(long, hide = true)]
    single_file_segments: bool,
    #[arg(long, hide = true)]
    file_prefix: Option<String>,
}

fn core_list(text: &str) -> Result<BTreeSet<u32>, &'static str> {
    let range = |part| cores::range(part).filter(|range| !range.is_empty() && *range.end() < CORES);
    let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
    Ok(ranges.ok_or("write cores like 0-3,8")?.into_iter().flatten().collect())
}

fn core_mask(text: &str) -> Result<BTreeSet<u32>, &'static str> {
    let mask = u128::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16)
        .ok()
        .filter(|&it| it != 0);
    let mask = mask.ok_or("write a mask like 0xf, or use -l")?;
    Ok((0..u128::BITS).filter(|core| mask >> core & 1 != 0).collect())
}

impl EalFlags {
    fn cores(&self) -> Option<Vec<u32>> {
        self.cores.as_ref().or(self.mask.as_ref()).map(|cores| cores.iter().copied().collect())
    }

    /// Confines the process to the cores, which leaves the first to the threads that don't forward.
    pub fn pin(&self) -> Result<(), Failure> {
        let (Some(wanted), allowed) = (self.cores(), sys::allowed_cpus()?) else { return Ok(()) };
        if let Some(core) = wanted.iter().find(|core| !allowed.contains(core)) {
            let allowed = cores::list(&allowed);
            let message = format!("this process may not use core {core}; choose among {allowed}");
            return Err(Failure::Invalid(message));
        }
        Ok(sys::pin(&wanted)?)
    }

    /// The devices take the places of the file's ports' in order, and further ones get new ports.
    pub fn amend(&self, mut config: Config) -> Result<Config, Vec<validate::Problem>> {
        if let Some(cores) = self.cores() {
            config.cores = cores[usize::from(cores.len() > 1)..].into();
        }
        for (index, device) in self.allow.iter().chain(&self.vdev).enumerate() {
            if index == config.ports.len() {
                config.ports.push(Port { name: format!("port{index}"), ..Port::default() });
            }
            config.ports[index].device.clone_from(device);
        }
        if self.no_huge {
            config.huge_pages = Some(false);
        }
        let passed_on = [
            self.channels.map(|channels| format!("-n{channels}")),
            self.memory.map(|megabytes| format!("-m{megabytes}")),
            self.socket_mem.as_ref().map(|megabytes| format!("--socket-mem={megabytes}")),
            self.iova_mode.as_ref().map(|mode| format!("--iova-mode={mode}")),
        ];
        config.eal.extend(passed_on.into_iter().flatten());
        let has_ports = !self.allow.is_empty() || !self.vdev.is_empty();
        let problems = if has_ports { validate::config(&config) } else { Vec::new() };
        if problems.is_empty() { Ok(config) } else { Err(problems) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_masks_are_read_as_dpdk_reads_them() {
        assert_eq!(core_list("8,0-2,1"), Ok([0, 1, 2, 8].into()));
        assert_eq!(core_mask("0X107"), core_list("0-2,8"));
        assert!(["", "3-1", "1-", "0-4000000000", "a"].iter().all(|it| core_list(it).is_err()));
    }
}

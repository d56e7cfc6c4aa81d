//! Chooses DPDK's memory and writes its command line.

use std::path::Path;

use anyhow::{Result, bail};
use sidelane_api::config::Config;

use super::{DeviceKind, PoolPlan, PortPlan};
use crate::host::cores::{self, Cores};
use crate::host::huge_pages;

/// For DPDK's own structures and the devices' rings.
const OVERHEAD: u64 = 24 << 20;

pub struct EalOptions {
    pub huge_pages: bool,
    pub arguments: Vec<String>,
}

impl EalOptions {
    pub fn choose(config: &Config, cores: &Cores, plans: &[PortPlan]) -> Result<Self> {
        let need = memory_needed(plans);
        let huge_pages = use_huge_pages(config, need)?;
        let pci: Vec<_> = plans.iter().filter(|plan| plan.device.kind == DeviceKind::Pci).collect();

        // Workers are threads of our own, so EAL has only its main lcore, on housekeeping's CPUs.
        let mut line = format!("--lcores=0@({})", cores::list(&cores.housekeeping));
        // One file a memory region is what memif and virtio-user can hand to their peers.
        line += " --single-file-segments --no-telemetry --file-prefix=sidelane";
        if huge_pages {
            line += " --in-memory";
        } else {
            line += &format!(" --no-huge --no-shconf -m {}", need.div_ceil(2 << 20) * 2);
        }
        if pci.is_empty() && !config.eal.iter().any(|word| allows_a_device(word)) {
            line += " --no-pci --iova-mode=va";
        }
        let mut arguments: Vec<String> = line.split(' ').map(String::from).collect();
        arguments.extend(pci.iter().map(|plan| format!("--allow={}", plan.device)));
        arguments.extend(config.eal.iter().cloned());
        Ok(Self { huge_pages, arguments })
    }
}

pub fn memory_needed(plans: &[PortPlan]) -> u64 {
    OVERHEAD + PoolPlan::all(plans).iter().map(|pool| pool.size.bytes()).sum::<u64>()
}

pub fn declines_huge_pages(config: &Config) -> bool {
    config.huge_pages == Some(false) || config.eal.iter().any(|word| word == "--no-huge")
}

fn allows_a_device(word: &str) -> bool {
    word.starts_with("-a") || word.starts_with("--allow")
}

fn use_huge_pages(config: &Config, need: u64) -> Result<bool> {
    if declines_huge_pages(config) {
        return Ok(false);
    }
    let Some(shortage) = huge_pages::shortage(Path::new("/"), need) else { return Ok(true) };
    if config.huge_pages == Some(true) {
        bail!("{shortage}, or set `huge_pages: false`");
    }
    tracing::warn!("running without huge pages, which is slower: {shortage}");
    Ok(false)
}

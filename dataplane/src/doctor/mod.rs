//! Checks the machine against what a configuration needs, for `sidelane doctor` and before a start.

mod arms;
mod card;
mod resources;
#[cfg(test)]
mod tests;
mod virtual_function;

use std::fmt::{self, Display};
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use sidelane_api::config::Config;
use sidelane_api::validate::Problem;

use crate::host::binding::ENABLE_IOMMU;
use crate::host::cores::{self, Cores};
use crate::host::links::KernelLinks;
use crate::host::pci::PciDevice;
use crate::host::sys::KernelInterface;
use crate::host::{offloads, privileges, sysfs};
use crate::ports::{self, DeviceKind, PortPlan, is_on};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// The balancer starts, but is slower, or some traffic won't pass.
    Warning,
    /// Only for what is certain, since it stops a start.
    Failure,
}

#[derive(Clone, Debug, Serialize)]
pub struct CheckResult {
    pub level: Level,
    pub check: &'static str,
    pub port: Option<String>,
    pub message: String,
    pub remedy: Option<String>,
}

impl CheckResult {
    fn ok(check: &'static str, message: impl Display) -> Self {
        Self { level: Level::Ok, check, port: None, message: message.to_string(), remedy: None }
    }

    fn warning(check: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Warning, remedy: Some(remedy.to_string()), ..Self::ok(check, message) }
    }

    fn failure(check: &'static str, message: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Failure, ..Self::warning(check, message, remedy) }
    }

    fn of_problem(check: &'static str, Problem { cause, remedy, .. }: Problem) -> Self {
        Self::failure(check, cause, remedy)
    }

    fn on(self, port: &str) -> Self {
        Self { port: Some(port.into()), ..self }
    }
}

impl Display for CheckResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.iter().try_for_each(|port| write!(f, "port `{port}`: "))?;
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

/// What is examined, and for what.
struct Checkup<'a> {
    /// Where `sys`, `proc` and `dev` are.
    root: &'a Path,
    links: KernelLinks,
    config: &'a Config,
    cores: &'a Cores,
    plans: &'a [PortPlan],
    /// Whoever has a card open is then not the balancer in question.
    is_starting: bool,
}

impl<'a> Checkup<'a> {
    fn here(
        config: &'a Config,
        cores: &'a Cores,
        plans: &'a [PortPlan],
        is_starting: bool,
    ) -> Self {
        let has_card = plans.iter().any(|plan| plan.device.kind == DeviceKind::Pci);
        let links = has_card.then(KernelLinks::read).and_then(Result::ok).unwrap_or_default();
        Self { root: Path::new("/"), links, config, cores, plans, is_starting }
    }

    fn findings(&self) -> Vec<CheckResult> {
        let mut findings = vec![resources::huge_pages(self), resources::locked_memory(self)];
        for plan in self.plans {
            findings.extend(self.port(plan).into_iter().map(|finding| finding.on(&plan.name)));
        }
        findings.extend(arms::check(self.config, self.plans));
        findings
    }

    fn offloads(&self, plan: &PortPlan, name: &str, interface: &KernelInterface) -> CheckResult {
        // A relay has the kernel finish every frame, and so has a veth with an XDP program.
        let driver = offloads::software_link(interface).filter(|_| plan.relayed_from.is_none());
        match (plan.device.kind, driver) {
            (DeviceKind::AfXdp, Some(driver)) if driver != "veth" => CheckResult::warning(
                "offloads",
                format!("{name} is a {driver}, where AF_XDP loses this machine's large segments"),
                format!("write `device: {name}` for AF_PACKET"),
            ),
            (DeviceKind::AfPacket, Some(_)) if offloads::withholds_udp_segments(self.root) => {
                CheckResult::warning(
                    "offloads",
                    format!(
                        "this kernel drops UDP that programs on this machine send to {name} in \
                         batches (UDP_SEGMENT), as some QUIC stacks do"
                    ),
                    "use Linux 6.2 or later, if they do",
                )
            }
            _ => CheckResult::ok("offloads", format!("{name} works with any offloads")),
        }
    }

    fn port(&self, plan: &PortPlan) -> Vec<CheckResult> {
        let mut findings = Vec::new();
        let card = plan.device.card(self.root);
        if let Some((name, interface)) = plan.device.interface().zip(plan.interface.as_ref()) {
            findings.push(self.offloads(plan, name, interface));
            if !privileges::may_configure_interfaces(self.root) {
                let message = format!("DPDK must set the flags of {name}, and may not");
                findings.push(CheckResult::failure("permissions", message, "grant CAP_NET_ADMIN"));
            }
        } else if let Some(card) = &card {
            let networks: Vec<_> =
                self.config.networks.iter().filter(|it| is_on(it, &plan.name)).collect();
            findings.extend(card::check(self, card));
            findings.extend(virtual_function::check(card, &self.links, &networks));
        } else if plan.device.kind == DeviceKind::Pci {
            let message =
                format!("there is no PCI device {} to be bound to vfio-pci", plan.device.name());
            findings.push(CheckResult::failure("driver", message, card::LIST_CARDS));
        }
        let node = card.and_then(|card| card.numa_node());
        findings.extend(node.into_iter().flat_map(|node| resources::numa(self, plan, node)));
        findings
    }
}

/// Every check, for a balancer that would start here with `config`.
pub fn examine(config: &Config) -> Result<Vec<CheckResult>> {
    let (allowed, quota) = cores::granted().context("cannot read the CPU affinity")?;
    let choose = |wanted| Cores::choose(wanted, &allowed, quota, &ports::near_cpus(config));
    let (cores, mut findings) = match choose(&config.cores) {
        Ok(cores) => {
            let finding = resources::cpuset(&cores, &allowed, quota);
            (cores, vec![finding])
        }
        Err(problem) => {
            let cores = choose(&[]).expect("the default is among the allowed CPUs");
            (cores, vec![CheckResult::of_problem("cpuset", problem)])
        }
    };
    let (mut plans, mut unplanned) = (Vec::new(), Vec::new());
    for (index, port) in config.ports.iter().enumerate() {
        match PortPlan::new(config, index, cores.workers.len() as u16) {
            Ok(plan) => plans.push(plan),
            Err(problem) => {
                unplanned.push(CheckResult::of_problem("device", problem).on(&port.name))
            }
        }
    }
    findings.extend(Checkup::here(config, &cores, &plans, false).findings());
    Ok([findings, unplanned].concat())
}

/// Logs the ports' warnings, and fails with the faults that DPDK would trip over and not explain.
pub fn before_start(config: &Config, cores: &Cores, plans: &[PortPlan]) -> Result<()> {
    let mut faults = Vec::new();
    for finding in Checkup::here(config, cores, plans, true).findings() {
        match finding.level {
            Level::Failure => faults.push(finding.to_string()),
            Level::Warning if finding.port.is_some() => tracing::warn!("{finding}"),
            _ => {}
        }
    }
    match &faults[..] {
        [] => Ok(()),
        [only] => bail!("{only}"),
        _ => bail!("this machine is not ready:\n  {}", faults.join("\n  ")),
    }
}

/// The addresses of the cards that are ready for DPDK, and a finding for each of the others.
pub fn survey() -> (Vec<String>, Vec<CheckResult>) {
    let root = Path::new("/");
    let (ready, others): (Vec<_>, Vec<_>) = PciDevice::network_cards(root)
        .into_iter()
        .partition(|card| card.is_on_vfio() || card.keeps_kernel_driver());
    let mut findings = vec![match sysfs::names_in("/sys/class/iommu").len() {
        0 => CheckResult::warning("iommu", "there is none, and vfio-pci needs one", ENABLE_IOMMU),
        _ => CheckResult::ok("iommu", "the machine has one"),
    }];
    findings.extend(others.iter().map(|it| CheckResult::ok("driver", card::whereabouts(it))));
    (ready.into_iter().map(|card| card.address).collect(), findings)
}

//! `sidelane bind` and `unbind`: move network cards to vfio-pci and back.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, anyhow};
use serde::Serialize;

use super::Failure;
use super::output::{OutputFormat, Printable};
use crate::host::binding;
use crate::host::links::KernelLinks;
use crate::host::pci::{self, PciDevice};

#[derive(clap::Args)]
pub struct BindArgs {
    /// A PCI address, or the name of the card's kernel interface
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<String>,
    /// Take a card even though this machine seems to depend on it
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(clap::Args)]
pub struct UnbindArgs {
    /// A PCI address
    #[arg(value_name = "DEVICE", required = true)]
    devices: Vec<String>,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Serialize)]
struct Move {
    device: String,
    from: Option<String>,
    to: Option<String>,
}

pub fn bind(BindArgs { devices, force, format }: BindArgs) -> Result<(), Failure> {
    let root = Path::new("/");
    let devices = find(root, &devices)?;
    let links =
        KernelLinks::read().and_then(KernelLinks::with_routes).context("cannot read the routes")?;
    for device in devices.iter().filter(|device| !device.is_on_vfio()) {
        binding::check_fit(root, device)?;
        if let Some(loss) = binding::dependence(device, &links).filter(|_| !force) {
            return Err(anyhow!("{loss}, or give --force").into());
        }
    }
    move_each(&devices, format, |it| if it.is_on_vfio() { Ok(()) } else { binding::bind(root, it) })
}

pub fn unbind(UnbindArgs { devices, format }: UnbindArgs) -> Result<(), Failure> {
    let root = Path::new("/");
    let devices = find(root, &devices)?;
    // The kernel would make this command wait, beyond the reach of signals, until it is let go.
    if let Some(busy) = devices.iter().find(|device| device.is_on_vfio() && device.is_in_use()) {
        return Err(anyhow!("a process is using {}; stop it first", busy.address).into());
    }
    move_each(&devices, format, |device| {
        let is_with_kernel = device.driver().is_some() && !device.is_on_vfio();
        if is_with_kernel { Ok(()) } else { binding::hand_over(root, device, None) }
    })
}

fn find(root: &Path, names: &[String]) -> Result<Vec<PciDevice>, Failure> {
    let find = |name: &String| {
        let device = match pci::address(name) {
            Some(address) => PciDevice::find(root, &address).filter(PciDevice::is_network_card),
            None => PciDevice::behind_interface(root, name),
        };
        device.ok_or_else(|| {
            Failure::invalid(format!(
                "`{name}` is not a PCI network card of this machine; `sidelane doctor` lists them"
            ))
        })
    };
    names.iter().map(find).collect()
}

/// Stops at the first failure, and prints what was done before it.
fn move_each(
    devices: &[PciDevice],
    format: OutputFormat,
    step: impl Fn(&PciDevice) -> anyhow::Result<()>,
) -> Result<(), Failure> {
    let mut moves = Vec::new();
    let outcome = devices.iter().try_for_each(|device| {
        let from = device.driver();
        step(device)?;
        moves.push(Move { device: device.address.clone(), from, to: device.driver() });
        anyhow::Ok(())
    });
    format.print(&moves)?;
    Ok(outcome?)
}

impl Printable for Vec<Move> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        self.iter().try_for_each(|Move { device, from, to }| match (from, to) {
            (_, None) => writeln!(out, "{device} has no driver; load its module to use it"),
            (Some(from), Some(to)) if from == to => writeln!(out, "{device} is already on {to}"),
            (Some(from), Some(to)) => writeln!(out, "{device} moved from {from} to {to}"),
            (None, Some(to)) => writeln!(out, "{device} is now on {to}"),
        })
    }
}

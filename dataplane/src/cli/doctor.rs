//! `sidelane doctor`: checks that this machine, or this container, can run the balancer.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::anyhow;
use sidelane_api::config::{Config, Port};

use super::Failure;
use super::input::read_config;
use super::output::{Columns, OutputFormat, Printable, count};
use crate::doctor::{self, CheckResult, Level};

#[derive(clap::Args)]
pub struct Args {
    /// Check for these, written as a port's `device` [default: the cards that are ready for DPDK]
    #[arg(value_name = "DEVICE", conflicts_with = "config")]
    devices: Vec<String>,
    /// Check for this configuration's ports, cores and networks
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn main(Args { devices, config, format }: Args) -> Result<(), Failure> {
    let findings = match config {
        Some(path) => doctor::examine(&read_config(&path)?)?,
        None if devices.is_empty() => {
            let (ready, others) = doctor::survey();
            [doctor::examine(&with_ports(ready))?, others].concat()
        }
        None => doctor::examine(&with_ports(devices))?,
    };
    let failures = findings.iter().filter(|finding| finding.level == Level::Failure).count();
    format.print(&findings)?;
    if failures > 0 {
        Err(anyhow!("{} would keep the balancer from starting", count(failures, "fault")))?;
    }
    Ok(())
}

fn with_ports(devices: Vec<String>) -> Config {
    let port = |device: String| Port { name: device.clone(), device, ..Port::default() };
    Config { ports: devices.into_iter().map(port).collect(), ..Config::default() }
}

impl Printable for Vec<CheckResult> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut rows = Vec::new();
        for CheckResult { level, check, port, message, remedy } in self {
            let level = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Failure => "FAILURE",
            };
            let port = port.clone().unwrap_or_default();
            rows.push(vec![level.into(), check.to_string(), port, message.clone()]);
            let indented = |remedy| vec![String::new(), String::new(), String::new(), remedy];
            rows.extend(remedy.iter().map(|remedy| indented(format!("remedy: {remedy}"))));
        }
        Columns::default().write(&rows, out)
    }
}

//! `sidelane check`: validates a configuration.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;
use sidelane_api::config::{Config, Service};
use sidelane_api::load::Located;

use super::Failure;
use super::input::read_source;
use super::output::{OutputFormat, Printable, count};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, or - for standard input
    #[arg(required_unless_present = "config")]
    file: Option<PathBuf>,
    /// Another way to give FILE
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    config: Option<PathBuf>,
    /// Print the configuration as it was understood, as JSON
    #[arg(long, conflicts_with = "json")]
    print: bool,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Serialize)]
struct CheckReport<'a> {
    file: &'a str,
    valid: bool,
    problems: &'a [Located],
    #[serde(flatten)]
    contents: Option<ConfigCounts>,
}

#[derive(Serialize)]
struct ConfigCounts {
    networks: usize,
    services: usize,
    backends: usize,
    /// For each of `SETTINGS` that any service has, how many do.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    services_with: BTreeMap<&'static str, usize>,
}

type IsSet = fn(&Service) -> bool;

/// Those that decide what may pass, which a reader wants to see confirmed.
const SETTINGS: [(&str, IsSet); 5] = [
    ("allow", |service| service.allow.is_some()),
    ("backend_network", |service| service.backend_network.is_some()),
    ("egress", |service| service.egress.is_some()),
    ("limits", |service| service.limits.is_some()),
    ("quota", |service| service.quota.is_some()),
];

impl Printable for CheckReport<'_> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        // Problems go to standard error.
        let Some(ConfigCounts { networks, services, backends, ref services_with }) = self.contents
        else {
            return Ok(());
        };
        let counts = [(networks, "network"), (services, "service"), (backends, "backend")];
        let counts = counts.map(|(number, noun)| count(number, noun));
        writeln!(out, "{} is valid: {}", self.file, counts.join(", "))?;
        services_with.iter().try_for_each(|(setting, &services)| {
            writeln!(out, "  {} with `{setting}`", count(services, "service"))
        })
    }
}

impl Printable for Config {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        OutputFormat { json: true }.write(self, out)
    }
}

pub fn main(args: Args) -> Result<(), Failure> {
    let path = args.file.or(args.config).expect("clap requires one of them");
    let file = &path.to_string_lossy();
    match read_source(&path).and_then(|source| source.config()) {
        Ok(config) if args.print => Ok(args.format.print(&config)?),
        Ok(config) => {
            let users = |is_set: IsSet| config.services.iter().filter(|it| is_set(it)).count();
            let services_with = SETTINGS.map(|(setting, is_set)| (setting, users(is_set)));
            let contents = Some(ConfigCounts {
                networks: config.networks.len(),
                services: config.services.len(),
                backends: config.services.iter().map(|service| service.backends.len()).sum(),
                services_with: services_with.into_iter().filter(|it| it.1 > 0).collect(),
            });
            Ok(args.format.print(&CheckReport { file, valid: true, problems: &[], contents })?)
        }
        Err(error) => {
            let problems = error.problems();
            args.format.print(&CheckReport { file, valid: false, problems, contents: None })?;
            Err(Failure::invalid(error))
        }
    }
}

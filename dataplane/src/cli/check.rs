//! `sidelane check`: validates a configuration.

use std::io::{self, Write};
use std::path::PathBuf;

use serde::Serialize;
use sidelane_api::config::Config;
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
}

impl Printable for CheckReport<'_> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        // Problems go to standard error.
        let Some(ConfigCounts { networks, services, backends }) = self.contents else {
            return Ok(());
        };
        let counts = [(networks, "network"), (services, "service"), (backends, "backend")];
        let counts = counts.map(|(number, noun)| count(number, noun));
        writeln!(out, "{} is valid: {}", self.file, counts.join(", "))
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
            let contents = Some(ConfigCounts {
                networks: config.networks.len(),
                services: config.services.len(),
                backends: config.services.iter().map(|service| service.backends.len()).sum(),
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

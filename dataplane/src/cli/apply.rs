//! `sidelane apply`: replaces a running balancer's networks and services.

use std::io::{self, Write};
use std::path::PathBuf;

use sidelane_api::messages::Applied;

use super::Failure;
use super::check::read_config;
use super::output::{Format, Report, count};
use super::remote::{Remote, Socket};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    socket: Socket,
    #[command(flatten)]
    format: Format,
}

impl Report for Applied {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "applied as generation {}: {} changed, {} built",
            self.generation,
            count(self.services_changed, "service"),
            count(self.tables_built, "table")
        )
    }
}

pub fn main(args: Args) -> Result<(), Failure> {
    let config = read_config(&args.file).map_err(Failure::invalid)?;
    let remote = Remote::new(args.socket)?;
    let applied = remote.wait(remote.client.apply(&config))?;
    Ok(args.format.print(&applied)?)
}

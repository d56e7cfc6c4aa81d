//! `sidelane apply`: replaces a running balancer's networks and services.

use std::io::{self, Write};
use std::path::PathBuf;

use sidelane_api::client::Error;
use sidelane_api::messages::Applied;

use super::Failure;
use super::input::read_source;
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
    let source = read_source(&args.file).map_err(Failure::invalid)?;
    let config = source.config().map_err(Failure::invalid)?;
    let remote = Remote::new(args.socket)?;
    let applied = remote.wait(async {
        match remote.client.apply(&config).await {
            Err(Error::Refused { status, mut body }) if !body.problems.is_empty() => {
                let located = source.locate(std::mem::take(&mut body.problems));
                body.error = format!("{located}\n{}", body.error);
                Err(Error::Refused { status, body })
            }
            other => other,
        }
    })?;
    remote.warn_of_agent();
    Ok(args.format.print(&applied)?)
}

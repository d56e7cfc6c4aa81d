//! `sidelane apply`: replaces a running balancer's networks and services.

use std::io::{self, Write};
use std::path::PathBuf;

use sidelane_api::client::Error;
use sidelane_api::load::ConfigSource;
use sidelane_api::messages::{Applied, Preview};

use super::Failure;
use super::input::read_source;
use super::output::{OutputFormat, Printable, count, harmless};
use super::remote::{Remote, SocketFlag};
use crate::runtime::revisions;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, or - for standard input
    file: PathBuf,
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    socket: SocketFlag,
    #[command(flatten)]
    format: OutputFormat,
}

impl Printable for Applied {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "applied as generation {}: {} changed, {} built",
            self.generation,
            count(self.services_changed, "service"),
            count(self.tables_built, "table")
        )?;
        describe_drains(self.drains_kept, out)
    }
}

impl Printable for Preview {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        for difference in &self.differences {
            writeln!(out, "{}", harmless(&difference.to_string()))?;
        }
        writeln!(out, "{}; nothing was applied", count(self.differences.len(), "difference"))?;
        describe_drains(self.drains_kept, out)
    }
}

fn describe_drains(kept: usize, out: &mut dyn Write) -> io::Result<()> {
    match kept {
        0 => Ok(()),
        _ => {
            writeln!(out, "{} kept; `undrain backend` in the shell lifts one", count(kept, "drain"))
        }
    }
}

pub fn main(args: Args) -> Result<(), Failure> {
    let source = read_source(&args.file).map_err(Failure::invalid)?;
    let config = source.config().map_err(Failure::invalid)?;
    let remote = Remote::new(args.socket)?;
    if args.dry_run {
        let preview = remote.wait(with_places(&source, remote.client.preview(&config)))?;
        return Ok(args.format.print(&preview)?);
    }
    let applied = remote.wait(with_places(&source, remote.client.apply(&config)))?;
    // It is applied whatever comes of this, which only tells `save` which file that was.
    let _ = remote.wait(remote.client.note_revision(&revisions::of(&config, Some(&args.file))));
    remote.warn_of_agent();
    Ok(args.format.print(&applied)?)
}

/// Gives the problems of a refusal their lines in the file.
async fn with_places<T>(
    source: &ConfigSource,
    request: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match request.await {
        Err(Error::Refused { status, mut body }) if !body.problems.is_empty() => {
            let located = source.locate(std::mem::take(&mut body.problems));
            body.error = format!("{located}\n{}", body.error);
            Err(Error::Refused { status, body })
        }
        other => other,
    }
}

//! `sidelane replay`: runs a capture through the engine.

use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use sidelane_api::config::{Config, Span};

use super::Failure;
use super::input::{engine_failure, read_config, require_network};
use super::output::{Columns, OutputFormat, Printable};
use super::show::meaning;
use crate::replay::{self, CaptureFile, PcapOutput, Replay, ReplaySummary, TimedChange};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration at the start of the capture
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// A pcap or pcapng file, gzipped or not, or - for standard input
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// The pcap file to write, or - for standard output
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Apply another configuration this long after the first packet
    #[arg(long, value_name = "SECONDS=FILE", value_parser = timed_file)]
    change: Vec<(Duration, PathBuf)>,
    /// The network of untagged frames
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Write pcapng, with an interface for each network
    #[arg(long)]
    pcapng: bool,
    #[command(flatten)]
    format: OutputFormat,
}

fn timed_file(text: &str) -> Result<(Duration, PathBuf), &'static str> {
    const REMEDY: &str = "write the seconds after the first packet and a file, like 2.5=next.yaml";
    let (time, file) = text.split_once('=').filter(|(_, file)| !file.is_empty()).ok_or(REMEDY)?;
    let after = match time.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => time.parse().ok().map(|Span(span)| span),
    };
    Ok((after.ok_or(REMEDY)?, file.into()))
}

impl Printable for ReplaySummary {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let (received, sent, dropped) = (self.received, self.sent, self.dropped.values());
        writeln!(out, "received {received}, sent {sent}, dropped {}", dropped.sum::<u64>())?;
        let backends = self.backends.iter().map(|(name, packets)| ("to", name, packets, ""));
        let exits = self.sent_by.iter().map(|(name, frames)| ("by network", name, frames, ""));
        let drops =
            self.dropped.iter().map(|(why, packets)| ("dropped", why, packets, meaning(why)));
        let rows = backends.chain(exits).chain(drops).map(|(fate, name, packets, note)| {
            vec![format!("  {fate} {name}"), packets.to_string(), note.into()]
        });
        Columns::default().write(&rows.collect::<Vec<_>>(), out)
    }
}

pub fn main(mut args: Args) -> Result<(), Failure> {
    if args.output == *"/dev/stdout" {
        args.output = "-".into();
    }
    protect_inputs(&args)?;
    let config = read_config(&args.config)?;
    let changes = args.change.iter().map(|(after, path)| read_change(*after, path, &config));
    let changes = changes.collect::<Result<Vec<_>, _>>()?;
    check_network_choice(args.network.as_deref(), &config, &changes)?;

    let name =
        if args.input == *"-" { "standard input".into() } else { args.input.to_string_lossy() };
    let (source, progress) = open(&args.input).map_err(|cause| {
        Failure::invalid(format_args!("cannot read {name}: {cause}; give a capture's path as IN"))
    })?;
    let mut capture = CaptureFile::open(source)
        .map_err(|error| Failure::invalid(format_args!("{name}: {error}")))?;
    if args.network.is_none() && matches!(capture, CaptureFile::Pcap(..)) {
        check_macs(&config)?;
    }
    let replay = Replay::new(config, changes, args.network, args.pcapng).map_err(engine_failure)?;

    let cannot_write = || format!("cannot write {}", args.output.display());
    let mut destination = PcapOutput::create(&args.output).with_context(cannot_write)?;
    if args.pcapng {
        destination.name_interfaces(replay.interfaces()).with_context(cannot_write)?;
    }
    let outcome = replay.run(&mut capture, &mut destination);
    progress.finish_and_clear();
    let summary = match outcome {
        Ok(summary) => summary,
        Err(replay::Error::Engine(error)) => return Err(engine_failure(error)),
        Err(replay::Error::Write(error)) => Err(error).with_context(cannot_write)?,
    };
    destination.finish().with_context(cannot_write)?;

    for warning in &summary.warnings {
        eprintln!("warning: {name}: {warning}");
    }
    if args.output == *"-" {
        return Ok(args.format.write(&summary, &mut io::stderr())?);
    }
    Ok(args.format.print(&summary)?)
}

fn check_network_choice(
    choice: Option<&str>,
    config: &Config,
    changes: &[TimedChange],
) -> Result<(), Failure> {
    let stages = std::iter::once(config).chain(changes.iter().map(|change| &change.config));
    if let Some(name) = choice {
        return require_network(name, stages.flat_map(|stage| &stage.networks));
    }
    // Two arms need both networks, so the frames themselves must tell.
    if stages.clone().any(replay::needs_more_than_tags) {
        return Ok(());
    }
    for stage in stages {
        let untagged = stage.networks.iter().filter(|network| network.vlan.is_none());
        let names: Vec<&str> = untagged.map(|network| network.name.as_str()).collect();
        if names.len() > 1 {
            return Err(Failure::invalid(format_args!(
                "untagged frames could be on any of the networks {}; name one with --network",
                names.join(", ")
            )));
        }
    }
    Ok(())
}

/// Without interfaces or --network, only their MACs tell untagged networks apart.
fn check_macs(config: &Config) -> Result<(), Failure> {
    let untagged: Vec<_> = config.networks.iter().filter(|it| it.vlan.is_none()).collect();
    if untagged.len() < 2 || untagged.iter().any(|it| it.mac != untagged[0].mac) {
        return Ok(());
    }
    let names: Vec<&str> = untagged.iter().map(|network| network.name.as_str()).collect();
    Err(Failure::invalid(format_args!(
        "untagged frames could be on any of the networks {}; name one with --network, give each \
         the `mac` that its frames are sent to, or replay what `sidelane capture` wrote",
        names.join(", ")
    )))
}

fn read_change(after: Duration, path: &Path, first: &Config) -> Result<TimedChange, Failure> {
    let config = read_config(path)?;
    let fixed = [
        ("hash_seed", config.hash_seed, first.hash_seed()),
        ("connections", config.connections, first.connections()),
    ];
    if !config.topology.is_empty() && config.topology != first.topology {
        return Err(Failure::invalid(format_args!(
            "{}: topology: it is fixed at start, so --change cannot alter it; leave it out",
            path.display()
        )));
    }
    for (key, wanted, value) in fixed {
        if wanted.is_some_and(|wanted| wanted != value) {
            return Err(Failure::invalid(format_args!(
                "{}: {key}: it is fixed at start, so --change cannot alter it; keep it at {value}",
                path.display()
            )));
        }
    }
    Ok(TimedChange { after, config })
}

/// The file at `path`, or `standard` if the path is `-`.
fn metadata(path: &Path, standard: impl AsFd) -> io::Result<Metadata> {
    if path == "-" {
        return File::from(standard.as_fd().try_clone_to_owned()?).metadata();
    }
    path.metadata()
}

fn same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Refuses to write over anything that is read, under whichever name.
fn protect_inputs(args: &Args) -> Result<(), Failure> {
    let inputs = args.change.iter().map(|(_, path)| path).chain([&args.config, &args.input]);
    if inputs.clone().filter(|&path| path == "-").count() > 1 {
        return Err(Failure::invalid("standard input is given twice; name a file for one of them"));
    }
    let Ok(output) = metadata(&args.output, io::stdout()) else { return Ok(()) };
    for path in inputs {
        if output.is_file() && metadata(path, io::stdin()).is_ok_and(|it| same_file(&it, &output)) {
            return Err(Failure::invalid(format_args!(
                "{} is also an input, which would be lost; give another path as OUT",
                args.output.display()
            )));
        }
    }
    Ok(())
}

/// The bar draws itself only if standard error is a terminal.
fn open(path: &Path) -> anyhow::Result<(Box<dyn Read>, ProgressBar)> {
    let facts = metadata(path, io::stdin())?;
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin().lock()) } else { Box::new(File::open(path)?) };
    let (bar, template) = if facts.is_file() {
        (ProgressBar::new(facts.len()), "{wide_bar} {bytes}/{total_bytes}, {eta} left")
    } else {
        (ProgressBar::no_length(), "{spinner} {bytes} read")
    };
    let bar = bar.with_style(ProgressStyle::with_template(template)?);
    Ok((Box::new(bar.wrap_read(source)), bar))
}

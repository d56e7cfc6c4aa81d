//! `sidelane capture`: saves a running balancer's packets as pcapng.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow};
use pcap_file::pcapng::blocks::interface_statistics::InterfaceStatisticsOption::IsbIfDrop;
use pcap_file::pcapng::{Block, PcapNgParseError, PcapNgParser};
use serde::Serialize;
use sidelane_api::client::CaptureStream;
use sidelane_api::messages::CaptureQuery;
use tokio::sync::oneshot;

use super::Failure;
use super::output::{OutputFormat, Printable, count};
use super::remote::{Remote, SocketFlag};
use crate::host::signals::StopSignals;

/// How long a capture that has ended waits for its last write.
const READER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// Which packets, as for tcpdump: `sctp and host 10.1.0.7` [default: all]
    filter: Vec<String>,
    /// Where to write; `-` is standard output
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    write: PathBuf,
    /// Only this port; `any` is all of them, unless one has that name
    #[arg(short = 'i', long, value_name = "NAME")]
    port: Option<String>,
    /// Only packets that are dropped
    #[arg(long)]
    drops: bool,
    /// Stop after this many frames
    #[arg(short, long, value_name = "FRAMES", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long, as in `30s`
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,
    /// Keep only this much of each frame; 0 keeps all
    #[arg(short, long, value_name = "BYTES", default_value_t = 0)]
    snap_length: usize,
    #[command(flatten)]
    socket: SocketFlag,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Serialize)]
struct CaptureSummary {
    frames: u64,
    /// Packets that were forwarded as usual but not copied, whether or not they would have matched.
    missed: u64,
}

pub fn main(args: Args) -> Result<(), Failure> {
    let Args { filter, write, port, drops, count, duration, snap_length, socket, format } = args;
    let is_piped = write == Path::new("-");
    if is_piped && io::stdout().is_terminal() {
        let message = "pcapng is not for a terminal; give -w FILE, or add `| tshark -r -`";
        return Err(Failure::invalid(message));
    }
    let remote = Remote::new(socket)?;
    let query = CaptureQuery { filter: filter.join(" "), port, drops, snap_length };
    let mut stream = remote.wait(remote.client.capture(&query))?;
    // Only now, so that a refusal leaves an older file alone. Traffic is not for all to read.
    let file = if is_piped {
        io::stdout().as_fd().try_clone_to_owned().map(File::from)
    } else {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&write)
    };
    let file = file.with_context(|| format!("cannot write {}", write.display()))?;
    let mut saver = Saver { most_frames: count.unwrap_or(u64::MAX), ..Saver::default() };
    let ended = watch_for_end(duration)?;
    eprintln!("capturing");
    let outcome = remote.wait(async { Ok(saver.run(file, &mut stream, ended).await) })?;

    let summary = CaptureSummary { frames: saver.frames, missed: saver.missed.values().sum() };
    if is_piped {
        format.write(&summary, &mut io::stderr())?
    } else {
        format.print(&summary)?
    }
    Ok(outcome?)
}

/// Tells of a signal, or that the time is up. It has a thread of its own, since a write to a pipe
/// may wait for ever.
fn watch_for_end(duration: Option<Duration>) -> io::Result<oneshot::Receiver<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut signals = runtime.block_on(async { StopSignals::new() })?;
    let (end, ended) = oneshot::channel();
    let watch = async move {
        let _ = tokio::time::timeout(duration.unwrap_or(Duration::MAX), signals.next()).await;
        let _ = end.send(());
        let _ = tokio::time::timeout(READER_PATIENCE, signals.next()).await;
        eprintln!("error: the last frames were not read, so the capture is cut off; use -w FILE");
        std::process::exit(1);
    };
    std::thread::Builder::new().spawn(move || runtime.block_on(watch))?;
    Ok(ended)
}

/// Writes whole blocks only, so the file is valid however the capture ends.
#[derive(Default)]
struct Saver {
    parser: Option<PcapNgParser>,
    pending: Vec<u8>,
    frames: u64,
    most_frames: u64,
    /// By port.
    missed: BTreeMap<u32, u64>,
}

impl Saver {
    async fn run(
        &mut self,
        mut file: File,
        stream: &mut CaptureStream,
        mut ended: oneshot::Receiver<()>,
    ) -> anyhow::Result<()> {
        while self.frames < self.most_frames {
            // A file needs at least its header.
            let has_begun = self.parser.is_some();
            let bytes = tokio::select! {
                biased;
                _ = &mut ended, if has_begun => break,
                bytes = stream.next_bytes() => bytes,
            };
            self.pending.extend(bytes.ok_or_else(|| anyhow!("the balancer has stopped"))?);
            let whole = self.read_blocks().context("the balancer sent no valid pcapng")?;
            match file.write_all(self.pending.drain(..whole).as_slice()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                written => written.context("cannot write the capture")?,
            }
        }
        Ok(())
    }

    /// Counts what is in the pending blocks, and gives the length of those to be written.
    fn read_blocks(&mut self) -> Result<usize, PcapNgParseError> {
        let mut rest = self.pending.as_slice();
        while self.frames < self.most_frames {
            let step = match &mut self.parser {
                Some(parser) => parser.next_block(rest).map(|(rest, block)| (rest, Some(block))),
                empty => PcapNgParser::new(rest).map(|(rest, parser)| {
                    *empty = Some(parser);
                    (rest, None)
                }),
            };
            let block;
            (rest, block) = match step {
                Err(PcapNgParseError::IncompleteBuffer(..)) => break,
                step => step?,
            };
            match block {
                Some(Block::EnhancedPacket(_)) => self.frames += 1,
                Some(Block::InterfaceStatistics(block)) => {
                    if let Some(&IsbIfDrop(total)) = block.options.first() {
                        self.missed.insert(block.interface_id, total);
                    }
                }
                _ => {}
            }
        }
        Ok(self.pending.len() - rest.len())
    }
}

impl Printable for CaptureSummary {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{} captured", count(self.frames as usize, "frame"))?;
        if self.missed > 0 {
            let packets = count(self.missed as usize, "packet");
            writeln!(out, "{packets} passed unseen, because the capture could not keep up")?;
        }
        Ok(())
    }
}

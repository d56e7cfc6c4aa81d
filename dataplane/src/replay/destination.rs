//! Writes the frames that the balancer would send, as Ethernet in pcap or pcapng.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriteError, PcapWriter};
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::{PcapNgWriteError, PcapNgWriter};
use pcap_file::{DataLink, Endianness};
use tempfile::TempPath;

use super::capture::LARGEST_FRAME;

type Sink = BufWriter<Box<dyn Write>>;

pub struct PcapOutput {
    /// Until the first frame, whose timestamp decides the file's resolution.
    sink: Option<Sink>,
    writer: Option<PcapWriter<Sink>>,
    /// In the place of both, for pcapng.
    blocks: Option<PcapNgWriter<Sink>>,
    /// A file is written under another name, so a failure leaves what was at its path.
    rename: Option<(TempPath, PathBuf)>,
}

impl PcapOutput {
    /// `-` is standard output.
    pub fn create(path: &Path) -> io::Result<Self> {
        let mut rename = None;
        let existing = path.metadata().ok();
        let sink: Box<dyn Write> = if path == "-" {
            if io::stdout().is_terminal() {
                return Err(io::Error::other("standard output is a terminal; redirect it"));
            }
            Box::new(io::stdout().lock())
        } else if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            Box::new(File::options().write(true).open(path)?)
        } else {
            let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let permissions = existing.map_or(Permissions::from_mode(0o666), |e| e.permissions());
            let (file, temporary) = tempfile::Builder::new()
                .prefix(".sidelane-replay-")
                .permissions(permissions)
                .tempfile_in(path.parent().unwrap_or(&path))?
                .into_parts();
            rename = Some((temporary, path));
            Box::new(file)
        };
        let sink = Some(BufWriter::with_capacity(1 << 16, sink));
        Ok(Self { sink, writer: None, blocks: None, rename })
    }

    /// Makes it pcapng, with these interfaces. Call it before the first frame.
    pub fn name_interfaces(&mut self, names: &[String]) -> io::Result<()> {
        let Some(sink) = self.sink.take() else { return Ok(()) };
        let blocks = self.blocks.insert(PcapNgWriter::new(sink).map_err(block_error)?);
        for name in names {
            let options = vec![InterfaceDescriptionOption::IfName(name.into())];
            let block =
                InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: 0, options };
            blocks.write_pcapng_block(block).map_err(block_error)?;
        }
        Ok(())
    }

    /// Writes `known`, the start of a frame of `length` bytes.
    pub fn write(
        &mut self,
        time: Duration,
        interface: usize,
        known: &[u8],
        length: usize,
    ) -> io::Result<()> {
        let known = &known[..known.len().min(LARGEST_FRAME)];
        if let Some(blocks) = &mut self.blocks {
            let block = EnhancedPacketBlock {
                interface_id: interface as u32,
                timestamp: time,
                original_len: length as u32,
                data: known.into(),
                options: Vec::new(),
            };
            return blocks.write_pcapng_block(block).map(drop).map_err(block_error);
        }
        let packet = PcapPacket::new(time, length as u32, known).map_err(io::Error::other)?;
        self.writer(time)?.write_packet(&packet).map(drop).map_err(write_error)
    }

    pub fn finish(mut self) -> io::Result<()> {
        match &mut self.blocks {
            Some(blocks) => blocks.get_mut().flush()?,
            None => self.writer(Duration::ZERO)?.flush().map_err(write_error)?,
        }
        match self.rename {
            Some((temporary, path)) => Ok(temporary.persist(path)?),
            None => Ok(()),
        }
    }

    fn writer(&mut self, time: Duration) -> io::Result<&mut PcapWriter<Sink>> {
        if let Some(sink) = self.sink.take() {
            // Older tools read only microseconds, so nanoseconds are for captures that have them.
            let ts_resolution = match time.subsec_nanos() % 1000 {
                0 => PcapTsResolution::MicroSecond,
                _ => PcapTsResolution::NanoSecond,
            };
            let (snaplen, endianness) = (LARGEST_FRAME as u32, Endianness::Little);
            let header = PcapHeader { snaplen, ts_resolution, endianness, ..Default::default() };
            self.writer = Some(PcapWriter::with_header(sink, header).map_err(write_error)?);
        }
        self.writer.as_mut().ok_or_else(|| io::Error::other("the header was not written"))
    }
}

fn block_error(error: PcapNgWriteError) -> io::Error {
    match error {
        PcapNgWriteError::Io(cause) => cause,
        other => io::Error::other(other),
    }
}

fn write_error(error: PcapWriteError) -> io::Error {
    match error {
        PcapWriteError::Io(cause) | PcapWriteError::FieldWriteFailed(_, cause) => cause,
        other => io::Error::other(other),
    }
}

//! Reads pcap and pcapng, gzipped or not, one frame at a time.

use std::io::{self, Cursor, Read};
use std::time::Duration;

use flate2::read::MultiGzDecoder;
use pcap_file::pcap::{PcapReadError, PcapReader, PcapTsResolution};
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketOption;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionOption;
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::blocks::{ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};

use super::link::LinkType;

/// The largest snap length of tcpdump and Wireshark.
pub const LARGEST_FRAME: usize = 262_144;
/// The last moment that a pcap file can hold.
const END_OF_TIME: Duration = Duration::from_secs(u32::MAX as u64);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is empty; give a pcap or pcapng capture")]
    Empty,
    #[error("it is not a pcap or pcapng capture; if Wireshark reads it, convert it with editcap")]
    NotACapture,
    #[error("it is compressed with {0}; unpack it, or pipe it in with - as IN")]
    Compressed(&'static str),
    #[error("its link type {0} is not supported; capture {links}", links = LinkType::SUPPORTED)]
    LinkType(u32),
    #[error("it is cut off")]
    CutOff,
    #[error("a second capture follows the first (join captures with mergecap)")]
    Concatenated,
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("it cannot be read ({0})")]
    Unreadable(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::CutOff,
            _ => Self::Unreadable(error),
        }
    }
}

impl From<PcapReadError> for Error {
    fn from(error: PcapReadError) -> Self {
        match error {
            PcapReadError::Io(error) => error.into(),
            other => Self::Damaged(other.to_string()),
        }
    }
}

impl From<PcapNgReadError> for Error {
    fn from(error: PcapNgReadError) -> Self {
        match error {
            PcapNgReadError::Io(error) => error.into(),
            other => Self::Damaged(other.to_string()),
        }
    }
}

/// One captured frame.
pub struct CapturedFrame {
    /// Since 1970.
    pub time: Duration,
    /// As Ethernet. `None` if its interface has a link type that is not supported.
    pub frame: Option<Vec<u8>>,
    /// How many bytes at its end the capture's snap length left out.
    pub missing: usize,
    /// Its interface's name, which only pcapng has.
    pub interface: Option<String>,
    /// Whether `sidelane capture` has marked it as one that a balancer sent.
    pub is_output: bool,
}

impl CapturedFrame {
    fn new(
        time: Duration,
        link: Option<LinkType>,
        data: &[u8],
        length: u32,
    ) -> Result<Self, Error> {
        if data.len() > LARGEST_FRAME {
            return Err(Error::Damaged(format!("a frame of {} bytes", data.len())));
        }
        Ok(Self {
            time: time.min(END_OF_TIME),
            frame: link.map(|link| link.to_ethernet(data)),
            missing: (length as usize).min(LARGEST_FRAME).saturating_sub(data.len()),
            interface: None,
            is_output: false,
        })
    }
}

type PcapInput<'a> = Box<dyn Read + 'a>;

pub enum CaptureFile<'a> {
    Pcap(PcapReader<PcapInput<'a>>, LinkType),
    /// With the time of the latest frame, for those that carry none.
    PcapNg(PcapNgReader<PcapInput<'a>>, Duration),
}

impl<'a> CaptureFile<'a> {
    /// Tells the format by the first bytes, whatever the file is called.
    pub fn open(source: impl Read + 'a) -> Result<Self, Error> {
        let (mut magic, mut source) = peek(source)?;
        if magic.starts_with(&[0x1f, 0x8b]) {
            (magic, source) = peek(MultiGzDecoder::new(source))?;
        }
        match magic[..] {
            [] => Err(Error::Empty),
            [0x0a, 0x0d, 0x0d, 0x0a] => {
                Ok(Self::PcapNg(PcapNgReader::new(source)?, Duration::ZERO))
            }
            [0xa1, 0xb2, 0xc3, 0xd4]
            | [0xd4, 0xc3, 0xb2, 0xa1]
            | [0xa1, 0xb2, 0x3c, 0x4d]
            | [0x4d, 0x3c, 0xb2, 0xa1] => {
                let reader = PcapReader::with_capacity(source, 2 * LARGEST_FRAME)?;
                let number = reader.header().datalink.into();
                let link = LinkType::from_number(number).ok_or(Error::LinkType(number))?;
                Ok(Self::Pcap(reader, link))
            }
            [0x28, 0xb5, 0x2f, 0xfd] => Err(Error::Compressed("zstd")),
            [0xfd, b'7', b'z', b'X'] => Err(Error::Compressed("xz")),
            [0x04, 0x22, 0x4d, 0x18] => Err(Error::Compressed("lz4")),
            [b'B', b'Z', b'h', _] => Err(Error::Compressed("bzip2")),
            [b'P', b'K', 3, 4] => Err(Error::Compressed("zip")),
            _ => Err(Error::NotACapture),
        }
    }

    /// The next frame, or `None` at the end. Nothing can be read after an error.
    pub fn next_record(&mut self) -> Result<Option<CapturedFrame>, Error> {
        match self {
            Self::Pcap(reader, link) => next_in_pcap(reader, *link),
            Self::PcapNg(reader, latest) => next_in_pcapng(reader, latest),
        }
    }
}

/// The first four bytes of `source`, and all of it still to be read.
fn peek<'a>(mut source: impl Read + 'a) -> io::Result<(Vec<u8>, PcapInput<'a>)> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    Ok((magic.clone(), Box::new(Cursor::new(magic).chain(source))))
}

fn next_in_pcap(
    reader: &mut PcapReader<PcapInput>,
    link: LinkType,
) -> Result<Option<CapturedFrame>, Error> {
    let resolution = reader.header().ts_resolution;
    // Raw, because real files break the rules on lengths and timestamps, to no harm.
    let Some(packet) = reader.next_raw_packet().transpose()? else { return Ok(None) };
    if matches!(packet.ts_sec, 0xa1b2_c3d4 | 0xa1b2_3c4d) && packet.data.is_empty() {
        return Err(Error::Concatenated);
    }
    let fraction = match resolution {
        PcapTsResolution::MicroSecond => Duration::from_micros(packet.ts_frac.into()),
        PcapTsResolution::NanoSecond => Duration::from_nanos(packet.ts_frac.into()),
    };
    let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
    CapturedFrame::new(time, Some(link), &packet.data, packet.orig_len).map(Some)
}

fn next_in_pcapng(
    reader: &mut PcapNgReader<PcapInput>,
    latest: &mut Duration,
) -> Result<Option<CapturedFrame>, Error> {
    while let Some((block, state)) = reader.next_raw_block().transpose()? {
        // Other blocks are not decoded, so a flaw in one costs no packet.
        if !matches!(block.type_, ENHANCED_PACKET_BLOCK | PACKET_BLOCK | SIMPLE_PACKET_BLOCK) {
            continue;
        }
        let block = block.try_into_block(state).map_err(PcapNgReadError::from)?;
        let (interface, time, data, length) = match &block {
            Block::EnhancedPacket(p) => (p.interface_id, p.timestamp, &p.data, p.original_len),
            Block::Packet(p) => (p.interface_id.into(), p.timestamp, &p.data, p.original_len),
            Block::SimplePacket(p) => (0, *latest, &p.data, p.original_len),
            _ => continue,
        };
        *latest = time;
        let interface = state.interfaces().get(interface as usize);
        let link = interface.and_then(|interface| LinkType::from_number(interface.linktype.into()));
        // A simple packet block's data includes its padding.
        let data = data.get(..length as usize).unwrap_or(data);
        let mut options = interface.iter().flat_map(|interface| &interface.options);
        let interface = options.find_map(|option| match option {
            InterfaceDescriptionOption::IfName(name) => Some(name.to_string()),
            _ => None,
        });
        let says_out = |option: &_| matches!(option, EnhancedPacketOption::Common(CommonOption::Comment(it)) if it.starts_with("out "));
        let is_output =
            matches!(&block, Block::EnhancedPacket(p) if p.options.iter().any(says_out));
        let frame = CapturedFrame::new(time, link, data, length)?;
        return Ok(Some(CapturedFrame { interface, is_output, ..frame }));
    }
    Ok(None)
}

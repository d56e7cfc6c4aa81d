//! Writes copies as pcapng: an interface for each port, and the verdict as a packet's comment.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::opt_common::CommonOption;
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use sidelane_engine::Fate;

use super::session::{CopyDirection, CopyHeader};
use crate::dpdk::Clock;

const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;
/// Names are the user's, and an option's length has 16 bits.
const LONGEST_NAME: usize = 1000;

pub struct PcapngWriter {
    blocks: PcapNgWriter<Vec<u8>>,
    clock: Clock,
    /// One moment by the cycle counter and by the calendar.
    start: (u64, Duration),
    /// By port, as last written.
    missed: Vec<u64>,
}

impl PcapngWriter {
    pub fn new(ports: &[String], clock: Clock) -> Self {
        let date = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let blocks = PcapNgWriter::new(Vec::new()).expect("memory takes a header");
        let mut writer =
            Self { blocks, clock, start: (clock.cycles(), date), missed: vec![0; ports.len()] };
        for name in ports {
            let options = vec![InterfaceDescriptionOption::IfName(shortened(name).into())];
            writer.write(InterfaceDescriptionBlock {
                linktype: DataLink::ETHERNET,
                snaplen: 0,
                options,
            });
        }
        writer
    }

    fn write<'a>(&mut self, block: impl PcapNgBlock<'a>) {
        if let Err(error) = self.blocks.write_pcapng_block(block) {
            tracing::warn!("a block was left out of a capture: {error}");
        }
    }

    fn date(&self, cycles: u64) -> Duration {
        let since = |cycles| Duration::from_secs_f64(self.clock.seconds(cycles));
        (self.start.1 + since(cycles)).saturating_sub(since(self.start.0))
    }

    /// `backend` is where a packet that came in was forwarded to, if that is known.
    pub fn packet(
        &mut self,
        worker: usize,
        record: &CopyHeader,
        bytes: &[u8],
        backend: Option<String>,
    ) {
        let (side, flags) =
            if record.side == CopyDirection::In { ("in", INBOUND) } else { ("out", OUTBOUND) };
        let verdict = match (record.fate, backend) {
            (Some(Fate::Forwarded), Some(backend)) => {
                format!("forwarded to {}", shortened(&backend))
            }
            (Some(Fate::Forwarded), None) => "forwarded".into(),
            (Some(Fate::Answered), _) => "answered".into(),
            (Some(Fate::Held), _) => "held".into(),
            (Some(Fate::Dropped(reason)), _) => format!("dropped as {}", reason.name()),
            (None, _) => "generated".into(),
        };
        let wait = if record.was_held { " after being held" } else { "" };
        let comment = format!("{side} {worker}.{}: {verdict}{wait}", record.number);
        self.write(EnhancedPacketBlock {
            interface_id: record.port as u32,
            timestamp: self.date(record.cycles),
            original_len: record.length as u32,
            data: bytes.into(),
            options: vec![
                EnhancedPacketOption::Flags(flags),
                EnhancedPacketOption::Common(CommonOption::Comment(comment.into())),
            ],
        });
    }

    /// Notes the port's total so far, if it has changed.
    pub fn missed(&mut self, port: usize, packets: u64) {
        if std::mem::replace(&mut self.missed[port], packets) != packets {
            self.write(InterfaceStatisticsBlock {
                interface_id: port as u32,
                timestamp: self.date(self.clock.cycles()),
                options: vec![InterfaceStatisticsOption::IsbIfDrop(packets)],
            });
        }
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(self.blocks.get_mut())
    }
}

fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(LONGEST_NAME)]
}

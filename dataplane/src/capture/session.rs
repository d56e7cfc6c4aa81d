//! One capture on one worker: which packets it copies, and the rings that take the copies.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pcap::BpfProgram;
use rtrb::{Consumer, Producer, RingBuffer};
use sidelane_api::messages::CaptureQuery;
use sidelane_engine::{BURST, DropReason, Fate, Note, Packet, Worker};

use crate::dpdk::Mbuf;

const RECORDS: usize = 16 << 10;
const RING_BYTES: usize = 4 << 20;
/// For a burst's packets as they came, until their fates are known.
const STAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum CopyDirection {
    In,
    Out,
}

/// Describes a copy.
#[derive(Clone, Copy)]
pub struct CopyHeader {
    pub cycles: u64,
    /// Of the tables that the worker had.
    pub generation: u64,
    pub port: usize,
    /// The same for a packet and the frames that it gave rise to.
    pub number: u64,
    pub side: CopyDirection,
    /// None for a frame that the balancer sends unprompted.
    pub fate: Option<Fate>,
    pub was_held: bool,
    pub length: usize,
    /// The bytes of it that were copied.
    kept: usize,
}

impl CopyHeader {
    pub fn is_to_be_explained(&self) -> bool {
        (self.side, self.fate) == (CopyDirection::In, Some(Fate::Forwarded))
    }
}

/// What the sessions of a worker share in one turn.
#[derive(Default)]
pub struct WorkerTurn {
    pub cycles: u64,
    pub generation: u64,
    /// The work that may still be done. One unit is about a run of the filter.
    pub budget: i64,
}

impl WorkerTurn {
    fn charge_for_copy(&mut self, bytes: usize) {
        self.budget -= 2 + bytes as i64 / 256;
    }
}

/// The frames to be sent, and the engine that knows by which ports.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    pub frames: &'a [Mbuf],
    pub engine: &'a Worker<Mbuf>,
}

/// A packet of the burst that matched as it came.
struct StagedCopy {
    index: usize,
    bytes: Range<usize>,
    length: usize,
}

pub struct CaptureSession {
    filter: BpfProgram,
    port: Option<usize>,
    drops_only: bool,
    snap_length: usize,
    missed: Arc<[AtomicU64]>,
    records: Producer<CopyHeader>,
    bytes: Producer<u8>,
    stage: Vec<u8>,
    staged: VecDeque<StagedCopy>,
    /// How many of the burst's packets there was time to look at.
    examined: usize,
    numbered: u64,
}

pub struct CopyReader {
    records: Consumer<CopyHeader>,
    bytes: Consumer<u8>,
}

impl CopyReader {
    /// The copies that are there now.
    pub fn take(&mut self) -> impl Iterator<Item = (CopyHeader, Vec<u8>)> {
        (0..self.records.slots()).map_while(|_| {
            let record = self.records.pop().ok()?;
            let mut bytes = vec![0; record.kept];
            self.bytes.pop_entire_slice(&mut bytes).expect("bytes are pushed before their record");
            Some((record, bytes))
        })
    }
}

impl CaptureSession {
    pub fn new(
        filter: BpfProgram,
        port: Option<usize>,
        query: &CaptureQuery,
        missed: Arc<[AtomicU64]>,
    ) -> (Box<Self>, CopyReader) {
        let (records, bytes) = (RingBuffer::new(RECORDS), RingBuffer::new(RING_BYTES));
        let session = Self {
            filter,
            port,
            drops_only: query.drops,
            snap_length: if query.snap_length == 0 { usize::MAX } else { query.snap_length },
            missed,
            records: records.0,
            bytes: bytes.0,
            stage: Vec::with_capacity(STAGE_BYTES),
            staged: VecDeque::with_capacity(BURST),
            examined: 0,
            numbered: 0,
        };
        (Box::new(session), CopyReader { records: records.1, bytes: bytes.1 })
    }

    /// Whether its capture has ended, so that nobody reads the rings.
    pub fn is_abandoned(&self) -> bool {
        self.records.is_abandoned()
    }

    fn wants(&self, port: usize) -> bool {
        self.port.is_none_or(|wanted| wanted == port)
    }

    fn wants_all_of(&self, port: usize) -> bool {
        self.wants(port) && !self.drops_only
    }

    fn miss(&self, port: usize, packets: usize) {
        if packets > 0 {
            self.missed[port].fetch_add(packets as u64, Relaxed);
        }
    }

    fn matches(&self, turn: &mut WorkerTurn, packet: &Mbuf) -> bool {
        turn.budget -= 1;
        self.filter.filter(packet.head())
    }

    /// Whether a dropped reply would have matched as it left.
    fn matches_translated(&self, turn: &mut WorkerTurn, note: &Note<Mbuf>) -> bool {
        turn.budget -= i64::from(!note.translated.is_empty());
        !note.translated.is_empty() && self.filter.filter(&note.translated)
    }

    /// Keeps the burst's matching packets as they came.
    pub fn received(&mut self, turn: &mut WorkerTurn, port: usize, burst: &[Mbuf]) {
        self.stage.clear();
        self.staged.clear();
        self.examined = 0;
        if !self.wants_all_of(port) {
            return;
        }
        for (index, packet) in burst.iter().enumerate().take(BURST) {
            let (start, kept) = (self.stage.len(), packet.length().min(self.snap_length));
            if turn.budget <= 0 || start + kept > STAGE_BYTES || self.records.is_full() {
                break;
            }
            self.examined += 1;
            if self.matches(turn, packet) {
                pieces(packet, kept).for_each(|piece| self.stage.extend_from_slice(piece));
                let bytes = start..self.stage.len();
                self.staged.push_back(StagedCopy { index, bytes, length: packet.length() });
                // It will be copied twice more, as it came and as it leaves.
                turn.charge_for_copy(3 * kept);
            }
        }
        self.miss(port, burst.len() - self.examined);
    }

    /// For a burst that was forwarded whole.
    pub fn forwarded(&mut self, turn: &mut WorkerTurn, port: usize, out: Outgoing) {
        for index in 0..out.frames.len() {
            let record = self.next_record(turn, port, Some(Fate::Forwarded));
            if index < self.examined || !self.wants(port) {
                let is_followed = self.unstage(record, index);
                self.leaving(turn, record, is_followed, out, index..index + 1);
            }
        }
    }

    pub fn noted(&mut self, turn: &mut WorkerTurn, notes: &[Note<Mbuf>], out: Outgoing) {
        let mut indexes = 0..self.examined;
        for note in notes {
            let record = self.next_record(turn, note.port, Some(note.fate));
            let record = CopyHeader { was_held: !note.is_of_burst, ..record };
            let mut is_followed = false;
            if note.is_of_burst && self.wants_all_of(note.port) {
                let Some(index) = indexes.next() else { continue };
                is_followed = self.unstage(record, index);
                if let Some(packet) = &note.dropped
                    && !is_followed
                    && self.matches_translated(turn, note)
                {
                    self.copy(turn, CopyHeader { side: CopyDirection::In, ..record }, packet);
                }
            } else if let Some(packet) = note.dropped.as_ref().filter(|_| self.wants(note.port)) {
                let is_unsent = note.fate == Fate::Dropped(DropReason::TxFull);
                let side = if is_unsent { CopyDirection::Out } else { CopyDirection::In };
                let record = CopyHeader { side, was_held: false, ..record };
                if turn.budget > 0 && self.matches_translated(turn, note) {
                    self.copy(turn, record, packet);
                } else {
                    self.offer(turn, record, packet);
                }
            }
            // What is sent for a dropped packet is a refusal of the balancer's own.
            let fate = record.fate.filter(|fate| !matches!(fate, Fate::Dropped(_)));
            self.leaving(turn, CopyHeader { fate, ..record }, is_followed, out, note.sent.clone());
        }
    }

    pub fn generated(&mut self, turn: &mut WorkerTurn, port: usize, frames: &[Mbuf]) {
        if self.wants_all_of(port) {
            for frame in frames {
                let record = self.next_record(turn, port, None);
                self.offer(turn, record, frame);
            }
        }
    }

    /// Copies the burst's packet as it came, and returns true, if it matched then.
    fn unstage(&mut self, record: CopyHeader, index: usize) -> bool {
        let staged = self.staged.pop_front_if(|staged| staged.index == index);
        let Some(StagedCopy { bytes, length, .. }) = staged else { return false };
        let stage = std::mem::take(&mut self.stage);
        let record = CopyHeader { side: CopyDirection::In, length, kept: bytes.len(), ..record };
        self.push(record, std::iter::once(&stage[bytes]));
        self.stage = stage;
        true
    }

    /// Copies the frames that one packet gave rise to, each on the port that it leaves by. A packet
    /// that matched as it came is followed out. Otherwise its frames may match themselves.
    fn leaving(
        &mut self,
        turn: &mut WorkerTurn,
        packet: CopyHeader,
        is_followed: bool,
        out: Outgoing,
        sent: Range<usize>,
    ) {
        let was_examined = !packet.was_held && self.wants(packet.port);
        for (index, frame) in sent.clone().zip(&out.frames[sent]) {
            let port = out.engine.exit(index).unwrap_or(packet.port);
            let record = CopyHeader { port, ..packet };
            if !self.wants_all_of(port) {
                continue;
            }
            if !was_examined {
                self.offer(turn, record, frame);
            } else if is_followed || self.matches(turn, frame) {
                self.copy(turn, record, frame);
            }
        }
    }

    fn next_record(&mut self, turn: &WorkerTurn, port: usize, fate: Option<Fate>) -> CopyHeader {
        self.numbered += 1;
        let WorkerTurn { cycles, generation, .. } = *turn;
        let (number, side, was_held) = (self.numbered, CopyDirection::Out, false);
        CopyHeader { cycles, generation, port, number, side, fate, was_held, length: 0, kept: 0 }
    }

    /// Copies it if there is time and it matches.
    fn offer(&mut self, turn: &mut WorkerTurn, record: CopyHeader, packet: &Mbuf) {
        if turn.budget <= 0 {
            self.miss(record.port, 1);
        } else if self.matches(turn, packet) {
            self.copy(turn, record, packet);
        }
    }

    fn copy(&mut self, turn: &mut WorkerTurn, record: CopyHeader, packet: &Mbuf) {
        let (length, kept) = (packet.length(), packet.length().min(self.snap_length));
        turn.charge_for_copy(kept);
        self.push(CopyHeader { length, kept, ..record }, pieces(packet, kept));
    }

    fn push<'a>(&mut self, record: CopyHeader, pieces: impl Iterator<Item = &'a [u8]>) {
        if self.records.is_full() || self.bytes.slots() < record.kept {
            return self.miss(record.port, 1);
        }
        let kept = pieces.map(|piece| self.bytes.push_partial_slice(piece).0.len()).sum();
        let _ = self.records.push(CopyHeader { kept, ..record });
    }
}

/// The packet's first `length` bytes.
fn pieces(packet: &Mbuf, mut length: usize) -> impl Iterator<Item = &[u8]> {
    packet.segments().map(move |segment| {
        let piece = &segment[..length.min(segment.len())];
        length -= piece.len();
        piece
    })
}

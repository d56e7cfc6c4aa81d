//! What became of each packet, noted for a capture. The burst path knows nothing of it: a burst
//! that leaves no notes was forwarded whole, in place.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::{BURST, Worker, general};
use crate::DropReason::{self, HoldFull, NoRoute, TtlExpired, Unresolved, Untranslatable};
use crate::snapshot::NetworkId;
use crate::steer::{self, Context};
use crate::wire::address::Address;
use crate::wire::ip::Datagram;
use crate::wire::parse::{AnyDatagram, with_datagram};
use crate::wire::translate::{self, Passage};
use crate::wire::transport::Flow;
use crate::{Packet, Time};

/// A burst, what it pushes out of the queues, and every packet that was held.
const NOTES: usize = 8 * BURST;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Forwarded,
    Answered,
    Held,
    Dropped(DropReason),
}

pub struct Note<P> {
    pub port: usize,
    /// Whether it is of the burst's next packet, and not of one that came earlier.
    pub is_of_burst: bool,
    pub fate: Fate,
    /// Where the frames that it gave rise to are, among those to be sent.
    pub sent: Range<usize>,
    pub dropped: Option<P>,
    /// For a dropped reply under NAT, after [`Worker::translate_drops`]: how its frame would have
    /// begun on its way to the client.
    pub translated: Headers,
}

pub type Headers = ArrayVec<u8, 128>;

pub struct Trace<P> {
    /// While it is on, dropped packets stay allocated until their notes are taken.
    pub is_on: bool,
    notes: Vec<Note<P>>,
}

impl<P> Trace<P> {
    pub(super) fn new() -> Self {
        Self { is_on: false, notes: Vec::with_capacity(NOTES) }
    }

    pub fn notes(&self) -> &[Note<P>] {
        &self.notes
    }

    pub fn clear(&mut self) {
        self.notes.clear();
    }

    #[inline(always)]
    pub(super) fn passed(
        &mut self,
        port: usize,
        is_of_burst: bool,
        fate: Fate,
        sent: Range<usize>,
    ) {
        if self.is_on {
            self.push(Note {
                port,
                is_of_burst,
                fate,
                sent,
                dropped: None,
                translated: Headers::new(),
            });
        }
    }

    #[inline(always)]
    pub(super) fn dropped(
        &mut self,
        port: usize,
        is_of_burst: bool,
        reason: DropReason,
        packet: P,
        sent: Range<usize>,
    ) {
        if self.is_on {
            let (fate, dropped) = (Fate::Dropped(reason), Some(packet));
            self.push(Note { port, is_of_burst, fate, sent, dropped, translated: Headers::new() });
        }
    }

    /// Empties `packets`, which were lost outside the engine.
    pub(super) fn discard(&mut self, port: usize, reason: DropReason, packets: &mut Vec<P>) {
        packets.drain(..).for_each(|packet| self.dropped(port, false, reason, packet, 0..0));
    }

    #[cold]
    fn push(&mut self, note: Note<P>) {
        if self.notes.len() < NOTES {
            self.notes.push(note);
        }
    }
}

impl<P: Packet> Worker<P> {
    pub fn notes(&self) -> &[Note<P>] {
        self.trace.notes()
    }

    /// Fills in the notes' `translated`. As it came, a reply may name neither client nor VIP.
    #[cold]
    pub fn translate_drops(&mut self, now: Time) {
        let cx = Context::new(self.reader.enter(), &self.shared, &self.counters, now);
        for note in &mut self.trace.notes {
            if let Fate::Dropped(NoRoute | Unresolved | HoldFull | TtlExpired | Untranslatable) =
                note.fate
                && let Some(frame) = note.dropped.as_ref().map(Packet::head)
                && let Ok((network, link)) = general::admit(&cx, note.port, frame)
            {
                let mut headers = Headers::new();
                headers.extend(frame.iter().copied().take(headers.capacity()));
                let translated = AnyDatagram::parse(&headers, &link).ok().and_then(|any| {
                    with_datagram!(any, |it| as_reply(&cx, network.id, headers, it))
                });
                note.translated = translated.unwrap_or_default();
            }
        }
    }
}

fn as_reply<A: Address>(
    cx: &Context,
    network: NetworkId,
    mut headers: Headers,
    datagram: Datagram<A>,
) -> Option<Headers> {
    let plan = steer::existing_reply(cx, network, &Flow::of(&datagram, &headers)?).ok()??;
    let Datagram { start, payload, end, .. } = datagram;
    let to = plan.translation()?;
    translate::flow(&mut headers[start..], payload - start, &to, Passage::Quoted, end - payload);
    Some(headers)
}

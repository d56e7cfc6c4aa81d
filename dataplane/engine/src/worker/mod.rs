//! One core's part of the engine. It never allocates, locks or frees a snapshot.
//!
//! The burst path takes the common packets, in stages. What it leaves goes through the general
//! path one packet at a time, in order.

mod answers;
mod burst;
mod divert;
mod errors;
mod exits;
mod forward;
mod fragments;
mod general;
mod hold;
mod limits;
mod probes;
mod trace;
mod transport;
mod tunnels;

use std::sync::Arc;

pub use burst::Vectors;
use general::{GeneralPath, History, Sent};
use hold::{Held, Hold};
use limits::RateLimits;
pub use trace::{Fate, Note, Trace};

use crate::counters::{Counters, ServiceEvent};
use crate::neighbor_table::Event;
use crate::snapshot::rcu::Reader;
use crate::snapshot::{NetworkId, Tables};
use crate::steer::{Context, Shared, SteerState, Stop};
use crate::{DropReason, Packet, Pool, Time};

/// The most packets that one call of [`Worker::process`] should be given.
pub const BURST: usize = 256;
/// Frames beyond those of the burst are added only while there are fewer than this.
const ROOM: usize = 3 * BURST;

pub struct Worker<P> {
    reader: Reader<Tables>,
    shared: Arc<Shared>,
    counters: Arc<Counters>,
    scratch: Scratch,
    hold: Hold<P>,
    /// Changes places with the caller's vector while a burst is sorted out.
    spare: Vec<P>,
    trace: Trace<P>,
}

/// What a worker keeps to itself between packets.
struct Scratch {
    steering: SteerState,
    limits: RateLimits,
    ids: DatagramIds,
    vectors: Option<Vectors>,
    columns: Box<burst::Columns>,
    notes: burst::Notes,
    /// For SCTP packets that are taken apart and put together again.
    buffers: [Vec<u8>; 2],
    /// A datagram whose held fragments may now go on.
    wake: Option<u64>,
}

/// The ids of the datagrams that this worker makes or translates.
struct DatagramIds(u32);

impl DatagramIds {
    #[inline(always)]
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_add(1);
        self.0
    }
}

/// One call's port and time, and where its frames go.
struct Call<'a, L: Pool> {
    now: Time,
    port: usize,
    out: &'a mut Vec<L::Packet>,
    pool: &'a mut L,
}

impl<P: Packet> Worker<P> {
    pub(crate) fn new(
        reader: Reader<Tables>,
        shared: Arc<Shared>,
        counters: Arc<Counters>,
        ports: usize,
        seed: u64,
    ) -> Self {
        let scratch = Scratch {
            steering: SteerState::new(seed),
            limits: RateLimits::new(),
            ids: DatagramIds((seed >> 32) as u32),
            buffers: [(); 2].map(|()| Vec::with_capacity(1 << 17)),
            wake: None,
            vectors: Vectors::supported().next(),
            columns: burst::Columns::new(),
            notes: burst::Notes::new(),
        };
        Self {
            reader,
            shared,
            counters,
            scratch,
            hold: Hold::new(ports),
            spare: Vec::with_capacity(ROOM + BURST),
            trace: Trace::new(),
        }
    }

    /// Takes the packets that came from `port`, and leaves in their place what is to be sent, in
    /// order: on that port, but for what [`Self::take_crossing`] takes. With a capacity of four
    /// bursts, `packets` is never grown.
    #[inline]
    pub fn process(
        &mut self,
        now: Time,
        port: usize,
        packets: &mut Vec<P>,
        pool: &mut impl Pool<Packet = P>,
    ) {
        self.scratch.notes.exits.clear();
        let cx = Context::new(self.reader.enter(), &self.shared, &self.counters, now);
        let left = burst::forward(&cx, &mut self.scratch, port, packets);
        cx.enter_changes();
        let forwarded = packets.len() - left.count(packets.len());
        self.counters.received.add(packets.len() as u64);
        self.counters.forwarded.add(forwarded as u64);
        if forwarded < packets.len() {
            self.sort_out(&mut Call { now, port, out: packets, pool }, left);
        }
    }

    /// The port by which a frame leaves, if not the one that it came from. `frame` is its position
    /// among those that [`Self::process`] or [`Self::resume`] has just left.
    pub fn exit(&self, frame: usize) -> Option<usize> {
        self.scratch.notes.exits.get(frame)
    }

    /// Moves those of these frames that leave by one other port to `crossing`, and returns that
    /// port. Call it until it returns `None`. `crossing` must be empty, and may change places with
    /// `frames`.
    #[inline(always)]
    pub fn take_crossing(&mut self, frames: &mut Vec<P>, crossing: &mut Vec<P>) -> Option<usize> {
        self.scratch.notes.exits.take(frames, crossing)
    }

    #[inline(never)]
    fn sort_out(&mut self, call: &mut Call<impl Pool<Packet = P>>, left: burst::Deferred) {
        let mut burst = std::mem::replace(call.out, std::mem::take(&mut self.spare));
        let exit_of = self.scratch.notes.exits.take_burst();
        for (index, packet) in burst.drain(..).enumerate() {
            if left.contains(index) {
                let is_steered = left.is_steered(index);
                self.handle(call, packet, History { held_since: None, is_steered });
                self.wake_fragments(call);
            } else {
                let at = call.out.len();
                if let Some(port) = exit_of.as_ref().and_then(|exit_of| exit_of(index)) {
                    self.scratch.notes.exits.set(at, port);
                }
                self.trace.passed(call.port, true, Fate::Forwarded, at..at + 1);
                call.out.push(packet);
            }
        }
        self.spare = burst;
        self.context(call.now).enter_changes();
    }

    /// Adds to `packets` the held ones from `port` that can now be sent, and drops those that have
    /// waited too long. Call it when idle too: it also lets go of a replaced snapshot.
    #[inline]
    pub fn resume(
        &mut self,
        now: Time,
        port: usize,
        packets: &mut Vec<P>,
        pool: &mut impl Pool<Packet = P>,
    ) {
        self.scratch.notes.exits.clear();
        let generation = self.reader.enter().get().generation;
        if !self.hold.is_empty() {
            self.review(&mut Call { now, port, out: packets, pool }, generation);
        }
    }

    #[inline(never)]
    fn review(&mut self, call: &mut Call<impl Pool<Packet = P>>, generation: u64) {
        while let Some(held) = self.hold.pop_expired(call.now) {
            self.give_up(held);
        }
        let (receipts, now) = (self.shared.send_queue.receipts(), call.now);
        if self.hold.is_due(call.port, now, self.shared.neighbors.changes() + receipts) {
            let shared = self.shared.clone();
            self.retry(call, |held| match held.awaits {
                Stop::Receipt(awaited) => awaited <= receipts || held.has_waited_for_peers(now),
                // Its backend or route may be another by now.
                _ if held.generation != generation => true,
                Stop::Neighbor(neighbor) => shared.neighbors.mac(neighbor).is_some(),
                // The first fragment may have gone through another worker, or a record come.
                _ => true,
            });
            self.wake_fragments(call);
            self.context(call.now).enter_changes();
        }
    }

    fn context(&mut self, now: Time) -> Context<'_> {
        Context::new(self.reader.enter(), &self.shared, &self.counters, now)
    }

    fn wake_fragments(&mut self, call: &mut Call<impl Pool<Packet = P>>) {
        while let Some(woken) = self.scratch.wake.take() {
            if self.hold.fragments_of(woken).next().is_some() {
                self.retry(call, |held| held.is_fragment_of(woken));
            }
        }
    }

    /// Runs the port's held packets that are ready through the general path again.
    fn retry(
        &mut self,
        call: &mut Call<impl Pool<Packet = P>>,
        is_ready: impl Fn(&Held<P>) -> bool,
    ) {
        for queue in hold::QUEUES {
            for _ in 0..self.hold.len(queue) {
                let Some(held) = self.hold.pop(queue) else { break };
                if held.port != call.port || !is_ready(&held) {
                    self.keep(held);
                } else if call.out.len() < ROOM {
                    self.counters.held.take(1);
                    let is_steered = matches!(held.awaits, Stop::Neighbor(_) | Stop::Receipt(_));
                    let history = History { held_since: Some(held.since), is_steered };
                    self.handle(call, held.packet, history);
                } else {
                    self.hold.make_due(call.port);
                    self.keep(held);
                }
            }
        }
    }

    /// The general path.
    fn handle(&mut self, call: &mut Call<impl Pool<Packet = P>>, mut packet: P, history: History) {
        let (now, port, held_since) = (call.now, call.port, history.held_since);
        let (is_of_burst, first) = (held_since.is_none(), call.out.len());
        let (network, generation, awaits) = loop {
            let cx = Context::new(self.reader.enter(), &self.shared, &self.counters, now);
            let (network, link) = match general::admit(&cx, port, packet.head()) {
                Ok(admitted) => admitted,
                Err(reason) => {
                    self.counters.count_drops(NetworkId::NONE, reason, 1);
                    return self.trace.dropped(port, is_of_burst, reason, packet, 0..0);
                }
            };
            let (scratch, hold, out, pool) =
                (&mut self.scratch, &self.hold, &mut *call.out, &mut *call.pool);
            let reason = match (GeneralPath {
                cx: &cx,
                network,
                link,
                packet: &mut packet,
                scratch,
                hold,
                history,
                out,
                pool,
            })
            .run()
            {
                Ok(sent) => {
                    let (counter, fate) = match sent == Sent::Forwarded {
                        true => (&self.counters.forwarded, Fate::Forwarded),
                        false => (&self.counters.answered, Fate::Answered),
                    };
                    counter.add(1);
                    call.out.push(packet);
                    return self.trace.passed(port, is_of_burst, fate, first..call.out.len());
                }
                Err(Stop::Stale) => continue,
                Err(Stop::Drop(reason)) => reason,
                Err(Stop::Denied { reason, service }) => {
                    ServiceEvent::of(reason).inspect(|&it| self.counters.count_event(service, it));
                    reason
                }
                Err(stop) => break (network.id, cx.tables.generation, stop),
            };
            self.counters.count_drops(network.id, reason, 1);
            return self.trace.dropped(port, is_of_burst, reason, packet, first..call.out.len());
        };

        match awaits {
            Stop::Neighbor(neighbor) if self.hold.should_ask(neighbor, now) => {
                self.shared.neighbors.report(Event::Wanted(neighbor));
            }
            // A first fragment of SCTP may be waiting to learn the datagram's length.
            Stop::Fragment { datagram, total: Some(_) } if held_since.is_none() => {
                self.scratch.wake = Some(datagram)
            }
            _ => {}
        }
        self.counters.held.add(1);
        if is_of_burst {
            self.trace.passed(port, true, Fate::Held, 0..0);
        }
        let since = held_since.unwrap_or(now);
        self.keep(Held { packet, port, network, generation, awaits, since });
    }

    fn keep(&mut self, held: Held<P>) {
        if let Some(evicted) = self.hold.push(held) {
            self.lose(evicted, DropReason::HoldFull);
        }
    }

    fn give_up(&mut self, held: Held<P>) {
        let reason = match held.awaits {
            Stop::Neighbor(_) | Stop::Receipt(_) => DropReason::Unresolved,
            Stop::Peers => DropReason::UnknownAssociation,
            _ => DropReason::FragmentTimeout,
        };
        self.lose(held, reason);
    }

    fn lose(&mut self, held: Held<P>, reason: DropReason) {
        self.counters.held.take(1);
        self.counters.count_drops(held.network, reason, 1);
        self.trace.dropped(held.port, false, reason, held.packet, 0..0);
    }

    /// Drops, and counts, every held packet.
    pub fn abandon_held(&mut self) {
        while let Some(held) = hold::QUEUES.into_iter().find_map(|queue| self.hold.pop(queue)) {
            self.give_up(held);
        }
        self.trace.clear();
    }

    pub fn trace(&mut self) -> &mut Trace<P> {
        &mut self.trace
    }

    /// Of the tables that it has now.
    pub fn generation(&mut self) -> u64 {
        self.reader.enter().get().generation
    }

    /// Uses these vector instructions or none, as on a processor that lacks the best.
    pub fn with_vectors(mut self, vectors: Option<Vectors>) -> Self {
        self.scratch.vectors = vectors;
        self
    }

    /// Lets go of the snapshot. Call it before sleeping.
    pub fn park(&mut self) {
        self.reader.park();
    }

    /// Drops packets from the port that found no room on their way to another worker.
    pub fn turn_away(&mut self, port: usize, packets: &mut Vec<P>) {
        let network = self.reader.enter().get().networks.port(port).only();
        self.counters.received.add(packets.len() as u64);
        self.counters.count_drops(network, DropReason::WorkerFull, packets.len() as u64);
        self.trace.discard(port, DropReason::WorkerFull, packets);
    }

    /// Drops packets that the port did not take.
    pub fn drop_unsent(&mut self, port: usize, packets: &mut Vec<P>) {
        self.unsent(port, packets.len());
        self.trace.discard(port, DropReason::TxFull, packets);
    }

    /// Counts packets that the port did not take as dropped instead of sent.
    pub fn unsent(&mut self, port: usize, packets: usize) {
        let forwarded = self.counters.forwarded.take(packets as u64);
        let received = forwarded + self.counters.answered.take(packets as u64 - forwarded);
        let network = self.reader.enter().get().networks.port(port).only();
        self.counters.count_drops(network, DropReason::TxFull, received);
    }
}

//! What replicas say to each other: frames of a little-endian 32-bit length and a [`SyncMessage`] in
//! postcard's encoding.
//!
//! Replicas of different releases must understand each other, so fields and variants keep their
//! order. A message may grow at its end, and new kinds of message may be added: readers skip what
//! they don't know. Any other change needs a new [`VERSION`].

use std::net::IpAddr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::SyncFault;
use crate::conntrack::Body;
use crate::table::State;

pub const VERSION: u32 = 1;
/// The kinds of [`SyncMessage`] that this release knows.
const KNOWN: u32 = 6;
/// The age of a record that tells of a flush. A reader that doesn't know it takes it for expired.
pub const FLUSHED: u32 = u32::MAX;
const LENGTH: usize = 4;
const LONGEST: usize = 64 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum SyncMessage {
    /// The first message of both sides, with the versions that the sender can speak.
    Hello { oldest: u32, newest: u32, replica: u64, clock: u64 },
    /// Asks for a snapshot, and for all changes from now on.
    Want,
    /// Changes, or a part of a snapshot.
    Records(RecordBatch),
    /// The snapshot is whole.
    Loaded,
    /// Shows that the sender lives, and what its table holds.
    Heartbeat { serial: u64, summary: TableSummary },
    /// All that came before that heartbeat has been applied.
    Ack { serial: u64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableSummary {
    pub services: u64,
    pub flows: u64,
    pub records: u64,
    /// The sender's own addresses, from which it may have translated flows.
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecordBatch {
    pub origins: Vec<RecordOrigin>,
    pub records: Vec<SyncRecord>,
}

/// What an entry's ids stand for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RecordOrigin {
    pub service: String,
    pub association_group: Option<String>,
    /// The VIP and IP's number for the protocol, unless the record is of the whole service.
    pub frontend: Option<(IpAddr, u8)>,
    pub backend: String,
    /// Under NAT, the backend's address, to which a translation is tied.
    pub target: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SyncRecord {
    /// A position among the batch's origins.
    pub origin: u32,
    #[serde(serialize_with = "RoughState::write", deserialize_with = "RoughState::read")]
    pub state: State,
    /// Seconds since the flow's last packet.
    pub age: u32,
    /// When this was decided, on the replicas' common clock.
    pub version: u64,
    pub body: Body,
}

/// A state as a record has it. A batch whose records this doesn't do justice to ends with the
/// [`State`] of each.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum RoughState {
    Closed,
    New,
    Established,
    Confirmed,
}

impl RoughState {
    fn of(state: State) -> Self {
        match state {
            _ if state.is_closing() => Self::Closed,
            _ if state.is_unproven() => Self::New,
            _ => Self::Confirmed,
        }
    }

    fn state(self) -> State {
        match self {
            // One FIN is enough for this, so the connection may be alive.
            Self::Closed => State::Reset,
            Self::New => State::New,
            Self::Established | Self::Confirmed => State::Confirmed,
        }
    }

    fn write<S: Serializer>(state: &State, serializer: S) -> Result<S::Ok, S::Error> {
        Self::of(*state).serialize(serializer)
    }

    fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<State, D::Error> {
        Self::deserialize(deserializer).map(Self::state)
    }
}

impl RecordBatch {
    fn exact_states(&self) -> Option<Vec<u8>> {
        let states = self.records.iter().map(|record| record.state);
        let are_needed = states.clone().any(|state| RoughState::of(state).state() != state);
        are_needed.then(|| states.map(|state| state as u8).collect())
    }

    fn take_exact_states(&mut self, rest: &[u8]) {
        let states = postcard::from_bytes::<&[u8]>(rest).unwrap_or_default();
        for (record, &number) in self.records.iter_mut().zip(states) {
            record.state = State::ALL.get(usize::from(number)).copied().unwrap_or(record.state);
        }
    }
}

impl SyncMessage {
    pub fn frame(&self) -> Vec<u8> {
        let mut frame = postcard::to_extend(self, vec![0; LENGTH]).expect("a vector can grow");
        if let Self::Records(batch) = self
            && let Some(states) = batch.exact_states()
        {
            frame = postcard::to_extend(&states, frame).expect("a vector can grow");
        }
        let length = (frame.len() - LENGTH) as u32;
        frame[..LENGTH].copy_from_slice(&length.to_le_bytes());
        frame
    }
}

/// Cuts a stream of bytes into messages.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    taken: usize,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.taken));
        self.buffer.extend_from_slice(bytes);
    }

    pub fn pop(&mut self) -> Result<Option<SyncMessage>, SyncFault> {
        while let Some((length, rest)) = self.buffer[self.taken..].split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            if length > LONGEST {
                return Err(SyncFault::Garbled);
            }
            let Some(frame) = rest.get(..length) else { break };
            self.taken += LENGTH + length;
            if postcard::from_bytes::<u32>(frame).or(Err(SyncFault::Garbled))? < KNOWN {
                let (mut message, rest) =
                    postcard::take_from_bytes(frame).or(Err(SyncFault::Garbled))?;
                if let SyncMessage::Records(batch) = &mut message {
                    batch.take_exact_states(rest);
                }
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conntrack::{Association, FlowSource};

    fn hex(message: &SyncMessage) -> String {
        message.frame().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn samples() -> [(SyncMessage, &'static str); 6] {
        let client = FlowSource { address: [10, 0, 0, 9].into(), ports: (5, 80) };
        let source = FlowSource { address: [10, 1, 0, 2].into(), ports: (6, 81) };
        let tags = Association { client_tag: 1, server_tag: 2, id: 3 };
        let bodies = [
            Body::Flow { client },
            Body::Nat { client, source },
            Body::Path { client, tags },
            Body::Tag { ports: (5, 80), tag: 2, is_servers: true, tags, contested: false },
            Body::Address { client, tags, contested: true },
            Body::Leg { association: 3, ports: (5, 80), source },
            Body::LegReply { source, client, association: 3 },
            Body::Affinity { client: client.address },
        ];
        let origin = RecordOrigin {
            service: "s".into(),
            association_group: Some("g".into()),
            frontend: Some(([192, 0, 2, 1].into(), 6)),
            backend: "b".into(),
            target: None,
        };
        let record =
            |body| SyncRecord { origin: 0, state: State::Confirmed, age: 7, version: 9, body };
        let batch = RecordBatch { origins: vec![origin], records: bodies.map(record).into() };
        let summary =
            TableSummary { services: 1, flows: 2, records: 3, addresses: vec![source.address] };
        [
            (
                SyncMessage::Hello { oldest: 1, newest: 1, replica: 7, clock: 300 },
                "0600000000010107ac02",
            ),
            (SyncMessage::Want, "0100000001"),
            (
                SyncMessage::Records(batch),
                "8a00000002 01 0173 010167 0100c000020106 0162 00 08 \
                 00030709 00 000a0000090550 \
                 00030709 01 000a0000090550 000a0100020651 \
                 00030709 02 000a0000090550 010203 \
                 00030709 03 0550 02 01 010203 00 \
                 00030709 04 000a0000090550 010203 01 \
                 00030709 05 03 0550 000a0100020651 \
                 00030709 06 000a0100020651 000a0000090550 03 \
                 00030709 07 000a000009",
            ),
            (SyncMessage::Loaded, "0100000003"),
            (SyncMessage::Heartbeat { serial: 4, summary }, "0b000000040401020301000a010002"),
            (SyncMessage::Ack { serial: 4 }, "020000000504"),
        ]
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        for (message, bytes) in samples() {
            assert_eq!(hex(&message), bytes.replace(' ', ""), "{message:?}");
        }
    }

    #[test]
    fn every_state_arrives_and_one_that_version_1_lacks_has_a_near_one() {
        let body = Body::Affinity { client: [10, 0, 0, 9].into() };
        let record = |state| SyncRecord { origin: 0, state, age: 0, version: 0, body };
        let batch = |states: [State; 8]| {
            SyncMessage::Records(RecordBatch {
                origins: Vec::new(),
                records: states.map(record).into(),
            })
        };
        let (frame, mut decoder) = (batch(State::ALL).frame(), Decoder::default());
        decoder.push(&frame);
        assert_eq!(decoder.pop().unwrap(), Some(batch(State::ALL)));

        use State::{Confirmed, New, Reset};
        let rough = [Reset, New, New, Confirmed, Reset, Reset, Reset, Confirmed];
        assert_eq!(postcard::from_bytes(&frame[LENGTH..]), Ok(batch(rough)));
    }

    #[test]
    fn messages_survive_any_cut_and_what_later_releases_add() {
        let mut stream = vec![3, 0, 0, 0, KNOWN as u8, 0xff, 0xff];
        for (message, _) in samples() {
            let mut longer = [message.frame(), vec![0xff]].concat();
            longer[0] += 1;
            stream.extend(longer);
        }
        let (mut decoder, mut read) = (Decoder::default(), Vec::new());
        for byte in stream {
            decoder.push(&[byte]);
            read.extend(decoder.pop().unwrap());
        }
        assert_eq!(read, samples().map(|(message, _)| message));
    }
}

//! Writes frames by patching a model, with checksums that are updated and not recomputed.

use std::net::IpAddr;

use serde::Deserialize;

use crate::traffic::{Protocol, Sizes, Traffic, Variation, last_word, with_last_word};

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;
const SCTP: u8 = Protocol::Sctp as u8;
/// The most frames that one `write` makes.
pub const BURST: usize = 64;

pub(crate) const IP: usize = 14;
const SMALL: usize = 64;
/// Frame lengths of the mix, interleaved so that every burst holds all of them.
const MIX: [usize; 12] =
    [SMALL, 570, SMALL, SMALL, 570, SMALL, 1400, SMALL, 570, SMALL, SMALL, 570];

impl Sizes {
    /// The longest frame, unless the headers need more.
    pub fn longest(self) -> usize {
        match self {
            Self::Small => SMALL,
            Self::Mix => MIX.into_iter().fold(SMALL, usize::max),
            Self::Exactly(length) => length.into(),
        }
    }
}

/// Where in its life a flow is. UDP looks the same in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// A SYN or an INIT.
    Opening,
    /// An ACK; for SCTP a SACK, or DATA in the larger frames.
    #[default]
    Established,
}

/// A frame whose varying fields are all zero.
struct Model {
    start: [u8; SMALL],
    rest: Vec<u8>,
    ip_sum: u16,
    transport_sum: u16,
    crc: u32,
    /// Where SCTP's tag goes, from the start of its header.
    tag_at: usize,
    /// What each value of the source port's and the tag's bytes does to SCTP's CRC.
    crc_changes: Box<[[u32; 256]; 6]>,
}

/// The varying fields of a burst, in network byte order, and their part in the checksums.
struct BurstFields {
    client: [u32; BURST],
    vip: [u32; BURST],
    number: [u32; BURST],
    port: [u16; BURST],
    ip_sum: [u16; BURST],
    transport_sum: [u16; BURST],
}

pub struct Maker {
    fields: BurstFields,
    traffic: Traffic,
    first_vip: u32,
    models: Vec<Model>,
    turn: usize,
}

impl Maker {
    pub fn new(traffic: Traffic, stage: Stage) -> Self {
        Self::with_spare(traffic, stage, 0)
    }

    /// Its frames end in at least `spare` zeros of payload, and grow if they must.
    pub(crate) fn with_spare(traffic: Traffic, stage: Stage, spare: usize) -> Self {
        // A reply opens nothing.
        let stage = if traffic.replies { Stage::Established } else { stage };
        let lengths = match (traffic.sizes, stage) {
            (Sizes::Mix, Stage::Established) => &MIX[..],
            (Sizes::Exactly(length), Stage::Established) => &[SMALL.max(length.into())],
            _ => &[SMALL],
        };
        let models =
            lengths.iter().map(|&length| Model::new(&traffic, stage, length, spare)).collect();
        let (words, shorts) = ([0; BURST], [0; BURST]);
        let fields = BurstFields {
            client: words,
            vip: words,
            number: words,
            port: shorts,
            ip_sum: shorts,
            transport_sum: shorts,
        };
        Self { fields, traffic, first_vip: last_word(traffic.vip), models, turn: 0 }
    }

    /// The room that `write` needs.
    pub fn longest(&self) -> usize {
        self.models.iter().map(|model| SMALL + model.rest.len()).max().unwrap_or(SMALL)
    }

    pub fn frame(&mut self, flow: u32) -> Vec<u8> {
        let mut room = vec![0; self.longest()];
        let mut buffers = [&mut room[..]];
        self.write(&[flow], &mut buffers);
        buffers[0].to_vec()
    }

    /// Writes a frame of each flow, and shortens each buffer to its frame.
    pub fn write(&mut self, flows: &[u32], buffers: &mut [&mut [u8]]) {
        assert!(flows.len() <= BURST);
        match (self.traffic.vip.is_ipv6(), self.traffic.protocol) {
            (false, Protocol::Tcp) => self.write_as::<false, TCP>(flows, buffers),
            (false, Protocol::Udp) => self.write_as::<false, UDP>(flows, buffers),
            (false, Protocol::Sctp) => self.write_as::<false, SCTP>(flows, buffers),
            (true, Protocol::Tcp) => self.write_as::<true, TCP>(flows, buffers),
            (true, Protocol::Udp) => self.write_as::<true, UDP>(flows, buffers),
            (true, Protocol::Sctp) => self.write_as::<true, SCTP>(flows, buffers),
        }
        match (self.traffic.replies, self.traffic.vip) {
            (false, _) => {}
            (true, IpAddr::V4(_)) => turn_round::<4>(&mut buffers[..flows.len()], IP + 12),
            (true, IpAddr::V6(_)) => turn_round::<16>(&mut buffers[..flows.len()], IP + 8),
        }
    }

    #[inline(never)]
    fn write_as<const V6: bool, const PROTOCOL: u8>(
        &mut self,
        flows: &[u32],
        buffers: &mut [&mut [u8]],
    ) {
        // The arithmetic has a loop of its own, which the compiler can vectorise.
        let (first_vip, vips, fields) = (self.first_vip, self.traffic.vips, &mut self.fields);
        let single = if let [model] = &self.models[..] { Some(model) } else { None };
        for (index, &flow) in (0..BURST).zip(flows) {
            let Variation { client, port, vip } = Variation::of(flow, vips);
            let vip = first_vip.wrapping_add(vip);
            // One's complement sums don't depend on byte order, so they are taken as stored.
            let [client, vip, number] = [client, vip, flow].map(u32::to_be);
            let addresses = halves(client) + halves(vip);
            let payload =
                if V6 && PROTOCOL == UDP { (flow as u16).to_be().into() } else { halves(number) };
            fields.client[index] = client;
            fields.vip[index] = vip;
            fields.number[index] = number;
            fields.port[index] = port.to_be();
            fields.ip_sum[index] = fold(addresses);
            fields.transport_sum[index] = fold(addresses + u32::from(port.to_be()) + payload);
        }

        let buffers = (0..BURST).zip(&mut buffers[..flows.len()]);
        if let Some(model) = single {
            buffers.for_each(|(index, buffer)| model.write::<V6, PROTOCOL>(fields, index, buffer));
            return;
        }
        for (index, buffer) in buffers {
            self.models[self.turn].write::<V6, PROTOCOL>(fields, index, buffer);
            self.turn = (self.turn + 1) % MIX.len();
        }
    }
}

impl Model {
    #[inline(always)]
    fn write<const V6: bool, const PROTOCOL: u8>(
        &self,
        fields: &BurstFields,
        index: usize,
        room: &mut &mut [u8],
    ) {
        let buffer = &mut std::mem::take(room)[..SMALL + self.rest.len()];
        buffer[..SMALL].copy_from_slice(&self.start);
        if !self.rest.is_empty() {
            buffer[SMALL..].copy_from_slice(&self.rest);
        }

        let (client_at, vip_at, transport) =
            if V6 { (IP + 20, IP + 36, IP + 40) } else { (IP + 12, IP + 16, IP + 20) };
        let (port, number) = (fields.port[index].to_ne_bytes(), fields.number[index].to_ne_bytes());
        put(buffer, client_at, fields.client[index].to_ne_bytes());
        put(buffer, vip_at, fields.vip[index].to_ne_bytes());
        put(buffer, transport, port);
        if !V6 {
            put(buffer, IP + 10, checksum(self.ip_sum, fields.ip_sum[index]).to_ne_bytes());
        }

        let sum = checksum(self.transport_sum, fields.transport_sum[index]);
        match PROTOCOL {
            UDP => {
                if V6 {
                    // 64 bytes leave two of payload. The flow label takes the rest.
                    put(buffer, IP + 2, [number[0], number[1]]);
                    put(buffer, transport + 8, [number[2], number[3]]);
                } else {
                    put(buffer, transport + 8, number);
                }
                put(buffer, transport + 6, if sum == 0 { u16::MAX } else { sum }.to_ne_bytes());
            }
            TCP => {
                put(buffer, transport + 4, number);
                put(buffer, transport + 16, sum.to_ne_bytes());
            }
            _ => {
                // A tag may not be zero.
                let tag = u32::from_be_bytes(number).wrapping_add(1).to_be_bytes();
                put(buffer, transport + self.tag_at, tag);
                let varying = [port[0], port[1], tag[0], tag[1], tag[2], tag[3]];
                let crc = (varying.iter().zip(self.crc_changes.iter()))
                    .fold(self.crc, |crc, (&byte, table)| crc ^ table[usize::from(byte)]);
                put(buffer, transport + 8, crc.to_le_bytes());
            }
        }
        *room = buffer;
    }

    fn new(traffic: &Traffic, stage: Stage, length: usize, spare: usize) -> Self {
        let ip_length = if traffic.vip.is_ipv4() { 20 } else { 40 };
        let mut segment = transport_header(traffic.protocol, stage, length - IP - ip_length, spare);
        put(&mut segment, 2, traffic.port.to_be_bytes());
        let protocol = traffic.protocol as u8;

        let mut header = vec![0; ip_length];
        let ether_type: u16 = match with_last_word(traffic.vip, 0) {
            IpAddr::V4(_) => {
                put(&mut header, 0, [0x45, 0, 0, 0, 0, 0, 0x40, 0, 64, protocol]);
                put(&mut header, 2, ((ip_length + segment.len()) as u16).to_be_bytes());
                0x0800
            }
            IpAddr::V6(prefix) => {
                put(&mut header, 0, [0x60, 0, 0, 0, 0, 0, protocol, 64]);
                put(&mut header, 4, (segment.len() as u16).to_be_bytes());
                put(&mut header, 8, Traffic::CLIENTS_V6.octets());
                put(&mut header, 24, prefix.octets());
                0x86dd
            }
        };
        let addresses = if traffic.vip.is_ipv4() { &header[12..] } else { &header[8..] };
        let pseudo_header =
            sum(addresses) + sum(&[0, protocol]) + sum(&(segment.len() as u16).to_be_bytes());

        let tag_at = if stage == Stage::Opening { 16 } else { 4 };
        let mut crc_changes = Box::new([[0; 256]; 6]);
        let crc = crc32c::crc32c(&segment);
        if traffic.protocol == Protocol::Sctp {
            let places = [0, 1].into_iter().chain(tag_at..tag_at + 4);
            for (place, table) in places.zip(crc_changes.iter_mut()) {
                let mut changed = segment.clone();
                for (value, change) in (0..=u8::MAX).zip(table) {
                    changed[place] = value;
                    *change = crc32c::crc32c(&changed) ^ crc;
                }
            }
        }

        let ether_type = ether_type.to_be_bytes();
        let mut bytes =
            [&traffic.mac[..], &Traffic::CLIENT_MAC, &ether_type, &header, &segment].concat();
        bytes.resize(bytes.len().max(SMALL), 0);
        let (start, rest) = bytes.split_first_chunk().expect("it was padded");
        Self {
            start: *start,
            rest: rest.to_vec(),
            ip_sum: fold(sum(&header)),
            transport_sum: fold(pseudo_header + sum(&segment)),
            crc,
            tag_at,
            crc_changes,
        }
    }
}

/// Swaps the addresses, which have `N` bytes, and the ports after them. Sums stay as they are.
fn turn_round<const N: usize>(frames: &mut [&mut [u8]], addresses: usize) {
    for frame in frames {
        let (source, rest) = frame[addresses..].split_at_mut(N);
        let (destination, ports) = rest.split_at_mut(N);
        source.swap_with_slice(destination);
        ports.swap(0, 2);
        ports.swap(1, 3);
    }
}

/// A transport header without ports, with the payload that fills `room` if there is any left.
fn transport_header(protocol: Protocol, stage: Stage, room: usize, spare: usize) -> Vec<u8> {
    let spare_words = spare.next_multiple_of(4);
    let mut bytes;
    match (protocol, stage) {
        (Protocol::Udp, _) => {
            // Over IPv6 the flow's number takes two bytes, and over IPv4 there is room anyway.
            let length = room.max(10 + spare);
            bytes = vec![0; length];
            put(&mut bytes, 4, (length as u16).to_be_bytes());
        }
        (Protocol::Tcp, Stage::Opening) => {
            bytes = vec![0; 20 + spare];
            put(&mut bytes, 12, [0x50, 0x02, 0xff, 0xff]);
        }
        (Protocol::Tcp, Stage::Established) => {
            bytes = vec![0; room.max(20 + spare)];
            put(&mut bytes, 11, [1, 0x50, 0x10, 0xff, 0xff]);
        }
        (Protocol::Sctp, Stage::Opening) => {
            // INIT: tag, window, one stream each way, first TSN.
            bytes = vec![0; 32];
            let init = [1, 0, 0, 20, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0, 1, 0, 1, 0, 0, 0, 1];
            put(&mut bytes, 12, init);
            if spare > 0 {
                // A padding parameter (RFC 4820).
                let padding = 4 + spare_words as u16;
                bytes.resize(32 + usize::from(padding), 0);
                put(&mut bytes, 14, (20 + padding).to_be_bytes());
                put(&mut bytes, 32, 0x8005_u16.to_be_bytes());
                put(&mut bytes, 34, padding.to_be_bytes());
            }
        }
        (Protocol::Sctp, Stage::Established) if room < 32 && spare == 0 => {
            // SACK: TSN, window, no gaps.
            bytes = vec![0; 28];
            put(&mut bytes, 12, [3, 0, 0, 16, 0, 0, 0, 1, 0, 0, 0xff, 0xff]);
        }
        (Protocol::Sctp, Stage::Established) => {
            // DATA: one whole message.
            let length = (room & !3).max(28 + spare_words);
            bytes = vec![0; length];
            put(&mut bytes, 12, [0, 3, 0, 0, 0, 0, 0, 1]);
            put(&mut bytes, 14, (length as u16 - 12).to_be_bytes());
        }
    }
    bytes
}

#[inline(always)]
pub(crate) fn put<const N: usize>(buffer: &mut [u8], at: usize, bytes: [u8; N]) {
    buffer[at..at + N].copy_from_slice(&bytes);
}

#[inline(always)]
fn halves(word: u32) -> u32 {
    (word >> 16) + (word & 0xffff)
}

#[inline(always)]
pub(crate) fn fold(sum: u32) -> u16 {
    halves(halves(sum)) as u16
}

#[inline(always)]
fn checksum(fixed: u16, varying: u16) -> u16 {
    let (sum, carry) = fixed.overflowing_add(varying);
    !(sum + u16::from(carry))
}

pub(crate) fn sum(bytes: &[u8]) -> u32 {
    let (pairs, odd) = bytes.as_chunks();
    let last = odd.first().map(|&byte| [byte, 0]);
    pairs.iter().copied().chain(last).map(|pair| u32::from(u16::from_ne_bytes(pair))).sum()
}

//! Does to a frame what the kernel has left to a device: finishes its checksum, and cuts a large
//! segment into the packets that a wire would have carried.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::address::Address;
use super::checksum::{Sum, for_udp};
use super::ip::{self, Datagram, Layout};
use super::parse::{AnyDatagram, with_datagram};
use super::transport::{UDP_CHECKSUM, UDP_HEADER};
use super::{array, be16, ethernet, put, sctp, tcp};
use crate::{Packet, Pool};

/// SCTP's packet boundaries are lost, and so is the sender's path MTU. Bundles of this size fit
/// every IPv6 path, even in a tunnel.
const SCTP_BUNDLE: usize = 1200;
const UDP_LENGTH: usize = 4;

/// What the kernel says is left to do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Unfinished {
    pub checksum: Option<Partial>,
    /// The payload that each packet of a large TCP or UDP segment is to have.
    pub segment: Option<usize>,
}

/// A checksum over all from `start` on, whose field is `field` bytes further.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Partial {
    pub start: usize,
    pub field: usize,
}

impl Partial {
    /// That of a frame of which it is known only that its checksum is unfinished.
    pub fn of(frame: &[u8]) -> Option<Self> {
        Ip::of(frame)?.partial()
    }

    /// For a frame of which nothing is known: the checksum, if its field holds what the kernel
    /// leaves there. A right checksum that happens to look so comes out the same.
    pub fn recognize(frame: &[u8]) -> Option<Self> {
        let ip = Ip::of(frame).filter(|ip| ip.end == frame.len())?;
        let partial = ip.partial()?;
        let field = frame.get(partial.start + partial.field..)?;
        let is_unfinished = match ip.protocol {
            ip::SCTP => field.starts_with(&[0; 4]),
            _ => field.starts_with(&ip.pseudo_header(frame).finish().map(|byte| !byte)),
        };
        is_unfinished.then_some(partial)
    }

    /// TCP's and UDP's field holds the sum of the pseudo-header already.
    pub fn finish(self, frame: &mut [u8]) {
        let Some(packet) = frame.get_mut(self.start..) else { return };
        if self.field == sctp::CHECKSUM && packet.len() >= sctp::HEADER {
            put(packet, self.field, sctp::checksum(packet).to_le_bytes());
        } else if packet.len() >= self.field + 2 {
            let sum = Sum::default().plus(&*packet).finish();
            put(packet, self.field, if self.field == UDP_CHECKSUM { for_udp(sum) } else { sum });
        }
    }
}

/// Where a whole datagram of either family lies in its frame.
#[derive(Clone, Copy)]
struct Ip {
    is_v4: bool,
    start: usize,
    payload: usize,
    end: usize,
    protocol: u8,
}

impl Ip {
    fn of(frame: &[u8]) -> Option<Self> {
        let link = ethernet::Header::parse(frame).ok()?;
        with_datagram!(AnyDatagram::parse(frame, &link).ok()?, |it| Self::whole(it, frame))
    }

    fn whole<A: Address>(datagram: Datagram<A>, frame: &[u8]) -> Option<Self> {
        let Datagram { start, payload, end, protocol, fragment, .. } = datagram;
        let is_whole = fragment.is_none() && end <= frame.len();
        is_whole.then_some(Self { is_v4: A::V4, start, payload, end, protocol })
    }

    /// The datagram in this one's UDP tunnel, such as VXLAN, whose own payload is at `payload`.
    fn inner(self, frame: &[u8], payload: usize) -> Option<Self> {
        fn before<A: Address>(frame: &[u8], payload: usize) -> Option<Ip> {
            let start = payload.checked_sub(Layout::<A>::LEN)?;
            Ip::whole(Datagram::<A>::parse(frame, start).ok()?, frame)
        }
        let fits = |inner: &Self| {
            self.protocol == ip::UDP
                && inner.start >= self.payload + UDP_HEADER
                && (inner.payload, inner.end) == (payload, self.end)
        };
        let v4 = before::<Ipv4Addr>(frame, payload).filter(fits);
        v4.or_else(|| before::<Ipv6Addr>(frame, payload).filter(fits))
    }

    fn partial(self) -> Option<Partial> {
        let field = match self.protocol {
            ip::TCP => tcp::CHECKSUM,
            ip::UDP => UDP_CHECKSUM,
            ip::SCTP => sctp::CHECKSUM,
            _ => return None,
        };
        Some(Partial { start: self.payload, field })
    }

    /// For a payload that reaches to the frame's end.
    fn pseudo_header(self, frame: &[u8]) -> Sum {
        let addresses = match self.is_v4 {
            true => Layout::<Ipv4Addr>::SOURCE..Layout::<Ipv4Addr>::LEN,
            false => Layout::<Ipv6Addr>::SOURCE..Layout::<Ipv6Addr>::LEN,
        };
        let length = (frame.len() - self.payload) as u32;
        let sum = Sum::default().plus(&frame[self.start..][addresses]);
        sum.plus([0, self.protocol]).plus(length.to_be_bytes())
    }

    /// Makes the copied headers those of piece `number`, which fills `frame`.
    fn fit(self, frame: &mut [u8], number: u16) {
        let (header, length) = (self.start, frame.len() - self.start);
        if self.is_v4 {
            Layout::<Ipv4Addr>::set_total_length(&mut frame[header..], length);
            let id = be16(frame, header + ip::V4_ID).wrapping_add(number);
            ip::rewrite_v4(&mut frame[header..], ip::V4_ID, id);
        } else {
            Layout::<Ipv6Addr>::set_total_length(&mut frame[header..], length);
        }
        if self.protocol == ip::UDP {
            let length = (frame.len() - self.payload) as u16;
            put(frame, self.payload + UDP_LENGTH, length.to_be_bytes());
        }
    }

    fn compute_checksum(self, frame: &mut [u8]) {
        let Some(partial) = self.partial() else { return };
        if self.protocol != ip::SCTP {
            let seed = self.pseudo_header(frame).finish().map(|byte| !byte);
            put(frame, partial.start + partial.field, seed);
        }
        partial.finish(frame);
    }
}

/// A large segment, and how far it has been cut.
struct Cut {
    ip: Ip,
    /// The UDP tunnel around it.
    outer: Option<Ip>,
    /// The bytes that each piece repeats.
    headers: usize,
    /// The payload of a piece.
    size: usize,
    next: usize,
    number: u16,
}

impl Cut {
    fn of(frame: &[u8], unfinished: Unfinished, mtu: usize) -> Option<Self> {
        let first = Ip::of(frame)?;
        let (ip, outer) = match unfinished.checksum {
            Some(Partial { start, .. }) if start != first.payload => {
                (first.inner(frame, start)?, Some(first))
            }
            _ => (first, None),
        };
        let transport = &frame[ip.payload..ip.end];
        let (header, size) = match (ip.protocol, unfinished.segment) {
            (ip::TCP, Some(size)) => (tcp::header_length(transport)?, size),
            (ip::UDP, Some(size)) => (UDP_HEADER, size),
            (ip::SCTP, None) if ip.end - ip.start > mtu => (sctp::HEADER, SCTP_BUNDLE.min(mtu)),
            _ => return None,
        };
        let headers = ip.payload + header;
        let size = match ip.protocol {
            ip::SCTP => size.saturating_sub(headers - ip.start),
            _ => size,
        };
        (size > 0 && headers < ip.end).then_some(Self {
            ip,
            outer,
            headers,
            size,
            next: headers,
            number: 0,
        })
    }

    /// The payload of the next piece.
    fn step(&self, frame: &[u8]) -> usize {
        let rest = &frame[self.next..self.ip.end];
        match self.ip.protocol {
            ip::SCTP => sctp::first_bundle(rest, self.size),
            _ => self.size.min(rest.len()),
        }
    }

    fn write(&mut self, frame: &[u8], piece: &mut [u8]) {
        let (headers, payload) = piece.split_at_mut(self.headers);
        let (offset, end) = (self.next - self.headers, self.next + payload.len());
        headers.copy_from_slice(&frame[..self.headers]);
        payload.copy_from_slice(&frame[self.next..end]);
        if self.ip.protocol == ip::TCP {
            tcp::make_piece(&mut piece[self.ip.payload..], offset, end == self.ip.end);
        }
        self.ip.fit(piece, self.number);
        self.ip.compute_checksum(piece);
        if let Some(outer) = self.outer {
            outer.fit(piece, self.number);
            if array(piece, outer.payload + UDP_CHECKSUM) != [0, 0] {
                outer.compute_checksum(piece);
            }
        }
        (self.next, self.number) = (end, self.number.wrapping_add(1));
    }
}

/// The finished packets of one frame, which each call must be given again.
pub struct Pieces {
    checksum: Option<Partial>,
    cut: Option<Cut>,
    room: usize,
    is_done: bool,
}

impl Pieces {
    /// `None` for a large segment that makes no sense. A packet of more than `room` bytes is cut
    /// short, as a device would do it.
    pub fn of(frame: &[u8], unfinished: Unfinished, mtu: usize, room: usize) -> Option<Self> {
        let Unfinished { checksum, segment } = unfinished;
        let may_be_large = segment.is_some() || (checksum.is_some() && frame.len() > mtu);
        let cut = may_be_large.then(|| Cut::of(frame, unfinished, mtu)).flatten();
        (cut.is_some() || segment.is_none()).then_some(Self { checksum, cut, room, is_done: false })
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// `None` if the pool has no buffer, and then the rest is given up.
    pub fn next<L: Pool>(&mut self, frame: &[u8], pool: &mut L) -> Option<L::Packet> {
        self.is_done = true;
        let cut = self.cut.as_mut().map(|cut| (cut.headers + cut.step(frame), cut));
        if let Some((length, cut)) = cut.filter(|(length, _)| *length <= self.room) {
            let mut packet = pool.allocate(length)?;
            cut.write(frame, packet.head_mut());
            self.is_done = cut.next == cut.ip.end;
            return Some(packet);
        }
        let frame = &frame[..frame.len().min(self.room)];
        let mut packet = pool.allocate(frame.len())?;
        packet.head_mut().copy_from_slice(frame);
        if let Some(checksum) = self.checksum {
            checksum.finish(packet.head_mut());
        }
        Some(packet)
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;
    use crate::HeapPool;

    #[test]
    fn damaged_frames_and_notes_end_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let builder = || PacketBuilder::ethernet2([2; 6], [4; 6]);
        let mut frames = [Vec::new(), Vec::new()];
        let data = [0; 700];
        let v4 = builder().ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        v4.tcp(1, 2, 3, 4).write(&mut frames[0], &data).unwrap();
        builder().ipv6([1; 16], [2; 16], 64).udp(1, 2).write(&mut frames[1], &data).unwrap();
        for _ in 0..100_000 {
            let mut frame = frames[random.usize(..2)].clone();
            for _ in 0..random.usize(..4) {
                frame[random.usize(12..80)] =
                    random.choice([0, 4, 6, 17, 132, 0x45, 0xff]).unwrap();
            }
            frame.truncate(random.usize(..8 * frame.len()));
            let given = Partial { start: random.usize(..100), field: random.usize(..20) };
            let checksum = [None, Partial::of(&frame), Some(given)][random.usize(..3)];
            let segment = random.bool().then(|| random.usize(..2000));
            Partial::recognize(&frame);
            let mut pieces = Pieces::of(&frame, Unfinished { checksum, segment }, 576, 704);
            while let Some(pieces) = pieces.as_mut().filter(|pieces| !pieces.is_done()) {
                assert!(pieces.next(&frame, &mut HeapPool).unwrap().length() <= 704);
            }
        }
    }
}

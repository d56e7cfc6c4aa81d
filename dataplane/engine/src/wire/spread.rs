//! Picks a worker for a frame, as a card's RSS picks a queue. Like a card, it reads only the fields
//! that it hashes, and leaves the checks to that worker.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::address::Address;
use super::ip::{self, Layout};
use super::{be32, ethernet};

pub struct FlowHash {
    hash: u32,
    pub is_sctp: bool,
}

impl FlowHash {
    /// `None` for a frame that is not IP.
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let link = ethernet::Header::parse(frame).ok()?;
        let datagram = frame.get(link.length()..)?;
        match link.ethertype {
            ethernet::IPV4 => Self::of_datagram::<Ipv4Addr>(datagram),
            ethernet::IPV6 => Self::of_datagram::<Ipv6Addr>(datagram),
            _ => None,
        }
    }

    /// Fragments, and packets with IPv6 extension headers, go by their addresses alone.
    #[inline]
    fn of_datagram<A: Address>(datagram: &[u8]) -> Option<Self> {
        let header = datagram.get(..Layout::<A>::LEN)?;
        let protocol = header[Layout::<A>::PROTOCOL];
        let is_fragment = Layout::<A>::has_flags(header, ip::FRAGMENTED);
        let payload = Layout::<A>::header_length(header);
        let ports = datagram
            .get(payload..payload + 4)
            .filter(|_| matches!(protocol, ip::TCP | ip::UDP | ip::SCTP) && !is_fragment);
        let words = header[Layout::<A>::SOURCE..].chunks_exact(4).chain(ports);
        let hash = words.fold(0, |hash: u64, word| {
            (hash.rotate_left(32) ^ u64::from(be32(word, 0))).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        Some(Self { hash: (hash >> 32) as u32, is_sctp: protocol == ip::SCTP })
    }

    #[inline]
    pub fn worker(&self, workers: usize) -> usize {
        ((u64::from(self.hash) * workers as u64) >> 32) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// SCTP under a VLAN tag, from 10.0.0.`host`.
    fn frame(host: u8, port: u16, flags: u16) -> Vec<u8> {
        let link = [&[2; 12][..], &[0x81, 0, 0, 7, 0x08, 0]].concat();
        let [high, low] = flags.to_be_bytes();
        let header = [0x45, 0, 0, 32, 0, 1, high, low, 64, 132, 0, 0, 10, 0, 0, host, 192, 0, 2, 1];
        [&link[..], &header, &port.to_be_bytes(), &38412_u16.to_be_bytes(), &[0; 8]].concat()
    }

    fn worker(frame: &[u8]) -> usize {
        FlowHash::of(frame).filter(|flow| flow.is_sctp).unwrap().worker(3)
    }

    #[test]
    fn associations_spread_whether_their_addresses_or_their_ports_differ() {
        let by_address = (0..240).map(|host| frame(host, 38412, 0)).collect::<Vec<_>>();
        for frames in [by_address, (0..240).map(|port| frame(1, 5000 + port, 0)).collect()] {
            let mut counts = [0; 3];
            frames.iter().for_each(|frame| counts[worker(frame)] += 1);
            assert!(counts.iter().all(|count| (55..=105).contains(count)), "{counts:?}");
        }
    }

    #[test]
    fn a_datagrams_fragments_stay_together_and_short_frames_are_harmless() {
        for host in 0..50 {
            assert_eq!(worker(&frame(host, 1, ip::MORE_FRAGMENTS)), worker(&frame(host, 2, 185)));
        }
        let whole = frame(1, 1, 0);
        for length in 0..whole.len() {
            assert_eq!(FlowHash::of(&whole[..length]).is_some(), length >= 38);
        }
    }
}

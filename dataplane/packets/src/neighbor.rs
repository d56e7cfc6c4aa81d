//! As much of ARP and NDP as it takes to find a balancer and to stand in for its backends.

use std::net::{IpAddr, Ipv6Addr};

use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, Icmpv6Type, NetSlice, PacketBuilder, SlicedPacket,
    TransportSlice,
};

const BROADCAST: [u8; 6] = [0xff; 6];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];
const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
const SHORTEST_FRAME: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkPeer {
    pub address: IpAddr,
    pub mac: [u8; 6],
}

#[derive(Debug, PartialEq)]
pub enum NeighborMessage {
    WhoHas { target: IpAddr, asker: LinkPeer },
    IsAt(LinkPeer),
}

impl NeighborMessage {
    /// `mac` is the frame's source.
    pub(crate) fn read(packet: &SlicedPacket, mac: [u8; 6]) -> Option<Self> {
        match (packet.net.as_ref()?, &packet.transport) {
            (NetSlice::Arp(arp), _) => {
                let arp = arp.to_packet().try_eth_ipv4().ok()?;
                let sender = LinkPeer { address: arp.sender_ipv4.into(), mac: arp.sender_mac };
                Some(match arp.operation {
                    ArpOperation::REQUEST if arp.sender_ipv4 != arp.target_ipv4 => {
                        Self::WhoHas { target: arp.target_ipv4.into(), asker: sender }
                    }
                    _ => Self::IsAt(sender),
                })
            }
            (NetSlice::Ipv6(ip), Some(TransportSlice::Icmpv6(icmp))) => {
                let target = IpAddr::from(*icmp.payload().first_chunk::<16>()?);
                match icmp.icmp_type() {
                    Icmpv6Type::NeighborSolicitation => {
                        let asker = LinkPeer { address: ip.header().source().into(), mac };
                        Some(Self::WhoHas { target, asker })
                    }
                    Icmpv6Type::NeighborAdvertisement(_) => {
                        Some(Self::IsAt(LinkPeer { address: target, mac }))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }
}

impl LinkPeer {
    /// The frame that asks everyone for `target`.
    pub fn ask(self, target: IpAddr) -> Vec<u8> {
        if target.is_ipv4() {
            return self.arp(ArpOperation::REQUEST, Self { address: target, mac: BROADCAST });
        }
        let group = 0xff02_0000_0000_0000_0000_0001_ff00_0000 | bits(target) & 0xff_ffff;
        let group = Self::group(group.into());
        self.ndp(Icmpv6Type::NeighborSolicitation, group, target, SOURCE_MAC_OPTION)
    }

    /// The frame that tells `asker`, or else everyone, where this neighbour is.
    pub fn advertise(self, asker: Option<Self>) -> Vec<u8> {
        if self.address.is_ipv4() {
            return match asker {
                Some(asker) => self.arp(ArpOperation::REPLY, asker),
                None => self.ask(self.address),
            };
        }
        let asker = asker.filter(|asker| !asker.address.is_unspecified());
        let flags = NeighborAdvertisementHeader {
            router: false,
            solicited: asker.is_some(),
            r#override: true,
        };
        let to = asker.unwrap_or(Self::group(ALL_NODES));
        self.ndp(Icmpv6Type::NeighborAdvertisement(flags), to, self.address, TARGET_MAC_OPTION)
    }

    fn group(address: Ipv6Addr) -> Self {
        let [.., a, b, c, d] = address.octets();
        Self { address: address.into(), mac: [0x33, 0x33, a, b, c, d] }
    }

    fn arp(self, operation: ArpOperation, to: Self) -> Vec<u8> {
        let message = ArpEthIpv4Packet {
            operation,
            sender_mac: self.mac,
            sender_ipv4: (bits(self.address) as u32).to_be_bytes(),
            target_mac: if to.mac == BROADCAST { [0; 6] } else { to.mac },
            target_ipv4: (bits(to.address) as u32).to_be_bytes(),
        };
        let mut frame = Vec::new();
        let builder = PacketBuilder::ethernet2(self.mac, to.mac).arp(message.into());
        builder.write_to_vec(&mut frame).expect("ARP has no length to overflow");
        frame.resize(SHORTEST_FRAME, 0);
        frame
    }

    fn ndp(self, kind: Icmpv6Type, to: Self, target: IpAddr, option: [u8; 2]) -> Vec<u8> {
        let octets = |address| bits(address).to_be_bytes();
        let body = [&octets(target)[..], &option, &self.mac].concat();
        let link = PacketBuilder::ethernet2(self.mac, to.mac);
        let builder = link.ipv6(octets(self.address), octets(to.address), 255).icmpv6(kind);
        let mut frame = Vec::new();
        builder.write_to_vec(&mut frame, &body).expect("the body is short");
        frame
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

//! Judges forwarded frames, with a parser that shares nothing with the maker or the balancer.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use etherparse::{
    EtherType, Ethernet2Slice, IpNumber, IpSlice, SingleVlanSlice, TcpSlice, UdpSlice,
};
use serde::{Deserialize, Serialize};

use crate::traffic::{Protocol, Traffic};

/// Flows beyond this many are checked, but their backends are not remembered.
const REMEMBERED_FLOWS: usize = 1 << 24;
/// What replicas send each other, also while there is only one.
const HEARTBEAT: EtherType = EtherType(0x88b5);

/// What the subject is expected to do to a frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Expectation {
    /// Only the MACs change.
    #[default]
    Dsr,
    Ipip,
    Gre,
    Gue,
    /// The destination address changes too.
    Dnat,
    /// Both addresses change.
    FullNat,
    /// The destination address changes and the transport checksum is left as it was, for the
    /// backend to put the VIP back.
    L3dsr,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CheckCounts {
    /// Forwarded frames that were looked at.
    pub checked: u64,
    /// Those that were malformed or wrongly rewritten.
    pub bad: u64,
    pub first_fault: Option<String>,
    /// Those of a flow whose backend was known from an earlier frame.
    pub compared: u64,
    /// Those that went to another backend than the flow's previous frame.
    pub moved: u64,
    /// ARP, neighbour discovery and heartbeats, which are the subject's own and are not judged.
    pub other: u64,
    /// Frames by destination: `MAC` in DSR, else `MAC ADDRESS`.
    pub backends: BTreeMap<String, u64>,
}

type MacAndAddress = ([u8; 6], Option<IpAddr>);
type Defect = &'static str;

pub struct Checker {
    traffic: Traffic,
    forwarding: Expectation,
    findings: CheckCounts,
    /// A number from 1 for each destination, and its frames since the last report.
    destinations: HashMap<MacAndAddress, (u32, u64)>,
    /// Each flow's destination by that number; 0 while unknown.
    flows: Vec<u32>,
}

impl Checker {
    pub fn new(traffic: Traffic, forwarding: Expectation) -> Self {
        Self {
            traffic,
            forwarding,
            findings: CheckCounts::default(),
            destinations: HashMap::new(),
            flows: Vec::new(),
        }
    }

    /// Remembers the backends of the flows below `end`. The memory is touched now, so that
    /// checking takes no page faults.
    pub fn remember(&mut self, end: usize) {
        self.flows.resize(end.min(REMEMBERED_FLOWS).max(self.flows.len()), 0);
    }

    /// Returns whether the frame is a forwarded one, good or bad.
    pub fn check(&mut self, frame: &[u8]) -> bool {
        match self.trace(frame) {
            Ok(None) => {
                self.findings.other += 1;
                return false;
            }
            Ok(Some((flow, destination))) => self.note(flow, destination),
            Err(fault) => {
                self.findings.bad += 1;
                self.findings.first_fault.get_or_insert_with(|| {
                    format!("{fault}: {}", hex(&frame[..frame.len().min(160)], ""))
                });
            }
        }
        self.findings.checked += 1;
        true
    }

    /// What was found since the last call. The flows' backends stay known.
    pub fn take_findings(&mut self) -> CheckCounts {
        let mut findings = std::mem::take(&mut self.findings);
        for ((mac, address), (_, frames)) in &mut self.destinations {
            if *frames > 0 {
                let address = address.map(|address| format!(" {address}")).unwrap_or_default();
                findings.backends.insert(hex(mac, ":") + &address, std::mem::take(frames));
            }
        }
        findings
    }

    fn note(&mut self, flow: u32, destination: MacAndAddress) {
        let next = self.destinations.len() as u32 + 1;
        let (number, frames) = self.destinations.entry(destination).or_insert((next, 0));
        *frames += 1;
        if let Some(known) = self.flows.get_mut(flow as usize) {
            self.findings.compared += u64::from(*known != 0);
            self.findings.moved += u64::from(*known != 0 && known != number);
            *known = *number;
        }
    }

    fn trace(&self, frame: &[u8]) -> Result<Option<(u32, MacAndAddress)>, Defect> {
        let ethernet =
            Ethernet2Slice::from_slice_without_fcs(frame).or(Err("no Ethernet header"))?;
        let (mut carried, mut vlan) = (ethernet.payload(), None);
        if carried.ether_type == EtherType::VLAN_TAGGED_FRAME {
            let tag = SingleVlanSlice::from_slice(carried.payload).or(Err("truncated tag"))?;
            (carried, vlan) = (tag.payload(), Some(tag.vlan_identifier().value()));
        }
        if [EtherType::ARP, HEARTBEAT].contains(&carried.ether_type) {
            return Ok(None);
        }
        let outer = ip(carried.payload)?;
        let ether_type = if outer.ipv4().is_some() { EtherType::IPV4 } else { EtherType::IPV6 };
        require(carried.ether_type == ether_type, "wrong EtherType")?;
        if outer.payload_ip_number() == IpNumber::IPV6_ICMP
            && matches!(outer.payload().payload.first(), Some(130..=137 | 143))
        {
            return Ok(None);
        }
        require(ethernet.destination() != self.traffic.mac, "destination MAC unchanged")?;
        require(vlan == self.traffic.exit_vlan, "wrong VLAN")?;

        let inner = self.unwrap_tunnel(&outer)?;
        let segment = inner.payload().payload;
        require(inner.payload_ip_number().0 == self.traffic.protocol as u8, "wrong protocol")?;
        let flow =
            flow_number(&inner, self.traffic.protocol).ok_or("truncated transport header")?;
        if self.forwarding != Expectation::L3dsr {
            transport_checksum(&inner)?;
        }

        let hops = match &inner {
            IpSlice::Ipv4(packet) => packet.header().ttl(),
            IpSlice::Ipv6(packet) => packet.header().hop_limit(),
        };
        require(!self.traffic.crosses || hops == 63, "wrong TTL")?;

        let port = |at: usize| u16::from_be_bytes([segment[at], segment[at + 1]]);
        let mut ends = [(inner.source_addr(), port(0)), (inner.destination_addr(), port(2))];
        ends.rotate_left(self.traffic.replies.into());
        let [source, destination] = ends;
        let keeps_source = self.forwarding != Expectation::FullNat;
        let keeps_vip = !matches!(
            self.forwarding,
            Expectation::Dnat | Expectation::FullNat | Expectation::L3dsr
        );
        require((source == self.traffic.client(flow)) == keeps_source, "wrong source")?;
        require((destination.0 == self.traffic.vip_of(flow)) == keeps_vip, "wrong destination")?;
        require(!keeps_vip || destination.1 == self.traffic.port, "wrong port")?;

        let address = (self.forwarding != Expectation::Dsr).then(|| outer.destination_addr());
        Ok(Some((flow, (ethernet.destination(), address))))
    }

    fn unwrap_tunnel<'a>(&self, outer: &IpSlice<'a>) -> Result<IpSlice<'a>, Defect> {
        let (protocol, payload) = (outer.payload_ip_number(), outer.payload().payload);
        let (inner_protocol, [high, low]) = match self.traffic.vip {
            IpAddr::V4(_) => (IpNumber::IPV4, EtherType::IPV4.0.to_be_bytes()),
            IpAddr::V6(_) => (IpNumber::IPV6, EtherType::IPV6.0.to_be_bytes()),
        };
        match self.forwarding {
            Expectation::Ipip => {
                require(protocol == inner_protocol, "not IP in IP")?;
                ip(payload)
            }
            Expectation::Gre => {
                require(protocol == IpNumber::GRE, "not GRE")?;
                ip(payload.strip_prefix(&[0, 0, high, low]).ok_or("wrong GRE header")?)
            }
            Expectation::Gue => {
                require(protocol == IpNumber::UDP, "not GUE")?;
                let udp = UdpSlice::from_slice(payload).or(Err("truncated UDP"))?;
                // A tunnel may leave its checksum out, over IPv6 too (RFC 6935).
                if udp.checksum() != 0 {
                    transport_checksum(outer)?;
                }
                // Variant 0 has a header; in variant 1 the packet follows directly.
                let body = udp.payload();
                ip(body.strip_prefix(&[0, inner_protocol.0, 0, 0]).unwrap_or(body))
            }
            _ => Ok(outer.clone()),
        }
    }
}

fn ip(bytes: &[u8]) -> Result<IpSlice<'_>, Defect> {
    let packet = IpSlice::from_slice(bytes).or(Err("malformed IP packet"))?;
    if let Some(header) = packet.ipv4().map(|packet| packet.header().to_header()) {
        require(header.calc_header_checksum() == header.header_checksum, "wrong IP checksum")?;
    }
    Ok(packet)
}

fn flow_number(packet: &IpSlice, protocol: Protocol) -> Option<u32> {
    let segment = packet.payload().payload;
    let word = |at: usize| Some(u32::from_be_bytes(*segment.get(at..)?.first_chunk()?));
    match (protocol, packet.ipv6()) {
        (Protocol::Udp, Some(v6)) => {
            Some(v6.header().flow_label().value() << 16 | word(6)? & 0xffff)
        }
        (Protocol::Udp, None) => word(8),
        (Protocol::Tcp, _) => word(4),
        (Protocol::Sctp, _) => {
            let is_init = *segment.get(12)? == 1;
            word(if is_init { 16 } else { 4 })?.checked_sub(1)
        }
    }
}

fn transport_checksum(packet: &IpSlice) -> Result<(), Defect> {
    let segment = packet.payload().payload;
    let addresses = (packet.source_addr(), packet.destination_addr());
    macro_rules! matches_its_checksum {
        ($slice:ident) => {{
            let slice = $slice::from_slice(segment).or(Err("truncated transport header"))?;
            let (header, payload) = (slice.to_header(), slice.payload());
            let wanted = match addresses {
                (IpAddr::V4(from), IpAddr::V4(to)) => {
                    header.calc_checksum_ipv4_raw(from.octets(), to.octets(), payload).ok()
                }
                (IpAddr::V6(from), IpAddr::V6(to)) => {
                    header.calc_checksum_ipv6_raw(from.octets(), to.octets(), payload).ok()
                }
                _ => None,
            };
            // One's complement has two zeros.
            wanted.is_some_and(|wanted| wanted % 0xffff == header.checksum % 0xffff)
        }};
    }
    let good = match packet.payload_ip_number() {
        IpNumber::TCP => matches_its_checksum!(TcpSlice),
        IpNumber::UDP => matches_its_checksum!(UdpSlice) && segment[6..8] != [0, 0],
        _ => {
            let crc =
                [&segment[..8], &[0; 4], &segment[12..]].into_iter().fold(0, crc32c::crc32c_append);
            crc.to_le_bytes() == segment[8..12]
        }
    };
    require(good, "wrong transport checksum")
}

fn require(condition: bool, fault: Defect) -> Result<(), Defect> {
    condition.then_some(()).ok_or(fault)
}

fn hex(bytes: &[u8], separator: &str) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(separator)
}

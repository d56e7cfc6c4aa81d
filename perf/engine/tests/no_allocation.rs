//! A worker neither allocates nor frees, whatever it is given.

use std::net::IpAddr;

use etherparse::{IpNumber, IpSlice, NetSlice, PacketBuilder, SlicedPacket, TransportSlice};
use sidelane_api::config::{Egress, Limits, Mode, Network, Quota, Service};
use sidelane_engine::{BURST, Balancer, Packet, Pool, Time, Worker};
use sidelane_engine_bench::buffers::{Buffer, Buffers};
use sidelane_engine_bench::setup::{self, Arms, VIPS};
use sidelane_packets::{Maker, Protocol, Scramble, Sizes, Stage, Traffic};

type Frame = Vec<u8>;
type Endpoint = (IpAddr, u16);

struct Rig {
    mode: Mode,
    arms: Arms,
    /// Where packets come from.
    port: usize,
    traffic: Traffic,
    balancer: Balancer,
    worker: Worker<Buffer>,
    now: Time,
}

fn rigs() -> impl Iterator<Item = Rig> {
    rigs_with(Arms::One).chain(rigs_with(Arms::Ports))
}

fn rigs_with(arms: Arms) -> impl Iterator<Item = Rig> {
    Mode::ALL.iter().flat_map(move |&mode| {
        VIPS.map(|vip| {
            let mut service = setup::service(mode).unwrap();
            let networks = arms.arrange(setup::network().unwrap(), &mut service, false);
            let mut balancer = setup::balancer(networks, service, 1000).unwrap();
            let (traffic, now) = (Traffic { vip, ..Traffic::default() }, Time::from_millis(1000));
            Rig { mode, arms, port: 0, traffic, worker: balancer.worker(), balancer, now }
        })
    })
}

impl Rig {
    /// Returns what was sent.
    #[track_caller]
    fn feed(&mut self, frames: &[Frame]) -> Vec<Frame> {
        let mut buffers = Buffers::default();
        let mut sent = Vec::new();
        for burst in frames.chunks(BURST).chain([&[][..]]) {
            let mut packets = Vec::with_capacity(4 * BURST);
            packets.extend(burst.iter().map(|frame| {
                let mut packet = buffers.allocate(frame.len()).unwrap();
                packet.head_mut().copy_from_slice(frame);
                packet
            }));
            let [mut crossing, mut resumed, mut resumed_crossing] =
                [(); 3].map(|()| Vec::with_capacity(4 * BURST));
            let heap = allocation_counter::measure(|| {
                self.worker.process(self.now, self.port, &mut packets, &mut buffers);
                self.worker.take_crossing(&mut packets, &mut crossing);
                self.worker.resume(self.now, self.port, &mut resumed, &mut buffers);
                self.worker.take_crossing(&mut resumed, &mut resumed_crossing);
                if burst.is_empty() {
                    self.worker.park();
                }
            });
            assert_eq!((heap.count_total, heap.count_current), (0, 0), "{}", self.name());
            let all = [packets, crossing, resumed, resumed_crossing];
            sent.extend(all.iter().flatten().map(|packet| packet.head().to_vec()));
        }
        sent
    }

    #[track_caller]
    fn expect(&mut self, frames: &[Frame], sent: usize) -> Vec<Frame> {
        let out = self.feed(frames);
        assert_eq!(out.len(), sent, "{}: {:?}", self.name(), self.balancer.drops());
        out
    }

    #[track_caller]
    fn expect_answer(&mut self, frame: Frame) {
        let before = self.balancer.totals().answered;
        self.expect(&[frame], 1);
        assert_eq!(self.balancer.totals().answered, before + 1, "{}", self.name());
    }

    fn name(&self) -> String {
        format!("{} to {}, arms: {:?}", self.mode, self.traffic.vip, self.arms)
    }

    /// Returns what was sent for a frame from the backends' network.
    #[track_caller]
    fn expect_from_behind(&mut self, frame: Frame) -> Frame {
        self.port = usize::from(self.arms == Arms::Ports);
        let sent = self.expect(&[frame], 1).remove(0);
        self.port = 0;
        sent
    }

    fn drops(&self, reason: &str) -> u64 {
        self.balancer.drops().iter().filter(|row| row.reason == reason).map(|row| row.packets).sum()
    }

    fn wait(&mut self, seconds: u64) {
        self.now = self.now + std::time::Duration::from_secs(seconds);
    }

    fn reconfigure(&mut self, change: impl FnOnce(&mut Network, &mut Service)) {
        let (mut network, mut service) =
            (setup::network().unwrap(), setup::service(self.mode).unwrap());
        change(&mut network, &mut service);
        let networks = self.arms.arrange(network, &mut service, false);
        self.balancer.replace(networks, vec![service], self.now).unwrap();
    }

    fn flows(&self, protocol: Protocol, stage: Stage, count: u32) -> Vec<Frame> {
        let mut maker = Maker::new(Traffic { protocol, sizes: Sizes::Mix, ..self.traffic }, stage);
        (0..count).map(|flow| maker.frame(flow)).collect()
    }

    fn datagram(&self, flow: u32, ttl: u8, payload: usize) -> Frame {
        udp(self.traffic.client(flow), (self.traffic.vip, 80), ttl, payload)
    }
}

fn ip(from: IpAddr, to: IpAddr, ttl: u8) -> etherparse::PacketBuilderStep<etherparse::IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(Traffic::CLIENT_MAC, Traffic::default().mac);
    match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), ttl),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), ttl),
        _ => unreachable!("one family a packet"),
    }
}

fn udp(from: Endpoint, to: Endpoint, ttl: u8, payload: usize) -> Frame {
    let mut frame = Vec::new();
    ip(from.0, to.0, ttl).udp(from.1, to.1).write(&mut frame, &vec![0; payload]).unwrap();
    frame
}

/// The source and the destination of a UDP frame.
fn ends(frame: &[u8]) -> [Endpoint; 2] {
    let sliced = SlicedPacket::from_ethernet(frame).unwrap();
    let (from, to): (IpAddr, IpAddr) = match sliced.net.unwrap() {
        NetSlice::Ipv4(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        NetSlice::Arp(_) => panic!("not IP"),
    };
    let Some(TransportSlice::Udp(ports)) = sliced.transport else { panic!("not UDP") };
    [(from, ports.source_port()), (to, ports.destination_port())]
}

/// Splits a datagram after 16 bytes of its UDP.
fn fragments(whole: &[u8], id: u8) -> [Frame; 2] {
    let packet = IpSlice::from_slice(&whole[14..]).unwrap();
    let (first, second) = packet.payload().payload.split_at(16);
    [(0, true, first), (2, false, second)].map(|(offset, more, part)| {
        let header = match &packet {
            IpSlice::Ipv4(packet) => {
                let mut header = packet.header().to_header();
                header.set_payload_len(part.len()).unwrap();
                (header.dont_fragment, header.more_fragments) = (false, more);
                (header.identification, header.fragment_offset) =
                    (id.into(), u16::from(offset).try_into().unwrap());
                header.header_checksum = header.calc_header_checksum();
                header.to_bytes().to_vec()
            }
            IpSlice::Ipv6(packet) => {
                let mut header = packet.header().to_header();
                header.next_header = IpNumber::IPV6_FRAGMENTATION_HEADER;
                header.payload_length = 8 + part.len() as u16;
                [&header.to_bytes()[..], &[17, 0, 0, offset << 3 | u8::from(more), 0, 0, 0, id]]
                    .concat()
            }
        };
        [&whole[..14], &header, part].concat()
    })
}

#[test]
fn new_and_established_flows_also_across_a_swap() {
    for mut rig in rigs() {
        for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
            rig.expect(&rig.flows(protocol, Stage::Opening, 100), 100);
            rig.wait(1);
            rig.expect(&rig.flows(protocol, Stage::Established, 100), 100);
        }
        rig.reconfigure(|_, service| service.backends.truncate(2));
        rig.expect(&rig.flows(Protocol::Udp, Stage::Established, 100), 100);
    }
}

#[test]
fn a_full_table() {
    for mut rig in rigs_with(Arms::One) {
        let frames = rig.flows(Protocol::Udp, Stage::Opening, 20_000);
        rig.feed(&frames[..10_000]);
        rig.wait(3);
        rig.feed(&frames[10_000..]);
        assert!(rig.balancer.totals().evicted > 0, "{}", rig.name());
    }
}

#[test]
fn fragments_in_order_reversed_and_abandoned() {
    for mut rig in rigs() {
        rig.expect(&fragments(&rig.datagram(1, 64, 100), 1), 2);
        let [first, second] = fragments(&rig.datagram(2, 64, 100), 2);
        rig.expect(&[second], 0);
        rig.now = rig.now + std::time::Duration::from_millis(5);
        rig.expect(&[first], 2);
        let [_, orphan] = fragments(&rig.datagram(3, 64, 100), 3);
        rig.expect(&[orphan], 0);
        assert_eq!(rig.balancer.totals().held, 1);
        rig.wait(120);
        rig.expect(&[], 0);
        assert_eq!(rig.balancer.totals().held, 0);
    }
}

#[test]
fn answers_to_ping_arp_and_ndp() {
    for mut rig in rigs() {
        let (client, mut ping, mut question) = (rig.traffic.client(0).0, Vec::new(), Vec::new());
        let to_vip = || ip(client, rig.traffic.vip, 255);
        match rig.traffic.vip {
            IpAddr::V4(vip) => {
                to_vip().icmpv4_echo_request(1, 1).write(&mut ping, b"ping").unwrap();
                let (mac, request) = (Traffic::CLIENT_MAC, [8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
                question = [
                    &[0xff; 6],
                    &mac[..],
                    &request,
                    &mac,
                    &[10, 0, 0, 150],
                    &[0; 6],
                    &vip.octets(),
                ]
                .concat();
            }
            IpAddr::V6(vip) => {
                to_vip().icmpv6_echo_request(1, 1).write(&mut ping, b"ping").unwrap();
                let body = [&vip.octets()[..], &[1, 1], &Traffic::CLIENT_MAC].concat();
                to_vip().icmpv6_raw(135, 0, [0; 4]).write(&mut question, &body).unwrap();
            }
        }
        rig.expect_answer(ping);
        rig.expect_answer(question);
    }
}

#[test]
fn errors_and_refusals() {
    for mut rig in rigs() {
        if rig.mode.is_tunnel() {
            let headers = if rig.traffic.vip.is_ipv4() { 28 } else { 48 };
            let full = rig.datagram(0, 64, 1500 - headers);
            rig.expect_answer(full);
        }
        if rig.mode.is_tunnel() && rig.traffic.vip.is_ipv4() {
            // The second fragment fills the MTU, and may be split again.
            let sent = rig.feed(&fragments(&rig.datagram(1, 64, 1488), 1));
            assert!(sent.len() > 2, "{}", rig.name());
        }
        if rig.mode.is_nat() {
            rig.expect_answer(rig.datagram(2, 1, 10));
        }
        rig.reconfigure(|_, service| service.backends.clear());
        for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
            rig.expect_answer(rig.flows(protocol, Stage::Opening, 10).remove(9));
        }
    }
}

#[test]
fn replies_under_nat() {
    for mut rig in rigs().filter(|rig| rig.mode.is_nat()) {
        let request = rig.expect(&[rig.datagram(0, 64, 10)], 1).remove(0);
        let [from, to] = ends(&request);
        rig.expect_from_behind(udp(to, from, 64, 10));
        assert_eq!(rig.balancer.totals().forwarded, 2);
    }
}

#[test]
fn crossing_to_another_vlan_and_replies_that_cross_back() {
    for mut rig in rigs_with(Arms::Vlans) {
        rig.expect(&rig.flows(Protocol::Udp, Stage::Established, 100), 100);
    }
    for mut rig in rigs_with(Arms::Ports).filter(|rig| !rig.mode.is_nat()) {
        rig.expect_from_behind(udp((rig.traffic.vip, 80), rig.traffic.client(0), 64, 10));
        assert_eq!(rig.balancer.totals().forwarded, 1);
    }
}

#[test]
fn egress_and_its_answers() {
    for mut rig in rigs() {
        let to = setup::allow_list(2).unwrap();
        rig.reconfigure(|_, service| service.egress = Some(Egress { to, source: Vec::new() }));
        let backend = if rig.traffic.vip.is_ipv4() { "10.0.0.1" } else { "fd00::1" };
        let (backend, peer) = ((backend.parse().unwrap(), 5000), rig.traffic.client(0));
        for _ in 0..2 {
            let [from, to] = ends(&rig.expect_from_behind(udp(backend, peer, 64, 10)));
            assert_eq!((from.0, to), (rig.traffic.vip, peer), "{}", rig.name());
            rig.expect(&[udp(peer, from, 64, 10)], 1);
        }
        assert_eq!(rig.balancer.totals().forwarded, 4, "{}", rig.name());
    }
}

#[test]
fn clients_that_are_not_allowed_or_are_beyond_a_limit() {
    type Restriction = fn(&mut Service);
    let restrictions: [(&str, Restriction); 4] = [
        ("not_allowed", |it| it.allow = Some(setup::allow_list(100).unwrap().split_off(2))),
        ("connection_limit", |it| {
            it.limits = Some(Limits { connections: Some(1), new_per_second: None })
        }),
        ("new_flow_limit", |it| {
            it.limits = Some(Limits { connections: None, new_per_second: Some(1) })
        }),
        ("quota", |it| it.quota = Some(Quota { name: "all".into(), connections: 1 })),
    ];
    for mut rig in rigs_with(Arms::Ports) {
        for (reason, restrict) in restrictions {
            rig.reconfigure(|_, service| restrict(service));
            for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
                rig.feed(&rig.flows(protocol, Stage::Opening, 20));
            }
            assert!(rig.drops(reason) > 0, "{reason}: {}", rig.name());
        }
    }
}

#[test]
fn waiting_for_a_neighbor() {
    for mut rig in rigs() {
        rig.reconfigure(|network, service| {
            service.backends.truncate(1);
            service.backends[0].addresses =
                ["10.0.0.150", "fd00::150"].map(|text| text.parse().unwrap()).into();
            network.neighbors.clear();
        });
        rig.expect(&rig.flows(Protocol::Udp, Stage::Opening, 4), 0);
        assert_eq!(rig.balancer.totals().held, 4, "{}", rig.name());
        rig.wait(60);
        rig.expect(&[], 0);
        assert_eq!(rig.balancer.totals().held, 0, "{}", rig.name());
    }
}

#[test]
fn damaged_and_short_frames() {
    let mut scramble = Scramble::seeded(1);
    for mut rig in rigs() {
        for protocol in [Protocol::Tcp, Protocol::Udp, Protocol::Sctp] {
            let mut frames = rig.flows(protocol, Stage::Opening, 500);
            for frame in &mut frames {
                frame[scramble.below(64) as usize] = scramble.below(256) as u8;
                frame.truncate(scramble.below(200) as usize);
            }
            rig.feed(&frames);
        }
        assert!(rig.balancer.totals().dropped > 0);
    }
}

//! Translation. Every frame is compared with one whose checksums were computed in full.

use std::collections::HashSet;
use std::net::SocketAddr;

use fastrand::Rng;
use sidelane_api::config::{Mode, PortRange, Protocol, Service, ServicePort};
use sidelane_engine::DropReason;

use crate::rig::*;

/// Calls `test` with a random open flow of each translated kind, as it is before and after the
/// balancer, many times over.
fn for_flows(mut test: impl FnMut(&mut Rig, &mut Rng, Mode, Message, Message)) {
    let (mut rig, mut rng) = (Rig::replay(10_000, every_service(0..3)), Rng::with_seed(2));
    let kinds: Vec<_> = kinds().into_iter().filter(|kind| kind.mode.is_nat()).collect();
    for kind in kinds.iter().cycle().take(40 * kinds.len()) {
        let mut request = kind.message(rng.u32(..1 << 30));
        request.payload = (0..rng.usize(16..400)).map(|_| rng.u8(..)).collect();
        request.hops = rng.u8(2..);
        rig.forward(&request.with(Step::Open));
        let translated = rig.forward(&request);
        test(&mut rig, &mut rng, kind.mode, request, translated);
        rig.wait(10);
    }
    assert_eq!(rig.totals().dropped, 0);
}

#[test]
fn there_and_back_restores_the_packet() {
    for_flows(|rig, _, mode, request, translated| {
        let family = Family::of(request.from.ip());
        let backend = translated.link.to.0[5];
        let source = SocketAddr::new(family.own(), translated.from.port());
        let expected = Message {
            link: Link { to: backend_mac(backend), from: BALANCER_MAC, ..request.link },
            from: if mode == Mode::Dnat { request.from } else { source },
            to: SocketAddr::new(family.backend(backend), TARGET_PORT),
            hops: request.hops - 1,
            ..request.clone()
        };
        assert_eq!(translated, expected);

        let echo = Message { payload: request.payload.clone(), ..translated.reply() };
        let expected = Message {
            link: Link { to: ROUTER_MAC, from: BALANCER_MAC, ..request.link },
            from: request.to,
            to: request.from,
            hops: echo.hops - 1,
            ..request
        };
        assert_eq!(rig.forward(&echo), expected);
    });
}

#[test]
fn new_flows_in_one_burst_each_get_their_own_target_port() {
    let targets = |vip: u8| [(80, 8000 + u16::from(vip)), (81, 9000 + u16::from(vip))];
    let with_ports = |vip| {
        let port = |(port, target)| ServicePort {
            protocol: Protocol::Udp,
            port: PortRange::single(port),
            target_port: Some(target),
        };
        Service { ports: targets(vip).map(port).into(), ..service(vip, Mode::FullNat, 0..3) }
    };
    let (mut rig, mut rng) =
        (Rig::replay(10_000, [0, 1].map(with_ports).into()), Rng::with_seed(3));
    for family in Family::ALL {
        let open = |client| {
            let vip = rng.u8(..2);
            let (port, target) = targets(vip)[rng.usize(..2)];
            let to = SocketAddr::new(family.vip(vip).ip(), port);
            (Message::new(Protocol::Udp, family.client(client), to).frame(), target)
        };
        let (frames, expected): (Vec<_>, Vec<_>) = (0..200).map(open).unzip();
        let sent = rig.send_all(frames);
        let reached: Vec<_> = sent.iter().map(|frame| Message::parse(frame).to.port()).collect();
        assert_eq!(reached, expected);
    }
}

#[test]
fn an_icmp_error_quotes_what_its_receiver_sent() {
    for_flows(|rig, rng, mode, request, translated| {
        let reply = translated.reply();
        let restored = rig.forward(&reply);
        let (client, vip) = (request.from.ip(), request.to.ip());
        let sender_for_backend = if mode == Mode::Dnat { client } else { translated.from.ip() };
        for (sent, arrived, sender) in
            [(request, translated, vip), (reply, restored, sender_for_backend)]
        {
            let original = Message { hops: arrived.hops, ..sent.clone() }.datagram();
            // From the least that a router quotes. A checksum is either whole or left out.
            let header = if client.is_ipv4() { 20 } else { 40 };
            let length =
                if rng.bool() { header + 8 } else { rng.usize(header + 18..=original.len()) };
            let error =
                too_big(arrived.to.ip(), arrived.from.ip(), 9, &arrived.datagram()[..length]);
            let expected = too_big(sender, sent.from.ip(), 8, &original[..length]);
            let link = Link { to: sent.link.from, from: BALANCER_MAC, ..sent.link };
            assert_eq!(rig.send(&sent.link.carry(&error)), [link.carry(&expected)], "{sent:?}");
        }
    });
}

#[test]
fn a_bad_checksum_stays_bad() {
    for_flows(|rig, _, _, request, translated| {
        let [damaged, expected] = [request, translated].map(|message| {
            let mut frame = message.frame();
            *frame.iter_mut().nth_back(4).unwrap() ^= 0x10;
            frame
        });
        assert_eq!(rig.send(&damaged), [expected]);
    });
}

#[test]
fn udp_has_a_zero_checksum_only_if_it_came_with_one() {
    const CHECKSUM: std::ops::Range<usize> = 40..42;
    let mut rig = Rig::replay(100, vec![service(0, Mode::FullNat, 0..1)]);
    let mut request = Kind::new(Mode::FullNat, Family::V4, Protocol::Udp).message(0);
    request.payload = vec![0, 0];
    let mut translated = rig.forward(&request).frame();

    // A packet that has its checksum as data as well sums to zero.
    let tuned = Message { payload: translated[CHECKSUM].into(), ..request.clone() };
    assert_eq!(rig.forward(&tuned).frame()[CHECKSUM], [0xff, 0xff]);

    let mut unchecked = request.frame();
    unchecked[CHECKSUM].fill(0);
    translated[CHECKSUM].fill(0);
    assert_eq!(rig.send(&unchecked), [translated]);
}

#[test]
fn ports_are_never_shared_and_return_when_their_flows_expire() {
    const PORTS: usize = 65_536 - 1024;
    let mut rig = Rig::replay(200_000, vec![service(0, Mode::FullNat, 0..1)]);
    let kind = Kind::new(Mode::FullNat, Family::V4, Protocol::Udp);
    let sent = rig.send_all((0..66_000).map(|client| kind.message(client).frame()));
    let ports: HashSet<_> = sent.iter().map(|frame| &frame[34..36]).collect();
    assert_eq!(ports.len(), sent.len());
    assert!((PORTS * 99 / 100..=PORTS).contains(&sent.len()), "{} ports", sent.len());
    assert_eq!(rig.dropped(DropReason::NatPortsExhausted), 66_000 - sent.len() as u64);

    rig.wait(62_000);
    assert_eq!(
        rig.send_all((70_000..71_000).map(|client| kind.message(client).frame())).len(),
        1000
    );
}

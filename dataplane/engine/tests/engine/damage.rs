//! Whatever comes in, nothing panics and every packet is accounted for.

use etherparse::IpNumber;
use fastrand::Rng;
use sidelane_api::config::{Protocol, Service};
use sidelane_api::messages::Totals;
use sidelane_engine::{BURST, DropReason};

use crate::rig::*;

/// Values at which parsers take another turn: lengths, protocols, versions and message types.
const TELLING: [u8; 24] = [
    0, 1, 2, 3, 4, 5, 6, 8, 10, 17, 41, 43, 44, 47, 51, 58, 60, 0x45, 0x4f, 0x60, 0x81, 132, 135,
    255,
];

/// Good frames of every sort that concerns this kind of flow.
fn samples(rig: &mut Rig, kind: Kind, client: u32) -> Vec<Vec<u8>> {
    let message = Message { payload: vec![7; 60], ..kind.message(client) };
    let (from, vip, family, link) = (message.from.ip(), message.to.ip(), kind.family, message.link);
    let mut frames: Vec<_> =
        [Step::Open, Step::Data, Step::Close].map(|step| message.with(step).frame()).into();
    let sent = rig.send_all(frames[..2].to_vec());
    frames.extend(fragments(&message, client as u16));
    frames.push(Message { payload: vec![7; 1440], ..message.clone() }.frame());
    frames.push(link.carry(&ping(from, vip)));
    frames.push(link.carry(&too_big(family.router(), vip, 9, &message.reply().datagram())));
    frames.push(Discovery::Question { about: vip, from }.frame(ROUTER_MAC, vip));
    frames
        .push(Discovery::Claim { address: family.backend(9) }.frame(backend_mac(9), family.own()));

    let whole = message.datagram();
    let ip = etherparse::IpSlice::from_slice(&whole).unwrap();
    let options = [&[ip.payload().ip_number.0, 0, 1, 4, 0, 0, 0, 0], ip.payload().payload].concat();
    frames.push(link.carry(&datagram(from, vip, 9, IpNumber::IPV6_DESTINATION_OPTIONS, &options)));
    if kind.protocol == Protocol::Sctp {
        frames.push(link.carry(&datagram(
            from,
            vip,
            9,
            IpNumber::SCTP,
            &init_with_parameters(&message),
        )));
    }

    let (_, forwarded) = Link::parse(&sent[1]);
    let source = etherparse::IpSlice::from_slice(forwarded).unwrap().source_addr();
    let router = Family::of(source).router();
    frames.push(link.carry(&too_big(router, source, 9, forwarded)));
    if kind.mode.is_nat() {
        let reply = Message { payload: vec![7; 60], ..Message::parse(&sent[1]).reply() };
        frames.extend([Step::Open, Step::Data, Step::Close].map(|step| reply.with(step).frame()));
        frames.extend(fragments(&reply, client as u16));
    }
    frames
}

/// An INIT that lists an address of each family, and an extension.
fn init_with_parameters(message: &Message) -> Vec<u8> {
    let init = message.with(Step::Open).datagram();
    let v6 = octets(Family::V6.client(0).ip());
    let parameters =
        [&[0, 5, 0, 8, 10, 2, 9, 9, 0, 6, 0, 20][..], &v6, &[0x80, 8, 0, 6, 0xc1, 64, 0, 0]];
    let mut packet = [&init[init.len() - 32..], &parameters.concat()].concat();
    packet[15] = packet.len() as u8 - 14;
    packet
}

fn damaged(rng: &mut Rng, samples: &[Vec<u8>]) -> Chain {
    let mut frame = rng.choice(samples).unwrap().clone();
    for _ in 0..rng.u8(..4) {
        let at = rng.usize(..frame.len().clamp(1, 140));
        match (rng.u8(..20), frame.get_mut(at)) {
            (0..7, Some(byte)) => *byte = rng.choice(TELLING).unwrap(),
            (7..11, Some(byte)) => *byte ^= 1 << rng.u8(..8),
            (11..15, Some(byte)) => *byte = byte.wrapping_add_signed(rng.i8(-16..=16)),
            (15, Some(_)) => rng.fill(&mut frame[at..]),
            (16, _) => frame.truncate(at),
            (17, _) => frame.truncate(rng.usize(..=frame.len())),
            _ => {
                let other = rng.choice(samples).unwrap();
                frame.truncate(at);
                frame.extend(other.iter().skip(rng.choice([at, 14, 34, 54]).unwrap()));
            }
        }
    }
    let cut = if rng.u8(..8) == 0 { rng.usize(..=frame.len()) } else { 0 };
    Chain::cut(&frame, &[cut])
}

/// Every service with backends that are known, unresolved or missing, by chance.
fn services(rng: &mut Rng) -> Vec<Service> {
    let vary = |mut service: Service| match rng.u8(..8) {
        0 => Service { backends: Vec::new(), ..service },
        1 => without_macs(Service { backends: vec![backend(8), backend(9)], ..service }),
        _ => {
            service.multihoming = Some(service.tracking() && rng.bool());
            tunnelled_over(rng.choice(Family::ALL).unwrap(), service)
        }
    };
    every_service(0..3).into_iter().map(vary).collect()
}

#[test]
fn the_counters_add_up_under_damaged_frames() {
    // The smaller table is full most of the time.
    for (seed, connections) in [(4, 10_000), (5, 100)] {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::replay(connections, every_service(0..3));
        let samples: Vec<_> =
            (0..).zip(kinds()).flat_map(|(client, kind)| samples(&mut rig, kind, client)).collect();
        let before = rig.totals();
        let (mut received, mut sent) = (0, 0);
        for round in 1..=1200 {
            if round % 100 == 0 {
                rig.apply(services(&mut rng));
            }
            let burst: Vec<_> =
                (0..rng.usize(..=BURST)).map(|_| damaged(&mut rng, &samples)).collect();
            received += burst.len() as u64;
            sent += (rig.burst(burst).len() + rig.tick().len()) as u64;
            rig.wait(rng.u64(..100));
        }
        rig.worker.abandon_held();

        let totals = rig.totals();
        let output = |totals: &Totals| totals.forwarded + totals.answered + totals.generated;
        assert_eq!((totals.received - before.received, totals.held), (received, 0));
        assert_eq!(output(&totals) - output(&before), sent);
        assert!(totals.forwarded > received / 5 && totals.dropped > received / 5, "{totals:?}");
    }
}

#[test]
fn what_the_device_refuses_counts_as_dropped() {
    let mut rig = Rig::replay(1000, every_service(0..3));
    let sent =
        rig.send_all(kinds().into_iter().map(|kind| kind.message(0).with(Step::Open).frame()));
    rig.worker.unsent(0, 10);
    assert_eq!(rig.totals().forwarded, sent.len() as u64 - 10);
    assert_eq!(rig.dropped(DropReason::TxFull), 10);
}

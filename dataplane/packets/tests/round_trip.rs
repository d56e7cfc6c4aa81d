use std::collections::HashSet;

use sidelane_packets::{
    Arrival, Checker, Expectation, Maker, Protocol, Sizes, Stage, Stamp, Stamper, Traffic,
};

fn every_traffic() -> impl Iterator<Item = Traffic> {
    ["198.18.0.1", "2001:db8::1"].into_iter().flat_map(|vip| {
        [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(|protocol| Traffic {
            protocol,
            vip: vip.parse().unwrap(),
            vips: 2000,
            sizes: Sizes::Mix,
            ..Traffic::default()
        })
    })
}

fn sent_to(backend: u8, mut frame: Vec<u8>) -> Vec<u8> {
    frame[4..6].copy_from_slice(&[1, backend]);
    frame
}

#[test]
fn frames_are_valid_and_can_be_traced_to_their_flows() {
    for traffic in every_traffic() {
        let mut checker = Checker::new(traffic, Expectation::Dsr);
        checker.remember(1_000_000);
        for stage in [Stage::Opening, Stage::Established] {
            let mut maker = Maker::new(traffic, stage);
            for flow in (0..1_000_000).step_by(1000) {
                checker.check(&sent_to(flow as u8, maker.frame(flow)));
            }
        }
        let found = checker.take_findings();
        assert_eq!(found.first_fault, None, "{traffic:?}");
        assert_eq!((found.checked, found.compared, found.moved), (2000, 1000, 0));
    }
}

#[test]
fn small_frames_are_as_short_as_their_headers_allow() {
    let lengths = every_traffic().map(|traffic| {
        Maker::new(Traffic { sizes: Sizes::Small, ..traffic }, Stage::Established).frame(0).len()
    });
    assert_eq!(lengths.collect::<Vec<_>>(), [64, 64, 64, 74, 64, 82]);
}

#[test]
fn flows_are_distinct_and_reach_every_vip() {
    let traffic = every_traffic().next().unwrap();
    let clients: HashSet<_> = (0..100_000).map(|flow| traffic.client(flow)).collect();
    let vips: HashSet<_> = (0..100_000).map(|flow| traffic.vip_of(flow)).collect();
    assert_eq!((clients.len(), vips.len()), (100_000, 2000));
}

#[test]
fn damage_a_missing_rewrite_and_a_move_are_noticed() {
    for traffic in every_traffic() {
        let frame = Maker::new(traffic, Stage::Established).frame(7);
        let mut checker = Checker::new(traffic, Expectation::Dsr);
        checker.remember(8);
        let mut damaged = sent_to(1, frame.clone());
        damaged[60] ^= 1;
        for frame in [damaged, frame.clone(), sent_to(1, frame.clone()), sent_to(2, frame.clone())]
        {
            checker.check(&frame);
        }
        let found = checker.take_findings();
        assert_eq!((found.bad, found.moved, found.backends.len()), (2, 1, 2), "{traffic:?}");

        use Expectation::*;
        for forwarding in [Ipip, Gre, Gue, Dnat, FullNat] {
            let mut checker = Checker::new(traffic, forwarding);
            checker.check(&sent_to(1, frame.clone()));
            assert_eq!(checker.take_findings().bad, 1, "{forwarding:?}");
        }
    }
}

#[test]
fn stamped_frames_of_any_length_stay_valid_and_are_recognised() {
    let sizes = (64..100).chain([1513, 9000]).map(Sizes::Exactly).chain([Sizes::Mix]);
    for traffic in sizes.flat_map(|sizes| every_traffic().map(move |it| Traffic { sizes, ..it })) {
        let mut checker = Checker::new(traffic, Expectation::Dsr);
        for stage in [Stage::Opening, Stage::Established] {
            let mut stamper = Stamper::new(traffic, stage, 7);
            for flow in (0..1_000_000_u32).step_by(50_021) {
                let time = flow.wrapping_mul(0x9e37_79b1);
                let mut room = vec![0xff; stamper.longest()];
                let mut buffers = [&mut room[..]];
                stamper.write(&[flow], time, &mut buffers);
                assert_eq!(Arrival::of(buffers[0], &traffic, 7), None, "it is not forwarded yet");

                let frame = sent_to(1, buffers[0].to_vec());
                checker.check(&frame);
                assert_eq!(Arrival::of(&frame, &traffic, 8), None, "it is of another run");
                let Some(Arrival::Forwarded(stamp, _)) = Arrival::of(&frame, &traffic, 7) else {
                    panic!("{traffic:?} is not recognised");
                };
                assert_eq!(stamp, Stamp { run: 7, flow, time });
            }
        }
        assert_eq!(checker.take_findings().first_fault, None, "{traffic:?}");
    }
}

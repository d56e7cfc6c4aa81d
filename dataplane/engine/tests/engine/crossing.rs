//! Frames that leave by another port.

use sidelane_api::config::{Mac, Mode, Network, Protocol, Service};
use sidelane_engine::{Attachment, BURST, Balancer, PortInfo, Settings, Time, Vectors};

use crate::rig::*;

const PORTS: [&str; 3] = ["wire", "left", "right"];

/// Service N has its backends on port N, so the first has one arm.
fn balancer(mode: Mode) -> Balancer {
    let ports = PORTS.map(|name| PortInfo { name: name.into(), mac: BALANCER_MAC });
    let settings =
        Settings { hash_seed: 0, connections: 1000, attachment: Attachment::Ports(ports.into()) };
    let on = |name: &str| Network {
        name: name.into(),
        port: Some(name.into()),
        mtu: Some(1280),
        ..network(None)
    };
    let behind = |number: u8| Service {
        network: Some(PORTS[0].into()),
        backend_network: Some(PORTS[usize::from(number)].into()),
        ..service(number, mode, [number])
    };
    let mut balancer = Balancer::new(settings).unwrap();
    balancer
        .replace(PORTS.map(on).into(), (0..3).map(behind).collect(), Time::from_millis(0))
        .unwrap();
    balancer
}

#[test]
fn each_frame_of_a_mixed_burst_leaves_by_its_own_port_in_order() {
    for (mode, vectors) in [Mode::Dsr, Mode::FullNat]
        .into_iter()
        .flat_map(|mode| [None, Vectors::supported().next()].map(|it| (mode, it)))
    {
        let (mut rng, mut balancer) = (fastrand::Rng::with_seed(1), balancer(mode));
        let mut worker = balancer.worker().with_vectors(vectors);
        for round in 0..60 {
            let (variety, has_oddities) = (round % 3 + 1, round % 2 == 1);
            let (mut frames, mut expected) =
                (Vec::with_capacity(4 * BURST), [const { Vec::new() }; 3]);
            for number in 0..rng.u8(1..) {
                let vip = 2 - rng.u8(..variety);
                let kind = Kind { vip, ..Kind::new(mode, Family::V4, Protocol::Udp) };
                let mut message =
                    Message { payload: vec![number; 40], ..kind.message(rng.u32(..20)) };
                let (is_stray, is_split) =
                    (has_oddities && rng.u8(..9) == 0, has_oddities && rng.u8(..9) == 0);
                if is_stray {
                    message.to.set_port(9);
                }
                let pieces = if is_split && !is_stray {
                    fragments(&message, round.into()).into()
                } else {
                    vec![message.frame()]
                };
                for piece in pieces.iter().take(BURST - frames.len()) {
                    frames.push(Chain::whole(piece));
                    expected[usize::from(vip)]
                        .extend((!is_stray).then_some((backend_mac(vip), number)));
                }
            }
            worker.process(Time::from_millis(round.into()), 0, &mut frames, &mut Chains);
            let seen = |frames: &[Chain]| -> Vec<(Mac, u8)> {
                frames
                    .iter()
                    .map(Chain::to_vec)
                    .map(|it| (Link::parse(&it).0.to, it[it.len() - 1]))
                    .collect()
            };
            let (mut sent, mut crossing) =
                ([const { Vec::new() }; 3], Vec::with_capacity(4 * BURST));
            while let Some(port) = worker.take_crossing(&mut frames, &mut crossing) {
                sent[port].extend(seen(&crossing));
                crossing.clear();
            }
            sent[0].extend(seen(&frames));
            assert_eq!(sent, expected, "round {round} in {mode}");
        }
    }
}

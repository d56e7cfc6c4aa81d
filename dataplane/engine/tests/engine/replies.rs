//! Replies from a VIP, many to a burst, where the backends' network has no route to the clients.

use std::net::{IpAddr, SocketAddr};

use sidelane_api::config::{Mac, Mode, Neighbor, Network, Protocol, Route, Service};

use crate::rig::*;

const OTHER_ROUTER_MAC: Mac = Mac([2, 0, 0, 0, 9, 9]);
/// The first clients of their addresses.
const USUAL: u32 = 0;
const BEHIND_OTHER_ROUTER: u32 = 50_000;
const NOT_ALLOWED_BY_SECOND: u32 = 100_000;

fn rig() -> Rig {
    let (mut outside, inside) = (network(None), Network { routes: vec![], ..network(VLANS[1]) });
    for family in Family::ALL {
        let (client, address) = (family.client(BEHIND_OTHER_ROUTER).ip(), family.backend(200));
        outside.routes.push(Route { to: client.into(), via: Some(address) });
        outside.neighbors.push(Neighbor { address, mac: OTHER_ROUTER_MAC });
    }
    let allowed = |family: Family| [USUAL, BEHIND_OTHER_ROUTER].map(|it| family.client(it).ip());
    let prefix = |address: IpAddr| address.to_string().parse().unwrap();
    let across = |vip| Service {
        backend_network: Some(inside.name.clone()),
        allow: (vip == 1).then(|| Family::ALL.into_iter().flat_map(allowed).map(prefix).collect()),
        ..service(vip, Mode::Dsr, [0])
    };
    let (mut rig, services) = (Rig::replay(1000, vec![]), vec![across(0), across(1)]);
    rig.balancer.replace(vec![outside, inside], services, rig.now).unwrap();
    rig
}

#[test]
fn each_reply_of_a_burst_takes_its_own_route_and_no_stray_crosses() {
    let (mut rng, mut rig) = (fastrand::Rng::with_seed(1), rig());
    for (family, &protocol) in
        Family::ALL.into_iter().flat_map(|it| Protocol::ALL.iter().map(move |of| (it, of)))
    {
        let group: IpAddr =
            if family == Family::V4 { "224.1.1.1" } else { "ff0e::1" }.parse().unwrap();
        let (mut frames, mut expected) = (Vec::new(), Vec::new());
        for number in 0..250 {
            let client = rng.choice([USUAL, BEHIND_OTHER_ROUTER, NOT_ALLOWED_BY_SECOND]).unwrap();
            let vip = rng.u8(..2).min(number);
            let mut reply =
                Kind { vip, ..Kind::new(Mode::Dsr, family, protocol) }.message(client).reply();
            (reply.link, reply.payload) =
                (Link { vlan: VLANS[1], ..Link::INBOUND }, vec![number; 20]);
            let whole = reply.clone();
            match rng.u8(..12).min(number) {
                1 => reply.to = SocketAddr::new(family.vip(0).ip(), 9),
                2 => reply.to.set_ip(family.own()),
                3 => reply.to.set_ip(group),
                4 => reply.from.set_port(9),
                5 if protocol != Protocol::Udp => reply = reply.with(Step::Open),
                _ => {}
            }
            if reply == whole && (vip, client) != (1, NOT_ALLOWED_BY_SECOND) {
                let router =
                    if client == BEHIND_OTHER_ROUTER { OTHER_ROUTER_MAC } else { ROUTER_MAC };
                expected.push((router, reply.from, reply.to, reply.hops - 1, number));
            }
            frames.push(Chain::whole(&reply.frame()));
        }
        let sent = rig.burst(frames).into_iter().filter(|it| Link::parse(it).0.vlan.is_none());
        let sent = sent.map(|frame| Message::parse(&frame));
        let mut sent: Vec<_> =
            sent.map(|it| (it.link.to, it.from, it.to, it.hops, it.payload[0])).collect();
        sent.sort_by_key(|&(.., number)| number);
        assert_eq!(sent, expected, "{protocol} over {family:?}");
    }
}

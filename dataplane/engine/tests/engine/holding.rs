//! Packets that wait for a neighbour or for a fragment.

use std::net::SocketAddr;

use sidelane_api::config::{Mode, Protocol};
use sidelane_engine::DropReason;

use crate::rig::*;

/// The most packets that a worker holds.
const MOST: u64 = 1024;

/// Two services, each with its own backend that isn't resolved yet.
fn rig() -> Rig {
    let services = [0, 1].map(|number| without_macs(service(number, Mode::Dsr, [number])));
    Rig::live(10_000, services.into())
}

fn numbered(vip: u8, number: u32) -> Message {
    let kind = Kind { vip, ..Kind::new(Mode::Dsr, Family::V4, Protocol::Udp) };
    Message { payload: number.to_be_bytes().repeat(10), ..kind.message(0) }
}

fn frames(vip: u8, numbers: std::ops::Range<u32>) -> impl Iterator<Item = Vec<u8>> {
    numbers.map(move |number| numbered(vip, number).frame())
}

/// Lets a backend answer, and returns the numbers of the packets that it then gets.
fn resolve(rig: &mut Rig, backend: u8) -> Vec<u32> {
    let claim = Discovery::Claim { address: Family::V4.backend(backend) };
    rig.send(&claim.frame(backend_mac(backend), Family::V4.own()));
    numbers(rig, backend)
}

fn numbers(rig: &mut Rig, backend: u8) -> Vec<u32> {
    let sent = rig.run(200).into_iter().map(|(_, frame)| frame);
    let arrived = sent.filter(|frame| Link::parse(frame).0.to == backend_mac(backend));
    arrived
        .map(|frame| u32::from_be_bytes(*Message::parse(&frame).payload.first_chunk().unwrap()))
        .collect()
}

#[test]
fn held_packets_leave_in_their_order() {
    let mut rig = rig();
    // More than one call may add to a burst.
    assert_eq!(rig.send_all(frames(0, 0..500)).len(), 0);
    assert_eq!(rig.totals().held, 500);
    assert_eq!(resolve(&mut rig, 0), Vec::from_iter(0..500));
    assert_eq!(rig.totals().held, 0);
}

#[test]
fn held_packets_are_dropped_after_three_seconds() {
    let mut rig = rig();
    rig.send_all(frames(0, 0..5).chain([fragments(&numbered(1, 0), 1)[1].clone()]));
    rig.run(3000);
    assert_eq!(rig.totals().held, 6);
    rig.run(100);
    assert_eq!(
        [DropReason::Unresolved, DropReason::FragmentTimeout].map(|why| rig.dropped(why)),
        [5, 1]
    );
    assert_eq!(rig.totals().held, 0);
}

#[test]
fn held_packets_follow_a_change_of_backends() {
    let mut rig = rig();
    rig.send_all(frames(0, 0..5));
    rig.run(100);
    rig.apply(vec![service(0, Mode::Dsr, [2])]);
    assert_eq!(numbers(&mut rig, 2), Vec::from_iter(0..5));
}

#[test]
fn floods_for_a_dead_backend_and_of_fragments_leave_room_for_others() {
    let mut rig = rig();
    let flood = |rig: &mut Rig| {
        rig.send_all(frames(0, 0..2000));
        rig.send_all((0..2000).map(|id| fragments(&numbered(0, 0), id)[1].clone()));
        assert_eq!(rig.totals().held, MOST);
    };
    flood(&mut rig);
    rig.send_all(frames(1, 0..8));
    flood(&mut rig);
    assert_eq!(rig.dropped(DropReason::HoldFull), 8008 - MOST);
    assert_eq!(resolve(&mut rig, 1), Vec::from_iter(0..8));

    let [first, last] = fragments(&numbered(1, 0), 5000);
    assert_eq!(next_hops(&rig.send_all([last, first])), [backend_mac(1); 2]);
}

#[test]
fn a_reply_waits_for_a_client_on_the_link() {
    for family in Family::ALL {
        let mut rig = Rig::live(100, vec![service(0, Mode::FullNat, 0..1)]);
        let (client, mac) = (SocketAddr::new(family.backend(7), 5000), backend_mac(7));
        let translated = rig.forward(&Message::new(Protocol::Udp, client, family.vip(0)));
        assert_eq!(rig.send(&translated.reply().frame()).len(), 0);
        let question = Discovery::Question { about: client.ip(), from: family.own() };
        assert!(rig.tick().iter().any(|frame| Discovery::parse(frame) == Some(question)));

        rig.send(&Discovery::Claim { address: client.ip() }.frame(mac, family.own()));
        let reply = Message::parse(&rig.tick()[0]);
        assert_eq!((reply.link.to, reply.from, reply.to), (mac, family.vip(0), client));

        // One that has left is not asked for ever.
        rig.run(15_000);
        assert!(rig.balancer.neighbors().iter().all(|row| row.address != client.ip()));
    }
}

#[test]
fn a_datagram_that_has_waited_counts_once() {
    // Many new flows at once are opened in another way than a few.
    for (mode, flows) in
        [Mode::Dsr, Mode::Gre, Mode::FullNat].into_iter().flat_map(|it| [(it, 1), (it, 100)])
    {
        let mut rig = Rig::live(10_000, vec![without_macs(service(0, mode, [0]))]);
        let kind = Kind::new(mode, Family::V4, Protocol::Udp);
        assert!(rig.send_all((0..flows).map(|client| kind.message(client).frame())).is_empty());
        rig.send(
            &Discovery::Claim { address: Family::V4.backend(0) }
                .frame(backend_mac(0), Family::V4.own()),
        );
        rig.run(200);
        let states: Vec<_> = rig.connections().into_iter().map(|row| row.state).collect();
        assert_eq!(
            (rig.totals().forwarded, states),
            (flows.into(), vec!["new".into(); flows as usize])
        );
    }
}

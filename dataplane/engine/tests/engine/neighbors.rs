//! Resolving and announcing addresses on a port.

use std::net::{IpAddr, Ipv6Addr};

use sidelane_api::config::{Mac, Mode, Network, Protocol, Service};

use crate::rig::*;

const NEW_MAC: Mac = Mac([2, 0, 0, 0, 9, 9]);

fn unresolved() -> Service {
    without_macs(service(0, Mode::Dsr, 0..1))
}

/// A balancer whose one backend has just answered.
fn resolved(family: Family) -> Rig {
    let mut rig = Rig::live(100, vec![unresolved()]);
    rig.run(3000);
    answer(&mut rig, family, backend_mac(0));
    rig
}

fn answer(rig: &mut Rig, family: Family, mac: Mac) {
    rig.send(&Discovery::Claim { address: family.backend(0) }.frame(mac, family.own()));
    rig.tick();
}

/// When the balancer asks for the address within this time, and whether it asks everyone.
fn questions(rig: &mut Rig, address: IpAddr, millis: u64) -> Vec<(u64, bool)> {
    let is_question = |(_, frame): &(u64, Vec<u8>)| match Discovery::parse(frame) {
        Some(Discovery::Question { about, .. }) => about == address,
        _ => false,
    };
    let questions = rig.run(millis).into_iter().filter(is_question);
    questions.map(|(time, frame)| (time, !Link::parse(&frame).0.to.is_unicast())).collect()
}

fn announcements(rig: &mut Rig, address: IpAddr) -> Vec<u64> {
    let sent = rig.run(5000).into_iter().filter(|(_, frame)| Link::parse(frame).0.vlan.is_none());
    let claims =
        sent.filter(|(_, frame)| Discovery::parse(frame) == Some(Discovery::Claim { address }));
    claims.map(|(time, _)| time).collect()
}

fn next_hop(rig: &mut Rig, family: Family) -> Mac {
    rig.forward(&Kind::new(Mode::Dsr, family, Protocol::Udp).message(0)).link.to
}

fn state(rig: &Rig, address: IpAddr) -> Option<String> {
    rig.balancer.neighbors().into_iter().find(|row| row.address == address).map(|row| row.state)
}

#[test]
fn a_silent_backend_is_asked_ever_less_often_but_for_good() {
    for family in Family::ALL {
        let mut rig = Rig::live(100, vec![unresolved()]);
        let expected = [0, 250, 750, 1750, 3750, 7750, 11_750].map(|time| (time, true));
        assert_eq!(questions(&mut rig, family.backend(0), 12_000), expected);
        assert_eq!(state(&rig, family.backend(0)).unwrap(), "unresolved");
    }
}

#[test]
fn a_refresh_finds_a_changed_mac() {
    for family in Family::ALL {
        let mut rig = resolved(family);
        assert_eq!(state(&rig, family.backend(0)).unwrap(), "reachable");
        assert_eq!(
            questions(&mut rig, family.backend(0), 10_500),
            [(10_000, false), (10_250, true)]
        );
        assert_eq!(state(&rig, family.backend(0)).unwrap(), "stale");
        assert_eq!(next_hop(&mut rig, family), backend_mac(0));
        answer(&mut rig, family, NEW_MAC);
        assert_eq!(next_hop(&mut rig, family), NEW_MAC);
    }
}

#[test]
fn a_new_backend_on_an_old_address_is_looked_for_at_once() {
    for family in Family::ALL {
        let mut rig = resolved(family);
        let mut service = unresolved();
        service.backends[0].name = Some("successor".into());
        rig.apply(vec![service]);
        assert_eq!(questions(&mut rig, family.backend(0), 100), [(0, true)]);
    }
}

#[test]
fn a_network_that_moves_to_another_vlan_resolves_again() {
    let mut rig = resolved(Family::V4);
    let moved = Network { vlan: Some(8), ..network(None) };
    rig.balancer.replace(vec![moved], vec![unresolved()], rig.now).unwrap();
    assert_eq!(questions(&mut rig, Family::V4.backend(0), 100), [(0, true)]);
}

#[test]
fn other_changes_keep_what_was_learned() {
    let mut rig = resolved(Family::V4);
    rig.apply(vec![unresolved(), service(1, Mode::Dsr, 1..3)]);
    rig.apply(vec![Service { tracking: Some(false), ..unresolved() }]);
    assert_eq!(next_hop(&mut rig, Family::V4), backend_mac(0));
    assert_eq!(questions(&mut rig, Family::V4.backend(0), 5000), []);
}

#[test]
fn a_removed_backend_is_forgotten() {
    let mut rig = resolved(Family::V4);
    rig.apply(vec![]);
    assert_eq!(questions(&mut rig, Family::V4.backend(0), 30_000), []);
    assert_eq!(state(&rig, Family::V4.backend(0)), None);
}

#[test]
fn neither_a_static_mac_nor_another_network_is_overwritten() {
    let mut rig = resolved(Family::V4);
    let claim = |address| Discovery::Claim { address }.frame(NEW_MAC, Family::V4.own());
    let mut on_other_vlan = claim(Family::V4.backend(0));
    on_other_vlan.splice(12..12, [0x81, 0, 0, 7]);
    rig.send_all([claim(Family::V4.router()), on_other_vlan]);
    rig.tick();
    assert!(rig.balancer.neighbors().iter().all(|row| row.mac != Some(NEW_MAC)));
    assert_eq!(next_hop(&mut rig, Family::V4), backend_mac(0));
}

#[test]
fn an_address_is_announced_when_it_is_new_and_when_the_link_returns() {
    for family in Family::ALL {
        let vip = family.vip(0).ip();
        let mut rig = Rig::live(100, vec![service(0, Mode::Dsr, 0..1)]);
        assert_eq!(announcements(&mut rig, vip), [0, 1000, 2000]);
        rig.apply(vec![service(0, Mode::Dsr, 0..2), service(1, Mode::Dsr, 0..1)]);
        assert_eq!(announcements(&mut rig, vip), [0; 0]);
        rig.balancer.link_up(0, rig.now);
        assert_eq!(announcements(&mut rig, vip), [0, 1000, 2000]);

        rig.balancer.link_up(0, rig.now);
        rig.apply(vec![]);
        assert_eq!(announcements(&mut rig, vip), [0; 0]);
    }
}

fn on_link(number: u32) -> IpAddr {
    Ipv6Addr::from_bits(0xfd00 << 112 | 1 << 32 | u128::from(number)).into()
}

fn question_from(number: u32) -> Vec<u8> {
    let own = Family::V6.own();
    Discovery::Question { about: own, from: on_link(number) }.frame(NEW_MAC, own)
}

/// The backend's reply to a new client on the link.
fn reply_to(rig: &mut Rig, client: IpAddr) -> Vec<u8> {
    let request = Message::new(Protocol::Udp, (client, 4000).into(), Family::V6.vip(0));
    let seen = rig.forward(&request);
    Message::new(Protocol::Udp, seen.to, seen.from).frame()
}

fn is_served(rig: &mut Rig, client: IpAddr) -> bool {
    let (mac, reply) = (backend_mac(77), reply_to(rig, client));
    rig.send(&reply);
    let was_asked = !questions(rig, client, 1000).is_empty();
    rig.send(&Discovery::Claim { address: client }.frame(mac, Family::V6.own()));
    was_asked && next_hops(&rig.tick()).contains(&mac)
}

#[test]
fn strangers_who_ask_for_us_leave_room_for_a_client() {
    let mut rig = Rig::live(100, vec![service(0, Mode::FullNat, 0..1)]);
    for first in (0..70_000).step_by(2000) {
        rig.send_all((first..first + 2000).map(question_from));
        rig.tick();
    }
    assert!(rig.balancer.neighbors().len() < 5000);
    assert!(is_served(&mut rig, on_link(1 << 20)));
}

#[test]
fn clients_who_never_answer_leave_room_for_one_who_does() {
    let mut rig = Rig::replay(1_000_000, vec![service(0, Mode::FullNat, 0..1)]);
    let early = on_link(1 << 21);
    assert!(is_served(&mut rig, early));
    for first in (0..70_000).step_by(2000) {
        // One protocol's NAT ports would not suffice.
        let request = |number: u32| {
            let protocol = [Protocol::Udp, Protocol::Tcp][number as usize % 2];
            Message::new(protocol, (on_link(number), 4000).into(), Family::V6.vip(0)).frame()
        };
        let seen = rig.send_all((first..first + 2000).map(request));
        let seen = seen.iter().map(|frame| Message::parse(frame));
        rig.send_all(seen.map(|it| Message::new(it.protocol, it.to, it.from).frame()));
        rig.tick();
    }
    assert!((65_536..65_600).contains(&rig.balancer.neighbors().len()));
    let late = on_link(1 << 20);
    let reply = reply_to(&mut rig, late);
    rig.send(&reply);
    rig.tick();
    assert_eq!(state(&rig, late).unwrap(), "unresolved");
    assert_eq!(state(&rig, early).unwrap(), "reachable");
}

#[test]
fn an_answer_is_heard_through_a_flood_of_strangers() {
    let mut rig = Rig::live(100, vec![unresolved()]);
    rig.run(100);
    rig.send_all((0..10_000).map(question_from));
    answer(&mut rig, Family::V6, backend_mac(0));
    assert_eq!(next_hop(&mut rig, Family::V6), backend_mac(0));
}

#[test]
fn a_mac_that_does_not_override_is_taken_once_the_known_one_is_silent() {
    let (family, mut rig) = (Family::V6, resolved(Family::V6));
    let mut proxy = Discovery::Claim { address: family.backend(0) }.frame(NEW_MAC, family.own());
    // Clears Override, and moves the bit to a reserved field so that the checksum holds.
    (proxy[58], proxy[60]) = (0x40, 0x20);
    rig.send(&proxy);
    assert_eq!(questions(&mut rig, family.backend(0), 500).first().map(|it| it.1), Some(false));
    assert_eq!(next_hop(&mut rig, family), backend_mac(0));
    rig.run(3000);
    rig.send(&proxy);
    rig.tick();
    assert_eq!(next_hop(&mut rig, family), NEW_MAC);
}

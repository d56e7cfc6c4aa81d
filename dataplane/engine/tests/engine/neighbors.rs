//! Resolving and announcing addresses on a port.

use std::net::IpAddr;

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

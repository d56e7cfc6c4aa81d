//! How services share the tables, and flows the NAT ports.

use std::ops::Range;

use sidelane_api::config::{Mode, Protocol, Service};
use sidelane_engine::DropReason;

use crate::rig::*;

const CONNECTIONS: u32 = 1200;
const PORTS: u32 = 65_536 - 1024;

/// The same step from each of these clients, which are not those of [`Kind::message`]. Nothing on the way verifies the checksums.
fn frames(kind: Kind, clients: Range<u32>, step: Step) -> Vec<Vec<u8>> {
    let template = kind.message(0).with(step).frame();
    let end = template.len() - Link::parse(&template).1.len() + 20;
    let from = |client: u32| {
        let mut frame = template.clone();
        frame[end - 6..end - 4].copy_from_slice(&(0x100 + (client / 60_000) as u16).to_be_bytes());
        frame[end..end + 2].copy_from_slice(&(1024 + (client % 60_000) as u16).to_be_bytes());
        frame
    };
    clients.map(from).collect()
}

/// Opens connections as real ends do, and returns what their data becomes.
fn establish(rig: &mut Rig, kind: Kind, clients: Range<u32>) -> Vec<Vec<u8>> {
    let all = |step| clients.clone().map(move |client| kind.message(client).with(step).frame());
    let opened = rig.send_all(all(Step::Open));
    if kind.mode.is_nat() && kind.protocol == Protocol::Tcp {
        rig.send_all(
            opened.iter().map(|frame| Message::parse(frame).reply().with(Step::Open).frame()),
        );
    }
    let sent = rig.send_all(all(Step::Data));
    assert_eq!(sent.len(), clients.len(), "{kind:?}: {:?}", rig.balancer.drops());
    sent
}

fn data(rig: &mut Rig, kind: Kind, clients: Range<u32>) -> Vec<Vec<u8>> {
    rig.send_all(clients.map(|client| kind.message(client).frame()))
}

/// Two services on one network, and one on another.
fn tenants(mode: Mode, backends: Range<u8>) -> Vec<Service> {
    let mut services: Vec<_> = (0..3).map(|vip| service(vip, mode, backends.clone())).collect();
    services[2].network = Some(network(VLANS[1]).name);
    services
}

fn tenant(mode: Mode, protocol: Protocol, vip: u8) -> Kind {
    Kind { vip, vlan: VLANS[usize::from(vip == 2)], ..Kind::new(mode, Family::V4, protocol) }
}

#[test]
fn every_flow_up_to_connections_is_tracked() {
    const FLOWS: u32 = 20_000;
    for (mode, protocol) in modes_and_protocols() {
        let kind = Kind::new(mode, Family::V4, protocol);
        let mut rig = Rig::replay(FLOWS.into(), tenants(mode, 0..1));
        // They are never answered, and old enough to give way if there were a need.
        for first in (0..FLOWS).step_by(2000) {
            rig.send_all(frames(kind, first..first + 2000, Step::Open));
            rig.wait(2000);
            rig.tick();
        }
        rig.send_all(frames(kind, 0..FLOWS, Step::Data));
        // Two sweeps, which must keep the spilled entries within reach.
        rig.run(45_000);
        let (rows, totals) = (rig.connections(), rig.totals());
        assert_eq!((totals.untracked, totals.evicted, totals.dropped), (0, 0, 0), "{kind:?}");
        assert_eq!(
            rows.iter().filter(|row| row.state == "confirmed").count(),
            FLOWS as usize,
            "{kind:?}"
        );
    }
}

#[test]
fn a_flood_leaves_every_other_service_its_share() {
    use Step::{Close, Data, Open, Reset};
    let shapes: [&[Step]; 6] =
        [&[Open], &[Data], &[Data, Data], &[Open, Data], &[Open, Close], &[Open, Reset, Data]];
    for ((mode, protocol), shape) in
        modes_and_protocols().flat_map(|it| shapes.map(|shape| (it, shape)))
    {
        let mut rig = Rig::replay(CONNECTIONS.into(), tenants(mode, 0..1));
        let [flooded, beside, beyond] = [0, 1, 2].map(|vip| tenant(mode, protocol, vip));
        for &step in shape {
            rig.wait(1000);
            rig.send_all(frames(flooded, 0..5 * CONNECTIONS, step));
        }
        // The flood's entries are still young.
        let shares = [(beside, 0..CONNECTIONS / 4), (beyond, 0..CONNECTIONS / 2)];
        let before = shares.clone().map(|(kind, clients)| establish(&mut rig, kind, clients));
        rig.apply(tenants(mode, 0..9));
        rig.wait(100_000);
        for &step in shape {
            rig.wait(1000);
            rig.send_all(frames(flooded, 10_000..10_000 + 5 * CONNECTIONS, step));
        }
        let after = shares.map(|(kind, clients)| data(&mut rig, kind, clients));
        assert!(after == before, "{flooded:?}, {shape:?}");
        assert!(!rig.balancer.recount(), "{flooded:?}, {shape:?}");
    }
}

#[test]
fn a_flood_leaves_nothing_after_a_few_minutes() {
    let shapes: [&[Step]; 4] =
        [&[Step::Open; 3], &[Step::Data; 3], &[Step::Close; 2], &[Step::Reset]];
    for ((mode, protocol), shape) in
        modes_and_protocols().flat_map(|it| shapes.map(|shape| (it, shape)))
    {
        let kind = Kind::new(mode, Family::V4, protocol);
        let mut rig = Rig::replay(CONNECTIONS.into(), tenants(mode, 0..1));
        for &step in shape {
            rig.send_all(frames(kind, 60_000..60_000 + 5 * CONNECTIONS, step));
            rig.run(1000);
        }
        rig.wait(310_000);
        rig.tick();
        let tables = rig.balancer.fill(rig.now);
        assert!(tables.iter().all(|table| table.entries == 0), "{kind:?}, {shape:?}: {tables:?}");

        let before = establish(&mut rig, kind, 0..CONNECTIONS);
        rig.apply(tenants(mode, 0..9));
        rig.wait(290_000);
        assert!(data(&mut rig, kind, 0..CONNECTIONS) == before, "{kind:?}, {shape:?}");
    }
}

#[test]
fn a_few_half_closed_or_reset_connections_outlast_their_own_services_flood() {
    for step in [Step::Close, Step::Reset] {
        let kind = Kind::new(Mode::Dsr, Family::V4, Protocol::Tcp);
        let mut rig = Rig::replay(CONNECTIONS.into(), vec![service(0, Mode::Dsr, 0..1)]);
        let before = establish(&mut rig, kind, 0..200);
        rig.send_all((0..200).map(|client| kind.message(client).with(step).frame()));
        rig.apply(vec![service(0, Mode::Dsr, 0..9)]);
        for wave in 6..12 {
            rig.wait(3000);
            rig.send_all(frames(kind, wave * 10_000..wave * 10_000 + 5 * CONNECTIONS, Step::Open));
        }
        assert!(data(&mut rig, kind, 0..200) == before, "{step:?}");
    }
}

#[test]
fn a_whole_share_of_them_outlasts_another_networks_flood() {
    for (mode, step) in
        [(Mode::Dsr, Step::Close), (Mode::Dsr, Step::Reset), (Mode::FullNat, Step::Reset)]
    {
        let [flooded, _, kind] = [0, 1, 2].map(|vip| tenant(mode, Protocol::Tcp, vip));
        let mut rig = Rig::replay(CONNECTIONS.into(), tenants(mode, 0..1));
        let before = establish(&mut rig, kind, 0..CONNECTIONS / 2);
        rig.send_all((0..CONNECTIONS / 2).map(|client| kind.message(client).with(step).frame()));
        rig.apply(tenants(mode, 0..9));
        rig.wait(3000);
        rig.send_all(frames(flooded, 0..8 * CONNECTIONS, Step::Open));
        assert!(data(&mut rig, kind, 0..CONNECTIONS / 2) == before, "{mode} {step:?}");
    }
}

#[test]
fn short_connections_never_fill_a_table_that_sees_only_one_fin() {
    let kind = Kind::new(Mode::Dsr, Family::V4, Protocol::Tcp);
    let mut rig = Rig::replay(CONNECTIONS.into(), vec![service(0, Mode::Dsr, 0..1)]);
    let before = establish(&mut rig, kind, 0..CONNECTIONS / 2);
    rig.apply(vec![service(0, Mode::Dsr, 0..9)]);
    for first in (60_000..80_000).step_by(200) {
        for step in [Step::Open, Step::Data, Step::Close] {
            rig.send_all(frames(kind, first..first + 200, step));
        }
        rig.run(1000);
    }
    assert_eq!(rig.totals().untracked, 0);
    assert!(data(&mut rig, kind, 0..CONNECTIONS / 2) == before);
}

#[test]
fn ended_and_unanswered_flows_give_up_their_ports_and_open_ones_do_not() {
    const A_SECOND: u32 = 20_000;
    use Protocol::{Sctp, Tcp, Udp};
    use Step::{Close, Data, Open, Reset};
    let lives: [(Protocol, &[Step]); 6] = [
        (Tcp, &[Open]),
        (Tcp, &[Open, Data, Reset]),
        (Tcp, &[Data, Close]),
        (Udp, &[Data]),
        (Sctp, &[Open]),
        (Sctp, &[Open, Data, Close]),
    ];
    for (protocol, steps) in lives {
        let kind = Kind::new(Mode::FullNat, Family::V4, protocol);
        let mut rig = Rig::replay(200_000, vec![service(0, Mode::FullNat, 0..1)]);
        let before = establish(&mut rig, kind, 0..1000);
        for first in (60_000..60_000 + 2 * PORTS).step_by(A_SECOND as usize / 10) {
            for &step in steps {
                rig.send_all(frames(kind, first..first + A_SECOND / 10, step));
            }
            rig.wait(100);
        }
        assert_eq!(rig.totals().dropped, 0, "{protocol} {steps:?}: {:?}", rig.balancer.drops());
        assert!(data(&mut rig, kind, 0..1000) == before, "{protocol} {steps:?}");
    }
}

#[test]
fn an_unanswered_flow_keeps_its_port_while_others_are_free() {
    let kind = Kind::new(Mode::FullNat, Family::V4, Protocol::Udp);
    let mut rig = Rig::replay(200_000, vec![service(0, Mode::FullNat, 0..1)]);
    let mut before = Vec::new();
    for first in (0..60_000).step_by(6000) {
        before.extend(rig.send_all(frames(kind, first..first + 6000, Step::Data)));
        rig.wait(25_000);
    }
    assert!(rig.send_all(frames(kind, 0..60_000, Step::Data)) == before);

    // Now that all are repeated, it is the ports that run out, and the refusal says so.
    rig.wait(3000);
    let served = rig.send_all(frames(kind, 60_000..70_000, Step::Data)).len() as u64;
    assert_eq!(
        (rig.dropped(DropReason::NatPortsExhausted), rig.totals().dropped),
        (10_000 - served, 10_000 - served)
    );
    assert!((4000..=u64::from(PORTS) - 60_000).contains(&served), "{served}");
}

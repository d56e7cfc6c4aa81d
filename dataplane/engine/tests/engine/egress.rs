//! Egress over time: backends that fall silent, flows that are listed, flushed and limited.

use sidelane_api::config::{Limits, Mode, Protocol, Service};
use sidelane_engine::DropReason;

use crate::rig::*;

/// Opens the flow, and returns it as the peer sees it, or `None` if it is refused.
fn dial(rig: &mut Rig, own: &Message) -> Option<Message> {
    let sent = rig.send(&own.with(Step::Open).frame());
    (next_hops(&sent) == [ROUTER_MAC]).then_some(())?;
    let seen = Message::parse(&sent[0]);
    assert_eq!(rig.forward(&seen.reply()).link.to, own.link.from);
    assert_eq!(rig.forward(own).from, seen.from);
    Some(seen)
}

/// Lets time pass in which these backends answer ARP.
fn run_with(rig: &mut Rig, alive: &[u8], seconds: u64) {
    for _ in 0..seconds {
        for &backend in alive {
            let claim = Discovery::Claim { address: Family::V4.backend(backend) };
            rig.send(&claim.frame(backend_mac(backend), Family::V4.own()));
        }
        rig.run(1000);
    }
}

#[test]
fn a_backend_that_falls_silent_gives_up_its_port_without_a_health_check() {
    for (mode, protocol) in modes_and_protocols() {
        let mut service = without_macs(with_egress(service(0, mode, 0..3)));
        service.vips.truncate(1);
        service.egress.as_mut().unwrap().to.truncate(1);
        let (mut rig, kind) =
            (Rig::live(100, vec![service]), Kind::new(mode, Family::V4, protocol));
        let port = |rig: &mut Rig, backend| {
            dial(rig, &kind.egress(backend, 5000)).map(|it| it.from.port())
        };
        run_with(&mut rig, &[0, 1, 2], 2);
        assert_eq!(port(&mut rig, 0), Some(5000));
        run_with(&mut rig, &[0, 1, 2], 20);
        assert_ne!(port(&mut rig, 1), Some(5000), "{kind:?}");
        run_with(&mut rig, &[1, 2], 15);
        assert_eq!(port(&mut rig, 2), Some(5000), "{kind:?}");
    }
}

#[test]
fn flows_are_listed_counted_and_limited() {
    for (mode, protocol) in modes_and_protocols() {
        let limits = Some(Limits { connections: Some(2), new_per_second: None });
        let mut rig =
            Rig::replay(100, vec![Service { limits, ..with_egress(service(0, mode, 0..2)) }]);
        let kind = Kind::new(mode, Family::V6, protocol);
        let opened = [5000, 5001, 5002].map(|port| dial(&mut rig, &kind.egress(1, port)).is_some());
        assert_eq!((opened, rig.dropped(DropReason::ConnectionLimit)), ([true, true, false], 1));
        let rows = rig.connections();
        let listed: Vec<_> = rows
            .iter()
            .map(|it| (it.egress, &*it.backend, &*it.state, it.client, it.vip.port()))
            .collect();
        assert_eq!(
            listed,
            [5000, 5001].map(|port| (true, "backend1", "confirmed", Family::V6.client(0), port))
        );
        let row = &rig.balancer.services()[0];
        assert_eq!((row.connections, row.limited, row.egress_packets), (2, 1, 4), "{kind:?}");
    }
}

#[test]
fn a_connection_whose_entry_is_lost_goes_on() {
    for (mode, protocol) in
        modes_and_protocols().filter(|&it| it != (Mode::FullNat, Protocol::Sctp))
    {
        let mut rig = Rig::replay(100, vec![with_egress(service(0, mode, 0..4))]);
        let own = Kind::new(mode, Family::V4, protocol).egress(3, 5000);
        let seen = rig.forward(&own);
        assert_eq!((seen.from.port(), rig.forward(&seen.reply()).link.to), (5000, backend_mac(3)));
    }
}

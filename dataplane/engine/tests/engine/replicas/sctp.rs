//! Associations whose paths lead to different replicas.

use sidelane_api::config::Protocol::Sctp;
use sidelane_api::config::{Mode, Service};
use sidelane_engine::DropReason;

use super::cluster::{Cluster, preferring};
use crate::rig::*;

/// One on each network, as one group.
fn group(mode: Mode, ready: usize) -> Vec<Service> {
    let on = |vlan| Service {
        name: network(vlan).name,
        network: Some(network(vlan).name),
        association_group: Some("amf".into()),
        ..preferring(ready, service(0, mode, 0..2))
    };
    VLANS.map(on).into()
}

/// Data on the first path, and on one from another address on the other network.
fn paths(mode: Mode) -> [Message; 2] {
    let first = Kind::new(mode, Family::V4, Sctp).message(0);
    let second = Kind { vlan: VLANS[1], ..Kind::new(mode, Family::V4, Sctp) }.message(50_000);
    [first, second]
}

fn open(rig: &mut Rig, path: &Message) -> Message {
    rig.forward(&Message { tag: 77, ..path.with(Step::Open) });
    rig.forward(path)
}

#[test]
fn a_packet_on_another_path_waits_for_the_peers_word() {
    for mode in [Mode::Dsr, Mode::FullNat] {
        // The second replica is on the second network only.
        let services = vec![group(mode, 0), group(mode, 1).split_off(1)];
        let (mut cluster, [first, second]) = (Cluster::settled(100, services), paths(mode));
        let opened = open(&mut cluster.nodes[0].rig, &first);
        assert!(cluster.nodes[1].rig.send(&second.frame()).is_empty());
        cluster.step();
        let sent = cluster.nodes[1].rig.tick();
        let sent = sent.iter().filter(|frame| Discovery::parse(frame).is_none());
        let sent: Vec<_> = sent.map(|frame| Message::parse(frame)).collect();
        assert_eq!(sent.iter().map(|sent| sent.link.to).collect::<Vec<_>>(), [opened.link.to]);
        assert_eq!(cluster.nodes[1].rig.totals().held, 0);
    }
}

#[test]
fn the_wait_is_brief_bounded_and_only_while_there_are_peers() {
    let mut cluster = Cluster::settled(2000, vec![group(Mode::Dsr, 0); 2]);
    let unknown = |n| Kind::new(Mode::Dsr, Family::V4, Sctp).message(n).frame();
    let rig = &mut cluster.nodes[1].rig;
    assert_eq!(rig.send_all((0..600).map(unknown)).len(), 600 - 512);
    rig.wait(150);
    assert!(rig.burst(Vec::new()).is_empty());
    rig.wait(100);
    assert_eq!((rig.burst(Vec::new()).len(), rig.dropped(DropReason::HoldFull)), (512, 0));

    cluster.crash(0);
    cluster.run(1000);
    assert_eq!(cluster.nodes[1].rig.send(&unknown(601)).len(), 1);
}

#[test]
fn a_restart_through_another_replica_keeps_its_backend_and_nat_port() {
    let service = service(0, Mode::FullNat, 0..2);
    let mut cluster = Cluster::settled(100, vec![vec![service]; 2]);
    let [path, _] = paths(Mode::FullNat);
    let before = open(&mut cluster.nodes[0].rig, &path);
    cluster.step();
    let after = cluster.nodes[1].rig.forward(&Message { tag: 78, ..path.with(Step::Open) });
    assert_eq!((after.from, after.to), (before.from, before.to));
}

#[test]
fn a_tag_that_two_replicas_gave_to_two_associations_is_trusted_by_neither() {
    let mut cluster = Cluster::settled(100, vec![group(Mode::Dsr, 0), group(Mode::Dsr, 1)]);
    let own = [0, 50_000].map(|n| Kind::new(Mode::Dsr, Family::V4, Sctp).message(n));
    for (node, path) in cluster.nodes.iter_mut().zip(&own) {
        open(&mut node.rig, path);
    }
    cluster.run(3000);
    assert!(cluster.agrees(), "{cluster}");
    let stranger = Kind::new(Mode::Dsr, Family::V4, Sctp).message(100_000);
    for rig in cluster.nodes.iter_mut().map(|node| &mut node.rig) {
        assert_eq!(own.each_ref().map(|path| rig.forward(path).link.to), [0, 1].map(backend_mac));
        assert!(rig.send(&stranger.frame()).is_empty());
        assert_eq!(rig.dropped(DropReason::AmbiguousAssociation), 1);
    }
}

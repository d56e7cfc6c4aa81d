//! What is told when, and what becomes of it.

use std::time::Duration;

use sidelane_api::config::Protocol::{Tcp, Udp};
use sidelane_api::config::{Mode, Service, Span};
use sidelane_api::filter::ConnectionFilter;
use sidelane_engine::Flush;
use sidelane_engine::flowsync::{PeerDiscovery, Progress, SyncFault};

use super::cluster::{Cluster, preferring};
use crate::rig::*;

/// Two replicas that would send a new flow to different backends.
fn pair(connections: u64, service: Service) -> Cluster {
    let services = [0, 1].map(|ready| vec![preferring(ready, service.clone())]);
    Cluster::settled(connections, services.into())
}

fn open(cluster: &mut Cluster, node: usize, message: &Message) -> Message {
    cluster.nodes[node].rig.begin(message);
    cluster.nodes[node].rig.forward(message)
}

fn count(cluster: &Cluster, node: usize) -> usize {
    cluster.open_flows(node).len()
}

#[test]
fn a_survivor_treats_every_kind_of_flow_as_the_dead_replica_did() {
    let services = |ready| every_service(0..2).into_iter().map(move |each| preferring(ready, each));
    let mut cluster = Cluster::settled(2000, vec![services(0).collect(), services(1).collect()]);
    let tracked = kinds().into_iter().filter(|kind| usize::from(kind.vip) < Mode::ALL.len());
    let flows: Vec<_> = (0..).zip(tracked).map(|(n, kind)| (kind, kind.message(n))).collect();
    let mut before = Vec::new();
    for (kind, message) in &flows {
        let rig = &mut cluster.nodes[0].rig;
        rig.begin(message);
        let sent = rig.send(&message.frame());
        let translated = kind.mode.is_nat().then(|| Message::parse(&sent[0]));
        let reply = translated.as_ref().map(|translated| rig.forward(&translated.reply()));
        before.push((next_hops(&sent), translated, reply));
    }
    cluster.run(3000);
    assert!(cluster.agrees());
    cluster.crash(0);
    let rig = &mut cluster.nodes[1].rig;
    for ((kind, message), (hops, translated, reply)) in flows.iter().zip(before) {
        assert_eq!(translated.as_ref().map(|sent| rig.forward(&sent.reply())), reply, "{kind:?}");
        assert_eq!(next_hops(&rig.send(&message.frame())), hops, "{kind:?}");
        assert_eq!(translated.is_some().then(|| rig.forward(message)), translated, "{kind:?}");
    }
}

#[test]
fn flows_are_told_once_a_second_old_and_their_ends_too() {
    let mut cluster = pair(100, service(0, Mode::Dsr, 0..2));
    let [lasting, brief, half_open] =
        [0, 1, 2].map(|n| Kind::new(Mode::Dsr, Family::V4, Tcp).message(n));
    open(&mut cluster, 0, &lasting);
    open(&mut cluster, 0, &brief);
    cluster.nodes[0].rig.forward(&half_open.with(Step::Open));
    cluster.nodes[0].rig.forward(&Kind::new(Mode::Dsr, Family::V6, Udp).message(3));
    cluster.run(900);
    assert_eq!(count(&cluster, 1), 0);
    cluster.nodes[0].rig.forward(&brief.with(Step::Close));
    cluster.run(1200);
    assert_eq!((count(&cluster, 1), cluster.row(0, 1).unwrap().sent), (2, 2));

    cluster.nodes[1].rig.forward(&lasting.with(Step::Close));
    cluster.run(600);
    assert_eq!(cluster.open_flows(0).iter().filter(|row| row.client == lasting.from).count(), 0);
    assert_eq!([(0, 1), (1, 0)].map(|(a, b)| cluster.row(a, b).unwrap().sent), [2, 1], "no echo");
}

#[test]
fn a_copy_lives_as_long_as_its_flow_and_no_longer() {
    let mut cluster = pair(100, service(0, Mode::FullNat, 0..2));
    cluster.step_ms = 250;
    let message = Kind::new(Mode::FullNat, Family::V4, Udp).message(0);
    let reply = open(&mut cluster, 0, &message).reply();
    // Replies alone keep it busy, for three timeouts.
    for _ in 0..905 {
        cluster.nodes[0].rig.forward(&reply);
        cluster.run(1000);
    }
    assert!(cluster.row(0, 1).unwrap().sent < 15, "{:?}", cluster.row(0, 1));
    cluster.run(297_000);
    assert_eq!([0, 1].map(|node| count(&cluster, node)), [1, 1]);
    cluster.run(15_000);
    assert_eq!([0, 1].map(|node| count(&cluster, node)), [0, 0]);
}

#[test]
fn records_wait_for_their_backend_and_a_snapshot_makes_up_for_those_that_could_not() {
    let mut whole = service(0, Mode::Dsr, 0..2);
    whole.vips.retain(|vip| vip.is_ipv4());
    whole.ports.retain(|port| port.protocol == Udp);
    let partial = Service { backends: vec![backend(0)], ..whole.clone() };
    let services = vec![vec![preferring(1, whole.clone())], vec![partial.clone()]];
    let mut cluster = Cluster::settled(100_000, services);
    cluster.step_ms = 250;
    let kind = Kind::new(Mode::Dsr, Family::V4, Udp);
    for (flows, waiting) in [(0..10, 10), (10..70_000, 65_536)] {
        cluster.nodes[1].rig.apply(vec![partial.clone()]);
        cluster.nodes[0].rig.send_all(flows.clone().map(|n| kind.message(n).frame()));
        cluster.run(3000);
        assert_eq!(cluster.nodes[1].replica().status().waiting, waiting);
        cluster.nodes[1].rig.apply(vec![whole.clone()]);
        cluster.run_until("the flows", |cluster| {
            let status = cluster.nodes[1].replica().status();
            status.waiting == 0 && status.digests.records >= u64::from(flows.end) * 999 / 1000
        });
    }
}

#[test]
fn a_slow_peer_costs_a_bounded_queue_and_catches_up() {
    let mut cluster = Cluster::new((0..3).map(|_| Rig::replay(20_000, Vec::new())));
    (cluster.queue, cluster.window) = (20_000, 3);
    (0..3).for_each(|node| cluster.start(node, vec![service(0, Mode::Dsr, 0..1)]));
    cluster.run(500);
    cluster.cut(0, 2, 4000);
    let kind = Kind::new(Mode::Dsr, Family::V4, Udp);
    cluster.nodes[0].rig.send_all((0..8000).map(|n| kind.message(n).frame()));
    cluster.run(3000);
    let [fast, slow] = [1, 2].map(|peer| cluster.row(0, peer).unwrap());
    assert!(fast.sent == 8000 && fast.gaps == 0 && fast.lag_seconds < Some(0.1), "{fast:?}");
    assert!(slow.sent < 4000 && slow.gaps > 0 && slow.lag_seconds > Some(2.0), "{slow:?}");
    assert!(!cluster.agrees());
    cluster.run_until("the slow peer to catch up", |cluster| cluster.agrees());
    assert_eq!(cluster.open_flows(2), cluster.open_flows(0));
}

#[test]
fn records_that_a_peer_has_lost_are_made_up_for_and_then_nothing_more_is_sent() {
    let mut cluster = Cluster::settled(2000, vec![every_service(0..2); 3]);
    cluster.step_ms = 100;
    cluster.loses_records = true;
    let tracked = kinds().into_iter().filter(|kind| usize::from(kind.vip) < Mode::ALL.len());
    for (n, kind) in (0..).zip(tracked) {
        // Only one gives out NAT ports, since all have the same address.
        let rig = &mut cluster.nodes[if kind.mode.is_nat() { 0 } else { n as usize % 3 }].rig;
        rig.begin(&kind.message(n));
        rig.send(&kind.message(n).frame());
    }
    cluster.run(2500);
    cluster.loses_records = false;
    assert!(!cluster.agrees());
    cluster.run_until("the repair", |cluster| cluster.agrees());
    assert!((1..3).all(|node| cluster.open_flows(node) == cluster.open_flows(0)));

    let repairs = |cluster: &mut Cluster| {
        [0, 1, 2].map(|node| cluster.nodes[node].replica().status().repairs)
    };
    let before = repairs(&mut cluster);
    cluster.run(20_000);
    assert_eq!(repairs(&mut cluster), before);
}

#[test]
fn a_flush_reaches_all_replicas_so_that_none_brings_the_flows_back() {
    for (mode, protocol) in modes_and_protocols() {
        let mut cluster = pair(100, service(0, mode, 0..2));
        cluster.step_ms = 250;
        let [flushed, kept] = [0, 1].map(|n| Kind::new(mode, Family::V4, protocol).message(n));
        open(&mut cluster, 0, &flushed);
        open(&mut cluster, 0, &kept);
        cluster.run(3000);
        let client = Some(flushed.from.to_string().parse().unwrap());
        let (filter, mut flush) =
            (ConnectionFilter { client, ..Default::default() }, Flush::default());
        let rig = &cluster.nodes[1].rig;
        while rig.balancer.flush(&mut flush, &filter, rig.now) {}
        cluster.run(10_000);
        assert!(cluster.agrees(), "{cluster}");
        for node in 0..2 {
            let clients: Vec<_> = cluster.open_flows(node).iter().map(|row| row.client).collect();
            assert_eq!(clients, [kept.from], "{mode} {protocol}");
        }
    }
}

#[test]
fn a_joiner_that_is_cut_off_waits_for_its_peer_to_come_back() {
    let services = || vec![service(0, Mode::Dsr, 0..2)];
    for (cut_ms, flows) in [(8000, 1), (60_000, 0)] {
        let mut cluster = Cluster::new((0..2).map(|_| Rig::replay(100, Vec::new())));
        cluster.start(0, services());
        open(&mut cluster, 0, &Kind::new(Mode::Dsr, Family::V4, Tcp).message(0));
        cluster.start(1, services());
        cluster.run_until("the greeting", |cluster| cluster.row(1, 0).is_some());
        cluster.reset_between(1, 0);
        cluster.cut(1, 0, cut_ms);
        cluster.run(7000);
        assert_eq!(cluster.nodes[1].replica().progress(), Progress::Behind);
        cluster.run_until("the end of the wait", |cluster| cluster.nodes[1].replica().is_loaded());
        assert_eq!(count(&cluster, 1), flows);
    }
}

#[test]
fn a_client_keeps_its_affinity_on_another_replica() {
    let mut sticky =
        Service { affinity: Some(Span(Duration::from_secs(60))), ..service(0, Mode::Dsr, 0..2) };
    let mut cluster = pair(100, sticky.clone());
    for family in Family::ALL {
        open(&mut cluster, 0, &Kind::new(Mode::Dsr, family, Tcp).message(0));
    }
    cluster.run(600);
    sticky.backends[1].weight = Some(1000);
    cluster.nodes[1].rig.apply(vec![sticky]);
    for family in Family::ALL {
        let [same, other] = [1, 50_000].map(|n| Kind::new(Mode::Dsr, family, Tcp).message(n));
        assert_eq!(open(&mut cluster, 1, &same).link.to, backend_mac(0));
        assert_eq!(open(&mut cluster, 1, &other).link.to, backend_mac(1));
    }

    // New flows through one replica keep the other's copy alive, and then both forget.
    cluster.step_ms = 250;
    let flow = |n| Kind::new(Mode::Dsr, Family::V4, Tcp).message(n);
    for n in 2..6 {
        cluster.run(40_000);
        assert_eq!(open(&mut cluster, 0, &flow(n)).link.to, backend_mac(0));
    }
    cluster.run(55_000);
    assert_eq!(open(&mut cluster, 1, &flow(6)).link.to, backend_mac(0));
    cluster.run(65_000);
    assert_eq!(open(&mut cluster, 1, &flow(7)).link.to, backend_mac(1));
}

#[test]
fn a_nat_port_that_was_given_out_twice_stays_with_one_flow_everywhere() {
    let mut cluster = Cluster::new((0..2).map(|_| Rig::replay(100, Vec::new())));
    (0..2).for_each(|node| cluster.start(node, vec![service(0, Mode::FullNat, 0..1)]));
    cluster.cut(0, 1, 3000);
    let flows = [0, 1].map(|n| Kind::new(Mode::FullNat, Family::V4, Tcp).message(n));
    let sent = [0, 1].map(|node| open(&mut cluster, node, &flows[node]));
    assert_eq!(sent[0].from, sent[1].from);
    cluster.run(6000);
    let clients = [0, 1].map(|node| cluster.nodes[node].rig.forward(&sent[0].reply()).to);
    assert!(clients[0] == clients[1] && cluster.agrees() && count(&cluster, 0) == 1);
}

#[test]
fn a_translation_from_a_dead_replicas_own_address_is_given_up() {
    let nat = service(0, Mode::FullNat, 0..1);
    let mut cluster = Cluster::settled(100, vec![vec![nat.clone()]; 2]);
    cluster.nodes[1].apply_as(7, vec![nat]);
    let message = Kind::new(Mode::FullNat, Family::V4, Udp).message(0);
    let first = open(&mut cluster, 0, &message);
    cluster.run(20_000);
    assert_eq!(cluster.nodes[1].rig.forward(&message), first);
    cluster.crash(0);
    cluster.run(13_000);
    assert_eq!(cluster.nodes[1].rig.forward(&message).from.ip().to_string(), "10.0.0.7");
}

#[test]
fn digests_of_services_differ_while_the_backends_do() {
    let services = [service(0, Mode::Dsr, 0..3), service(0, Mode::Dsr, [2, 1, 0])];
    let mut cluster = Cluster::settled(100, services.map(|service| vec![service]).into());
    let agree = |cluster: &mut Cluster| {
        cluster.row(0, 1).unwrap().digests == Some(cluster.nodes[0].replica().status().digests)
    };
    assert!(agree(&mut cluster));
    cluster.nodes[1].rig.apply(vec![service(0, Mode::Dsr, 0..2)]);
    cluster.run(2000);
    assert!(!agree(&mut cluster));
}

#[test]
fn a_replica_without_peers_waits_only_until_it_knows_that() {
    for (search, is_loaded) in [
        (PeerDiscovery::Done, [true, true]),
        (PeerDiscovery::Unlisted, [false, true]),
        (PeerDiscovery::Connecting, [false, false]),
    ] {
        let mut cluster = Cluster::new([Rig::replay(100, Vec::new())]);
        cluster.start(0, vec![service(0, Mode::Dsr, 0..1)]);
        let node = &mut cluster.nodes[0];
        node.replica().set_discovery(search);
        let seen = [0, 2000].map(|millis| {
            node.rig.wait(millis);
            let now = node.rig.now;
            node.replica().tick(now);
            node.replica().is_loaded()
        });
        assert_eq!(seen, is_loaded, "{search:?}");
    }
}

#[test]
fn damaged_and_foreign_streams_end_the_connection_and_nothing_else() {
    let mut cluster = Cluster::settled(100, vec![every_service(0..1); 2]);
    for (n, kind) in (0..).zip(kinds().into_iter().step_by(5)) {
        cluster.nodes[0].rig.send(&kind.message(n).with(Step::Open).frame());
    }
    let [sender, receiver] = &mut cluster.nodes[..] else { unreachable!() };
    let (now, later) = (sender.rig.now, receiver.rig.now);
    let hello = |oldest, newest| [5, 0, 0, 0, 0, oldest, newest, 1, 0];
    let link = sender.replica().open(now);
    assert_eq!(
        sender.replica().receive(link, &hello(2, 3), now),
        Err(SyncFault::Version { oldest: 2, newest: 3 })
    );
    let link = sender.replica().open(now);
    sender.replica().receive(link, &[&hello(1, 9)[..], &[1, 0, 0, 0, 1]].concat(), now).unwrap();
    while sender.replica().tick(now).is_zero() {}
    let frames = std::iter::from_fn(|| sender.replica().transmit(link, now).unwrap());
    let stream: Vec<u8> = frames.flatten().collect();
    assert!(stream.len() > 1000);
    let link = sender.replica().open(now);
    assert_eq!(sender.replica().receive(link, &stream, now), Err(SyncFault::Itself));

    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let mut damaged = stream.clone();
        damaged[random.usize(..stream.len())] = random.u8(..);
        let link = receiver.replica().open(later);
        refused += usize::from(receiver.replica().receive(link, &damaged, later).is_err());
        receiver.replica().close(link, later);
    }
    assert!(refused > 300, "{refused}");
    cluster.run(2000);
}

#[test]
fn a_translated_connection_that_moves_in_its_handshake_waits_for_its_port() {
    let mut cluster = Cluster::settled(100, vec![vec![service(0, Mode::FullNat, 0..2)]; 2]);
    cluster.step_ms = 10;
    let message = Kind::new(Mode::FullNat, Family::V4, Tcp).message(1);
    let opened = cluster.nodes[0].rig.send(&message.clone().with(Step::Open).frame());
    cluster.nodes[0].replica().hand_over();
    assert!(cluster.nodes[1].rig.send(&message.with(Step::Data).frame()).is_empty());
    cluster.run_until("the flow", |cluster| !cluster.open_flows(1).is_empty());
    cluster.nodes[1].rig.wait(20);
    let sent = cluster.nodes[1].rig.tick();
    let sent = sent.iter().filter(|frame| Discovery::parse(frame).is_none());
    let ends = |frame: &Vec<u8>| (Message::parse(frame).from, Message::parse(frame).to);
    assert_eq!(sent.map(ends).collect::<Vec<_>>(), [ends(&opened[0])]);
}

//! A replica of the release with flow sync 1 hands its flows to one of today.
//!
//! `flow-sync-1.txt` was recorded from that release's engine, and must never be recorded again. In
//! hexadecimal, it has the frames that it sent to a joining peer, and then pairs of a packet and what
//! it made of it. The flows are of every protocol and family, in `dsr`, `dnat` and `full-nat`, and
//! established, confirmed or half-closed.

use super::cluster::{Cluster, preferring};
use crate::rig::*;

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn the_flows_of_a_released_replica_go_on_as_they_were() {
    let services = every_service(0..2).into_iter().map(|service| preferring(1, service));
    let mut cluster = Cluster::new([Rig::live(2000, Vec::new())]);
    // The recorded replica has the id that the usual seed gives.
    cluster.random.seed(1);
    cluster.start(0, services.collect());
    let node = &mut cluster.nodes[0];
    let now = node.rig.now;
    let link = node.replica().open(now);
    let mut checked = 0;
    for line in include_str!("flow-sync-1.txt").lines() {
        if let Some((packet, outcome)) = line.split_once(' ') {
            assert_eq!(node.rig.send(&bytes(packet)), [bytes(outcome)], "{packet}");
            checked += 1;
        } else {
            node.replica().receive(link, &bytes(line), now).unwrap();
        }
    }
    assert_eq!(checked, 39);
}

//! Egress flows whose answers reach another replica.

use sidelane_api::config::{Mode, Protocol};

use super::cluster::Cluster;
use crate::rig::*;

fn cluster(mode: Mode) -> Cluster {
    Cluster::settled(100, vec![vec![with_egress(service(0, mode, 0..4))]; 3])
}

/// Sends a flow's first packet, and returns it once it is let go, with the milliseconds that took.
fn dial(cluster: &mut Cluster, own: &Message) -> (Message, u64) {
    let start = cluster.millis;
    let mut sent = cluster.nodes[0].rig.send(&own.with(Step::Open).frame());
    cluster.run_until("the first packet", |cluster| {
        sent.extend(cluster.nodes[0].rig.burst(Vec::new()));
        !sent.is_empty()
    });
    (Message::parse(&sent[0]), cluster.millis - start)
}

#[test]
fn no_answer_can_outrun_its_flows_record() {
    for (mode, protocol) in modes_and_protocols() {
        let (mut cluster, kind) = (cluster(mode), Kind::new(mode, Family::V4, protocol));
        cluster.longest_delay_ms = 20;
        let service_port = if mode.is_nat() { TARGET_PORT } else { PORT };
        let mut flows = vec![kind.egress(1, 5000), kind.egress(2, service_port)];
        if protocol != Protocol::Sctp {
            flows.extend([kind.egress(3, 5000), kind.egress(0, service_port)]);
        }
        let mut open = Vec::new();
        for own in flows {
            let (seen, waited) = dial(&mut cluster, &own);
            assert!(waited < 200, "{own:?}");
            let answer = cluster.nodes[1].rig.forward(&seen.reply());
            assert_eq!((answer.link.to, answer.from, answer.to), (own.link.from, own.to, own.from));
            open.push((own, seen));
        }
        // The third replica takes over both directions, long after the first is gone.
        cluster.run(100);
        cluster.crash(0);
        cluster.run(15_000);
        for (own, seen) in open {
            let rig = &mut cluster.nodes[2].rig;
            assert_eq!(rig.forward(&own).from, seen.from);
            assert_eq!(rig.forward(&seen.reply()).link.to, own.link.from);
        }
    }
}

#[test]
fn a_peer_that_stands_still_holds_up_only_the_first_flows() {
    let (mut cluster, kind) = (cluster(Mode::Dsr), Kind::new(Mode::Dsr, Family::V6, Protocol::Udp));
    cluster.pause(2, 3000);
    assert!((180..=240).contains(&dial(&mut cluster, &kind.egress(1, 5000)).1));
    cluster.run(100);
    assert!(dial(&mut cluster, &kind.egress(1, 5001)).1 <= 60);
}

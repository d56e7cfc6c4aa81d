//! Whatever a peer sends in flow sync, a replica takes it or closes the connection, and a third
//! replica understands all that it passes on.
//!
//! The input is [`steps`], whose frames are messages without their lengths.

use std::time::Duration;

use sidelane_api::config::{Config, Mode, Service};
use sidelane_api::load;
use sidelane_engine::flowsync::{Replica, SessionId, SyncSettings};
use sidelane_engine::{Attachment, Balancer, Settings, Time};

use crate::steps::steps;

// The bits of a step's control.
/// Remove the backend, or bring it back.
const CHANGE: u8 = 0x20;
/// Send the frame without a length before it.
const RAW: u8 = 0x40;

/// With the names that the seeds have, which were recorded from a release.
const CONFIG: &str = r#"
networks:
  name: lan
  addresses: [10.0.0.1/16, "fd00::1/64"]
services:
  name: each
  vips: [10.1.0.1, "fd00:0:0:1::1"]
  ports: [{protocol: tcp, port: 80}, {protocol: udp, port: 80}, {protocol: sctp, port: 80}]
  affinity: 1m
  backends: [{name: backend0, addresses: [10.0.1.0, "fd00::100"], mac: "02:00:00:00:01:00"}]
"#;

thread_local! {
    static BASE: Config = load::bytes("CONFIG", CONFIG.as_bytes()).unwrap();
}

struct Node {
    balancer: Balancer,
    replica: Replica,
    /// To the other node.
    session: SessionId,
}

impl Node {
    fn new(id: u64) -> Self {
        let attachment = Attachment::Replay { untagged: None };
        let mut balancer =
            Balancer::new(Settings { hash_seed: 0, connections: 8, attachment }).unwrap();
        let settings = SyncSettings { id: id << 32, key: 0, unix_millis: 0, queue: 1 << 20 };
        let mut replica = balancer.replica(settings, Time::default());
        let mut node = Self { session: replica.open(Time::default()), balancer, replica };
        node.configure(true, Time::default());
        node
    }

    fn configure(&mut self, has_backend: bool, now: Time) {
        let Config { networks, services, .. } = BASE.with(Config::clone);
        let service = |(number, mode): (u8, Mode)| {
            let vips = [format!("10.1.0.{}", number + 1), format!("fd00:0:0:1::{}", number + 1)];
            let (name, vips) = (format!("vlan0-{number}"), vips.map(|it| it.parse().unwrap()));
            let mut service = Service { name, vips: vips.into(), mode, ..services[0].clone() };
            service.backends.truncate(has_backend.into());
            service
        };
        let services = [(0, Mode::Dsr), (4, Mode::Dnat), (5, Mode::FullNat)].map(service);
        self.balancer.replace(networks, services.into(), now).unwrap();
    }

    fn send_to(&mut self, other: &mut Self, now: Time) {
        self.replica.tick(now);
        // The connection is kept however long they wait: no bytes count as a sign of life too.
        self.replica.receive(self.session, &[], now).unwrap();
        while let Ok(Some(bytes)) = self.replica.transmit(self.session, now) {
            other.replica.receive(other.session, &bytes, now).unwrap();
        }
    }
}

pub fn run(input: &[u8]) {
    let (mut node, mut third) = (Node::new(1), Node::new(2));
    let (mut peer, mut has_backend) = (node.replica.open(Time::default()), true);
    let mut end = Time::default();
    for (control, now, frame) in steps(input) {
        if control & CHANGE != 0 {
            has_backend = !has_backend;
            node.configure(has_backend, now);
        }
        let length = if control & RAW == 0 { &(frame.len() as u32).to_le_bytes()[..] } else { &[] };
        if node.replica.receive(peer, &[length, frame].concat(), now).is_err() {
            node.replica.close(peer, now);
            peer = node.replica.open(now);
        }
        node.send_to(&mut third, now);
        third.send_to(&mut node, now);
        node.balancer.tick(now, &mut |_, _| {});
        node.replica.peer(peer, now);
        end = now;
    }
    // A while after the loss of a peer, a replica sends the others all that it has.
    node.replica.close(peer, end);
    node.send_to(&mut third, end + Duration::from_secs(2));
}

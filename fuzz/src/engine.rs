//! No series of frames, waits and changes makes the engine panic or lose count of a packet.
//!
//! The input is a byte that picks the service, then [`steps`].

use sidelane_api::config::{BackendState, Config, Egress, Limits, Mode, Network};
use sidelane_api::load;
use sidelane_engine::{Attachment, BURST, Balancer, HeapPacket, HeapPool, Settings, Time, Worker};

use crate::steps::steps;

// The bits of the first byte.
const MODE: u8 = 0x07;
const MULTIHOMING: u8 = 0x08;
/// Keep no entries, if the service can do without.
const UNTRACKED: u8 = 0x10;
/// Leave a tunnel's backend only one address: that of IPv4 with `OVER_IPV4`, else that of IPv6.
const ONE_FAMILY: u8 = 0x20;
/// Give the service egress, an allow-list, limits and, unless it is `UNTRACKED`, two arms.
const GATEWAY: u8 = 0x40;
const OVER_IPV4: u8 = 0x80;

// The bits of a step's control.
/// Go on to the next set of backends.
const CHANGE: u8 = 0x20;
/// Answer what the engine sends. Replies under NAT are too hard to hit on by chance.
const MIRROR: u8 = 0x40;
/// Keep the frame for one burst with the next.
const BATCH: u8 = 0x80;

const CONFIG: &str = r#"
networks:
  name: lan
  mtu: 1280
  addresses: [10.1.0.2/24, "fd00:1::2/64"]
  routes: [{to: 0.0.0.0/0, via: 10.1.0.1}, {to: "::/0", via: "fd00:1::1"}]
  neighbors:
    - {address: 10.1.0.1, mac: "02:00:00:00:00:fe"}
    - {address: "fd00:1::1", mac: "02:00:00:00:00:fe"}
services:
  name: web
  vips: [192.0.2.10, 192.0.2.11, "2001:db8::10"]
  ports: [{protocol: tcp, port: 80}, {protocol: udp, port: 80}, {protocol: sctp, port: 80}]
  backends:
    - {addresses: [10.1.0.11, "fd00:1::11"], mac: "02:00:00:00:01:00"}
    - {addresses: [10.1.0.12, "fd00:1::12"]}
"#;

thread_local! {
    static BASE: Config = load::bytes("CONFIG", CONFIG.as_bytes()).unwrap();
}

fn config(choice: u8, stage: usize) -> Config {
    let mut config = BASE.with(Config::clone);
    let service = &mut config.services[0];
    service.mode = Mode::ALL[usize::from(choice & MODE) % Mode::ALL.len()];
    service.multihoming = Some(choice & MULTIHOMING != 0);
    service.tracking =
        Some(choice & UNTRACKED == 0 || service.multihoming() || service.mode.is_nat());
    if choice & ONE_FAMILY != 0 && service.mode.is_tunnel() {
        service.backends[0].addresses.remove(usize::from(choice & OVER_IPV4 != 0));
    }
    if choice & GATEWAY != 0 {
        let prefixes = |list: &[&str]| list.iter().map(|it| it.parse().unwrap()).collect();
        let to = prefixes(&["198.18.0.0/15", "2001:db8::/32"]);
        service.egress = Some(Egress { to, source: Vec::new() });
        service.allow = Some(prefixes(&["198.18.0.0/16", "::/0"][stage % 3..]));
        service.limits = Some(Limits { connections: Some(6), new_per_second: Some(4) });
        (service.tracking, service.network) = (None, Some("lan".into()));
        if choice & UNTRACKED == 0 {
            let inside = Network {
                name: "inside".into(),
                vlan: Some(7),
                mtu: Some(1400),
                ..config.networks[0].clone()
            };
            service.backend_network = Some(inside.name.clone());
            config.networks.push(inside);
        }
    }
    // One backend at a time takes new flows, which spares each run the building of a full table.
    match stage % 4 {
        0 => service.backends.truncate(1),
        1 => service.backends[0].state = BackendState::Draining,
        2 => drop(service.backends.remove(0)),
        _ => service.backends.clear(),
    }
    config
}

/// The frame with its MACs, addresses and ports exchanged.
fn mirrored(mut frame: Vec<u8>) -> Option<HeapPacket> {
    let ip = if *frame.get(12)? == 0x81 { 18 } else { 14 };
    let (addresses, size) = if *frame.get(ip)? >> 4 == 4 { (ip + 12, 4) } else { (ip + 8, 16) };
    frame[..12].rotate_left(6);
    let ports = addresses + 2 * size;
    frame.get_mut(addresses..ports)?.rotate_left(size);
    frame.get_mut(ports..ports + 4)?.rotate_left(2);
    Some(HeapPacket::new(&frame))
}

struct Bench {
    balancer: Balancer,
    worker: Worker<HeapPacket>,
    burst: Vec<HeapPacket>,
    received: u64,
    sent: u64,
}

impl Bench {
    /// Processes the burst, and gives what the worker sends.
    fn turn(&mut self, now: Time) -> Vec<Vec<u8>> {
        self.received += self.burst.len() as u64;
        self.worker.process(now, 0, &mut self.burst, &mut HeapPool);
        self.balancer.tick(now, &mut |_, _| self.sent += 1);
        self.worker.resume(now, 0, &mut self.burst, &mut HeapPool);
        self.sent += self.burst.len() as u64;
        self.check();
        self.burst.drain(..).map(|packet| packet.to_vec()).collect()
    }

    fn check(&self) {
        let totals = self.balancer.totals();
        assert_eq!(totals.received, self.received);
        assert_eq!(
            totals.received,
            totals.forwarded + totals.answered + totals.dropped + totals.held
        );
        assert_eq!(self.sent, totals.forwarded + totals.answered + totals.generated);
        assert_eq!(
            totals.dropped,
            self.balancer.drops().iter().map(|row| row.packets).sum::<u64>()
        );
    }
}

pub fn run(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let attachment = Attachment::Replay { untagged: None };
    let mut balancer =
        Balancer::new(Settings { hash_seed: 0, connections: 8, attachment }).unwrap();
    let mut stage = 0;
    let Config { networks, services, .. } = config(choice, stage);
    balancer.replace(networks, services, Time::from_millis(0)).unwrap();
    let (worker, burst) = (balancer.worker(), Vec::with_capacity(4 * BURST));
    let mut bench = Bench { balancer, worker, burst, received: 0, sent: 0 };

    for (control, now, frame) in steps(input) {
        if control & CHANGE != 0 {
            stage += 1;
            let Config { networks, services, .. } = config(choice, stage);
            bench.balancer.replace(networks, services, now).unwrap();
        }
        bench.burst.push(HeapPacket::new(frame));
        if control & BATCH != 0 && bench.burst.len() < BURST {
            continue;
        }
        let sent = bench.turn(now);
        if control & MIRROR != 0 {
            bench.burst.extend(sent.into_iter().filter_map(mirrored).take(BURST));
            bench.turn(now);
        }
    }
    bench.worker.abandon_held();
    bench.check();
    assert_eq!(bench.balancer.totals().held, 0);
}

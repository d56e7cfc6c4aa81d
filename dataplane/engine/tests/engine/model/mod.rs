//! Connection tracking against a model of the two ends, on seeded schedules of loss, reordering,
//! pauses, stray packets, floods and changes of backends.
//!
//! Only the newest backend takes new flows, so a connection whose entry is lost or wrong shows at its
//! next packet.

mod ends;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use ends::{Connection, Packet, Sender};
use fastrand::Rng;
use sidelane_api::config::{BackendState, Mode, Protocol, Service};

use crate::rig::*;

const ROUNDS: usize = 60;
const CONNECTIONS: u64 = 200;
/// Enough for the vector kernels to take part.
const CLIENTS: usize = 12;

struct World {
    rig: Rig,
    rng: Rng,
    kind: Kind,
    /// Cuts every packet in two, which leaves it to the general path.
    is_general: bool,
    backends: std::ops::RangeInclusive<u8>,
    target_port: u16,
    connections: Vec<Connection>,
    clients: u32,
    wire: Vec<Packet>,
    /// Until then the service's own flood may keep new flows from being tracked.
    flooded_until: u64,
    /// The packets of proven connections that were checked.
    checked: u64,
}

impl World {
    fn new(seed: u64, is_general: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mode = [Mode::Dsr, Mode::Gre, Mode::Dnat, Mode::FullNat][rng.usize(..4)];
        let kind = Kind::new(mode, Family::ALL[rng.usize(..2)], Protocol::ALL[rng.usize(..3)]);
        let mut world = Self {
            rig: Rig::replay(CONNECTIONS, Vec::new()),
            rng,
            kind,
            is_general,
            backends: 0..=0,
            target_port: TARGET_PORT,
            connections: Vec::new(),
            clients: 0,
            wire: Vec::new(),
            flooded_until: 0,
            checked: 0,
        };
        world.apply();
        world.connections = (0..CLIENTS).map(|_| world.connection()).collect();
        world
    }

    fn connection(&mut self) -> Connection {
        self.clients += 1;
        Connection::new(self.kind, self.clients)
    }

    fn apply(&mut self) {
        let mut own = service(0, self.kind.mode, self.backends.clone());
        own.vips = vec![self.kind.family.vip(0).ip()];
        own.ports.retain(|port| port.protocol == self.kind.protocol);
        own.ports[0].target_port = self.kind.mode.is_nat().then_some(self.target_port);
        let neighbour =
            Service { name: "other".into(), network: Some(network(VLANS[1]).name), ..own.clone() };
        let newest = own.backends.len() - 1;
        own.backends[..newest].iter_mut().for_each(|old| old.state = BackendState::Draining);
        self.rig.apply(vec![own, Service { backends: vec![backend(200)], ..neighbour }]);
    }

    fn run(&mut self) {
        for _ in 0..ROUNDS {
            match self.rng.u8(..100) {
                0..9 => self.change(),
                9 => self.flood(),
                10..18 => self.pause(),
                _ => {}
            }
            let (now, may_open) = (self.now(), self.now() >= self.flooded_until);
            for (number, connection) in self.connections.iter_mut().enumerate() {
                let is_quiet = self.wire.iter().all(|packet| packet.connection != number);
                // An end that has sent ABORT sends nothing more.
                let aborts = |packet: &Packet| {
                    (packet.connection, packet.message.protocol, packet.message.step)
                        == (number, Protocol::Sctp, Step::Close)
                };
                if self.wire.iter().any(aborts) {
                    continue;
                }
                let packets = connection.act(&mut self.rng, now, is_quiet, may_open);
                self.wire.extend(packets.map(|(sender, message)| Packet {
                    connection: number,
                    sender,
                    message,
                }));
            }
            self.deliver(true);
            self.rig.wait([1, 20, 300, 1000][self.rng.usize(..4)]);
            self.rig.tick();
            self.replace(|_| false);
        }
        // The accounts agree with the tables, and in the end nothing is left.
        assert!(!self.rig.balancer.recount(), "entries were miscounted");
        self.rig.wait(6 * 3_600_000 + 10_000);
        self.rig.tick();
        assert!(self.rig.balancer.fill(self.rig.now).iter().all(|table| table.entries == 0));
        assert!(!self.rig.balancer.recount(), "the sweep miscounted");
    }

    fn now(&self) -> u64 {
        self.rig.now.as_millis()
    }

    /// Gives up the connections that the balancer need not remember any more, and these.
    fn replace(&mut self, is_lost: impl Fn(&Connection) -> bool) {
        for number in 0..CLIENTS {
            if self.connections[number].has_lapsed(self.now()) || is_lost(&self.connections[number])
            {
                self.connections[number] = self.connection();
                self.wire.retain(|packet| packet.connection != number);
            }
        }
    }

    fn change(&mut self) {
        self.drain_wire();
        let (oldest, newest) = self.backends.clone().into_inner();
        match self.rng.u8(..4) {
            0 if oldest < newest => {
                self.backends = oldest + 1..=newest;
                self.replace(|connection| connection.backend() == Some(oldest));
            }
            1 => self.target_port += 1,
            _ => self.backends = oldest..=newest + 1,
        }
        self.apply();
    }

    fn pause(&mut self) {
        self.drain_wire();
        let seconds = [5, 20, 70, 190, 290, 3600, 21_000][self.rng.usize(..7)];
        self.rig.wait(seconds * 1000);
        self.rig.tick();
        self.replace(|_| false);
    }

    /// Three tables' worth of sources send one packet or two, to this service or to another network.
    fn flood(&mut self) {
        let is_own = self.rng.u8(..3) == 0;
        if is_own {
            self.drain_wire();
            self.replace(|connection| !connection.is_proven());
            self.flooded_until = self.now() + 330_000;
        }
        // A connection that is over has no claim to its room.
        self.wire.retain(|packet| !self.connections[packet.connection].is_over());
        let kind = Kind { vlan: VLANS[usize::from(!is_own)], ..self.kind };
        let step = [Step::Open, Step::Data][self.rng.usize(..2)];
        let template = kind.message(50_000 * self.rng.u32(2..1000)).with(step).frame();
        let header = if kind.family == Family::V4 { 20 } else { 40 };
        let at = template.len() - Link::parse(&template).1.len() + header;
        // Nothing on the way verifies the checksums.
        let from_port =
            |port: u16| [&template[..at], &port.to_be_bytes(), &template[at + 2..]].concat();
        for _ in 0..self.rng.u8(1..=2) {
            self.rig.send_all((1..=3 * CONNECTIONS as u16).map(from_port));
            self.rig.wait(1000);
        }
        self.replace(|_| false);
    }

    fn drain_wire(&mut self) {
        while !self.wire.is_empty() {
            self.deliver(false);
        }
    }

    /// Passes one burst through the balancer, and gives each end what arrives.
    fn deliver(&mut self, has_faults: bool) {
        let mut burst = Vec::new();
        let is_from_old_port = |it: &Message| {
            it.protocol == Protocol::Udp
                && (TARGET_PORT..self.target_port).contains(&it.from.port())
        };
        for packet in std::mem::take(&mut self.wire) {
            match self.rng.u8(..100) {
                // A server's port that isn't the target any more is closed.
                _ if is_from_old_port(&packet.message) => {}
                0..10 if has_faults => {}
                10..25 if has_faults && packet.may_linger() => self.wire.push(packet),
                25..30 if has_faults && packet.may_linger() => {
                    burst.extend([packet.clone(), packet])
                }
                _ => burst.push(packet),
            }
        }
        self.rng.shuffle(&mut burst);
        let is_nat = self.kind.mode.is_nat();
        let passes = |packet: &Packet| is_nat || packet.sender != Sender::Server;
        let chain = |packet: &Packet| {
            let frame = packet.message.frame();
            let is_init =
                (packet.message.protocol, packet.message.step) == (Protocol::Sctp, Step::Open);
            Chain::cut(&frame, &[if self.is_general && !is_init { frame.len() - 1 } else { 0 }])
        };
        let chains: Vec<_> = burst.iter().filter(|packet| passes(packet)).map(chain).collect();
        let count = chains.len();
        let mut sent = self.rig.burst(chains).into_iter();
        assert_eq!(sent.len(), count, "{:?}", self.rig.balancer.drops());

        let (now, newest) = (self.now(), *self.backends.end());
        for packet in burst {
            let arrived = passes(&packet).then(|| sent.next().unwrap()).map(|frame| match is_nat {
                true => Message::parse(&frame),
                false => Message { link: Link::parse(&frame).0, ..packet.message.clone() },
            });
            let connection = &mut self.connections[packet.connection];
            self.checked += u64::from(connection.is_proven() && arrived.is_some());
            let port = if is_nat { self.target_port } else { PORT };
            let answer = connection.receive(&packet, arrived, now, (newest, port));
            self.wire.extend(answer.map(|(sender, message)| Packet { sender, message, ..packet }));
        }
        self.check_ended();
    }

    /// No path of an association whose end the balancer has seen is listed as open.
    fn check_ended(&mut self) {
        if self.connections.iter().any(Connection::has_just_ended) {
            let rows = self.rig.connections();
            for connection in self.connections.iter_mut().filter(|it| it.has_just_ended()) {
                connection.check_ended(&rows);
            }
        }
    }
}

fn run_all(seeds: Range<u64>, is_general: bool) {
    let (mut checked, mut failed) = (0, Vec::new());
    for seed in seeds.clone() {
        let mut world = World::new(seed, is_general);
        if catch_unwind(AssertUnwindSafe(|| world.run())).is_err() {
            failed.push((seed, world.kind));
            assert!(failed.len() < 8, "{failed:?}");
        }
        checked += world.checked;
    }
    assert_eq!(failed, []);
    assert!(checked > 100 * seeds.count() as u64, "only {checked} packets were checked");
}

#[test]
fn simulation_of_the_ends_on_the_burst_path() {
    run_all(0..400, false);
}

#[test]
fn simulation_of_the_ends_on_the_general_path() {
    run_all(0..400, true);
}

#[test]
#[ignore = "slow"]
fn simulation_of_the_ends_on_more_seeds() {
    run_all(400..2000, false);
    run_all(400..2000, true);
}

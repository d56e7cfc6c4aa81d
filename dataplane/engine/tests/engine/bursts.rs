//! The burst path against the general path, which takes every packet of several segments.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::Range;

use etherparse::Ipv4Header;
use fastrand::Rng;
use sidelane_api::config::{BackendState, Mode, Protocol, Service};
use sidelane_api::messages::ConnectionRow;
use sidelane_engine::Vectors;

use crate::rig::*;

/// With this many flows of each kind, some buckets overflow and none is out of room.
const CLIENTS: u32 = 16;
const CONNECTIONS: u64 = 400;

/// A packet's place in its burst is its payload's length, and has to fit a byte.
const BURST: usize = 255;

/// A kind's position, and a client.
type FlowId = (usize, u32);

/// One packet, told so that each of two balancers can get it with its own NAT ports.
#[derive(Clone, Debug)]
struct Event {
    flow: FlowId,
    kind: Kind,
    step: Step,
    is_reply: bool,
    oddity: Option<Oddity>,
    length: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Oddity {
    Padded,
    UnknownPort,
    UnknownVlan,
    LastHop,
    FullSize,
    Truncated,
}

/// Which services have their backends on the other network, and an allow-list: a bit for each VIP.
#[derive(Clone, Copy)]
struct Layout {
    across: u64,
    guarded: u64,
}

impl Layout {
    /// A third of the seeds have neither.
    fn of(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut bits = || if seed % 3 == 1 { 0 } else { rng.u64(..) };
        Self { across: bits(), guarded: bits() }
    }

    /// With two arms, a VIP is on both networks, so the second one's services need others.
    fn place(self, kind: Kind) -> Kind {
        Kind {
            vip: kind.vip + if self.across != 0 && kind.vlan.is_some() { 16 } else { 0 },
            ..kind
        }
    }

    /// The VLAN of the backends, if it is not the clients'.
    fn inside(self, kind: Kind) -> Option<Option<u16>> {
        (self.across >> kind.vip & 1 == 1).then(|| VLANS[usize::from(kind.vlan.is_none())])
    }

    fn services(self, backends: Range<u8>, allow: &[&str]) -> Vec<Service> {
        let mut services = every_service(backends);
        for (number, service) in services.iter_mut().enumerate() {
            let kind = Kind::new(service.mode, Family::V4, Protocol::Tcp);
            let kind = self.place(Kind { vlan: VLANS[number % 2], vip: number as u8 / 2, ..kind });
            service.vips = Family::ALL.map(|family| family.vip(kind.vip).ip()).into();
            service.backend_network = self.inside(kind).map(|vlan| network(vlan).name);
            let prefixes = allow.iter().map(|prefix| prefix.parse().unwrap()).collect();
            service.allow = (self.guarded >> kind.vip & 1 == 1).then_some(prefixes);
        }
        services
    }
}

struct Side {
    rig: Rig,
    layout: Layout,
    is_general: bool,
    /// What the backend last saw of each translated flow.
    translated: HashMap<FlowId, Message>,
}

impl Side {
    fn new(layout: Layout, is_general: bool) -> Self {
        let rig = Rig::replay(CONNECTIONS, layout.services(0..4, &["0.0.0.0/0", "::/0"]));
        Self { rig, layout, is_general, translated: HashMap::new() }
    }

    fn packet(&self, event: &Event) -> Chain {
        // A client has one flow, so that dnat never has to change its port.
        let own = event.kind.message(event.flow.0 as u32 * CLIENTS + event.flow.1);
        let inside = self.layout.inside(event.kind);
        let mut message = match (self.translated.get(&event.flow), inside) {
            (Some(request), _) if event.is_reply => request.reply(),
            (None, Some(vlan)) if event.is_reply && !event.kind.mode.is_nat() => {
                Message { link: Link { vlan, ..own.link }, ..own.reply() }
            }
            _ => own,
        };
        message.payload = vec![event.length as u8; event.length];
        match event.oddity {
            Some(Oddity::UnknownPort) => message.to.set_port(9),
            Some(Oddity::UnknownVlan) => message.link.vlan = Some(9),
            Some(Oddity::LastHop) if !event.is_reply => message.hops = 1,
            // An error would quote a NAT port, which is another on each side.
            Some(Oddity::FullSize)
                if event.is_reply && inside.is_some() && event.kind.mode == Mode::FullNat => {}
            Some(Oddity::FullSize) => message.payload.resize(1380 + event.length, 0),
            _ => {}
        }
        let mut frame = message.with(event.step).frame();
        // An INIT has to be whole, and takes the general path anyway.
        let is_init = (message.protocol, event.step) == (Protocol::Sctp, Step::Open);
        // An ICMP error quotes only the first segment.
        let expires = message.hops == 1 && (event.kind.mode.is_nat() || inside.is_some());
        let cut = if self.is_general && !is_init && !expires { frame.len() - 1 } else { 0 };
        match event.oddity {
            Some(Oddity::Padded) => frame.extend([0; 6]),
            Some(Oddity::Truncated) => _ = frame.pop(),
            _ => {}
        }
        Chain::cut(&frame, &[cut])
    }

    /// What is sent for these events, without the values that depend on the order of the work.
    fn run(&mut self, events: &[Event]) -> Vec<Vec<u8>> {
        let burst = events.iter().map(|event| self.packet(event)).collect();
        self.rig.burst(burst).into_iter().map(|frame| self.comparable(frame, events)).collect()
    }

    fn comparable(&mut self, frame: Vec<u8>, events: &[Event]) -> Vec<u8> {
        let (link, datagram) = Link::parse(&frame);
        let ip = etherparse::IpSlice::from_slice(datagram).unwrap();
        let (protocol, packet) = (ip.payload().ip_number.0, ip.payload().payload);
        if [6, 17, 132].contains(&protocol) && packet[2..4] == TARGET_PORT.to_be_bytes() {
            let padding = datagram.len() - ip.header().header_len() - packet.len();
            return self.note_translation(Message::parse(&frame[..frame.len() - padding]), events);
        }
        match Ipv4Header::from_slice(datagram) {
            Ok((mut header, rest)) => {
                assert_eq!(header.header_checksum, header.calc_header_checksum());
                (header.identification, header.header_checksum) = (0, 0);
                link.carry(&[&header.to_bytes()[..], rest].concat())
            }
            Err(_) => frame,
        }
    }

    fn note_translation(&mut self, mut message: Message, events: &[Event]) -> Vec<u8> {
        // The payload's length tells the events of one burst apart. An INIT has only its tag.
        let is_cause = |event: &&Event| match message.payload.first() {
            Some(&length) => event.length == usize::from(length),
            None => {
                message.tag == event.kind.message(event.flow.0 as u32 * CLIENTS + event.flow.1).tag
            }
        };
        let event = events.iter().find(is_cause).expect("every packet has a cause");
        let before = self.translated.insert(event.flow, message.clone());
        if let Some(before) = before.filter(|before| before.to == message.to) {
            assert_eq!(before.from, message.from, "{event:?} changed its NAT source");
        }
        if event.kind.mode == Mode::FullNat {
            message.from = SocketAddr::new(message.from.ip(), 0);
        }
        message.frame()
    }

    fn connections(&self) -> Vec<ConnectionRow> {
        let without_port = |row| ConnectionRow { nat_source: None, ..row };
        self.rig.connections().into_iter().map(without_port).collect()
    }
}

/// A burst of one kind, of a few, or of all. A flow's first packet opens it.
fn events(rng: &mut Rng, kinds: &[Kind], last_steps: &mut HashMap<FlowId, Step>) -> Vec<Event> {
    use Oddity::*;
    let variety = *rng.choice(&[1, 1, 3, kinds.len()]).unwrap();
    let chosen: Vec<_> = (0..variety).map(|_| rng.usize(..kinds.len())).collect();
    let size =
        if rng.bool() { *rng.choice(&[32, 128, 129, BURST]).unwrap() } else { rng.usize(1..BURST) };
    let has_oddities = rng.bool();
    let mut events: Vec<Event> = Vec::new();
    for length in 1..=size {
        let flow = (*rng.choice(&chosen).unwrap(), rng.u32(..CLIENTS));
        // Nothing can follow a SYN, or reopen a flow, before the other end has answered.
        let earlier = events.iter().any(|event| event.flow == flow);
        // Within a burst, packets may count in another order than they leave in. That shows only in
        // TCP's two directions under NAT, and in data behind an ABORT.
        let Kind { protocol, mode, .. } = kinds[flow.0];
        let is_last = |event: &Event| match protocol {
            Protocol::Tcp => mode.is_nat() && event.is_reply,
            Protocol::Sctp => event.step == Step::Close,
            Protocol::Udp => false,
        };
        if events.iter().any(|event| event.flow == flow && is_last(event)) {
            continue;
        }
        let step = match last_steps.get(&flow) {
            None => Step::Open,
            Some(Step::Close) if !earlier && kinds[flow.0].protocol == Protocol::Tcp => Step::Open,
            _ if rng.u8(..100) == 0 => Step::Close,
            _ => Step::Data,
        };
        let oddity = rng.choice([Padded, UnknownPort, UnknownVlan, LastHop, FullSize, Truncated]);
        let oddity = oddity.filter(|_| has_oddities && step == Step::Data && rng.u8(..8) == 0);
        let is_reply = step != Step::Open && !earlier && rng.u8(..3) == 0;
        last_steps.insert(flow, step);
        events.push(Event { flow, kind: kinds[flow.0], step, is_reply, oddity, length });
    }
    events
}

#[test]
fn both_paths_send_the_same_in_the_same_order() {
    for vectors in Vectors::supported().map(Some).chain([None]) {
        let burst = compare_with_general_path(vectors, 1, 900);
        let totals = burst.totals();
        assert!(totals.forwarded > totals.received * 9 / 10 && totals.answered > 0, "{totals:?}");
        let confirmed = burst.connections().into_iter().filter(|row| row.state == "confirmed");
        assert!(confirmed.count() > 800);
    }
}

#[test]
fn simulation_of_both_paths_on_many_seeds() {
    compare_on(2..66, 100);
}

#[test]
#[ignore = "slow"]
fn simulation_of_both_paths_on_more_seeds() {
    compare_on(66..258, 400);
}

/// The vector kernels take turns.
fn compare_on(seeds: Range<u64>, rounds: u32) {
    let kernels: Vec<_> = Vectors::supported().map(Some).chain([None]).collect();
    for (seed, &vectors) in seeds.zip(kernels.iter().cycle()) {
        assert!(compare_with_general_path(vectors, seed, rounds).totals().forwarded > 1000);
    }
}

/// Returns the burst path's side.
fn compare_with_general_path(vectors: Option<Vectors>, seed: u64, rounds: u32) -> Rig {
    println!("seed {seed} with {vectors:?}");
    let (mut rng, layout, mut last_steps) =
        (Rng::with_seed(seed), Layout::of(seed), HashMap::new());
    let kinds: Vec<_> = kinds().into_iter().map(|kind| layout.place(kind)).collect();
    let mut sides = [Side::new(layout, false), Side::new(layout, true)];
    sides[0].rig.worker = sides[0].rig.balancer.worker().with_vectors(vectors);
    for round in 0..rounds {
        let events = events(&mut rng, &kinds, &mut last_steps);
        let [burst, general] = sides.each_mut().map(|side| {
            side.rig.wait(40);
            if round == rounds / 2 {
                // One backend goes, one drains and one comes, so that the hash is no longer enough.
                // The allow-lists shut out IPv6.
                let mut services = layout.services(1..5, &["10.0.0.0/8"]);
                for service in &mut services {
                    service.backends[0].state = BackendState::Draining;
                }
                side.rig.apply(services);
            }
            side.run(&events)
        });
        for (index, (burst, general)) in burst.iter().zip(&general).enumerate() {
            assert_eq!(burst, general, "round {round}, near {:?}", events.get(index));
        }
        assert_eq!(burst.len(), general.len(), "round {round}");
        if round % 100 == 99 {
            let [burst, general] = sides.each_ref().map(Side::connections);
            burst.iter().zip(&general).for_each(|(burst, general)| assert_eq!(burst, general));
            assert_eq!(burst.len(), general.len());
        }
    }

    let [burst, general] = sides.map(|side| side.rig);
    assert_eq!(burst.balancer.drops(), general.balancer.drops());
    assert_eq!(burst.balancer.backends(), general.balancer.backends());
    assert_eq!(burst.totals(), general.totals());
    burst
}

//! Health checks on the virtual clock, against backends that answer SCTP probes or don't.

use std::time::Duration;

use etherparse::{IpNumber, IpSlice};
use sidelane_api::config::{
    BackendState, HealthCheck, Mode, ProbeProtocol, Protocol, Service, Span,
};
use sidelane_api::messages::Health;
use sidelane_engine::HealthNews;

use crate::rig::*;

const ALL: [u8; 3] = [0, 1, 2];
const STEP: u64 = 10;

struct Scene {
    rig: Rig,
    elapsed: u64,
    /// Each with the time at which it was sent.
    probes: Vec<(u64, Message)>,
    /// Every backend that has been down at any moment.
    were_down: Vec<String>,
}

impl Scene {
    fn new(mode: Mode, check: HealthCheck) -> Self {
        let mut service = service(0, mode, ALL);
        service.health_check = Some(HealthCheck { protocol: ProbeProtocol::Sctp, ..check });
        let rig = Rig::live(1000, vec![service]);
        let mut scene = Self { rig, elapsed: 0, probes: Vec::new(), were_down: Vec::new() };
        scene.run(3000, |_| true);
        scene
    }

    fn run(&mut self, millis: u64, mut answers: impl FnMut(&Message) -> bool) {
        for _ in 0..millis / STEP {
            for probe in self.rig.tick().iter().filter_map(|frame| init(frame)) {
                if answers(&probe) {
                    assert_eq!(self.rig.send(&init_ack(&probe)), Vec::<Vec<u8>>::new());
                }
                self.probes.push((self.elapsed, probe));
            }
            self.were_down.extend(self.down());
            self.rig.wait(STEP);
            self.elapsed += STEP;
        }
    }

    fn down(&self) -> Vec<String> {
        let rows = self.rig.balancer.backends().into_iter();
        rows.filter(|row| row.health.as_ref().is_some_and(|it| it.down))
            .map(|row| row.name)
            .collect()
    }

    fn fails_open(&self) -> bool {
        self.rig.balancer.services()[0].fails_open
    }

    fn edit(&mut self, change: impl FnOnce(&mut Service)) {
        let mut service = self.rig.balancer.service_configs().next().unwrap().clone();
        change(&mut service);
        self.rig.apply(vec![service]);
    }
}

/// The INIT in a frame, unless that is an announcement.
fn init(frame: &[u8]) -> Option<Message> {
    let (link, datagram) = Link::parse(frame);
    let ip =
        IpSlice::from_slice(datagram).ok().filter(|ip| ip.payload().ip_number == IpNumber::SCTP)?;
    let packet = ip.payload().payload;
    let port = |at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
    let (from, to) = ((ip.source_addr(), port(0)).into(), (ip.destination_addr(), port(2)).into());
    let tag = u32::from_be_bytes(packet[16..20].try_into().unwrap());
    Some(Message { link, tag, ..Message::new(Protocol::Sctp, from, to) })
}

fn init_ack(init: &Message) -> Vec<u8> {
    let ports = [init.to.port(), init.from.port()].map(u16::to_be_bytes);
    let chunk = [&[2, 0, 0, 20][..], &[1; 16]].concat();
    let packet = [ports.as_flattened(), &init.tag.to_be_bytes(), &[0; 4], &chunk].concat();
    let (from, to) = (init.to.ip(), init.from.ip());
    init.reply().link.carry(&datagram(from, to, 64, IpNumber::SCTP, &packet))
}

fn unless_to(backend: u8) -> impl Fn(&Message) -> bool {
    move |probe| probe.link.to != backend_mac(backend)
}

#[test]
fn probes_keep_their_interval_with_jitter_and_are_spread() {
    let mut scene = Scene::new(Mode::Dsr, HealthCheck::default());
    scene.run(60_000, |_| true);
    let is_one_paths = |probe: &Message| probe.link.to == backend_mac(0) && probe.to.is_ipv4();
    let times: Vec<_> =
        scene.probes.iter().filter(|(_, probe)| is_one_paths(probe)).map(|(at, _)| *at).collect();
    let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps.iter().all(|gap| (1000..=1100).contains(gap)), "{gaps:?}");
    gaps.dedup();
    assert!(gaps.len() > 20, "{gaps:?}");
    assert_ne!(scene.probes[0].0, scene.probes[5].0);
    scene.rig.totals();
}

#[test]
fn it_takes_fall_failures_in_a_row_to_go_down_and_rise_answers_to_come_back() {
    let check = HealthCheck { rise: Some(3), fall: Some(4), ..HealthCheck::default() };
    let mut scene = Scene::new(Mode::Dsr, check);
    // One path of one backend follows a pattern.
    let follow = |scene: &mut Scene, pattern: &[bool]| {
        let mut turns = pattern.iter().cycle();
        scene.run(30_000, |probe| {
            unless_to(1)(probe) || probe.to.is_ipv6() || *turns.next().unwrap()
        });
    };
    follow(&mut scene, &[false, false, false, true]);
    scene.run(2000, |_| true);
    assert_eq!(scene.were_down, [""; 0]);
    follow(&mut scene, &[false, false, false, false, true, true]);
    assert_eq!(scene.down(), ["backend1"]);
    let news: Vec<_> = scene.rig.balancer.health_news().collect();
    assert!(matches!(&news[..], [HealthNews::Fails { backend, .. }] if backend == "backend1"));
    follow(&mut scene, &[true, true, true, false]);
    assert_eq!(scene.down(), [""; 0]);
}

#[test]
fn an_outage_of_the_balancers_own_link_takes_no_backend_out() {
    let least = HealthCheck { rise: Some(1), fall: Some(1), ..HealthCheck::default() };
    for check in [HealthCheck::default(), least] {
        let mut scene = Scene::new(Mode::Dsr, check);
        for _ in 0..10 {
            scene.run(6000, |_| false);
            assert!(scene.fails_open());
            scene.run(4000, |_| true);
            assert!(!scene.fails_open());
        }
        assert_eq!(scene.were_down, [""; 0]);
    }
}

#[test]
fn a_path_on_which_all_fail_does_not_hide_a_dead_backend() {
    let mut scene = Scene::new(Mode::Dsr, HealthCheck::default());
    scene.run(6000, |probe| probe.to.is_ipv4() && unless_to(2)(probe));
    assert_eq!((scene.down(), scene.fails_open()), (vec!["backend2".into()], false));
    let health = scene.rig.balancer.backends().remove(0).health.unwrap();
    assert_eq!(health.state, Health::Passing);
    assert_eq!(health.trouble.unwrap(), "sctp [fd00:0:0:1::1]:80: no answer");
}

#[test]
fn an_answer_with_another_tag_counts_for_nothing() {
    let mut scene = Scene::new(Mode::Dsr, HealthCheck::default());
    for _ in 0..600 {
        let seen = scene.probes.len();
        scene.run(STEP, unless_to(0));
        for (_, probe) in &scene.probes[seen..] {
            scene.rig.send(&init_ack(&Message { tag: probe.tag ^ 1, ..probe.clone() }));
        }
    }
    assert_eq!(scene.down(), ["backend0"]);
}

#[test]
fn connections_stay_with_a_backend_that_is_down_and_a_repeated_opening_leaves() {
    for (mode, protocol) in modes_and_protocols() {
        let mut scene = Scene::new(mode, HealthCheck::default());
        let messages = (0..100).map(|client| Kind::new(mode, Family::V4, protocol).message(client));
        let is_its = |message: &Message| {
            scene.rig.forward(&message.with(Step::Open)).link.to == backend_mac(0)
        };
        let flows: Vec<_> = messages.filter(is_its).collect();
        let (open, opening) = flows.split_at(10);
        let stays = |scene: &mut Scene, message: &Message| {
            scene.rig.forward(message).link.to == backend_mac(0)
        };
        assert!(open.iter().all(|flow| stays(&mut scene, flow)));

        scene.run(6000, unless_to(0));
        let is_connection = protocol != Protocol::Udp;
        assert!(open.iter().all(|flow| stays(&mut scene, flow) == is_connection), "{protocol}");
        assert!(opening.iter().all(|flow| !stays(&mut scene, &flow.with(Step::Open))));
        scene.run(4000, |_| true);
        assert!(open.iter().all(|flow| stays(&mut scene, flow) == is_connection), "{protocol}");
    }
}

#[test]
fn verdicts_outlast_changes_but_never_leave_a_service_without_backends() {
    let mut scene = Scene::new(Mode::Dsr, HealthCheck::default());
    let shares = |scene: &Scene| -> Vec<_> {
        scene.rig.balancer.backends().iter().map(|row| row.share).collect()
    };
    scene.run(6000, unless_to(0));
    scene.edit(|service| {
        service.backends.truncate(2);
        service.backends[1].state = BackendState::Draining;
        service.health_check.as_mut().unwrap().interval = Some(Span(Duration::from_secs(2)));
    });
    assert_eq!(shares(&scene), [0.0, 1.0]);
    scene.run(100, unless_to(0));
    assert_eq!(shares(&scene), [0.0, 1.0]);

    scene.edit(|service| service.backends.truncate(1));
    assert_eq!(shares(&scene), [1.0]);
    scene.run(100, unless_to(0));
    assert!(scene.fails_open());

    scene.edit(|service| service.health_check = None);
    scene.probes.clear();
    scene.run(5000, |_| false);
    assert_eq!((scene.probes.len(), scene.fails_open()), (0, false));
}

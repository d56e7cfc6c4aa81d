//! No heartbeat is believed without the secret. Where there is no secret, any that is believed
//! reads back the same, and once the senders are silent the replica owns all its addresses again.
//!
//! The input is [`steps`], whose frames are heartbeats without their Ethernet header.

use std::time::Duration;

use sidelane_api::config::Config;
use sidelane_api::load;
use sidelane_api::messages::OwnerState;
use sidelane_engine::election::{Candidate, Effect, Fitness, Heartbeat, HeartbeatKey, Identity};
use sidelane_engine::{Attachment, Balancer, HeapPacket, HeapPool, Settings, Time};

use crate::steps::steps;

const ETHERNET: &[u8] = b"\xff\xff\xff\xff\xff\xff\x02\0\0\0\0\x02\x88\xb5";
/// Longer than a silent peer is waited for.
const SILENCE_MS: u64 = 1500;

const CONFIG: &str = r#"
networks:
  name: lan
  addresses: [192.0.2.2/24, "2001:db8::2/64"]
  nat_addresses: [192.0.2.20, 192.0.2.21]
services:
  name: web
  mode: full-nat
  vips: [192.0.2.10, "2001:db8::10"]
  ports: [{protocol: tcp, port: 80}]
  backends: [{addresses: [192.0.2.100, "2001:db8::100"], mac: "02:00:00:00:01:00"}]
"#;

thread_local! {
    static BASE: Config = load::bytes("CONFIG", CONFIG.as_bytes()).unwrap();
}

fn check_format(payload: &[u8]) {
    let key = HeartbeatKey::new(b"secret");
    assert!(Heartbeat::read(payload, Some(&key)).is_err());
    if let Ok(heartbeat) = Heartbeat::read(payload, None) {
        let mut signed = Vec::new();
        heartbeat.write(Some(&key), &mut signed);
        let again = Heartbeat::read(&signed, Some(&key)).unwrap();
        // A long name is cut short.
        assert!(heartbeat.name.starts_with(&again.name));
        assert_eq!(Heartbeat { name: again.name.clone(), ..heartbeat }, again);
    }
}

fn tick(candidate: &mut Candidate, now: Time) {
    candidate.tick(now, &Fitness { obstacle: None, links: &[Some(1)] }, &mut |effect| {
        if let Effect::Send { frame, .. } = effect {
            Heartbeat::read(&frame[ETHERNET.len()..], None).unwrap();
        }
    });
    candidate.rows();
}

pub fn run(input: &[u8]) {
    let attachment = Attachment::Replay { untagged: None };
    let mut balancer =
        Balancer::new(Settings { hash_seed: 0, connections: 8, attachment }).unwrap();
    let mut candidate =
        balancer.candidate(Identity { name: "lb".into(), incarnation: 0, key: None });
    let (Config { networks, services, .. }, mut end) = (BASE.with(Config::clone), Time::default());
    balancer.replace(networks, services, end).unwrap();
    let mut worker = balancer.worker();
    for (_, now, payload) in steps(input) {
        check_format(payload);
        let mut burst = vec![HeapPacket::new(&[ETHERNET, payload].concat())];
        worker.process(now, 0, &mut burst, &mut HeapPool);
        tick(&mut candidate, now);
        end = now;
    }
    for millis in (0..=SILENCE_MS).step_by(100) {
        tick(&mut candidate, end + Duration::from_millis(millis));
    }
    let states: Vec<_> = candidate.rows().into_iter().map(|row| row.state).collect();
    assert_eq!(states, [OwnerState::Owner; 4]);
}

//! Two workers on real threads, while a third thread swaps snapshots.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use etherparse::IpNumber;
use sidelane_api::config::{Mode, Protocol};
use sidelane_engine::{Time, Worker};

use crate::rig::*;

const FLOWS: u32 = 2048;
const FLOWS_A_BURST: usize = 32;

/// Sends all frames twice, and starts each burst together with the other worker, so that both open
/// the same flows at the same moment.
fn work(
    mut worker: Worker<Chain>,
    now: Time,
    frames: &[Vec<u8>],
    started: &AtomicUsize,
) -> Vec<Vec<u8>> {
    let _done = Done(started);
    let bursts = frames.chunks(FLOWS_A_BURST).cycle().take(2 * frames.len() / FLOWS_A_BURST);
    let mut sent = Vec::new();
    for (round, burst) in (1..).zip(bursts) {
        let burst = burst.iter().map(|frame| Chain::whole(frame)).collect();
        started.fetch_add(1, SeqCst);
        // On a loaded machine the other may not be running, and waiting for it would take long.
        _ = (0..100_000).any(|_| started.load(SeqCst) >= 2 * round);
        sent.extend(process(&mut worker, now, burst));
    }
    sent
}

/// Lets the other worker run free once this one has ended.
struct Done<'a>(&'a AtomicUsize);

impl Drop for Done<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1 << 20, SeqCst);
    }
}

#[test]
fn two_workers_agree_on_every_flow_and_nat_port() {
    for (mode, family, protocol) in [
        (Mode::Dsr, Family::V4, Protocol::Udp),
        (Mode::Dsr, Family::V6, Protocol::Sctp),
        (Mode::Dnat, Family::V6, Protocol::Tcp),
        (Mode::FullNat, Family::V4, Protocol::Tcp),
        (Mode::FullNat, Family::V4, Protocol::Sctp),
    ] {
        let kind = Kind::new(mode, family, protocol);
        let requests: Vec<_> =
            (0..FLOWS).map(|client| kind.message(client).with(Step::Open)).collect();
        let frames: Vec<_> = requests.iter().map(Message::frame).collect();
        let mut rig = Rig::replay(20_000, vec![service(0, mode, 0..1)]);
        let (now, started) = (rig.now, AtomicUsize::new(0));

        let outputs = thread::scope(|scope| {
            let threads = [(); 2].map(|()| {
                let (worker, frames, started) = (rig.balancer.worker(), &frames, &started);
                scope.spawn(move || work(worker, now, frames, started))
            });
            // Each snapshot has a new backend and sends all new flows there.
            for newest in (1..=250).take_while(|_| !threads.iter().all(|each| each.is_finished())) {
                let mut service = service(0, mode, 0..=newest);
                service.backends[..usize::from(newest)]
                    .iter_mut()
                    .for_each(|old| old.weight = Some(0));
                rig.apply(vec![service]);
                rig.tick();
            }
            threads.map(|thread| thread.join().unwrap())
        });

        let settled = rig.send_all(frames);
        assert_eq!(settled.len(), FLOWS as usize, "{kind:?}: {:?}", rig.balancer.drops());
        for sent in &outputs {
            assert_eq!(sent.len(), 2 * settled.len(), "{kind:?}: {:?}", rig.balancer.drops());
            for (sent, settled) in sent.iter().zip(settled.iter().cycle()).filter(|(a, b)| a != b) {
                assert_eq!(Message::parse(sent), Message::parse(settled), "{kind:?}");
            }
        }
        let translated: Vec<_> = settled.iter().map(|frame| Message::parse(frame)).collect();
        let tuples: HashSet<_> = translated.iter().map(|each| (each.from, each.to)).collect();
        assert_eq!(
            (tuples.len(), rig.connections().len()),
            (settled.len(), settled.len()),
            "{kind:?}"
        );
        for (request, translated) in requests.iter().zip(&translated).filter(|_| mode.is_nat()) {
            assert!(mode != Mode::Dnat || translated.from == request.from, "{translated:?}");
            assert_eq!(rig.forward(&translated.reply()).to, request.from, "{kind:?}");
        }
        rig.tick();
        assert_eq!((rig.totals().untracked, rig.balancer.status().retired_snapshots), (0, 0));
    }
}

/// An INIT from one of the client's two addresses, which lists both.
fn init_from(addresses: [Ipv4Addr; 2], path: usize, number: u16) -> Vec<u8> {
    let listed = addresses.map(|address| [&[0, 5, 0, 8][..], &address.octets()].concat()).concat();
    let tag = (0x1_0000 + u32::from(number)).to_be_bytes();
    let ports = [10_000 + number, PORT].map(u16::to_be_bytes);
    let packet = [ports.as_flattened(), &[0; 8], &[1, 0, 0, 36], &tag, &[1; 12], &listed].concat();
    let (from, to) = (addresses[path].into(), Family::V4.vip(0).ip());
    Link::INBOUND.carry(&datagram(from, to, 64, IpNumber::SCTP, &packet))
}

#[test]
fn an_association_that_opens_on_two_paths_at_once_gets_one_backend_and_one_port() {
    let addresses = [Ipv4Addr::new(10, 2, 0, 1), Ipv4Addr::new(10, 3, 0, 1)];
    for mode in [Mode::Dsr, Mode::FullNat] {
        // By the hash, the two addresses would mostly get different backends.
        let mut rig = Rig::replay(20_000, vec![service(0, mode, 0..16)]);
        let (now, started) = (rig.now, AtomicUsize::new(0));
        let [first, second] = thread::scope(|scope| {
            let threads = [0, 1].map(|path| {
                let frames: Vec<_> =
                    (0..FLOWS as u16).map(|it| init_from(addresses, path, it)).collect();
                let (worker, started) = (rig.balancer.worker(), &started);
                scope.spawn(move || work(worker, now, &frames, started))
            });
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(
            [first.len(), second.len()],
            [2 * FLOWS as usize; 2],
            "{:?}",
            rig.balancer.drops()
        );
        let backend_and_port = |frame: &Vec<u8>| (frame[5], [frame[34], frame[35]]);
        let split =
            first.iter().zip(&second).filter(|(a, b)| backend_and_port(a) != backend_and_port(b));
        assert_eq!(split.count(), 0, "{mode}");
    }
}

//! A balancer with one worker and a clock that the test moves.

mod chain;
mod frames;
mod message;
mod plan;

use std::time::Duration;

pub use chain::*;
pub use frames::*;
pub use message::*;
pub use plan::*;
use sidelane_api::config::{Mac, Service};
use sidelane_api::messages::{ConnectionRow, Totals};
use sidelane_engine::{
    Attachment, BURST, Balancer, Cursor, DropReason, PortInfo, Settings, Time, Worker,
};

/// Gives a worker one burst, and returns what it sends.
pub fn process(worker: &mut Worker<Chain>, now: Time, burst: Vec<Chain>) -> Vec<Vec<u8>> {
    let mut packets = Vec::with_capacity(4 * BURST);
    packets.extend(burst);
    worker.process(now, 0, &mut packets, &mut Chains);
    worker.resume(now, 0, &mut packets, &mut Chains);
    assert_eq!(packets.capacity(), 4 * BURST, "a worker never allocates");
    packets.iter().map(Chain::to_vec).collect()
}

pub fn send_all(
    worker: &mut Worker<Chain>,
    now: Time,
    frames: impl IntoIterator<Item = Vec<u8>>,
) -> Vec<Vec<u8>> {
    let frames: Vec<_> = frames.into_iter().collect();
    let burst = |frames: &[Vec<u8>]| frames.iter().map(|frame| Chain::whole(frame)).collect();
    frames.chunks(BURST).flat_map(|frames| process(worker, now, burst(frames))).collect()
}

/// The MAC that each frame goes to.
pub fn next_hops(frames: &[Vec<u8>]) -> Vec<Mac> {
    frames.iter().map(|frame| Link::parse(frame).0.to).collect()
}

pub struct Rig {
    pub balancer: Balancer,
    pub worker: Worker<Chain>,
    pub now: Time,
}

impl Rig {
    /// One whose tables and NAT ports are the same in every run.
    pub fn replay(connections: u64, services: Vec<Service>) -> Self {
        Self::new(Attachment::Replay { untagged: None }, connections, services)
    }

    /// One on a port, which resolves and announces unprompted.
    pub fn live(connections: u64, services: Vec<Service>) -> Self {
        let port = PortInfo { name: "wire".into(), mac: BALANCER_MAC };
        Self::new(Attachment::Ports(vec![port]), connections, services)
    }

    fn new(attachment: Attachment, connections: u64, services: Vec<Service>) -> Self {
        let mut balancer =
            Balancer::new(Settings { hash_seed: 0, connections, attachment }).unwrap();
        let worker = balancer.worker();
        let mut rig = Self { balancer, worker, now: Time::from_millis(1_000_000) };
        rig.apply(services);
        rig
    }

    pub fn apply(&mut self, services: Vec<Service>) {
        self.balancer.replace(VLANS.map(network).into(), services, self.now).unwrap();
    }

    pub fn wait(&mut self, millis: u64) {
        self.now = self.now + Duration::from_millis(millis);
    }

    pub fn burst(&mut self, burst: Vec<Chain>) -> Vec<Vec<u8>> {
        process(&mut self.worker, self.now, burst)
    }

    pub fn send(&mut self, frame: &[u8]) -> Vec<Vec<u8>> {
        self.burst(vec![Chain::whole(frame)])
    }

    /// What is sent for all of these, which come in full bursts.
    pub fn send_all(&mut self, frames: impl IntoIterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
        send_all(&mut self.worker, self.now, frames)
    }

    /// What a message becomes, in a mode without a tunnel.
    pub fn forward(&mut self, message: &Message) -> Message {
        let sent = self.send(&message.frame());
        assert_eq!(sent.len(), 1, "{message:?}: {:?}", self.balancer.drops());
        Message::parse(&sent[0])
    }

    /// Sends the packet that opens a message's flow, and under NAT the SYN ACK, so that the message
    /// completes the handshake.
    pub fn begin(&mut self, message: &Message) {
        let sent = self.send(&message.with(Step::Open).frame());
        let (_, datagram) = Link::parse(&sent[0]);
        let packet = etherparse::IpSlice::from_slice(datagram).unwrap();
        let is_tcp = packet.payload().ip_number == etherparse::IpNumber::TCP;
        if is_tcp && packet.destination_addr() != message.to.ip() {
            self.forward(&Message::parse(&sent[0]).reply().with(Step::Open));
        }
    }

    /// Does the housekeeping, and returns what that and then the idle worker send.
    pub fn tick(&mut self) -> Vec<Vec<u8>> {
        let mut sent = Vec::new();
        self.balancer.tick(self.now, &mut |_, frame| sent.push(frame.to_vec()));
        sent.extend(self.burst(Vec::new()));
        sent
    }

    /// Lets time pass in ticks of 50 ms. Each frame comes with the milliseconds until it was sent.
    pub fn run(&mut self, millis: u64) -> Vec<(u64, Vec<u8>)> {
        let mut sent = Vec::new();
        for elapsed in (0..millis).step_by(50) {
            sent.extend(self.tick().into_iter().map(|frame| (elapsed, frame)));
            self.wait(50);
        }
        sent
    }

    pub fn dropped(&self, reason: DropReason) -> u64 {
        let rows = self.balancer.drops().into_iter().filter(|row| row.reason == reason.name());
        rows.map(|row| row.packets).sum()
    }

    /// The totals, which must add up.
    pub fn totals(&self) -> Totals {
        let totals = self.balancer.totals();
        let Totals { received, forwarded, answered, dropped, held, .. } = totals;
        assert_eq!(received, forwarded + answered + dropped + held, "{totals:?}");
        assert_eq!(dropped, self.balancer.drops().iter().map(|row| row.packets).sum::<u64>());
        totals
    }

    pub fn connections(&self) -> Vec<ConnectionRow> {
        let mut cursor = Cursor::default();
        let slices = std::iter::from_fn(|| self.balancer.connections(&mut cursor, self.now));
        let mut rows: Vec<_> = slices.flatten().collect();
        rows.sort_by_key(|row| (row.network.clone(), row.protocol, row.client, row.vip));
        rows
    }
}

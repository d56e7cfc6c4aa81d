//! A balancer with one worker and a clock that the test moves.

mod chain;
mod message;
mod plan;

use std::time::Duration;

pub use chain::*;
pub use message::*;
pub use plan::*;
use sidelane_api::config::Service;
use sidelane_api::messages::{ConnectionRow, Totals};
use sidelane_engine::{Attachment, BURST, Balancer, Cursor, Settings, Time, Worker};

impl Kind {
    /// Data from a client that uses this way.
    pub fn message(self, client: u32) -> Message {
        let (from, to) = (self.family.client(client), self.family.vip(self.vip));
        let link = Link { vlan: self.vlan, ..Link::INBOUND };
        Message { link, ..Message::new(self.protocol, from, to) }
    }
}

/// Gives a worker one burst, and returns what it sends.
pub fn process(worker: &mut Worker<Chain>, now: Time, burst: Vec<Chain>) -> Vec<Vec<u8>> {
    let mut packets = Vec::with_capacity(4 * BURST);
    packets.extend(burst);
    worker.process(now, 0, &mut packets, &mut Chains);
    worker.resume(now, 0, &mut packets, &mut Chains);
    assert_eq!(packets.capacity(), 4 * BURST, "a worker never allocates");
    packets.iter().map(Chain::to_vec).collect()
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

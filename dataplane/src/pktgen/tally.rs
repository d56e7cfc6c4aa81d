//! Counts what was sent and what came back, by backend and by round-trip time.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;
use sidelane_api::config::Mac;
use sidelane_packets::{Destination, LinkPeer, Stamp};

/// A stamp's unit, with which its 32 bits last for over two minutes.
const TICK_NANOSECONDS: u64 = 32;
const UNSEEN: u32 = u32::MAX;

pub fn stamp_time(now: Duration) -> u32 {
    (now.as_nanos() as u64 / TICK_NANOSECONDS) as u32
}

#[derive(Serialize)]
pub struct TrafficResult {
    /// Spent sending.
    pub seconds: f64,
    pub sent: u64,
    pub sent_pps: f64,
    pub received: u64,
    pub received_pps: f64,
    pub lost: u64,
    pub loss_percent: f64,
    /// Due at the set rate, but not taken by the port.
    pub unsent: u64,
    /// Dropped by the generator's own port on the way in.
    pub missed: u64,
    /// Packets from the VIP.
    pub answered: u64,
    /// Frames that went to another backend than their flow's previous one.
    pub moved: u64,
    pub latency: Option<RoundTrips>,
    pub backends: Vec<BackendCount>,
}

#[derive(Serialize)]
pub struct RoundTrips {
    pub min_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
}

#[derive(Serialize)]
pub struct BackendCount {
    pub address: Option<IpAddr>,
    pub mac: Mac,
    pub packets: u64,
    pub percent: f64,
    /// Those whose last frame came here.
    pub flows: u64,
}

pub struct TrafficTally {
    pub sent: u64,
    pub unsent: u64,
    pub answered: u64,
    moved: u64,
    round_trips: Histogram<u64>,
    /// Each destination with its frames, and its place in that list.
    backends: Vec<(Destination, u64)>,
    places: HashMap<Destination, u32>,
    /// The place of each flow's last destination.
    flows: Vec<u32>,
}

impl TrafficTally {
    pub fn new(flows: u32) -> Self {
        Self {
            sent: 0,
            unsent: 0,
            answered: 0,
            moved: 0,
            round_trips: Histogram::new_with_max(u32::MAX.into(), 3).expect("the bounds are valid"),
            backends: Vec::new(),
            places: HashMap::new(),
            flows: vec![UNSEEN; flows as usize],
        }
    }

    /// Whether frames are still out.
    pub fn is_waiting(&self) -> bool {
        self.round_trips.len() < self.sent
    }

    pub fn returned(&mut self, stamp: Stamp, destination: Destination, now: u32) {
        let Some(place) = self.flows.get_mut(stamp.flow as usize) else { return };
        if self.backends.get(*place as usize).is_none_or(|(last, _)| *last != destination) {
            self.moved += u64::from(*place != UNSEEN);
            *place = *self.places.entry(destination).or_insert_with(|| {
                self.backends.push((destination, 0));
                self.backends.len() as u32 - 1
            });
        }
        self.backends[*place as usize].1 += 1;
        self.round_trips.saturating_record(now.wrapping_sub(stamp.time).into());
    }

    pub fn outcome(&self, elapsed: Duration, emulated: &[LinkPeer]) -> TrafficResult {
        let Self { sent, unsent, answered, moved, .. } = *self;
        let (received, seconds) = (self.round_trips.len(), elapsed.as_secs_f64());
        let lost = sent.saturating_sub(received);
        let at = |quantile| {
            (self.round_trips.value_at_quantile(quantile) * TICK_NANOSECONDS) as f64 / 1e3
        };
        let latency = (received > 0).then(|| RoundTrips {
            min_us: at(0.0),
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p999_us: at(0.999),
            max_us: at(1.0),
        });
        TrafficResult {
            seconds,
            sent,
            sent_pps: sent as f64 / seconds,
            received,
            received_pps: received as f64 / seconds,
            lost,
            loss_percent: percent(lost, sent),
            unsent,
            missed: 0,
            answered,
            moved,
            latency,
            backends: self.spread(emulated),
        }
    }

    fn spread(&self, emulated: &[LinkPeer]) -> Vec<BackendCount> {
        let row = |&(Destination { address, mac }, packets)| BackendCount {
            address: address.or_else(|| Some(emulated.iter().find(|it| it.mac == mac)?.address)),
            mac: Mac(mac),
            packets,
            percent: percent(packets, self.round_trips.len()),
            flows: 0,
        };
        let mut rows: Vec<_> = self.backends.iter().map(row).collect();
        for &place in self.flows.iter().filter(|&&place| place != UNSEEN) {
            rows[place as usize].flows += 1;
        }
        rows.sort_by_key(|row| (row.address, row.mac));
        rows
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_timed_by_their_own_stamps_despite_loss_disorder_and_a_wrap() {
        let at = |micros| stamp_time(Duration::from_micros(micros)).wrapping_sub(1000);
        let mut tally = TrafficTally::new(2);
        tally.sent = 4;
        for (flow, backend, sent, back) in [(1, 2, 20, 28), (0, 1, 0, 32), (0, 2, 24, 40)] {
            let destination = Destination { address: None, mac: [backend; 6] };
            tally.returned(Stamp { run: 1, flow, time: at(sent) }, destination, at(back));
        }
        let outcome = tally.outcome(Duration::from_secs(2), &[]);
        assert_eq!((outcome.loss_percent, outcome.received_pps, outcome.moved), (25.0, 1.5, 1));
        let latency = outcome.latency.unwrap();
        assert_eq!([latency.min_us, latency.p50_us, latency.max_us], [8.0, 16.0, 32.0]);
        let spread: Vec<_> = outcome.backends.iter().map(|it| (it.packets, it.flows)).collect();
        assert_eq!(spread, [(1, 0), (2, 2)]);
    }
}

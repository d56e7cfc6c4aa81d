//! A run from start to end: find the balancer, send, and wait for the last frames.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use humantime::format_duration;
use sidelane_api::config::Protocol;
use sidelane_packets::{
    Arrival, BURST, LinkPeer, NeighborMessage, Rate, Scramble, Stage, Stamper, Traffic,
};

use super::TrafficJob;
use super::link::GeneratorLink;
use super::tally::{TrafficResult, TrafficTally, stamp_time};
use crate::host::random;

/// How often the VIP is asked for. It is also the time that the balancer gets to learn the backends.
const ROUND: Duration = Duration::from_millis(200);
const AFTER_A_SIGNAL: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(1);

pub struct Pktgen<'a> {
    job: &'a TrafficJob,
    wire: GeneratorLink,
    emulated: BTreeMap<IpAddr, LinkPeer>,
    stop: &'a AtomicBool,
    /// Its MAC is zero until the VIP is found.
    traffic: Traffic,
    run: u16,
    tally: TrafficTally,
    origin: Instant,
}

impl<'a> Pktgen<'a> {
    pub fn new(
        job: &'a TrafficJob,
        wire: GeneratorLink,
        emulated: BTreeMap<IpAddr, LinkPeer>,
        stop: &'a AtomicBool,
    ) -> Self {
        let protocol = match job.protocol {
            Protocol::Tcp => sidelane_packets::Protocol::Tcp,
            Protocol::Udp => sidelane_packets::Protocol::Udp,
            Protocol::Sctp => sidelane_packets::Protocol::Sctp,
        };
        let traffic = Traffic {
            protocol,
            vip: job.vip.ip(),
            vips: 1,
            port: job.vip.port(),
            sizes: job.size,
            mac: job.mac.unwrap_or_default().0,
            ..Traffic::default()
        };
        // Never zero, which much other traffic ends in.
        let run = random::word() as u16 | 0x8000;
        let tally = TrafficTally::new(job.flows);
        Self { job, wire, emulated, stop, traffic, run, tally, origin: Instant::now() }
    }

    pub fn run(mut self) -> Result<TrafficResult> {
        self.find_balancer()?;
        let backends: Vec<_> = self.emulated.values().copied().collect();
        for backend in &backends {
            self.wire.send_frame(&backend.advertise(None));
        }
        if !backends.is_empty() {
            self.listen(ROUND, |_| false);
        }

        tracing::info!(
            "sending to {} for up to {}",
            self.job.vip,
            format_duration(self.job.duration)
        );
        let elapsed = self.send();
        let end = Instant::now();
        while self.tally.is_waiting() && end.elapsed() < self.linger() {
            self.receive();
        }
        Ok(self.tally.outcome(elapsed, &backends))
    }

    fn linger(&self) -> Duration {
        if self.stop.load(Relaxed) { self.job.linger.min(AFTER_A_SIGNAL) } else { self.job.linger }
    }

    fn find_balancer(&mut self) -> Result<()> {
        let (wait, vip) = (self.job.wait, self.traffic.vip);
        let is_found = |it: &Self| it.wire.is_up() && it.traffic.mac != [0; 6];
        let client = LinkPeer { address: self.traffic.client(0).0, mac: self.wire.mac.0 };
        while !is_found(self) {
            ensure!(!self.stop.load(Relaxed), "stopped before anything was sent");
            let (is_late, wait) = (self.origin.elapsed() > wait, format_duration(wait));
            ensure!(
                !is_late || self.wire.is_up(),
                "the link did not come up in {wait}; start its other end, or raise --wait"
            );
            ensure!(
                !is_late,
                "nobody answered ARP or NDP for {vip} in {wait}; check the VIP and --vlan, or give \
                 the MAC of the balancer, or of the router to it, with --mac"
            );
            if self.job.mac.is_none() {
                self.wire.send_frame(&client.ask(vip));
            }
            self.listen(ROUND, is_found);
        }
        Ok(())
    }

    fn listen(&mut self, longest: Duration, is_done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while start.elapsed() < longest && !is_done(self) {
            if self.receive() == 0 {
                sleep(NAP);
            }
        }
    }

    /// Opens each flow in turn, then draws flows at random. Returns how long that took.
    fn send(&mut self) -> Duration {
        let TrafficJob { flows, rate, duration, count, .. } = *self.job;
        let [mut opening, mut established] = [Stage::Opening, Stage::Established]
            .map(|stage| Stamper::new(self.traffic, stage, self.run));
        let mut rate = rate.is_finite().then(|| Rate::new(rate / 1e6));
        let (mut scramble, mut chosen) = (Scramble::default(), [0; BURST]);
        let start = self.origin.elapsed();
        loop {
            // Receiving comes first, so that an overloaded generator sends less and loses nothing.
            self.receive();
            let (now, sent) = (self.origin.elapsed(), self.tally.sent);
            let left = count.unwrap_or(u64::MAX) - sent;
            if now - start >= duration || left == 0 || self.stop.load(Relaxed) {
                return now - start;
            }
            let unopened = u64::from(flows).checked_sub(sent).filter(|&flows| flows > 0);
            let most = left.min(unopened.unwrap_or(left)).min(BURST as u64);
            let due = rate.as_mut().map_or(most, |rate| rate.due(now - start, most));
            if due == 0 {
                continue;
            }
            let chosen = &mut chosen[..due as usize];
            let stamper = if unopened.is_some() {
                chosen.iter_mut().zip(sent as u32..).for_each(|(flow, next)| *flow = next);
                &mut opening
            } else {
                chosen.fill_with(|| scramble.below(flows));
                &mut established
            };
            let taken = self.wire.send_flows(stamper, chosen, stamp_time(now)) as u64;
            self.tally.sent += taken;
            self.tally.unsent += if rate.is_some() { due - taken } else { 0 };
        }
    }

    fn receive(&mut self) -> usize {
        let (mut now, mut replies) = (None, Vec::new());
        let count = self.wire.receive(|frame| match Arrival::of(frame, &self.traffic, self.run) {
            Some(Arrival::Forwarded(stamp, destination)) => {
                let now = *now.get_or_insert_with(|| stamp_time(self.origin.elapsed()));
                self.tally.returned(stamp, destination, now);
            }
            Some(Arrival::Answer) => self.tally.answered += 1,
            Some(Arrival::Neighbor(NeighborMessage::WhoHas { target, asker })) => {
                replies.extend(self.emulated.get(&target).map(|it| it.advertise(Some(asker))));
            }
            Some(Arrival::Neighbor(NeighborMessage::IsAt(LinkPeer { address, mac })))
                if address == self.traffic.vip && self.traffic.mac == [0; 6] =>
            {
                self.traffic.mac = mac;
            }
            _ => {}
        });
        replies.iter().for_each(|frame| self.wire.send_frame(frame));
        count
    }
}

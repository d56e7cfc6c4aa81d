//! The loop that sends frames and takes them back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sidelane_packets::{Checker, Maker, Scramble, Traffic};

use crate::handshake::Channel;
use crate::pace::Pace;
use crate::rings::Rings;
use crate::step::{Check, Order, Outcome, Step};

const BURST: u64 = sidelane_packets::BURST as u64;
/// A prime, so that samples fall on every place in a burst and on every size of the mix.
const SAMPLE_EVERY: u64 = 2039;
/// How long the rings' cache lines are left with the subject when there is nothing to do.
const BACK_OFF: Duration = Duration::from_nanos(350);
const LOOK_AROUND: Duration = Duration::from_millis(20);
/// How long nothing must come back before the frames in flight are taken for lost.
const SILENCE: Duration = Duration::from_millis(500);

pub struct Generator {
    channel: Channel,
    rings: Rings,
    /// The port by which frames come back, if it is another.
    second: Option<(Channel, Rings)>,
    /// Kept from step to step, to notice flows that move.
    checkers: HashMap<Traffic, Checker>,
    scramble: Scramble,
}

impl Generator {
    /// Returns once a client has connected and polls.
    pub fn listen(path: &str, return_path: Option<&str>) -> Result<Self> {
        let connect = |channel: Channel| channel.handshake().map(|rings| (channel, rings));
        let (channel, mut rings) = connect(Channel::accept(path, || eprintln!("listening"))?)?;
        let second = return_path.map(|path| connect(Channel::accept(path, || {})?)).transpose()?;
        let start = Instant::now();
        while !rings.has_room(1) {
            ensure!(!channel.is_closed(), "the client hung up");
            ensure!(start.elapsed().as_secs() < 60, "the client offers no buffers");
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Self { channel, rings, second, checkers: HashMap::new(), scramble: Scramble::default() })
    }

    /// Runs a step to its end, or until `stop` is set.
    pub fn run(&mut self, step: &Step, stop: &AtomicBool) -> Result<Outcome> {
        let limit =
            Duration::try_from_secs_f64(step.seconds).context("seconds must be positive")?;
        let end = step.first.checked_add(step.flows).context("flow numbers end at 2^32")?;
        ensure!(step.flows > 0 && step.traffic.vips > 0, "flows and vips must be at least 1");
        ensure!(step.mpps.is_none_or(|mpps| mpps > 0.0), "mpps must be positive");
        ensure!(u64::from(step.window) >= BURST, "the window must be at least {BURST}");

        let checker = (self.checkers.entry(step.traffic))
            .or_insert_with(|| Checker::new(step.traffic, step.mode));
        if step.check == Check::All {
            checker.remember(end as usize);
        }
        // What the subject sent between steps is its own.
        self.rings.release(self.rings.arrived());
        let mut returns = self.second.as_mut().map(|(_, rings)| rings);
        returns.iter_mut().for_each(|rings| rings.release(rings.arrived()));
        let size = self.rings.size();
        let mut run = Run {
            step,
            rings: &mut self.rings,
            returns,
            checker,
            scramble: &mut self.scramble,
            maker: Maker::new(step.traffic, step.stage),
            pace: step.mpps.map(Pace::new),
            window: if step.mpps.is_some() { size } else { size.min(step.window) }.into(),
            to_send: if step.order == Order::Once { step.flows.into() } else { u64::MAX },
            written_off: 0,
            next_sample: 0,
            outcome: Outcome::default(),
            start: Instant::now(),
        };
        run.load(limit, &self.channel, stop);
        Ok(run.finish())
    }
}

struct Run<'a> {
    step: &'a Step,
    rings: &'a mut Rings,
    returns: Option<&'a mut Rings>,
    checker: &'a mut Checker,
    scramble: &'a mut Scramble,
    maker: Maker,
    pace: Option<Pace>,
    window: u64,
    to_send: u64,
    /// Frames that no longer count as in flight, so that drops don't close the window for good.
    written_off: u64,
    next_sample: u64,
    outcome: Outcome,
    start: Instant,
}

impl Run<'_> {
    fn load(&mut self, limit: Duration, channel: &Channel, stop: &AtomicBool) {
        let [mut now, mut idle, mut last_return, mut last_look] = [Duration::ZERO; 4];
        while now < limit && self.to_send > 0 {
            let before = now;
            let returned = self.receive();
            let worked = self.send(now) || returned;
            now = self.start.elapsed();
            if returned {
                last_return = now;
            }
            if !worked {
                while now - before < BACK_OFF && self.pace.is_none() {
                    std::hint::spin_loop();
                    now = self.start.elapsed();
                }
                idle += now - before;
            }
            if now - last_look > LOOK_AROUND {
                last_look = now;
                self.outcome.disconnected = channel.is_closed();
                if self.outcome.disconnected || stop.load(Ordering::Relaxed) {
                    break;
                }
                if now - last_return > SILENCE {
                    self.written_off = self.outstanding();
                    last_return = now;
                }
            }
        }
        let seconds = now.as_secs_f64().max(f64::MIN_POSITIVE);
        self.outcome.seconds = seconds;
        self.outcome.mpps = self.outcome.received as f64 / seconds / 1e6;
        self.outcome.idle = idle.as_secs_f64() / seconds;
    }

    fn finish(mut self) -> Outcome {
        let mut last_return = Instant::now();
        while self.outstanding() > 0 {
            let silent = last_return.elapsed() > 2 * SILENCE;
            if self.receive() {
                last_return = Instant::now();
            } else if silent {
                break;
            }
        }
        let lost = self.outcome.sent as i64 - self.outcome.received as i64;
        let latency = self.pace.filter(|_| lost <= 0).map(|pace| pace.latency());
        Outcome { lost, latency, findings: self.checker.take_findings(), ..self.outcome }
    }

    fn outstanding(&self) -> u64 {
        self.outcome.sent.saturating_sub(self.outcome.received)
    }

    fn receive(&mut self) -> bool {
        let rings = self.returns.as_deref_mut().unwrap_or(self.rings);
        let arrived = rings.arrived();
        if arrived == 0 {
            return false;
        }
        let now = self.pace.is_some().then(|| self.start.elapsed());
        let stride = if self.step.check == Check::All { 1 } else { SAMPLE_EVERY };
        let mut forwarded = u64::from(arrived);
        while self.next_sample < u64::from(arrived) {
            forwarded -= u64::from(!self.checker.check(rings.frame(self.next_sample as u16)));
            self.next_sample += stride;
        }
        self.next_sample -= u64::from(arrived);
        rings.release(arrived);
        self.outcome.received += forwarded;
        // Frames that were written off may only have been late.
        self.written_off = self.written_off.min(self.outstanding());
        if let (Some(pace), Some(now)) = (&mut self.pace, now) {
            pace.returned(now, forwarded);
        }
        true
    }

    fn send(&mut self, now: Duration) -> bool {
        let most = BURST.min(self.to_send);
        let frames = self.pace.as_mut().map_or(most, |pace| pace.rate.due(now, most));
        if frames == 0 {
            return false;
        }
        if self.outstanding() - self.written_off + frames > self.window
            || !self.rings.has_room(frames as u16)
        {
            self.outcome.missed += if self.pace.is_some() { frames } else { 0 };
            return false;
        }
        let Step { first, flows, order, .. } = *self.step;
        let mut chosen = [first; BURST as usize];
        let chosen = &mut chosen[..frames as usize];
        match order {
            Order::Once => (self.outcome.sent..)
                .zip(&mut *chosen)
                .for_each(|(serial, flow)| *flow += serial as u32),
            Order::Scrambled => {
                chosen.iter_mut().for_each(|flow| *flow += self.scramble.below(flows))
            }
        }
        self.rings
            .send(frames as u16, self.maker.longest(), |buffers| self.maker.write(chosen, buffers));
        self.outcome.sent += frames;
        self.to_send -= frames;
        if let Some(pace) = &mut self.pace {
            pace.sent(now, frames);
        }
        true
    }
}

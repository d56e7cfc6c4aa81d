//! Measures the engine without ports: how it scales, and its instructions under callgrind.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use sidelane_api::config::Mode;
use sidelane_engine::{Balancer, Packet, Pool, Time, Vectors, Worker};
use sidelane_engine_bench::buffers::{Buffer, Buffers};
use sidelane_engine_bench::setup::{self, Arms, VIPS};
use sidelane_packets::{BURST, Checker, Maker, Protocol, Scramble, Stage, Traffic};

/// Runs the engine on frames in memory.
#[derive(Parser)]
#[command(name = "sidelane-engine-bench")]
enum Command {
    /// Prints the Mpps of one thread, of two, and so on, all sharing one table.
    Scale {
        #[arg(long, value_delimiter = ',', required = true)]
        cpus: Vec<usize>,
        #[arg(long, default_value_t = 0.2)]
        seconds: f64,
        #[command(flatten)]
        case: Case,
    },
    /// Passes each flow once through the function `counted`, for callgrind's --toggle-collect.
    Count {
        /// Counts the packets that open the flows.
        #[arg(long)]
        new_flows: bool,
        /// Counts the path of processors without AVX2.
        #[arg(long)]
        no_vectors: bool,
        #[command(flatten)]
        case: Case,
    },
}

#[derive(clap::Args)]
struct Case {
    #[arg(long, default_value_t = Mode::Dsr)]
    mode: Mode,
    /// tcp, udp or sctp.
    #[arg(long, default_value = "udp", value_parser = |word: &str| serde_json::from_value::<Protocol>(word.into()))]
    protocol: Protocol,
    #[arg(long)]
    ipv6: bool,
    #[arg(long, default_value_t = 1_000_000, value_parser = clap::value_parser!(u32).range(1..))]
    flows: u32,
    #[arg(long, value_enum, default_value_t = Arms::One)]
    arms: Arms,
    /// Sends the backends' replies, which under DSR only two arms see.
    #[arg(long)]
    replies: bool,
    /// Gives the service an `allow` of so many prefixes.
    #[arg(long, value_name = "PREFIXES")]
    allow: Option<u32>,
}

impl Case {
    fn traffic(&self) -> Traffic {
        Traffic {
            protocol: self.protocol,
            vip: VIPS[usize::from(self.ipv6)],
            replies: self.replies,
            crosses: self.arms != Arms::One,
            exit_vlan: self.arms.exit_vlan(),
            ..Traffic::default()
        }
    }

    fn maker(&self, stage: Stage) -> Maker {
        Maker::new(self.traffic(), stage)
    }

    fn balancer(&self, connections: u64) -> Result<Balancer> {
        let mut service = setup::service(self.mode)?;
        service.allow = self.allow.map(setup::allow_list).transpose()?;
        let networks = self.arms.arrange(setup::network()?, &mut service, self.replies);
        setup::balancer(networks, service, connections)
    }
}

/// A worker, and what feeds it.
struct Lane {
    worker: Worker<Buffer>,
    buffers: Buffers,
    packets: Vec<Buffer>,
    /// Those that leave by the other port.
    crossing: Vec<Buffer>,
}

impl Lane {
    fn new(worker: Worker<Buffer>) -> Self {
        let [packets, crossing] =
            [(); 2].map(|()| Vec::with_capacity(4 * sidelane_engine::BURST.max(BURST)));
        Self { worker, buffers: Buffers::default(), packets, crossing }
    }

    fn fill(&mut self, maker: &mut Maker, flows: &[u32]) {
        self.packets.clear();
        self.crossing.clear();
        let length = maker.longest();
        self.packets.extend(flows.iter().map_while(|_| self.buffers.allocate(length)));
        let mut heads = self.packets.iter_mut().map(Packet::head_mut);
        maker.write(flows, &mut [(); BURST].map(|()| heads.next().unwrap_or_default()));
    }

    fn process(&mut self, now: Time) {
        self.worker.process(now, 0, &mut self.packets, &mut self.buffers);
        self.worker.take_crossing(&mut self.packets, &mut self.crossing);
    }

    /// Fails unless what the last burst has become is right, and leaves by the right port.
    fn check_output(&self, case: &Case) -> Result<()> {
        let sent = if case.arms == Arms::Ports { &self.crossing } else { &self.packets };
        let expectation = serde_json::from_value(case.mode.to_string().into())?;
        let mut checker = Checker::new(case.traffic(), expectation);
        sent.iter().for_each(|frame| _ = checker.check(frame.head()));
        let found = checker.take_findings();
        ensure!(found.checked > 0 && found.bad == 0, "the output is wrong: {found:?}");
        Ok(())
    }

    fn each_flow(&mut self, case: &Case, stage: Stage, second: u64, process: fn(&mut Self, Time)) {
        let mut maker = case.maker(stage);
        for flows in (0..case.flows).collect::<Vec<_>>().chunks(BURST) {
            self.fill(&mut maker, flows);
            process(self, Time::from_millis(1000 * second));
        }
    }

    fn confirm_flows(&mut self, case: &Case) {
        self.each_flow(case, Stage::Opening, 1, Self::process);
        self.each_flow(case, Stage::Established, 2, Self::process);
    }
}

#[inline(never)]
fn counted(lane: &mut Lane, now: Time) {
    lane.process(now);
    // Keeps this from becoming a jump, or being merged with `process`.
    std::hint::black_box(lane);
}

fn count(case: &Case, new_flows: bool, no_vectors: bool) -> Result<()> {
    let mut balancer = case.balancer(1_000_000.max(case.flows.into()))?;
    let vectors = Vectors::supported().next().filter(|_| !no_vectors);
    let mut lane = Lane::new(balancer.worker().with_vectors(vectors));
    if new_flows {
        lane.each_flow(case, Stage::Opening, 1, counted);
    } else {
        lane.confirm_flows(case);
        lane.each_flow(case, Stage::Established, 2, counted);
    }
    lane.check_output(case)?;
    ensure_tracked(&balancer)
}

fn scale(case: &Case, cpus: &[usize], turn: Duration) -> Result<()> {
    let mut balancer = case.balancer(case.flows.into())?;
    Lane::new(balancer.worker()).confirm_flows(case);
    let origin = Instant::now();
    let mut rates = vec![0.0; cpus.len()];
    // Up and down again, so that a drift in the machine's speed favours neither end.
    for last in (0..cpus.len()).chain((0..cpus.len()).rev()) {
        let workers: Vec<_> = cpus[..=last].iter().map(|&cpu| (cpu, balancer.worker())).collect();
        let start = origin.elapsed() + turn / 2;
        rates[last] += std::thread::scope(|scope| {
            let threads: Vec<_> = (workers.into_iter())
                .map(|(cpu, worker)| {
                    scope.spawn(move || race(case, cpu, worker, origin, start..start + turn))
                })
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no thread panics"))
                .sum::<Result<f64>>()
        })? / 2.0;
    }
    ensure_tracked(&balancer)?;
    println!("{}", serde_json::to_string(&rates)?);
    Ok(())
}

/// The Mpps of one thread within `timed`. Before that it warms its caches.
fn race(
    case: &Case,
    cpu: usize,
    worker: Worker<Buffer>,
    origin: Instant,
    timed: std::ops::Range<Duration>,
) -> Result<f64> {
    let mut cpus = CpuSet::new();
    (cpus.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &cpus)))
        .with_context(|| format!("cannot run on CPU {cpu}"))?;
    let (mut lane, mut maker) = (Lane::new(worker), case.maker(Stage::Established));
    let (mut scramble, mut packets) = (Scramble::seeded(cpu as u64), 0);
    loop {
        let now = origin.elapsed();
        if now >= timed.end {
            return Ok(packets as f64 / (timed.end - timed.start).as_secs_f64() / 1e6);
        }
        lane.fill(&mut maker, &[(); BURST].map(|()| scramble.below(case.flows)));
        lane.process(Time::from_millis(2000) + now);
        packets += if now >= timed.start { lane.packets.len() + lane.crossing.len() } else { 0 };
    }
}

/// Dropping is cheaper than forwarding, and so would flatter the figures.
fn ensure_tracked(balancer: &Balancer) -> Result<()> {
    let totals = balancer.totals();
    let astray = totals.received - totals.forwarded + totals.untracked;
    ensure!(astray * 1000 < totals.received, "packets were not forwarded and tracked: {totals:?}");
    Ok(())
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Scale { cpus, seconds, case } => {
            scale(&case, &cpus, Duration::try_from_secs_f64(seconds)?)
        }
        Command::Count { new_flows, no_vectors, case } => count(&case, new_flows, no_vectors),
    }
}

//! A traffic generator on one port: it plays a balancer's clients, and takes what is forwarded.

mod generator;
mod job;
mod link;
mod tally;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use generator::Pktgen;
pub use job::TrafficJob;
use link::GeneratorLink;
use sidelane_api::config::{Config, Mac, Network, Port};
use sidelane_api::validate::Problem;
use sidelane_packets::LinkPeer;
pub use tally::{RoundTrips, TrafficResult};
use xxhash_rust::xxh3::xxh3_64;

use crate::doctor;
use crate::dpdk::{Eal, PortAccess};
use crate::host::cores::{self, Cores};
use crate::host::sys;
use crate::ports::eal_options::EalOptions;
use crate::ports::{OpenPorts, PortPlan, RxFilters};

/// The port and the CPU, as far as they can be checked before DPDK starts.
pub struct GeneratorPort {
    config: Config,
    cores: Cores,
    plan: PortPlan,
}

impl GeneratorPort {
    /// Without `core` the generator isn't pinned, so that the scheduler can keep it away from a
    /// balancer on the same machine.
    pub fn new(
        port: Port,
        core: Option<u32>,
        huge_pages: Option<bool>,
        allowed: Vec<u32>,
    ) -> Result<Self, Problem> {
        if let Some(core) = core.filter(|core| !allowed.contains(core)) {
            let cause = format_args!("this process may not use core {core}");
            let remedy = format!("choose among {}, or leave --core out", cores::list(&allowed));
            return Err(Problem::new("core", cause, remedy));
        }
        let cores = match core {
            Some(core) => Cores::choose(&[core], &allowed, 1, &[])?,
            None => Cores { workers: allowed.clone(), housekeeping: allowed },
        };
        let config = Config { ports: vec![port], huge_pages, ..Config::default() };
        Ok(Self { plan: PortPlan::new(&config, 0, 1)?, config, cores })
    }

    pub fn mtu(&self) -> u16 {
        self.plan.mtu
    }

    /// Returns when the job is done, or soon after `stop` is set.
    pub fn run(self, job: &TrafficJob, stop: &AtomicBool) -> Result<TrafficResult> {
        let Self { config, cores, plan } = self;
        let plans = vec![plan];
        doctor::before_start(&config, &cores, &plans)?;
        let arguments = EalOptions::choose(&config, &cores, &plans)?.arguments;
        let eal = Eal::init(&arguments)?;
        let (access, mut queues) = PortAccess::new(1, 1);
        let ports = OpenPorts::open(eal, &access, plans)?;
        sys::pin(&cores.workers).context("cannot set the CPU affinity")?;
        let _registration = eal.register_thread()?;

        let port = &ports.facts[0];
        let emulated: BTreeMap<_, _> = job.backends.iter().map(|&it| (it, stand_in(it))).collect();
        // What the port has to let in, so that a switch brings the backends' frames to it.
        let networks = emulated.values().map(|backend| Network {
            mac: Some(Mac(backend.mac)),
            addresses: vec![backend.address.into()],
            ..Network::default()
        });
        let own = Network { vlan: job.vlan, ..Network::default() };
        let networks: Vec<_> = networks.chain([own]).collect();
        let networks: Vec<_> = networks.iter().collect();
        ports.set_filters(0, RxFilters::new(port.mac, &networks, std::iter::empty()));
        // The answer to this also means that the filters are set.
        let dropped_before = ports.counters()[0].rx_dropped;

        // The generator takes the queues with it, which the port needs in order to close.
        let wire = GeneratorLink::new(queues.remove(0), port, job.vlan);
        let outcome = Pktgen::new(job, wire, emulated, stop).run()?;
        let missed = ports.counters()[0].rx_dropped.saturating_sub(dropped_before);
        Ok(TrafficResult { missed, ..outcome })
    }
}

/// In DSR only the MAC tells backends apart, so each gets its own. It is the same in every run,
/// because the balancer remembers it.
fn stand_in(address: IpAddr) -> LinkPeer {
    let [a, b, c, d, e, ..] = xxh3_64(address.to_string().as_bytes()).to_le_bytes();
    LinkPeer { address, mac: [2, a, b, c, d, e] }
}

//! The running balancer: its threads, and the state that they share.

mod backoff;
mod changes;
mod compiler;
mod failover;
mod file;
mod housekeeping;
mod inject;
mod operator;
mod report;
pub mod revisions;
mod routing;
mod software_rss;
mod stop;
mod worker;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, bail};
use compiler::ChangeQueue;
pub use compiler::ConfigManager;
use crossbeam_utils::CachePadded;
use failover::Failover;
use inject::InjectQueue;
use operator::ClearedCounters;
use parking_lot::Mutex;
use revisions::Revisions;
use sidelane_api::config::Config;
use sidelane_api::validate::Problem;
use sidelane_engine::{Attachment, Balancer, Error, PortInfo, Settings};
use software_rss::SoftwareRss;
use worker::{Worker, WorkerLoad};

use crate::capture::{Captures, WorkerCaptures};
use crate::doctor;
use crate::dpdk::{Clock, Eal, PortAccess, WorkerQueues};
use crate::host::cores::{self, Cores};
use crate::host::{random, sys};
use crate::ports::eal_options::EalOptions;
use crate::ports::{OpenPorts, PortPlan, near_cpus};
use crate::state::{DirectoryStore, SavedState};
use crate::sync::{self, FlowSyncer};

/// What the threads beside the workers share.
pub struct Dataplane {
    pub balancer: Mutex<Balancer>,
    pub changes: ChangeQueue,
    pub clock: Clock,
    pub sync: Option<FlowSyncer>,
    pub captures: Arc<Captures>,
    /// Whether an agent has called since the start.
    pub has_agent: AtomicBool,
    pub revisions: Revisions,
    pub failover: Failover,
    ports: OpenPorts,
    /// The configuration at start, without its networks and services.
    settings: Config,
    store: Option<DirectoryStore>,
    cleared_counters: Mutex<ClearedCounters>,
    /// Held while forwarding is being stopped or started.
    forwarding_switch: Mutex<()>,
    huge_pages: bool,
    instance: String,
    /// Each worker's core, and what it has done.
    workers: Vec<(u32, Arc<CachePadded<WorkerLoad>>)>,
}

/// Dropping this stops the threads and closes the ports.
pub struct Runtime {
    pub dataplane: Arc<Dataplane>,
    /// The threads beside the workers end when these are dropped.
    stops: Vec<mpsc::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Runtime {
    /// Fails with [`Error::Invalid`] if the configuration doesn't fit this machine.
    pub fn start(config: Config, state: Option<SavedState>) -> anyhow::Result<Self> {
        let invalid = |problem| Error::Invalid(vec![problem]);
        if config.ports.is_empty() {
            let remedy = "add one, such as `ports: [{name: uplink, device: eth1}]`";
            bail!(invalid(Problem::new("ports", "there is no port to forward on", remedy)));
        }
        let (allowed, quota) = cores::granted().context("cannot read the CPU affinity")?;
        let near = near_cpus(&config);
        let cores = Cores::choose(&config.cores, &allowed, quota, &near).map_err(invalid)?;
        let plan =
            |index| PortPlan::new(&config, index, cores.workers.len() as u16).map_err(invalid);
        let plans = (0..config.ports.len()).map(plan).collect::<Result<Vec<_>, _>>()?;
        let sync = config.sync.as_ref().map(sync::Prepared::new).transpose().map_err(invalid)?;
        doctor::before_start(&config, &cores, &plans)?;
        let EalOptions { huge_pages, arguments } = EalOptions::choose(&config, &cores, &plans)?;

        // DPDK puts its own threads on the allowed CPUs that have no lcore: those of our workers.
        sys::pin(&cores.housekeeping).context("cannot set the CPU affinity")?;
        tracing::debug!("EAL arguments: {}", arguments.join(" "));
        let eal = Eal::init(&arguments)?;
        let (access, queues) = PortAccess::new(plans.len(), cores.workers.len());
        let ports = OpenPorts::open(eal, &access, plans)?;

        let infos =
            ports.facts.iter().map(|port| PortInfo { name: port.name.clone(), mac: port.mac });
        let settings = Settings {
            hash_seed: config.hash_seed(),
            connections: config.connections(),
            attachment: Attachment::Ports(infos.collect()),
        };
        let mut balancer = Balancer::with_key(settings, state.as_ref().map(SavedState::hash_key))?;
        let failover = Failover::new(&config, &mut balancer).map_err(invalid)?;
        balancer.stand_at(config.topology.clone());
        let clock = Clock::new(&eal, state.as_ref().map(SavedState::now).unwrap_or_default());
        let restored = state.map(|state| state.restore(&mut balancer, &config)).transpose()?;
        let outranks_file = restored.as_ref().is_some_and(|restored| restored.outranks_file);
        let sync = sync.map(|sync| sync.start(&mut balancer, clock)).transpose()?;
        let mut configurator = balancer.take_configurator();
        restored.iter().for_each(|it| configurator.save_in(Box::new(it.store.clone())));
        let (changes, jobs) = ChangeQueue::new();
        let dataplane = Arc::new(Dataplane {
            balancer: Mutex::new(balancer),
            changes,
            clock,
            sync,
            captures: Captures::new(cores.workers.len()),
            has_agent: false.into(),
            cleared_counters: Mutex::default(),
            forwarding_switch: Mutex::default(),
            revisions: Revisions::default(),
            failover,
            ports,
            settings: Config { networks: Vec::new(), services: Vec::new(), ..config.clone() },
            store: restored.map(|restored| restored.store),
            huge_pages,
            instance: format!("{:016x}", random::word()),
            workers: cores.workers.iter().map(|&core| (core, Arc::default())).collect(),
        });
        let mut manager = ConfigManager {
            dataplane: dataplane.clone(),
            configurator,
            file_has_tables: !config.networks.is_empty(),
            departs_from_file: false,
        };
        manager.begin(config, outranks_file)?;
        manager.spawn(jobs).context("cannot start a thread")?;

        let mut runtime = Self { dataplane, stops: Vec::new(), threads: Vec::new() };
        runtime.spawn_threads(eal, queues)?;
        tracing::info!(cores = cores::list(&cores.workers), huge_pages, "forwarding");
        Ok(runtime)
    }

    fn spawn_threads(&mut self, eal: Eal, queues: Vec<WorkerQueues>) -> anyhow::Result<()> {
        let dataplane = self.dataplane.clone();
        let ports = &dataplane.ports.facts;
        let inject_queues: Vec<_> = ports.iter().map(|_| Arc::new(InjectQueue::new())).collect();
        let policies: Vec<_> = ports.iter().map(|port| port.rss).collect();
        let mut software_rss = SoftwareRss::plan(&policies, queues.len());
        for (index, (queues, (core, load))) in
            queues.into_iter().zip(&dataplane.workers).enumerate()
        {
            let worker = Worker {
                engine: dataplane.balancer.lock().worker(),
                queues,
                observer: WorkerCaptures::new(dataplane.captures.clone(), index, dataplane.clock),
                clock: dataplane.clock,
                pools: ports.iter().map(|port| port.pool).collect(),
                inject_queues: if index == 0 { inject_queues.clone() } else { Vec::new() },
                software_rss: std::mem::take(&mut software_rss[index]),
                spin: dataplane.settings.spin.unwrap_or(false),
                load: load.clone(),
            };
            self.threads.push(spawn_worker(eal, *core, worker)?);
        }
        type Job = fn(&Dataplane, &[Arc<InjectQueue>], &mpsc::Receiver<()>);
        let jobs: [(_, Job); 2] =
            [("housekeeping", housekeeping::run), ("failover", failover::run)];
        for (name, job) in jobs {
            let (stop, stopped) = mpsc::channel();
            self.stops.push(stop);
            let (dataplane, inject_queues) = (dataplane.clone(), inject_queues.clone());
            let run = move || job(&dataplane, &inject_queues, &stopped);
            self.threads.push(thread::Builder::new().name(name.into()).spawn(run)?);
        }
        Ok(())
    }
}

fn spawn_worker(eal: Eal, core: u32, worker: Worker) -> anyhow::Result<JoinHandle<()>> {
    let (report, started) = mpsc::channel();
    let thread = thread::Builder::new().name(format!("worker-{core}")).spawn(move || {
        match sys::pin(&[core]).map_err(anyhow::Error::from).and_then(|()| eal.register_thread()) {
            Ok(_registration) => {
                let _ = report.send(Ok(()));
                worker.run();
            }
            Err(error) => drop(report.send(Err(error))),
        }
    })?;
    started.recv()?.with_context(|| format!("cannot start a worker on core {core}"))?;
    Ok(thread)
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.dataplane.ports.access.stop();
        self.stops.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
        self.dataplane.ports.close();
    }
}

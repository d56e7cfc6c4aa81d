//! The publishing side: it applies configurations, does the housekeeping and reports.

mod replicas;

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use sidelane_api::config::{self, Mac};
use sidelane_api::validate::Problem;
use xxhash_rust::xxh3::xxh3_64;

use crate::compile::publish::Succession;
use crate::compile::{Compiler, Drains};
use crate::conntrack::{Occupancy, Records};
use crate::counters::Counters;
use crate::election::NatSources;
use crate::flowsync::{self, Replica};
use crate::health::Monitor;
use crate::neighbor::{Announcer, NarrowPaths, Resolver};
use crate::neighbors::Neighbors;
use crate::peers::{SendQueue, SyncState};
use crate::persist::Store;
use crate::snapshot::rcu::Publisher;
use crate::snapshot::{Service, Tables};
use crate::steer::{Context, Shared};
use crate::sweeper::Sweeper;
use crate::{Packet, Time, Worker};

#[derive(Clone, Debug)]
pub struct PortInfo {
    pub name: String,
    pub mac: Mac,
}

/// Where packets come from.
#[derive(Clone, Debug)]
pub enum Attachment {
    Ports(Vec<PortInfo>),
    /// A capture, as port 0. Any destination MAC is accepted, nothing is sent unprompted, and the
    /// same input gives the same output. `untagged` names the network of untagged frames.
    Replay {
        untagged: Option<String>,
    },
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub hash_seed: u64,
    pub connections: u64,
    pub attachment: Attachment,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
    Invalid(Vec<Problem>),
    #[error("{0}")]
    Memory(String),
}

impl Error {
    pub(crate) fn invalid(key: &str, cause: impl Display, remedy: impl Display) -> Self {
        Self::Invalid(vec![Problem::new(key, cause, remedy)])
    }
}

pub struct Balancer {
    pub(crate) attachment: Attachment,
    pub(crate) shared: Arc<Shared>,
    pub(crate) publisher: Publisher<Tables>,
    pub(crate) networks: Arc<[config::Network]>,
    pub(crate) services: Arc<BTreeMap<String, Arc<Service>>>,
    pub(crate) drains: Drains,
    /// The services that were compiled with other verdicts of their health check than the latest.
    pub(crate) outdated: BTreeSet<String>,
    /// The changes of backends that the resolver has yet to hear of.
    pub(crate) unattached: VecDeque<Succession>,
    /// No entry names an id that was retired up to this generation.
    pub(crate) swept: u64,
    pub(crate) compiler: Compiler,
    pub(crate) resolver: Resolver,
    pub(crate) narrow_paths: NarrowPaths,
    pub(crate) announcer: Announcer,
    pub(crate) nat_sources: NatSources,
    pub(crate) sweeper: Sweeper,
    pub(crate) health: Monitor,
    /// The snapshots that were published for no change of the configuration.
    pub(crate) republished: u64,
    /// A snapshot's generation, and the bytes of its tables.
    pub(crate) counted_bytes: Cell<Option<(u64, usize)>>,
    /// Housekeeping's own, then each worker's.
    pub(crate) counters: Vec<Arc<Counters>>,
    /// By backend id: the traffic of the id's earlier holders.
    pub(crate) inherited_traffic: Vec<[u64; 2]>,
    /// By service id: the traffic of the backends that it no longer has.
    pub(crate) departed_traffic: Vec<[u64; 2]>,
    /// By network id, for each reason: the drops of the id's earlier holders.
    pub(crate) inherited_drops: Vec<Vec<u64>>,
    /// The source of whatever must be hard to guess.
    pub(crate) seed: u64,
    pub(crate) store: Option<Box<dyn Store>>,
}

impl Balancer {
    /// A balancer without networks or services.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        Self::with_key(settings, None)
    }

    /// Tables that outlast the balancer need a key for their hash that does too.
    pub fn with_key(settings: Settings, key: Option<[u64; 3]>) -> Result<Self, Error> {
        let Settings { hash_seed, connections, attachment } = settings;
        let is_live = matches!(attachment, Attachment::Ports(_));
        let seed = if is_live { RandomState::new().hash_one(0) } else { 0 };
        let secret = key.unwrap_or([0, 1, 2].map(|purpose| derive(seed, purpose)));
        let reserve = || {
            Ok((
                Records::new(connections as usize, secret)?,
                Neighbors::new(secret)?,
                Counters::new()?,
                Occupancy::new(connections)?,
            ))
        };
        let (records, neighbors, counters, room) = reserve().map_err(|error: std::io::Error| {
            Error::Memory(format!(
                "cannot reserve tables for {connections} connections: {error}; lower `connections`"
            ))
        })?;
        Ok(Self {
            attachment,
            shared: Arc::new(Shared {
                records,
                room,
                neighbors,
                send_queue: SendQueue::default(),
                sync_state: SyncState::default(),
            }),
            publisher: Publisher::new(Tables::default()),
            networks: Arc::default(),
            services: Arc::default(),
            drains: Drains::default(),
            outdated: BTreeSet::new(),
            unattached: VecDeque::new(),
            swept: 0,
            compiler: Compiler::new(hash_seed),
            resolver: Resolver::new(is_live),
            narrow_paths: NarrowPaths::default(),
            announcer: Announcer::default(),
            nat_sources: NatSources::new(),
            sweeper: Sweeper::new(is_live),
            health: Monitor::new(derive(seed, u64::MAX)),
            republished: 0,
            counted_bytes: Cell::new(None),
            counters: vec![Arc::new(counters)],
            inherited_traffic: Vec::new(),
            departed_traffic: Vec::new(),
            inherited_drops: vec![Vec::new()],
            seed,
            store: None,
        })
    }

    pub fn worker<P: Packet>(&mut self) -> Worker<P> {
        let counters = self.add_counters();
        let ports = if let Attachment::Ports(ports) = &self.attachment { ports.len() } else { 1 };
        let seed = derive(self.seed, 2 + self.counters.len() as u64);
        Worker::new(self.publisher.reader(), self.shared.clone(), counters, ports, seed)
    }

    /// Turns flow sync on. Call it before any worker runs.
    pub fn replica(&mut self, settings: flowsync::SyncSettings, now: Time) -> Replica {
        let counters = self.add_counters();
        Replica::new(self.publisher.reader(), self.shared.clone(), counters, settings, now)
    }

    fn add_counters(&mut self) -> Arc<Counters> {
        let counters =
            Arc::new(Counters::new().expect("there is address space for a thread's counters"));
        self.counters.push(counters.clone());
        counters
    }

    /// Says where the balancer stands. It holds for the services that are applied afterwards.
    pub fn stand_at(&mut self, topology: config::Topology) {
        self.compiler.topology = topology;
    }

    /// Without their clients.
    pub fn networks(&self) -> &[config::Network] {
        &self.networks
    }

    /// In the order of their names.
    pub fn service_configs(&self) -> impl Iterator<Item = &config::Service> {
        self.services.values().map(|service| &service.config)
    }

    pub fn service_config(&self, name: &str) -> Option<&config::Service> {
        self.services.get(name).map(|service| &service.config)
    }

    /// Does the housekeeping that is due. Call it every few milliseconds; `send` takes a port and
    /// a frame.
    pub fn tick(&mut self, now: Time, send: &mut dyn FnMut(usize, &[u8])) {
        if self.is_live() {
            self.check_health(now, send);
            self.renew_outdated(now);
        }
        self.publisher.reclaim();
        self.settle(now);
        let cx = Context::new(self.publisher.current(), &self.shared, &self.counters[0], now);
        let send = &mut |port, frame: &[u8]| {
            cx.counters.generated.add(1);
            send(port, frame);
        };
        self.announcer.tick(cx.tables, now, send);
        self.resolver.tick(&cx, send);
        self.narrow_paths.tick(&cx);
        let oldest = self
            .publisher
            .retired()
            .first()
            .map_or(cx.tables.generation, |tables| tables.generation);
        if let Some(generation) = self.sweeper.tick(&cx, oldest) {
            self.swept = generation;
            self.compiler.prune();
        }
    }

    /// Announces the port's addresses and resolves its neighbours again.
    pub fn link_up(&mut self, port: usize, now: Time) {
        let tables = self.publisher.current().get();
        self.announcer.plan(tables, now, |network, _| tables.networks[network].port == port);
        self.resolver.restart(&tables.networks, now, |network| network.port == port);
    }

    pub(crate) fn tables(&self) -> &Tables {
        self.publisher.current().get()
    }

    pub(crate) fn context(&self, now: Time) -> Context<'_> {
        Context::new(self.publisher.current(), &self.shared, &self.counters[0], now)
    }

    pub(crate) fn is_live(&self) -> bool {
        matches!(self.attachment, Attachment::Ports(_))
    }
}

pub(crate) fn derive(seed: u64, purpose: u64) -> u64 {
    xxh3_64([seed, purpose].map(u64::to_le_bytes).as_flattened())
}

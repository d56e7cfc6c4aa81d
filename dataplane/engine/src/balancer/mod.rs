//! Wires the parts of the slow side together. Each part owns its state, and none knows this layer.

mod configurator;
mod reports;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

pub use configurator::Configurator;
use sidelane_api::config;
use sidelane_api::messages::Applied;
use xxhash_rust::xxh3::xxh3_64;

use crate::compile::{
    Attachment, Author, Change, Error, FreeMemory, RunningConfig, SnapshotPublisher, Transition,
};
use crate::conntrack::{Occupancy, Records};
use crate::counters::Counters;
use crate::election::{Candidate, Identity, NatSources};
use crate::flowsync::{self, Replica};
use crate::health::{HealthMonitor, HealthNews};
use crate::inspect::Statistics;
use crate::neighbor::NeighborDiscovery;
use crate::neighbor_table::NeighborTable;
use crate::peers::{SendQueue, SyncState};
use crate::persist::{self, NeededTable, Saved};
use crate::snapshot::Learned;
use crate::steer::limits::Limiter;
use crate::steer::{Context, Shared};
use crate::sweeper::Sweeper;
use crate::{Packet, Time, Worker};

#[derive(Clone, Debug)]
pub struct Settings {
    pub hash_seed: u64,
    pub connections: u64,
    pub attachment: Attachment,
}

pub struct Balancer {
    attachment: Attachment,
    shared: Arc<Shared>,
    /// Until a thread of its own takes it.
    configurator: Option<Configurator>,
    publisher: SnapshotPublisher,
    discovery: NeighborDiscovery,
    health: HealthMonitor,
    sweeper: Sweeper,
    statistics: Statistics,
    /// The source of whatever must be hard to guess.
    seed: u64,
}

impl Balancer {
    /// A balancer without networks or services.
    pub fn new(settings: Settings) -> Result<Self, Error> {
        Self::with_key(settings, None)
    }

    /// Tables that outlast the balancer need a key for their hash that does too.
    pub fn with_key(settings: Settings, key: Option<[u64; 3]>) -> Result<Self, Error> {
        let Settings { hash_seed, connections, attachment } = settings;
        let is_live = attachment.is_live();
        let seed = if is_live { RandomState::new().hash_one(0) } else { 0 };
        let secret = key.unwrap_or([0, 1, 2].map(|purpose| derive(seed, purpose)));
        let no_room = |error: std::io::Error| {
            Error::Memory(format!(
                "cannot reserve tables for {connections} connections: {error}; lower `connections`"
            ))
        };
        let records = Records::new(connections as usize, secret).map_err(no_room)?;
        let neighbors = NeighborTable::new(secret).map_err(no_room)?;
        let counters = Counters::new().map_err(no_room)?;
        let room = Occupancy::new(connections).map_err(no_room)?;
        let (send_queue, sync_state) = (SendQueue::default(), SyncState::default());
        let limiter = Limiter::new().map_err(no_room)?;
        let shared = Arc::new(Shared { records, room, limiter, neighbors, send_queue, sync_state });
        Ok(Self {
            configurator: Some(Configurator::new(attachment.clone(), shared.clone())),
            publisher: SnapshotPublisher::new(shared.clone(), hash_seed),
            discovery: NeighborDiscovery::new(is_live),
            health: HealthMonitor::new(derive(seed, u64::MAX)),
            sweeper: Sweeper::new(is_live),
            statistics: Statistics::new(counters),
            attachment,
            shared,
            seed,
        })
    }

    pub fn worker<P: Packet>(&mut self) -> Worker<P> {
        let counters = self.statistics.add_thread();
        let ports = self.attachment.ports();
        let seed = derive(self.seed, 2 + self.statistics.threads() as u64);
        Worker::new(self.publisher.reader(), self.shared.clone(), counters, ports, seed)
    }

    /// Turns flow sync on. Call it before any worker runs.
    pub fn replica(&mut self, settings: flowsync::SyncSettings, now: Time) -> Replica {
        let counters = self.statistics.add_thread();
        Replica::new(self.publisher.reader(), self.shared.clone(), counters, settings, now)
    }

    /// From now on the candidate decides which VIPs and NAT addresses are answered for, and
    /// announces them. Call it before the first configuration.
    pub fn candidate(&mut self, identity: Identity) -> Candidate {
        self.discovery.leave_shared_addresses();
        Candidate::new(self.publisher.reader(), self.shared.clone(), identity)
    }

    /// For a thread that prepares changes while another calls [`Self::tick`]. There is only one,
    /// and [`Self::replace`] and [`Self::restore`] need it.
    pub fn take_configurator(&mut self) -> Configurator {
        self.configurator.take().expect("the configurator is taken once")
    }

    /// Says where the balancer stands. It holds for the services that are applied afterwards.
    pub fn stand_at(&mut self, topology: config::Topology) {
        self.publisher.stand_at(topology);
    }

    /// Limits the addresses from which new NAT flows get their ports. Old flows keep theirs.
    pub fn set_nat_sources(&mut self, sources: NatSources) {
        self.publisher.set_nat_sources(sources);
    }

    /// Replaces what a network has learned by BGP. Backends follow within the next ticks.
    pub fn learn(&mut self, network: &str, learned: Option<Learned>, now: Time) {
        let transition = self.publisher.learn(network, learned, now);
        self.publish(Some(transition), now);
    }

    pub fn running_config(&self) -> RunningConfig {
        self.publisher.running_config()
    }

    /// Without their clients.
    pub fn networks(&self) -> &[config::Network] {
        self.publisher.networks()
    }

    /// In the order of their names.
    pub fn service_configs(&self) -> impl Iterator<Item = &config::Service> {
        self.publisher.services().values().map(|service| &service.config)
    }

    /// Replaces all networks and services, or changes nothing.
    pub fn replace(
        &mut self,
        networks: Vec<config::Network>,
        services: Vec<config::Service>,
        now: Time,
    ) -> Result<Applied, Error> {
        self.configure(now, |configurator, base| {
            let request =
                configurator.compiler().replace(&base, networks, services, Author::Agent)?;
            configurator.build(request, base, FreeMemory::UNLIMITED)
        })
    }

    /// Gives a new balancer an earlier one's networks and services, with their ids. Whether they
    /// fit its ports is not checked.
    ///
    /// Every other id is free. So before the next change, each of [`Self::needed_tables`] must be
    /// recovered, which removes the entries that have such ids, and all other tables discarded.
    pub fn restore(&mut self, saved: Saved, now: Time) -> Result<Applied, Error> {
        self.configure(now, |configurator, base| configurator.restore(base, saved))
    }

    pub fn needed_tables(&self, now: Time) -> Vec<NeededTable<'_>> {
        persist::needed_tables(|| self.context(now), self.publisher.kinds())
    }

    /// Counts the connections again, after tables were filled behind the engine's back. Returns
    /// whether that has changed the count.
    pub fn recount(&self) -> bool {
        self.shared.recount(self.publisher.kinds())
    }

    /// Makes a whole change on the caller's thread.
    fn configure(
        &mut self,
        now: Time,
        prepare: impl FnOnce(&mut Configurator, RunningConfig) -> Result<Change, Error>,
    ) -> Result<Applied, Error> {
        let configurator = self.configurator.as_mut().expect("no thread has the configurator");
        let change = prepare(configurator, self.publisher.running_config())?;
        let applied = self.commit(change, now);
        while !self.settle(now) {}
        Ok(applied)
    }

    /// Hands a change to the workers. Then call [`Self::settle`].
    pub fn commit(&mut self, change: Change, now: Time) -> Applied {
        // What is left over names ids that this change may take away.
        while !self.settle(now) {}
        let (applied, transition) = self.publisher.apply(change, now);
        self.publish(transition, now);
        applied
    }

    /// Gives a slice of the changed backends their next hops, and returns whether all have them.
    /// Until then their packets take the slower way through the table of neighbours.
    pub fn settle(&mut self, now: Time) -> bool {
        self.discovery.attach_slice(self.publisher.tables(), now)
    }

    fn publish(&mut self, transition: Option<Transition>, now: Time) {
        let Some(transition) = transition else { return };
        let old = self.publisher.tables();
        self.statistics.follow(old, &transition);
        let Transition { next, successions, .. } = transition;
        self.discovery.follow(old, &next, successions, &self.shared.neighbors, now);
        self.publisher.publish(next);
    }

    /// Does the housekeeping that is due. Call it every few milliseconds; `send` takes a port and
    /// a frame.
    pub fn tick(&mut self, now: Time, send: &mut dyn FnMut(usize, &[u8])) {
        let mut generated = 0;
        let send = &mut |port, frame: &[u8]| {
            generated += 1;
            send(port, frame);
        };
        if self.attachment.is_live() {
            self.check_health(now, send);
        }
        let transition = self.publisher.end_rechecks(now);
        self.publish(transition, now);
        self.publisher.reclaim();
        let counters = self.statistics.housekeeping();
        let cx = Context::new(self.publisher.current(), &self.shared, counters, now);
        self.discovery.tick(&cx, send);
        counters.generated.add(generated);
        let oldest = self.publisher.retired().first().map_or(cx.tables, Arc::as_ref);
        if let Some(swept) =
            self.sweeper.tick(&cx, self.publisher.kinds(), oldest.config_generation)
        {
            self.publisher.note_swept(swept);
        }
    }

    fn check_health(&mut self, now: Time, send: &mut dyn FnMut(usize, &[u8])) {
        let counters = self.statistics.housekeeping();
        let cx = Context::new(self.publisher.current(), &self.shared, counters, now);
        let verdicts = self.health.tick(&cx, send);
        if let Some(services) = verdicts.unhealthy {
            self.shared.neighbors.exchange.set_unhealthy(services);
        }
        for (service, backends) in verdicts.down {
            self.publisher.set_down(service, backends);
        }
        let transition = self.publisher.renew_outdated(now);
        self.publish(transition, now);
    }

    /// Takes what health checks have found since the last call.
    pub fn health_news(&mut self) -> impl Iterator<Item = HealthNews> {
        self.health.take_news()
    }

    /// Announces the port's addresses and resolves its neighbours again.
    pub fn link_up(&mut self, port: usize, now: Time) {
        self.discovery.link_up(self.publisher.tables(), port, now);
    }

    fn context(&self, now: Time) -> Context<'_> {
        Context::new(self.publisher.current(), &self.shared, self.statistics.housekeeping(), now)
    }
}

fn derive(seed: u64, purpose: u64) -> u64 {
    xxh3_64([seed, purpose].map(u64::to_le_bytes).as_flattened())
}

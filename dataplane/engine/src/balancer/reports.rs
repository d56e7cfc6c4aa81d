//! What a balancer tells of itself. The parts have the answers.

use std::net::IpAddr;

use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::{
    BackendRow, ConnectionRow, DropRow, Explanation, FlowQuery, NeighborRow, RouteRow, ServiceRow,
    TableRow, TablesStatus, Totals,
};

use super::Balancer;
use crate::Time;
use crate::compile::Error;
use crate::inspect::{self, Cursor, Flush, Inspector};
use crate::neighbor_table::Neighbor;

impl Balancer {
    fn inspector(&self, now: Time) -> Inspector<'_> {
        let Self { publisher, health, statistics, .. } = self;
        let is_live = self.attachment.is_live();
        Inspector { cx: self.context(now), publisher, health, statistics, is_live }
    }

    pub fn totals(&self) -> Totals {
        let totals = self.statistics.totals();
        Totals {
            generated: totals.generated + self.shared.neighbors.exchange.generated(),
            ..totals
        }
    }

    pub fn drops(&self) -> Vec<DropRow> {
        self.statistics.drops(self.publisher.tables())
    }

    pub fn status(&self) -> TablesStatus {
        self.inspector(Time::default()).status()
    }

    pub fn services(&self) -> Vec<ServiceRow> {
        self.inspector(Time::default()).services()
    }

    pub fn backends(&self) -> Vec<BackendRow> {
        self.backends_up_to(usize::MAX)
    }

    pub fn backends_up_to(&self, most: usize) -> Vec<BackendRow> {
        self.inspector(Time::default()).backends_up_to(most)
    }

    pub fn neighbors(&self) -> Vec<NeighborRow> {
        self.discovery.rows(self.publisher.tables())
    }

    /// The next hop to one of a network's BGP peers, if it doesn't answer ARP or NDP.
    pub fn silent_neighbor(&self, network: &str, peer: IpAddr) -> Option<IpAddr> {
        let network = self.publisher.tables().networks.named(network)?;
        let address = network.configured_next_hop(peer)?;
        (!self.discovery.answers(Neighbor { network: network.id, address })).then_some(address)
    }

    pub fn routes(&self) -> Vec<RouteRow> {
        let mut rows = Vec::new();
        for network in self.publisher.tables().networks.iter() {
            let config = &network.config;
            let subnets = config.addresses.iter().map(|own| (own.trunc(), None, None));
            let configured = config.routes.iter().map(|it| (it.to.trunc(), it.via, None));
            let learned = network.learned().routes.iter();
            let learned = learned.map(|it| (it.to, Some(it.via), Some(it.peer)));
            let row = |(to, via, peer)| RouteRow { network: config.name.clone(), to, via, peer };
            rows.extend(subnets.chain(configured).chain(learned).map(row));
        }
        rows
    }

    pub fn fill(&self, now: Time) -> Vec<TableRow> {
        inspect::fill(&self.context(now), self.publisher.kinds())
    }

    /// The next slice of the connections, which may be empty, or `None` at the end.
    pub fn connections(&self, cursor: &mut Cursor, now: Time) -> Option<Vec<ConnectionRow>> {
        inspect::connections(&self.context(now), self.publisher.kinds(), cursor)
    }

    /// Does the next slice of a flush. Returns false at the end.
    pub fn flush(&self, flush: &mut Flush, filter: &ConnectionFilter, now: Time) -> bool {
        inspect::flush(&self.context(now), self.publisher.kinds(), flush, filter)
    }

    pub fn explain(&self, query: &FlowQuery, now: Time) -> Result<Explanation, Error> {
        inspect::explain(&self.inspector(now), query)
    }

    /// The flow of a frame from `port`, unless the tables of `generation` have been replaced.
    pub fn flow_of(&self, port: usize, frame: &[u8], generation: u64) -> Option<FlowQuery> {
        inspect::flow_of(self.publisher.tables(), port, frame, generation)
    }
}

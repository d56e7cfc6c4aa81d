//! What a balancer tells of itself. The parts have the answers.

use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::{
    BackendRow, ConnectionRow, DropRow, Explanation, FlowQuery, NeighborRow, ServiceRow, TableRow,
    TablesStatus, Totals,
};

use super::Balancer;
use crate::Time;
use crate::compile::Error;
use crate::inspect::{self, Cursor, Flush, Inspector};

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

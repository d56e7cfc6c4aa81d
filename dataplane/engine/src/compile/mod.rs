//! Turns configurations into snapshots, and gives out the ids by which entries name their parts.
//!
//! A change takes three steps. `request` validates it and finds what differs from the
//! [`RunningConfig`]. `build` compiles that into a [`Change`], which may take seconds. `publish`
//! puts it into the next snapshot, which is quick. Everything that can fail comes before anything
//! changes.

mod build;
mod capacity;
mod clients;
mod drains;
mod frontends;
mod ids;
mod locality;
mod networks;
mod pools;
mod publish;
mod request;
mod running;
mod service;

pub use build::Change;
pub use capacity::FreeMemory;
use clients::ClientLocations;
pub use clients::with_clients;
pub use drains::{Author, Drains};
use ids::IdRegistry;
pub use ids::{Inheritance, ServiceIds};
pub use networks::{Attachment, PortInfo};
pub use publish::{SnapshotPublisher, Succession, Transition};
pub use request::{Error, Request};
pub use running::RunningConfig;

/// What only changes of the configuration need. It makes one at a time, each from the running
/// configuration that has the one before.
pub struct Compiler {
    attachment: Attachment,
    ids: IdRegistry,
    client_locations: ClientLocations,
    drains: Drains,
}

impl Compiler {
    pub fn new(attachment: Attachment) -> Self {
        let (client_locations, drains) = Default::default();
        Self { attachment, ids: IdRegistry::new(), client_locations, drains }
    }

    pub fn drains(&self) -> &Drains {
        &self.drains
    }

    pub fn last_scope(&self) -> u32 {
        self.ids.last_scope
    }

    /// Lets the next change use the ids that no entry names any more.
    pub fn release_ids(&mut self, running: &RunningConfig) {
        self.ids.release(running.swept);
    }

    /// Frees what no snapshot has any more.
    pub fn prune(&mut self) {
        self.client_locations.prune();
    }
}

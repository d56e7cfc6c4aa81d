//! Turns configurations into snapshots, and gives out the ids by which entries name their parts.

mod build;
mod clients;
pub mod draft;
mod drains;
pub mod ids;
mod locality;
pub mod publish;
mod room;
pub mod running;
mod service;

pub use build::Change;
pub use draft::Draft;
pub use drains::{Author, Drains};
pub use room::Room;
pub use running::InForce;
pub use service::Compiler;

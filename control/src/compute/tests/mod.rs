//! The controller's and the agents' decisions, from objects to writes.

mod arms;
mod endpoints;
mod modes;
mod nat;
mod status;
mod vips;

//! The engine through its public interface, on a virtual clock. Every random choice is seeded.

mod bursts;
mod crossing;
mod damage;
mod egress;
mod health;
mod holding;
mod ids;
mod model;
mod nat;
mod neighbors;
mod pressure;
mod replicas;
mod replies;
mod rig;
mod room;
mod segments;
mod table;
mod threads;

//! Flow sync between whole engines, over a simulated network.

mod arms;
mod cluster;
mod failover;
mod flows;
mod released;
mod sctp;
mod seeds;
mod simulation;

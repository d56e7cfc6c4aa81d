//! Flow sync between whole engines, over a simulated network.

mod cluster;
mod failover;
mod flows;
mod released;
mod sctp;
mod seeds;
mod simulation;

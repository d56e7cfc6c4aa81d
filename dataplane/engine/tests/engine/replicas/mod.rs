//! Flow sync between whole engines, over a simulated network.

mod arms;
mod cluster;
mod egress;
mod failover;
mod flows;
mod released;
mod sctp;
mod seeds;
mod simulation;

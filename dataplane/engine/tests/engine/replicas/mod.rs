//! Flow sync between whole engines, over a simulated network.

mod cluster;
mod flows;
mod released;
mod sctp;
mod simulation;

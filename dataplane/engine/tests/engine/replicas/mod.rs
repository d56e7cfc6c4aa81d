//! Flow sync between whole engines, over a simulated network.

mod cluster;
mod flows;
mod sctp;
mod simulation;

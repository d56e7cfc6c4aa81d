//! The engine on packets in ordinary memory, for benchmarks and for the guards of its speed.

pub mod buffers;
pub mod setup;

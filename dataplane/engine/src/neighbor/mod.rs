//! ARP, NDP and the MTUs of paths: frames and time in, frames and changes to the neighbour table out.

mod announcer;
mod client_cache;
mod path_mtu;
mod resolver;

pub use announcer::Announcer;
pub use path_mtu::NarrowPaths;
pub use resolver::{Resolver, solicitation};

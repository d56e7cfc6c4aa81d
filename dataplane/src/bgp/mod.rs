//! `announce: bgp`. BIRD speaks BGP and BFD, through a tap for each network; the balancer writes
//! BIRD's configuration, with a static route for each address to announce, and has it reloaded.

mod bird;
mod bird_config;
mod bird_reports;
mod diagnosis;
mod handle;
mod learning;
mod passwords;
mod supervisor;
mod tap;

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use bird::BirdFiles;
pub use handle::BirdHandle;
use sidelane_engine::Learned;
use supervisor::Supervisor;

/// How often BIRD is asked about its sessions, and what failed is tried again.
const INTERVAL: Duration = Duration::from_millis(250);

/// What the thread needs of the engine.
pub trait Forwarder: Send {
    /// `None` if the network learns no more.
    fn learn(&self, network: &str, learned: Option<Learned>);

    /// The next hop to a peer, if it doesn't answer ARP or NDP.
    fn silent_neighbor(&self, network: &str, peer: IpAddr) -> Option<IpAddr>;
}

/// Starts the thread, which sleeps while no network speaks BGP and ends with the process.
pub fn spawn(
    handle: Arc<BirdHandle>,
    forwarder: Box<dyn Forwarder>,
    socket: &Path,
) -> std::io::Result<()> {
    let mut supervisor = Supervisor::new(handle.clone(), forwarder, BirdFiles::beside(socket));
    let run = move || {
        let mut speakers = Arc::default();
        loop {
            let is_idle = supervisor.reconcile(&speakers) && speakers.is_empty();
            speakers = handle.wait((!is_idle).then_some(INTERVAL));
        }
    };
    std::thread::Builder::new().name("bgp".into()).spawn(run).map(drop)
}

//! The flags by which `show` and `flush` pick connections.

use sidelane_api::config::Protocol;
use sidelane_api::filter::{ConnectionFilter, Endpoints};

#[derive(clap::Args)]
pub struct ConnectionFlags {
    /// Only those of this service
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only those on a backend of this name
    #[arg(long, value_name = "NAME")]
    backend: Option<String>,
    /// Only tcp, udp or sctp
    #[arg(long)]
    protocol: Option<Protocol>,
    /// Only those from this address, ADDRESS:PORT or prefix
    #[arg(long, value_name = "ADDRESS")]
    client: Option<Endpoints>,
    /// Only those to this address, ADDRESS:PORT or prefix
    #[arg(long, value_name = "ADDRESS")]
    vip: Option<Endpoints>,
}

impl ConnectionFlags {
    pub fn on(self, network: Option<String>) -> ConnectionFilter {
        let Self { service, backend, protocol, client, vip } = self;
        ConnectionFilter { network, service, backend, protocol, client, vip }
    }
}

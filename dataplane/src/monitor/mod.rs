//! The HTTP listener of `--metrics`. Anybody may reach it, so it changes nothing.

mod routes;

use std::io::ErrorKind;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::runtime::Dataplane;

#[derive(Clone, Copy)]
pub enum Address {
    /// `:PORT`, for every address of the families that the kernel has.
    Any(u16),
    One(SocketAddr),
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(Self::Any),
            None => text.parse().ok().map(Self::One),
        };
        address.ok_or("write it like 127.0.0.1:9464, or :9464 for all addresses")
    }
}

pub struct Monitor(TcpListener);

impl Monitor {
    /// Clients can connect from here on, and are answered once `serve` runs.
    pub fn bind(address: Address) -> Result<Self> {
        let bound = match address {
            Address::One(address) => TcpListener::bind(address),
            Address::Any(port) => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
                Err(error) if error.kind() != ErrorKind::AddrInUse => {
                    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
                }
                bound => bound,
            },
        };
        let listener = bound.context("cannot listen on the --metrics address; choose another")?;
        listener.set_nonblocking(true)?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        Ok(Self(listener))
    }

    /// Never ends without a listener.
    pub async fn serve(monitor: Option<Self>, dataplane: Arc<Dataplane>) -> Result<()> {
        let Some(Self(listener)) = monitor else { return std::future::pending().await };
        let listener = tokio::net::TcpListener::from_std(listener)?;
        Ok(axum::serve(listener, routes::router(dataplane)).await?)
    }
}

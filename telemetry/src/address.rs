//! Where `--metrics` listens.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::str::FromStr;

#[derive(Clone, Copy)]
pub enum ListenAddress {
    /// `:PORT`, for every address of the families that the kernel has.
    Any(u16),
    One(SocketAddr),
}

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let address = match text.strip_prefix(':') {
            Some(port) => port.parse().ok().map(Self::Any),
            None => text.parse().ok().map(Self::One),
        };
        address.ok_or("write it like 127.0.0.1:9464, or :9464 for all addresses")
    }
}

impl ListenAddress {
    /// A listener that doesn't block.
    pub fn listen(self) -> io::Result<TcpListener> {
        let bound = match self {
            Self::One(address) => TcpListener::bind(address),
            Self::Any(port) => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)) {
                Err(error) if error.kind() != ErrorKind::AddrInUse => {
                    TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
                }
                bound => bound,
            },
        };
        let listener = bound.map_err(|cause| {
            io::Error::other(format!(
                "cannot listen on the --metrics address: {cause}; choose another"
            ))
        })?;
        listener.set_nonblocking(true)?;
        tracing::info!("listening on http://{}", listener.local_addr()?);
        Ok(listener)
    }
}

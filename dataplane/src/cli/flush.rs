//! `sidelane flush`: has a running balancer forget connections.

use std::io::{self, Write};

use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::Flushed;

use super::Failure;
use super::filter::ConnectionFlags;
use super::output::{OutputFormat, Printable, count};
use super::remote::{Remote, SocketFlag};

#[derive(clap::Args)]
pub struct Args {
    /// All connections
    #[arg(long, conflicts_with_all = ["network", "ConnectionFlags"])]
    all: bool,
    /// Only those on this network
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    #[command(flatten)]
    filter: ConnectionFlags,
    #[command(flatten)]
    socket: SocketFlag,
    #[command(flatten)]
    format: OutputFormat,
}

impl Printable for Flushed {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "flushed {}", count(self.connections as usize, "connection"))
    }
}

pub fn main(Args { all, network, filter, socket, format }: Args) -> Result<(), Failure> {
    let filter = filter.on(network);
    if !all && filter == ConnectionFilter::default() {
        return Err(Failure::invalid(
            "say which connections, such as --service NAME, or give --all",
        ));
    }
    let remote = Remote::new(socket)?;
    Ok(format.print(&remote.wait(remote.client.flush(&filter))?)?)
}

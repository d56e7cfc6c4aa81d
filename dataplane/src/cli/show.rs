//! `sidelane show`: prints a running balancer's state.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use sidelane_api::messages::*;
use sidelane_engine::DropReason;

use super::Failure;
use super::output::{self, Columns, Format, Report};
use super::remote::{Remote, Socket};

#[derive(clap::Args)]
pub struct Args {
    #[arg(ignore_case = true)]
    subject: Subject,
    /// Only what belongs to this network
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    #[command(flatten)]
    socket: Socket,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    Status,
    Config,
    Ports,
    Services,
    Backends,
    Connections,
    #[value(alias = "neighbours")]
    Neighbors,
    Drops,
    #[value(hide = true)]
    Peers,
}

pub fn main(Args { subject, network, socket, format }: Args) -> Result<(), Failure> {
    let remote = Remote::new(socket)?;
    let (client, network) = (&remote.client, network.as_deref());
    match subject {
        Subject::Status | Subject::Config if network.is_some() => {
            let message = "status and config are of the whole balancer; leave out --network";
            return Err(Failure::invalid(message));
        }
        Subject::Status => format.print(&remote.wait(client.status())?)?,
        Subject::Config => format.print(&remote.wait(client.config())?)?,
        Subject::Ports => format.print(&remote.wait(client.ports(network))?)?,
        Subject::Services => format.print(&remote.wait(client.services(network))?)?,
        Subject::Backends => format.print(&remote.wait(client.backends(network))?)?,
        Subject::Connections => connections(&remote, network, format)?,
        Subject::Neighbors => format.print(&remote.wait(client.neighbors(network))?)?,
        Subject::Drops => format.print(&remote.wait(client.drops(network))?)?,
        Subject::Peers => {
            let message = "`show peers` needs `sync`, which is not supported by this release";
            return Err(Failure::invalid(message));
        }
    }
    Ok(())
}

/// Prints rows as they arrive, since there may be millions.
fn connections(remote: &Remote, network: Option<&str>, format: Format) -> Result<(), Failure> {
    let mut stream = remote.wait(remote.client.connections(network))?;
    let mut failure = None;
    let batches = std::iter::from_fn(|| {
        remote.wait(stream.next_rows()).unwrap_or_else(|error| {
            failure = Some(error);
            None
        })
    });
    output::print(|out| {
        if !format.json {
            return write_table(batches, out);
        }
        write!(out, "[")?;
        for (index, row) in batches.flatten().enumerate() {
            writeln!(out, "{}", if index == 0 { "" } else { "," })?;
            serde_json::to_writer(&mut *out, &row)?;
        }
        writeln!(out, "\n]")
    })?;
    failure.map_or(Ok(()), Err)
}

trait Row: Serialize {
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;
}

impl<R: Row> Report for Vec<R> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        write_table(std::iter::once(self), out)
    }
}

fn write_table<R: Row>(
    batches: impl Iterator<Item = impl AsRef<[R]>>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut columns = Columns::default();
    let mut rows = vec![R::HEADINGS.iter().map(|&heading| heading.into()).collect()];
    for batch in batches.filter(|batch| !batch.as_ref().is_empty()) {
        rows.extend(batch.as_ref().iter().map(R::cells));
        columns.write(&std::mem::take(&mut rows), out)?;
    }
    columns.write(&rows, out)
}

/// Several values, or an optional one, in one cell.
fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "-".into() } else { items.join(",") }
}

macro_rules! table {
    ($type:ty, $row:ident, { $($heading:literal: $cell:expr),* $(,)? }) => {
        impl Row for $type {
            const HEADINGS: &[&str] = &[$($heading),*];

            fn cells(&self) -> Vec<String> {
                let $row = self;
                vec![$($cell.to_string()),*]
            }
        }
    };
}

table!(PortRow, row, {
    "PORT": row.name,
    "LINK": if row.link_up { "up" } else { "down" },
    "DRIVER": row.driver,
    "MAC": row.mac,
    "QUEUES": row.queues,
    "RSS": row.rss,
    "NETWORKS": list(&row.networks),
    "RX": row.rx_packets,
    "RX-DROPPED": row.rx_dropped,
    "TX": row.tx_packets,
    "TX-ERRORS": row.tx_errors,
    "DEVICE": row.device,
});

table!(ServiceRow, row, {
    "SERVICE": row.name,
    "NETWORK": row.network,
    "VIPS": list(&row.vips),
    "PORTS": list(row.ports.iter().map(|port| format!("{}/{}", port.port, port.protocol))),
    "MODE": row.mode,
    "READY": format!("{}/{}{}", row.ready, row.backends, if row.fails_open { " (fails open)" } else { "" }),
    "PACKETS": row.packets,
    "BYTES": row.bytes,
});

table!(BackendRow, row, {
    "SERVICE": row.service,
    "BACKEND": row.name,
    "ADDRESSES": list(&row.addresses),
    "NEXT-HOP": list(row.mac),
    "STATE": row.state,
    "WEIGHT": row.weight,
    "SHARE": format!("{:.1}%", row.share * 100.0),
    "PACKETS": row.packets,
    "BYTES": row.bytes,
    "HEALTH": list(&row.health),
});

table!(ConnectionRow, row, {
    "SERVICE": row.service,
    "PROTOCOL": row.protocol,
    "CLIENT": row.client,
    "VIP": row.vip,
    "BACKEND": row.backend,
    "STATE": row.state,
    "IDLE": format!("{}s", row.idle_seconds),
    "NAT-SOURCE": list(row.nat_source),
});

table!(NeighborRow, row, {
    "NETWORK": row.network,
    "ADDRESS": row.address,
    "MAC": list(row.mac),
    "STATE": row.state,
});

table!(DropRow, row, {
    "NETWORK": list(&row.network),
    "REASON": row.reason,
    "PACKETS": row.packets,
    "MEANING": meaning(&row.reason),
});

/// Empty for a reason that this release does not know.
pub fn meaning(reason: &str) -> &'static str {
    let known = DropReason::ALL.iter().find(|known| known.name() == reason);
    known.map_or("", |known| known.description())
}

impl Report for Status {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { totals, tables, .. } = self;
        let facts: [(&str, &dyn Display); _] = [
            ("version", &self.version),
            ("instance", &self.instance),
            ("cores", &list(self.workers.iter().map(|worker| worker.core))),
            ("huge pages", &self.huge_pages),
            ("generation", &tables.generation),
            ("services", &tables.services),
            ("received", &totals.received),
            ("forwarded", &totals.forwarded),
            ("answered", &totals.answered),
            ("dropped", &totals.dropped),
            ("held", &totals.held),
            ("generated", &totals.generated),
            ("untracked", &totals.untracked),
            ("evicted", &totals.evicted),
        ];
        Columns::default()
            .write(&facts.map(|(name, fact)| vec![name.into(), fact.to_string()]), out)
    }
}

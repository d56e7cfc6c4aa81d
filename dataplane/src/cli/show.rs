//! `sidelane show`: prints a running balancer's state.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;
use sidelane_api::filter::ConnectionFilter;
use sidelane_api::messages::*;
use sidelane_engine::DropReason;

use super::Failure;
use super::filter::ConnectionFlags;
use super::output::{self, Columns, OutputFormat, Printable};
use super::remote::{Remote, SocketFlag};

#[derive(clap::Args)]
pub struct Args {
    /// What to print
    #[arg(ignore_case = true)]
    subject: ShowSubject,
    /// Only what belongs to this network
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    #[command(flatten)]
    filter: ConnectionFlags,
    #[command(flatten)]
    socket: SocketFlag,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ShowSubject {
    /// The version, the workers' cores, the state directory, and what became of the packets so far
    Status,
    /// The configuration in force, as JSON
    Config,
    /// Each port's link, driver, queues, RSS and counters
    Ports,
    /// Each service's VIPs, ports, mode, ready backends, traffic, flows and refusals
    Services,
    /// Each backend's next hop, state, weight, share of new flows and traffic
    Backends,
    /// Every tracked flow
    Connections,
    /// What ARP and NDP have learnt
    #[value(alias = "neighbours")]
    Neighbors,
    /// Which replica attracts each VIP, NAT and gateway address
    Owners,
    /// BGP sessions, with their routes, or why they are down
    Bgp,
    /// Each network's subnets and routes, with those learned by BGP
    Routes,
    /// Dropped packets, by network and reason
    Drops,
    /// How full each table is; `~` marks an estimate
    Tables,
    /// The replicas with which flows are synced
    Peers,
}

pub fn main(Args { subject, network, filter, socket, format }: Args) -> Result<(), Failure> {
    let remote = Remote::new(socket)?;
    let (client, filter) = (&remote.client, filter.on(network.clone()));
    let service = filter.service.clone();
    let has_narrower_filter = filter != ConnectionFilter { network, service, ..Default::default() };
    let network = filter.network.as_deref();
    match subject {
        ShowSubject::Connections => connections(&remote, &filter, format)?,
        ShowSubject::Backends if filter.service.is_some() && !has_narrower_filter => {
            format.print(&backends_of_service(&remote, &filter)?)?
        }
        _ if filter.service.is_some() || has_narrower_filter => {
            return Err(Failure::invalid(
                "only connections can be filtered so, and backends by --service; leave the flag out",
            ));
        }
        ShowSubject::Status | ShowSubject::Config | ShowSubject::Tables | ShowSubject::Peers
            if network.is_some() =>
        {
            return Err(Failure::invalid("this is of the whole balancer; leave out --network"));
        }
        ShowSubject::Status => format.print(&remote.wait(client.status())?)?,
        ShowSubject::Config => format.print(&remote.wait(client.config())?)?,
        ShowSubject::Ports => format.print(&remote.wait(client.ports(network))?)?,
        ShowSubject::Services => format.print(&remote.wait(client.services(network))?)?,
        ShowSubject::Backends => format.print(&remote.wait(client.backends(network))?)?,
        ShowSubject::Neighbors => format.print(&remote.wait(client.neighbors(network))?)?,
        ShowSubject::Owners => format.print(&remote.wait(client.owners(network))?)?,
        ShowSubject::Bgp => format.print(&remote.wait(client.bgp(network))?)?,
        ShowSubject::Routes => format.print(&remote.wait(client.routes(network))?)?,
        ShowSubject::Drops => format.print(&remote.wait(client.drops(network))?)?,
        ShowSubject::Tables => format.print(&remote.wait(client.tables())?)?,
        ShowSubject::Peers => format.print(&remote.wait(client.peers())?)?,
    }
    Ok(())
}

fn backends_of_service(
    remote: &Remote,
    filter: &ConnectionFilter,
) -> Result<Vec<BackendRow>, Failure> {
    let (network, name) =
        (filter.network.as_deref(), filter.service.as_deref().unwrap_or_default());
    if remote.wait(remote.client.services(network))?.iter().all(|row| row.name != name) {
        return Err(Failure::invalid(format_args!(
            "there is no service `{name}`; `sidelane show services` lists them"
        )));
    }
    let mut rows = remote.wait(remote.client.backends(network))?;
    rows.retain(|row| row.service == name);
    Ok(rows)
}

/// Prints rows as they arrive, since there may be millions.
fn connections(
    remote: &Remote,
    filter: &ConnectionFilter,
    format: OutputFormat,
) -> Result<(), Failure> {
    let mut stream = remote.wait(remote.client.connections(filter))?;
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

trait ShowRow: Serialize {
    const HEADINGS: &[&str];

    fn cells(&self) -> Vec<String>;
}

impl<R: ShowRow> Printable for Vec<R> {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        write_table(std::iter::once(self), out)
    }
}

fn write_table<R: ShowRow>(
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
        impl ShowRow for $type {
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
    "BACKEND-NETWORK": list(&row.backend_network),
    "FLOWS": row.connections,
    "LIMITED": row.limited,
    "NOT-ALLOWED": row.not_allowed,
    "EGRESS": row.egress_packets,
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
    "OPENED-BY": if row.egress { "backend" } else { "client" },
});

table!(NeighborRow, row, {
    "NETWORK": row.network,
    "ADDRESS": row.address,
    "MAC": list(row.mac),
    "STATE": row.state,
});

table!(OwnerRow, row, {
    "NETWORK": row.network,
    "ADDRESS": row.address,
    "ROLE": row.role,
    "HERE": row.state,
    "OWNER": list(&row.owners),
    "STANDBY": row.standby.len(),
    "REASON": list(&row.reason),
});

table!(BgpRow, row, {
    "NETWORK": row.network,
    "PEER": row.peer,
    "ASN": row.asn,
    "BFD": if row.bfd { "yes" } else { "no" },
    "STATE": row.state,
    "ROUTES": row.routes,
    "LEARNED": row.learned,
    "DETAIL": list(&row.detail),
});

table!(RouteRow, row, {
    "NETWORK": row.network,
    "TO": row.to,
    "VIA": list(row.via),
    "LEARNED-FROM": list(row.peer),
});

table!(DropRow, row, {
    "NETWORK": list(&row.network),
    "REASON": row.reason,
    "PACKETS": row.packets,
    "MEANING": meaning(&row.reason),
});

table!(TableRow, row, {
    "TABLE": row.name,
    "ENTRIES": format!("{}{}", if row.is_estimate { "~" } else { "" }, row.entries),
    "CAPACITY": row.capacity,
    "FILL": format!("{:.1}%", row.fill() * 100.0),
});

table!(PeerRow, row, {
    "PEER": row.address,
    "STATE": row.state,
    "LAG": list(row.lag_seconds.map(|seconds| format!("{:.1}ms", seconds * 1e3))),
    "SERVICES": list(row.digests.as_ref().map(|digests| &digests.services)),
    "FLOWS": list(row.digests.as_ref().map(|digests| &digests.flows)),
    "RECORDS": list(row.digests.as_ref().map(|digests| digests.records)),
    "SENT": row.sent,
    "RECEIVED": row.received,
    "GAPS": row.gaps,
    "ERROR": list(&row.error),
});

/// Empty for a reason that this release does not know.
pub fn meaning(reason: &str) -> &'static str {
    let known = DropReason::ALL.iter().find(|known| known.name() == reason);
    known.map_or("", |known| known.description())
}

impl Printable for Status {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { totals, tables, state, .. } = self;
        let facts: [(&str, &dyn Display); _] = [
            ("version", &self.version),
            ("instance", &self.instance),
            ("worker cores", &list(self.workers.iter().map(|worker| worker.core))),
            ("huge pages", &self.huge_pages),
            ("stopped", &self.stopped),
            ("state directory", &list(state.iter().map(|state| &state.directory))),
            ("unsaved", &list(state.iter().flat_map(|state| &state.unsaved))),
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

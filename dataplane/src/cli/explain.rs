//! `sidelane explain`: says which backend a flow gets, and why.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use sidelane_api::config::{Config, Protocol};
use sidelane_api::messages::{Explanation, FlowQuery, Verdict};
use sidelane_engine::Time;

use super::Failure;
use super::input::{engine_failure, read_config, require_network};
use super::output::{Columns, OutputFormat, Printable};
use super::remote::{Remote, SocketFlag};
use crate::replay::offline_balancer;

#[derive(clap::Args)]
pub struct Args {
    /// Ask this configuration instead of a running balancer
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// tcp, udp or sctp
    protocol: Protocol,
    /// Where the flow comes from, as in 10.1.0.7:40000
    #[arg(value_name = "CLIENT:PORT", value_parser = endpoint)]
    client: SocketAddr,
    /// Where it goes, as in 192.0.2.10:80 or `[2001:db8::10]:80`
    #[arg(value_name = "VIP:PORT", value_parser = endpoint)]
    vip: SocketAddr,
    /// The network that the flow is on, if several have the VIP
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    #[command(flatten)]
    socket: SocketFlag,
    #[command(flatten)]
    format: OutputFormat,
}

fn endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    text.parse().map_err(|_| "write an address and a port, like 192.0.2.10:80 or [2001:db8::10]:80")
}

impl Printable for Explanation {
    fn describe(&self, out: &mut dyn Write) -> io::Result<()> {
        let or_none = |name: &Option<String>| Some(name.clone().unwrap_or_else(|| "none".into()));
        let verdict = match (self.verdict, &self.drop_reason) {
            (Verdict::Forwarded, _) => "forwarded".into(),
            (Verdict::Refused, _) => "refused".into(),
            (Verdict::Dropped, reason) => {
                format!("dropped as {}", reason.as_deref().unwrap_or("?"))
            }
        };
        let facts = [
            ("network", Some(self.network.clone())),
            ("service", or_none(&self.service)),
            ("backend", or_none(&self.backend)),
            ("health", self.health.as_ref().map(ToString::to_string)),
            ("mode", self.mode.map(|mode| mode.to_string())),
            ("next hop", self.next_hop.map(|mac| mac.to_string())),
            ("verdict", Some(verdict)),
            ("reason", Some(self.reason.clone())),
        ];
        let known = facts.into_iter().filter_map(|(name, fact)| Some(vec![name.into(), fact?]));
        Columns::default().write(&known.collect::<Vec<_>>(), out)?;
        let steps = (1..).zip(&self.story).map(|(number, step)| {
            vec![format!("{number:>3}."), step.topic.clone(), step.text.clone()]
        });
        Columns::default().write(&steps.collect::<Vec<_>>(), out)
    }
}

pub fn main(args: Args) -> Result<(), Failure> {
    let Args { protocol, client, vip, network, .. } = args;
    if client.is_ipv4() != vip.is_ipv4() {
        return Err(Failure::invalid(format_args!(
            "{client} cannot reach {vip}; give two IPv4 or two IPv6 addresses"
        )));
    }
    let query = FlowQuery { protocol, client, vip, network };
    let explanation = match &args.config {
        Some(path) => ask_file(path, &query)?,
        None => {
            let remote = Remote::new(args.socket)?;
            remote.wait(remote.client.explain(&query))?
        }
    };
    Ok(args.format.print(&explanation)?)
}

fn ask_file(path: &Path, query: &FlowQuery) -> Result<Explanation, Failure> {
    let config = read_config(path)?;
    if let Some(name) = &query.network {
        require_network(name, &config.networks)?;
    }
    // No flow will be tracked, so the table that the file asks for would only take memory.
    let config = Config { connections: Some(1), ..config };
    let balancer = offline_balancer(config, query.network.clone()).map_err(engine_failure)?;
    balancer.explain(query, Time::from_millis(0)).map_err(engine_failure)
}

//! The flags that say which ServiceNetworks a balancer serves, and how it is joined to each.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sidelane_api::config::Network;
use sidelane_api::validate;

use crate::cli::InvalidInput;
use crate::compute::forwarding::Link;
use crate::configure::addresses::Addresses;

pub type Links = BTreeMap<String, Link>;

#[derive(clap::Args)]
pub struct LinkOptions {
    /// The ServiceNetworks to serve
    #[arg(long, required = true, num_args = 1.., value_delimiter = ',', value_name = "SERVICENETWORK")]
    network: Vec<String>,
    /// The dataplane's port for a network [default: its only port]
    #[arg(long, value_name = "[NETWORK=]PORT")]
    port: Vec<String>,
    /// The balancer's own address on a network, with the link's prefix length; repeatable
    #[arg(long, value_name = "[NETWORK=]ADDRESS/LENGTH")]
    address: Vec<String>,
    /// The addresses.json of `configure`; each port's go to its first network without --address
    #[arg(long, value_name = "FILE")]
    addresses_from: Option<PathBuf>,
    /// The node that the balancer runs on, for externalTrafficPolicy: Local
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,
}

impl LinkOptions {
    pub fn links(&self) -> Result<Links, InvalidInput> {
        let link = Link { node: self.node_name.clone(), ..Link::default() };
        let mut links: Links = self.network.iter().map(|it| (it.clone(), link.clone())).collect();
        for text in &self.port {
            let (link, port) = split("--port", text, &mut links)?;
            if link.port.replace(port.to_owned()).is_some() {
                let message =
                    format!("--port {text}: that network has a port already; give it one");
                return Err(InvalidInput(message));
            }
        }
        for text in &self.address {
            let (link, address) = split("--address", text, &mut links)?;
            link.addresses.push(address.parse().map_err(|_| {
                InvalidInput(format!(
                    "--address {text} is not an address with a prefix length; write it like 10.1.0.2/24"
                ))
            })?);
        }
        if let Some(path) = &self.addresses_from {
            let mut found = Addresses::read(path).map_err(|error| {
                let remedy = "name the file that `sidelane-control configure` has written";
                InvalidInput(format!("--addresses-from {}: {error}; {remedy}", path.display()))
            })?;
            for name in &self.network {
                let Some(link) = links.get_mut(name) else { continue };
                link.attachment = found.attachment(link.port.as_deref());
                if link.addresses.is_empty() {
                    link.addresses = found.take(link.port.as_deref());
                }
            }
        }
        for (name, link) in &links {
            let addresses = link.addresses.clone();
            let network = Network { name: name.clone(), addresses, ..Network::default() };
            if let Some(problem) = validate::networks(&[network]).first() {
                return Err(InvalidInput(format!(
                    "--network {name}: {}; {}",
                    problem.cause, problem.remedy
                )));
            }
        }
        Ok(links)
    }
}

fn split<'a>(
    flag: &str,
    text: &'a str,
    links: &'a mut Links,
) -> Result<(&'a mut Link, &'a str), InvalidInput> {
    let (link, value, remedy) = match text.split_once('=') {
        Some((network, value)) => (links.get_mut(network), value, "add it to --network"),
        None if links.len() == 1 => (links.values_mut().next(), text, ""),
        None => (None, text, "put NETWORK= before it"),
    };
    let unknown = || InvalidInput(format!("{flag} {text} names none of the networks; {remedy}"));
    Ok((link.ok_or_else(unknown)?, value))
}

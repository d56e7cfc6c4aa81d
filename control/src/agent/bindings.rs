//! The flags that say which ServiceNetworks a balancer serves, and how it is joined to each.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sidelane_api::config::Network;
use sidelane_api::validate;

use crate::cli::InvalidInput;
use crate::compute::forwarding::NetworkBinding;
use crate::configure::addresses::Addresses;

pub type NetworkBindings = BTreeMap<String, NetworkBinding>;

#[derive(clap::Args)]
pub struct BindingOptions {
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
    /// Where the dataplane has the Secrets of BGP passwords, each in a directory of its name
    #[arg(long, value_name = "DIRECTORY", default_value = "/etc/sidelane-bgp")]
    bgp_secrets: PathBuf,
}

impl BindingOptions {
    pub fn bindings(&self) -> Result<NetworkBindings, InvalidInput> {
        let binding = NetworkBinding {
            node: self.node_name.clone(),
            bgp_secrets: self.bgp_secrets.clone(),
            ..NetworkBinding::default()
        };
        let mut bindings: NetworkBindings =
            self.network.iter().map(|it| (it.clone(), binding.clone())).collect();
        for text in &self.port {
            let (binding, port) = split("--port", text, &mut bindings)?;
            if binding.port.replace(port.to_owned()).is_some() {
                let message =
                    format!("--port {text}: that network has a port already; give it one");
                return Err(InvalidInput(message));
            }
        }
        for text in &self.address {
            let (binding, address) = split("--address", text, &mut bindings)?;
            binding.addresses.push(address.parse().map_err(|_| {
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
                let Some(binding) = bindings.get_mut(name) else { continue };
                binding.attachment = found.attachment(binding.port.as_deref());
                if binding.addresses.is_empty() {
                    binding.addresses = found.take(binding.port.as_deref());
                }
            }
        }
        for (name, binding) in &bindings {
            let addresses = binding.addresses.clone();
            let network = Network { name: name.clone(), addresses, ..Network::default() };
            if let Some(problem) = validate::networks(&[network]).first() {
                return Err(InvalidInput(format!(
                    "--network {name}: {}; {}",
                    problem.cause, problem.remedy
                )));
            }
        }
        Ok(bindings)
    }
}

fn split<'a>(
    flag: &str,
    text: &'a str,
    bindings: &'a mut NetworkBindings,
) -> Result<(&'a mut NetworkBinding, &'a str), InvalidInput> {
    let (binding, value, remedy) = match text.split_once('=') {
        Some((network, value)) => (bindings.get_mut(network), value, "add it to --network"),
        None if bindings.len() == 1 => (bindings.values_mut().next(), text, ""),
        None => (None, text, "put NETWORK= before it"),
    };
    let unknown = || InvalidInput(format!("{flag} {text} names none of the networks; {remedy}"));
    Ok((binding.ok_or_else(unknown)?, value))
}

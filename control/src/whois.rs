//! `whois`: names the pod that has an address on a network.

use std::net::{IpAddr, SocketAddr};

use anyhow::bail;
use serde::Serialize;

use crate::cli::{InvalidInput, print};
use crate::cluster;
use crate::cluster::watch::{Scope, Watches};
use crate::compute::pod_addresses::{AddressClaim, claims, claims_on, strongest};
use crate::index::Index;
use crate::model::network::ServiceNetwork;
use crate::model::{Name, joined, parse_address};

#[derive(clap::Args)]
pub struct Options {
    /// A ServiceNetwork, or a network attachment as [NAMESPACE/]NAME
    network: String,
    /// The caller's address; a port after it is ignored
    #[arg(value_parser = address)]
    address: IpAddr,
    /// Prints JSON
    #[arg(long)]
    json: bool,
}

fn address(text: &str) -> Result<IpAddr, &'static str> {
    let with_port = text.parse::<SocketAddr>().ok().map(|it| it.ip().to_canonical());
    with_port.or_else(|| parse_address(text)).ok_or("write an address like 10.1.0.65 or fd00:1::65")
}

#[derive(Serialize)]
struct Caller<'a> {
    address: IpAddr,
    pod: &'a str,
    namespace: &'a str,
    service_account: &'a str,
    node: Option<&'a str>,
    attachment: String,
    interface: Option<&'a str>,
    /// Whether the address is the pod's own word, and not its network's.
    declared: bool,
    terminating: bool,
}

pub async fn run(Options { network, address, json }: Options) -> anyhow::Result<()> {
    let mut index = Index::default();
    Watches::start(&cluster::connect().await?, Scope::Whois).try_list(&mut index).await?;
    let (service_network, mut found) = claims_in(&index, &network)?;
    found.retain(|claim| claim.address == address);
    let claim = match strongest(found)[..] {
        [claim] => claim,
        [] if let Some(front) = service_network.and_then(|it| front_with(&index, it, address)) => {
            bail!(
                "no pod has {address} on {network}, but one has on {front}, whose clients reach \
                 Services here; for the caller of such a Service, run `whois {front} {address}`"
            )
        }
        [] => bail!("no pod has {address} on {network}; {}", hint(service_network, address)),
        ref rivals => bail!(
            "{address} is claimed by several pods on {network}: {}; delete the one that is stale, \
             or check the network's IPAM",
            joined(rivals.iter().map(|claim| &claim.pod.name))
        ),
    };
    let AddressClaim { pod, attachment, .. } = claim;
    let caller = Caller {
        address,
        pod: &pod.name.name,
        namespace: &pod.name.namespace,
        service_account: &pod.service_account,
        node: pod.node.as_deref(),
        attachment: attachment.network.to_string(),
        interface: attachment.interface.as_deref(),
        declared: claim.is_declared(),
        terminating: pod.terminating,
    };
    print(&if json { serde_json::to_string_pretty(&caller)? } else { caller.describe() })
}

/// All claims on the network that the user named, and its ServiceNetwork if it has one.
fn claims_in<'a>(
    index: &'a Index,
    network: &str,
) -> Result<(Option<&'a ServiceNetwork>, Vec<AddressClaim<'a>>), InvalidInput> {
    let on = |it| (Some(it), index.pods.iter().flat_map(|pod| claims_on(index, it, pod)).collect());
    if let Some(service_network) = index.networks.get(&Name::new("", network)) {
        return Ok(on(service_network));
    }
    let wanted = Name::parse(network, "");
    let is_meant = |it: &&Name| {
        it.name == wanted.name && (wanted.namespace.is_empty() || it.namespace == wanted.namespace)
    };
    let listed = index.networks.iter().flat_map(|it| &it.attachments);
    let used = index.pods.iter().flat_map(|pod| pod.attachments()).map(|it| &it.network);
    let meant: std::collections::BTreeSet<_> = listed.chain(used).filter(is_meant).collect();
    match Vec::from_iter(meant)[..] {
        [attachment] => Ok(index.network_of(attachment).map(on).unwrap_or_else(|| {
            let all = index.pods.iter().flat_map(claims);
            (None, all.filter(|claim| claim.attachment.network == *attachment).collect())
        })),
        [] => Err(InvalidInput(format!(
            "`{network}` is neither a ServiceNetwork nor an attachment in use; see `kubectl get \
             servicenetworks`"
        ))),
        ref several => Err(InvalidInput(format!(
            "several attachments are called `{network}`; name one of {}",
            joined(several)
        ))),
    }
}

/// A network that has VIPs for this one's Services, and a pod with the address.
fn front_with<'a>(index: &'a Index, behind: &ServiceNetwork, address: IpAddr) -> Option<&'a str> {
    let has_it = |front: &&ServiceNetwork| {
        index
            .pods
            .iter()
            .flat_map(|pod| claims_on(index, front, pod))
            .any(|it| it.address == address)
    };
    let fronts = index.networks.iter().filter(|it| it.backend_networks.contains(&behind.name));
    fronts.filter(has_it).map(|front| front.name.as_str()).min()
}

fn hint(network: Option<&ServiceNetwork>, address: IpAddr) -> &'static str {
    match network {
        Some(network) if network.is_nat_source(address) => {
            "it is a balancer's NAT address, which `sidelane show connections` maps to the caller"
        }
        Some(network) if network.gateway_addresses.contains(&address) => {
            "it is one of the network's gatewayAddresses"
        }
        Some(network) if network.pools.contain(address) => "it is in the network's vipPools",
        Some(network) if !network.believes(address) => "it is outside the network's podSubnets",
        _ => "if it is a balancer's under full-nat, `sidelane show connections` gives the caller",
    }
}

impl Caller<'_> {
    fn describe(&self) -> String {
        let remark = |holds, text| if holds { text } else { "" };
        let facts = [
            ("pod", format!("{}{}", self.pod, remark(self.terminating, " (terminating)"))),
            ("namespace", self.namespace.into()),
            ("service account", self.service_account.into()),
            ("node", self.node.unwrap_or("none").into()),
            ("attachment", self.attachment.escape_debug().to_string()),
            ("address", format!("{}{}", self.address, remark(self.declared, " (by its own word)"))),
        ];
        facts.map(|(name, fact)| format!("{name:17}{fact}\n")).concat()
    }
}

//! `configure`: the first step of a balancer's pod, which turns its attachments into ports.
//!
//! It asks the API server, since the downward API has no `network-status` yet when a pod starts.
//! What it writes outlasts the containers, so a dataplane restarts without the API server.

pub mod addresses;
mod choice;
mod memory;
mod port;
mod sync_key;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use ipnet::IpNet;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Resource};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use self::addresses::Addresses;
use self::choice::PortAttachment;
use self::memory::Limits;
use self::port::AttachmentFacts;
use crate::cli::InvalidInput;
use crate::cluster::api;
use crate::model::multus;
use crate::model::{Labels, Name, joined, keys, objects};
use crate::setup::Kernel;
use crate::setup::relay::{self, Links};
use crate::{cluster, files};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// This pod's name
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    pod_name: String,
    /// This pod's namespace
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAMESPACE")]
    pod_namespace: String,
    /// The dataplane's other settings, as YAML or JSON text; they win over what is found
    #[arg(long, value_name = "TEXT", default_value = "{}")]
    settings: String,
    /// Where to write sidelane.yaml, for the dataplane, and addresses.json, for the agent
    #[arg(long, value_name = "DIR", default_value = "/etc/sidelane")]
    output: PathBuf,
    /// A Secret of this namespace whose `key` is copied to --sync-key-file; if it has none, it gets one
    #[arg(long, value_name = "NAME")]
    sync_secret: Option<String>,
    /// Where the dataplane reads the key of flow sync
    #[arg(long, value_name = "FILE", default_value = "/etc/sidelane-sync/key")]
    sync_key_file: PathBuf,
    /// How long to wait for the pod's network-status
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    wait: u16,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let mut config: Map<String, Value> = serde_saphyr::from_str(&options.settings)
        .map_err(|error| InvalidInput(format!("--settings is not a YAML mapping: {error}")))?;
    let client = cluster::connect().await?;
    let name = Name::new(&options.pod_namespace, &options.pod_name);
    let (pod, attachments) = attached_pod(&client, &name, options.wait).await?;
    let networks =
        read(untyped::<objects::ServiceNetwork>(&client).list(&ListParams::default())).await?;
    let addresses_file = options.output.join("addresses.json");
    // An earlier run has taken the addresses, and with them their lengths, off the interfaces.
    let earlier = Addresses::read(&addresses_file).unwrap_or_default();

    let mut overrides = port_overrides(config.remove("ports"))?;
    let (mut ports, mut addresses, mut handovers) = (Vec::new(), Addresses::default(), Vec::new());
    let (mut links, mut kernel) = (Links::open()?, Kernel::open()?);
    for (number, PortAttachment { port: name, interface, attachment, status }) in
        (1..).zip(&attachments)
    {
        let held = kernel.describe(interface)?.map(|found| found.addresses);
        let facts = AttachmentFacts {
            interface,
            attachment,
            status,
            definition: get::<objects::AttachmentDefinition>(&client, &attachment.network).await?,
            networks: networks["items"].as_array().map_or(&[], Vec::as_slice),
            kernel: held.is_some().then(|| links.kind(interface)).transpose()?,
            driver: status["device-info"]["pci"]["pci-address"].as_str().and_then(pci_driver),
            known: [held.as_deref().unwrap_or_default(), earlier.of(name)].concat(),
        };
        let given = overrides.iter().position(|port| port["name"] == *name);
        let given = given.map(|at| overrides.remove(at)).unwrap_or_default();
        let port = facts.port(name, number, given).map_err(|cause| {
            InvalidInput(format!("attachment {} ({interface}): {cause}", attachment.network))
        })?;
        let own = facts.addresses();
        info!("port {name} is {}, with the addresses [{}]", port["device"], joined(&own));
        if let Some(mut addresses) = held {
            addresses.retain(|address| own.contains(address));
            let relay = (port["device"] == relay::dataplane_end(number)).then_some(number);
            let (port, interface) = (name.clone(), interface.clone());
            handovers.push(Handover { port, interface, addresses, relay });
        }
        addresses.insert(name, &attachment.network, own);
        ports.push(port);
    }
    // What is left names a device of its own.
    ports.extend(overrides);
    config.insert("ports".into(), json!(ports));
    let limits = Limits::of(&pod);
    config.entry("huge_pages").or_insert(limits.has_huge_pages().into());
    if let Some(connections) = limits.connections() {
        let connections = config.entry("connections").or_insert(connections.into());
        info!("the table holds {connections} connections");
    }

    if let Some(secret) = &options.sync_secret {
        sync_key::fetch(&client, &Name::new(&name.namespace, secret), &options.sync_key_file)
            .await?;
    }
    write(&options.output.join("sidelane.yaml"), &serde_saphyr::to_string(&config)?)?;
    write(&addresses_file, &serde_json::to_string(&addresses)?)?;
    handovers.iter().try_for_each(|handover| handover.carry_out(&mut links, &mut kernel))
}

/// A kernel interface that becomes the dataplane's.
struct Handover {
    port: String,
    interface: String,
    addresses: Vec<IpNet>,
    /// The attachment's number, if it is relayed.
    relay: Option<usize>,
}

impl Handover {
    fn carry_out(&self, links: &mut Links, kernel: &mut Kernel) -> anyhow::Result<()> {
        let (port, name) = (&self.port, &self.interface);
        let failed = || format!("cannot take {name} from the kernel (run as root, with NET_ADMIN)");
        links.stop_forwarding(name).with_context(failed)?;
        // The kernel sees every frame too, and would reset the connections that NAT makes.
        for &address in &self.addresses {
            kernel.remove_address(name, address).with_context(failed)?;
        }
        let Some(number) = self.relay else { return Ok(()) };
        links.relay(name, number).with_context(|| {
            format!(
                "cannot relay {name} (the node needs the modules veth, sch_ingress, cls_u32 and \
                 act_mirred; to do without, set `ports: [{{name: {port}, device: {port}}}]`)"
            )
        })
    }
}

/// The pod, and the attachments that it has asked for.
async fn attached_pod(
    client: &kube::Client,
    name: &Name,
    seconds: u16,
) -> anyhow::Result<(Value, Vec<PortAttachment>)> {
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    let mut told = false;
    loop {
        let pod = get::<objects::Pod>(client, name).await?;
        if pod.is_null() {
            bail!("there is no pod {name}; set POD_NAME and POD_NAMESPACE from the downward API");
        }
        let annotations: Labels =
            serde_json::from_value(pod["metadata"]["annotations"].clone()).unwrap_or_default();
        let keep = |attachment, status: &Value| (attachment, status.clone());
        let attachments = multus::read(&annotations, &name.namespace, keep)
            .transpose()
            .map_err(|cause| anyhow!("the pod's network-status cannot be read: {cause}"))?;
        let requests = multus::requests(&annotations, &name.namespace);
        let missing = match choice::choose(requests, attachments.unwrap_or_default()) {
            Ok(chosen) if !chosen.is_empty() => return Ok((pod, chosen)),
            Ok(_) => "secondary network".into(),
            Err(network) => format!("interface for {network}"),
        };
        if Instant::now() >= deadline {
            bail!(
                "pod {name} has no {missing} in its network-status; check that Multus \
                 runs on this node, and that the annotation {} names an attachment",
                keys::NETWORK_REQUESTS
            );
        }
        if !std::mem::replace(&mut told, true) {
            warn!("waiting for the pod's network-status");
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Gives objects whole, where our types keep a few fields.
fn untyped<K: Resource<DynamicType = ()>>(client: &kube::Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &ApiResource::erase::<K>(&()))
}

async fn get<K: Resource<DynamicType = ()>>(
    client: &kube::Client,
    name: &Name,
) -> anyhow::Result<Value> {
    read(untyped::<K>(client).constrain(&name.namespace).get(&name.name)).await
}

/// Null if there is no such object.
async fn read(
    request: impl Future<Output = kube::Result<impl Serialize>>,
) -> anyhow::Result<Value> {
    let found = api::found(api::read(request).await);
    Ok(json!(found.map_err(|error| anyhow!("{error}; check the API server and the roles"))?))
}

fn port_overrides(ports: Option<Value>) -> Result<Vec<Map<String, Value>>, InvalidInput> {
    let ports = ports.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<Map<_, _>>>).ok();
    ports.filter(|ports| ports.iter().all(|port| port.contains_key("name"))).ok_or_else(|| {
        InvalidInput("--settings: write `ports` like [{name: net1, mtu: 9000}]".into())
    })
}

fn pci_driver(address: &str) -> Option<String> {
    let link = fs::read_link(format!("/sys/bus/pci/devices/{address}/driver")).ok()?;
    Some(link.file_name()?.to_str()?.into())
}

fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    files::replace(path, text.as_bytes())
        .with_context(|| format!("cannot write {} (name a writable --output)", path.display()))
}

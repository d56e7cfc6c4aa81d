//! `explain`: says what becomes of a Service and of each pod, by the functions that the controller
//! and the agents run.

mod tenant;

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Debug, Display};
use std::net::IpAddr;

use anyhow::Context;
use kube::api::ListParams;
use kube::{Api, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sidelane_api::config::{self, Backend, BackendState, Locality, Mode, Span};

use crate::cli::{InvalidInput, print};
use crate::cluster;
use crate::cluster::api::{self, Error};
use crate::cluster::watch::{Scope, Watches};
use crate::compute::forwarding;
use crate::compute::members::{Access, Member, Resolved, resolve};
use crate::index::Index;
use crate::model::pod::{Phase, Pod};
use crate::model::service::Selection;
use crate::model::{Name, Reason, Warning, joined, keys, objects};

/// Of the pods that are on the network and not selected, this many are named.
const BYSTANDERS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// Without a namespace, that of the kubeconfig's context
    #[arg(value_name = "NAMESPACE/SERVICE")]
    service: String,
    /// Prints JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Explanation {
    service: String,
    attachment: String,
    service_network: Option<String>,
    /// Absent unless its VIPs are on another ServiceNetwork.
    vip_network: Option<String>,
    /// Absent if the endpoints are written by hand, or the selector is a mistake.
    selector: Option<String>,
    /// Absent unless a balancer forwards it.
    forwarding: Option<Forwarding>,
    /// What the Service gets, in a sentence.
    summary: String,
    /// Why no balancer serves it, as the controller has it.
    not_served: Option<String>,
    problems: Vec<String>,
    endpoints: Vec<Endpoint>,
    left_out: Vec<LeftOut>,
    /// Some of the namespace's pods that are on the network, and that the selector does not pick.
    not_selected: Vec<LeftOut>,
}

#[derive(Serialize)]
struct Forwarding {
    vips: Vec<IpAddr>,
    ports: Vec<config::ServicePort>,
    mode: Mode,
    locality: Vec<Locality>,
    affinity: Option<Span>,
    allow: Option<Vec<config::Prefix>>,
    egress: Option<config::Egress>,
    limits: Option<config::Limits>,
    quota: Option<config::Quota>,
}

#[derive(Serialize)]
struct Endpoint {
    name: String,
    node: Option<String>,
    addresses: Vec<IpAddr>,
    takes_new_flows: bool,
    state: &'static str,
}

#[derive(Serialize)]
struct LeftOut {
    name: String,
    reason: String,
}

pub async fn run(Options { service, json }: Options) -> anyhow::Result<()> {
    let client = cluster::connect().await?;
    let name = Name::parse(&service, client.default_namespace());
    if name.namespace.is_empty() || name.name.is_empty() || name.name.contains('/') {
        let message = format!("`{service}` does not name a Service; write it like telco/amf");
        return Err(InvalidInput(message).into());
    }
    let mut index = Index::default();
    let is_tenant = !may_read_the_cluster(&client).await;
    let scope = if is_tenant { Scope::Tenant(&name.namespace) } else { Scope::Agent };
    Watches::start(&client, scope).try_list(&mut index).await?;
    if is_tenant {
        tenant::assume_network(&mut index, &name);
    }
    let service = index.services.get(&name).with_context(|| {
        format!("there is no Service {name}; see `kubectl get services -n {}`", name.namespace)
    })?;
    let mut resolved = resolve(&index, service).with_context(|| {
        format!("Service {name} is not sidelane's; give it the annotation {}", keys::NETWORK)
    })?;
    if is_tenant {
        tenant::defer_to_controller(&index, &mut resolved);
    }
    let explanation = Explanation::of(&index, &resolved, is_tenant);
    print(&if json { serde_json::to_string_pretty(&explanation)? } else { explanation.to_string() })
}

async fn may_read_the_cluster(client: &kube::Client) -> bool {
    async fn may_list<K>(client: &kube::Client) -> bool
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let (all, one) = (Api::<K>::all(client.clone()), ListParams::default().limit(1));
        !matches!(api::read(all.list(&one)).await, Err(Error::Other(_)))
    }
    may_list::<objects::Pod>(client).await
        && may_list::<objects::Node>(client).await
        && may_list::<objects::Namespace>(client).await
        && may_list::<objects::ServiceNetwork>(client).await
}

impl Explanation {
    fn of(index: &Index, resolved: &Resolved, is_tenant: bool) -> Self {
        let (name, spec, network) =
            (&resolved.service.name, resolved.spec, resolved.access.network());
        let mut warnings = resolved.warnings.clone();
        let forwarded = forwarding::ideal_service(resolved, &mut warnings);
        let forwarded = forwarded.filter(|_| !is_tenant || !tenant::is_refused(resolved.service));
        // Without the network and the nodes, only the controller's word on the Service is sound.
        warnings.retain(|warning| !is_tenant || warning.pod.is_some());
        let ready = resolved.service.condition(keys::READY);
        let not_served = ready.filter(|it| it.reason == Reason::NotServed.as_ref());
        let mut explanation = Self {
            service: name.to_string(),
            attachment: spec.network.to_string(),
            service_network: network.map(|it| it.name.clone()).filter(|it| !it.is_empty()),
            vip_network: resolved.arms.filter(|it| it.are_two()).map(|it| it.vips.name.clone()),
            selector: resolved.service.selector().map(ToString::to_string),
            summary: match not_served {
                Some(_) => "no balancer serves it".into(),
                None => summary(resolved, forwarded.as_ref()),
            },
            not_served: not_served.map(|it| it.message.clone()),
            problems: problems(resolved, &warnings),
            endpoints: Vec::new(),
            left_out: Vec::new(),
            not_selected: not_selected(index, resolved),
            forwarding: forwarded.as_ref().map(|service| Forwarding {
                vips: service.vips.clone(),
                ports: service.ports.clone(),
                mode: service.mode,
                locality: service.locality.clone(),
                affinity: service.affinity,
                allow: service.allow.clone(),
                egress: service.egress.clone(),
                limits: service.limits,
                quota: service.quota.clone(),
            }),
        };
        explanation.sort_members(resolved, forwarded.as_ref(), &warnings);
        explanation.add_other_pods(index, resolved, &warnings);
        explanation.left_out.sort_by(|one, other| one.name.cmp(&other.name));
        explanation
    }

    fn sort_members(
        &mut self,
        resolved: &Resolved,
        forwarded: Option<&config::Service>,
        warnings: &[Warning],
    ) {
        let backends = forwarded.iter().flat_map(|service| &service.backends);
        let backends: HashMap<_, _> = backends.map(|it| (it.identity(), it)).collect();
        for member in &resolved.members {
            let (name, pod) = (member.name.clone(), member.pod.map(|(pod, _)| pod));
            let (takes_new_flows, state) = match (forwarded, backends.get(&name)) {
                (Some(_), Some(backend)) => as_backend(member, backend),
                (Some(_), None) => {
                    let told = pod.and_then(|pod| said_of(pod, warnings));
                    let reason = told.unwrap_or_else(|| why_no_backend(member).into());
                    self.left_out.push(LeftOut { name, reason });
                    continue;
                }
                (None, _) => as_endpoint(resolved, member),
            };
            let (node, addresses) =
                (pod.and_then(|pod| pod.node.clone()), member.addresses.clone());
            self.endpoints.push(Endpoint { name, node, addresses, takes_new_flows, state });
        }
    }

    /// The pods that the selector picks, and that did not become members.
    fn add_other_pods(&mut self, index: &Index, resolved: &Resolved, warnings: &[Warning]) {
        let Some(selector) = resolved.service.selector() else { return };
        let members: BTreeSet<_> =
            resolved.members.iter().filter_map(|member| Some(&member.pod?.0.name)).collect();
        let selected = index.select(&resolved.service.name.namespace, selector);
        for pod in selected.into_iter().filter(|pod| !members.contains(&pod.name)) {
            let reason =
                said_of(pod, warnings).unwrap_or_else(|| why_no_member(resolved, pod).into());
            self.left_out.push(LeftOut { name: pod.name.name.to_string(), reason });
        }
    }
}

fn summary(resolved: &Resolved, forwarded: Option<&config::Service>) -> String {
    let spec = resolved.spec;
    match forwarded {
        Some(service) => {
            let takes =
                |it: &&Backend| it.state == BackendState::Ready && service.weight_of(it) > 0;
            let ready = service.backends.iter().filter(takes).count();
            format!("forwarded; {ready} of its {} backends take new flows", service.backends.len())
        }
        None if matches!(resolved.access, Access::Denied) => "not served on this network".into(),
        None if spec.headless => "headless: its endpoints are published for DNS".into(),
        None if spec.forwarding.is_none() => "its endpoints are published for another proxy".into(),
        None => "not forwarded, for the problems below".into(),
    }
}

/// The problems that aren't about one pod. Only the controller knows why it withholds an address.
fn problems(resolved: &Resolved, warnings: &[Warning]) -> Vec<String> {
    let (of_pods, own): (Vec<_>, Vec<_>) = warnings.iter().partition(|it| it.pod.is_some());
    let mut problems: BTreeSet<_> = own.iter().map(|warning| warning.message.clone()).collect();
    match resolved.service.condition(keys::VALID) {
        Some(valid) if valid.status == "False" => {
            let is_new = |line: &&str| of_pods.iter().all(|warning| warning.message != *line);
            problems.extend(valid.message.lines().filter(is_new).map(str::to_owned));
        }
        Some(_) => {}
        None => _ = problems.insert("no controller has seen it yet; check that one runs".into()),
    }
    if let (Selection::HandWritten, []) = (&resolved.spec.selection, &resolved.members[..]) {
        problems.insert(format!("it has no endpoints; write some, or add {}", keys::SELECTOR));
    }
    problems.into_iter().collect()
}

fn said_of(pod: &Pod, warnings: &[Warning]) -> Option<String> {
    let is_about = |it: &&Warning| it.pod.as_ref().is_some_and(|(name, _)| *name == pod.name);
    // The last one is the reason: those before it, as of a bad annotation, leave no pod out.
    warnings.iter().rfind(is_about).map(|warning| warning.message.clone())
}

fn as_backend(member: &Member, backend: &Backend) -> (bool, &'static str) {
    let state = match (backend.state, backend.weight()) {
        (BackendState::Ready, 1..) => return (true, "ready"),
        (BackendState::Ready, 0) => "ready, with weight 0: keeps its flows",
        (BackendState::Draining, 1..) => "terminating: takes new flows only if none is ready",
        (BackendState::Down, _) => "not ready: keeps its connections, and has egress",
        _ if member.terminating => "terminating: keeps its flows",
        _ if !member.serving => "not ready: keeps its flows",
        _ => "lacks one of the ports or VIPs: keeps its flows",
    };
    (false, state)
}

fn as_endpoint(resolved: &Resolved, member: &Member) -> (bool, &'static str) {
    let state = match (member.terminating, member.serving) {
        (true, _) => "terminating",
        (false, true) => "ready",
        (false, false) => "not ready",
    };
    (resolved.is_ready(member) && resolved.spec.forwarding.is_none(), state)
}

fn why_no_backend(member: &Member) -> &'static str {
    match member.pod {
        _ if !member.serving => "it is not ready",
        Some(_) => "the node role has not set it up for the mode; check that it runs on that node",
        None => "see the problems",
    }
}

fn why_no_member(resolved: &Resolved, pod: &Pod) -> &'static str {
    match pod.phase {
        _ if matches!(resolved.access, Access::Denied) => "the namespace may not use the network",
        Phase::Ended => "it has ended",
        _ if pod.terminating => "it is terminating, and has no address on the network",
        _ if pod.node.is_none() => "it has not been scheduled",
        _ => "it is starting, and has no network-status yet",
    }
}

fn not_selected(index: &Index, resolved: &Resolved) -> Vec<LeftOut> {
    let Some(selector) = resolved.service.selector() else { return Vec::new() };
    let alike = resolved.access.network().map_or(&[][..], |network| &network.attachments);
    let is_on_network = |pod: &Pod| {
        let mut networks = pod.attachments().iter().map(|attachment| &attachment.network);
        networks.any(|network| *network == resolved.spec.network || alike.contains(network))
    };
    let mut pods: Vec<_> = index
        .pods
        .iter()
        .filter(|pod| pod.name.namespace == resolved.service.name.namespace)
        .filter(|pod| !selector.matches(&pod.labels) && is_on_network(pod))
        .collect();
    pods.sort_by_key(|pod| &pod.name);
    let bystander = |pod: &Pod| LeftOut {
        name: pod.name.name.to_string(),
        reason: match pod.labels.is_empty() {
            true => "it has no labels".into(),
            false => format!(
                "its labels are {}",
                joined(pod.labels.iter().map(|(key, value)| format!("{key}={value}")))
            ),
        },
    };
    pods.into_iter().take(BYSTANDERS).map(bystander).collect()
}

impl Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fact = |name: &str, text: &dyn Display| writeln!(f, "{name:10}{text}");
        fact("service", &format_args!("{}: {}", self.service, self.summary))?;
        let of = self.service_network.as_deref().map(|it| format!(", of ServiceNetwork {it}"));
        let attachment = self.attachment.escape_debug();
        fact("network", &format_args!("{attachment}{}", of.unwrap_or_default()))?;
        fact("selector", &self.selector.as_deref().unwrap_or("none"))?;
        if let Some(forwarding) = &self.forwarding {
            let Forwarding { vips, ports, mode, locality, affinity, allow, egress, limits, quota } =
                forwarding;
            let on = self.vip_network.as_deref().map(|it| format!(", on ServiceNetwork {it}"));
            fact("vips", &format_args!("{}{}", joined(vips), on.unwrap_or_default()))?;
            fact("ports", &joined(ports.iter().map(|it| format!("{}/{}", it.port, it.protocol))))?;
            fact("mode", mode)?;
            locality.iter().try_for_each(|rule| fact("locality", rule))?;
            affinity.iter().try_for_each(|timeout| fact("affinity", timeout))?;
            allow.iter().try_for_each(|clients| fact("allow", &joined(clients)))?;
            if let Some(config::Egress { to, source }) = egress {
                fact("egress", &format_args!("to {} from {}", joined(to), joined(source)))?;
            }
            let config::Limits { connections, new_per_second } = limits.unwrap_or_default();
            let limits = [
                connections.map(|most| format!("{most} connections")),
                new_per_second.map(|most| format!("{most} new ones a second")),
                quota.as_ref().map(|it| format!("{} connections in the namespace", it.connections)),
            ];
            limits.iter().flatten().try_for_each(|limit| fact("limit", limit))?;
        }
        self.not_served
            .iter()
            .chain(&self.problems)
            .try_for_each(|problem| fact("problem", problem))?;

        let endpoints = self.endpoints.iter().map(|it| {
            let on = it.node.as_deref().map(|node| format!(" on {node}")).unwrap_or_default();
            (&it.name, format!("{}{on}: {}", joined(&it.addresses), it.state))
        });
        section(f, "Endpoints", endpoints.collect())?;
        for (heading, list) in
            [("Left out", &self.left_out), ("On the network, but not selected", &self.not_selected)]
        {
            if !list.is_empty() {
                section(f, heading, list.iter().map(|it| (&it.name, it.reason.clone())).collect())?;
            }
        }
        Ok(())
    }
}

fn section(f: &mut fmt::Formatter, heading: &str, rows: Vec<(&String, String)>) -> fmt::Result {
    writeln!(f, "\n{heading}:{}", if rows.is_empty() { " none" } else { "" })?;
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or_default();
    rows.iter().try_for_each(|(name, text)| writeln!(f, "  {name:width$}  {text}"))
}

//! Turns ServiceNetworks and Services into the dataplane's configuration.

pub mod egress;
mod servable;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use sidelane_api::config::{self, Announce, Backend, Mode};
use sidelane_api::key;
use sidelane_api::validate::{self, MAX_BACKENDS, MAX_NAT_ADDRESSES, Problem};

use self::servable::Servable;
use super::members::Resolved;
use crate::model::network::ServiceNetwork;
use crate::model::{Name, Reason, Warning, keys};

/// How one balancer is joined to a ServiceNetwork.
#[derive(Clone, Debug, Default)]
pub struct NetworkBinding {
    pub port: Option<String>,
    pub addresses: Vec<IpNet>,
    /// The node that the balancer runs on.
    pub node: Option<String>,
    /// What its port is attached to, if it runs in a pod.
    pub attachment: Option<Name>,
    /// Where its dataplane has the Secrets of BGP passwords.
    pub bgp_secrets: PathBuf,
}

impl NetworkBinding {
    /// Serving a network on another's attachment would put its traffic on that one's wire.
    pub fn misfit(&self, network: &ServiceNetwork) -> Option<validate::Problem> {
        let foreign = self.attachment.as_ref().filter(|it| !network.attachments.contains(it))?;
        Some(validate::Problem::new(
            "attachments",
            format_args!("it does not list the balancer's attachment {foreign}"),
            "correct the balancer's attachment, or add it to spec.attachments if it is that network",
        ))
    }
}

pub fn network(network: &ServiceNetwork, binding: &NetworkBinding) -> config::Network {
    let mut nat_addresses = Vec::new();
    for ipv4 in [true, false] {
        let pools = network.nat_pools.iter().filter(|pool| pool.first().is_ipv4() == ipv4);
        let addresses = pools.flat_map(|pool| pool.hosts());
        nat_addresses.extend(addresses.take(MAX_NAT_ADDRESSES));
    }
    if network.nat_pools.is_empty() {
        nat_addresses.extend(&network.addressing.nat_addresses);
    }
    nat_addresses.sort_unstable();
    nat_addresses.dedup();
    let mut bgp = network.bgp.clone();
    for path in bgp.iter_mut().flat_map(|bgp| &mut bgp.peers).flat_map(|it| &mut it.password_file) {
        *path = binding.bgp_secrets.join(&path);
    }
    config::Network {
        name: network.name.clone(),
        port: binding.port.clone(),
        vlan: network.vlan,
        announce: network.announce,
        bgp,
        mtu: network.mtu,
        addresses: binding.addresses.clone(),
        nat_addresses,
        gateway_addresses: network.gateway_addresses.clone(),
        routes: network.routes.clone(),
        topology: binding.node.iter().map(|node| (keys::HOSTNAME.into(), node.clone())).collect(),
        ..config::Network::default()
    }
}

/// What a balancer that lacks nothing would make of a Service, which shows the Service's own
/// mistakes.
pub fn ideal_service(resolved: &Resolved, warnings: &mut Vec<Warning>) -> Option<config::Service> {
    // No pool has these.
    let addresses = [IpAddr::from([169, 254, 0, 1]), [0x100, 0, 0, 0, 0, 0, 0, 1].into()];
    let binding = NetworkBinding {
        addresses: addresses.map(IpNet::from).into(),
        ..NetworkBinding::default()
    };
    let networks: Vec<_> = resolved.arms?.each().map(|it| network(it, &binding)).collect();
    service(resolved, &networks, warnings)
}

/// The dataplane's service, which has passed its validation, if one can be made on a balancer
/// with these networks.
pub fn service(
    resolved: &Resolved,
    networks: &[config::Network],
    warnings: &mut Vec<Warning>,
) -> Option<config::Service> {
    let settings = resolved.spec.forwarding.as_ref().filter(|settings| !settings.halted)?;
    let (name, mode) = (&resolved.service.name, resolved.mode());
    let arms = resolved.arms?;
    let bound = |arm: &ServiceNetwork| networks.iter().find(|it| it.name == arm.name);
    let (network, behind) = (bound(arms.vips)?, bound(arms.pods)?);
    let lacks_gateway = network.announce == Announce::None && !arms.are_two();
    if mode == Mode::Dnat && (network.announce == Announce::Bgp || lacks_gateway) {
        let network_name = &network.name;
        let cause = if network.announce == Announce::Bgp {
            format!(
                "replies to pass one replica, but {network_name} spreads traffic by BGP and ECMP"
            )
        } else {
            format!("the VIP as a gateway, but {network_name} does not announce it")
        };
        warnings.push(Warning::new(
            Reason::NotHonoured,
            format_args!("mode dnat needs {cause}"),
            "use mode full-nat, or `announce: arp` in the ServiceNetwork",
        ));
        return None;
    }
    let Servable { ports, vips, backends } =
        servable::choose(resolved, network, behind, mode, warnings)?;
    let quota = arms.vips.quota.connections.or(arms.pods.quota.connections);
    let group = settings.options.association_group.as_ref();
    let mut service = config::Service {
        name: name.to_string(),
        network: Some(network.name.clone()),
        backend_network: arms.are_two().then(|| behind.name.clone()),
        egress: egress::of(resolved, &vips, &behind.gateway_addresses, warnings),
        // A Service without tracking has no connections to count.
        quota: quota
            .filter(|_| settings.options.tracking())
            .map(|connections| config::Quota { name: name.namespace.to_string(), connections }),
        groups: groups(&backends, settings.cluster_weights.as_ref()),
        backends,
        unannounced: unannounced(resolved, &vips, warnings),
        locality: settings.placement.rules(&vips, &settings.cluster_ips),
        vips,
        ports,
        mode,
        association_group: group.map(|group| format!("{}/{group}", name.namespace)),
        ..settings.options.clone()
    };
    fit_health_check(&mut service, behind, warnings);
    warnings.extend(unplaced(&service));
    let validate = |service: &_| validate::service(networks, service);
    let mut problems = validate(&service);
    if leave_out_refused(resolved, &mut service, &problems, warnings) {
        problems = validate(&service);
    }
    warnings.extend(problems.iter().map(|problem| {
        let key = problem.key.to_string().replace('_', "-");
        let cause = format_args!("{key} is refused, so nothing is forwarded: {}", problem.cause);
        Warning::new(Reason::InvalidAnnotation, cause, &problem.remedy)
    }));
    problems.is_empty().then_some(service)
}

/// Takes out a check that the dataplane would refuse, so that the Service is still forwarded.
fn fit_health_check(
    service: &mut config::Service,
    network: &config::Network,
    warnings: &mut Vec<Warning>,
) {
    let problems = validate::health_check(service, network);
    warnings.extend(problems.iter().map(|problem| {
        let cause = format_args!("{} is not run: {}", keys::HEALTH_CHECK, problem.cause);
        // What has no key of the check's own is the lack of a source.
        if *problem.key == *key!(health_check) {
            let remedy = format_args!("give its agent --address {}=ADDRESS/LENGTH", network.name);
            Warning::new(Reason::BalancerCannotServe, cause, remedy)
        } else {
            Warning::new(Reason::InvalidAnnotation, cause, &problem.remedy)
        }
    }));
    if !problems.is_empty() {
        service.health_check = None;
    }
}

/// The cluster IPs that BGP must not announce. A tenant can choose one, and routers would believe it.
fn unannounced(resolved: &Resolved, vips: &[IpAddr], warnings: &mut Vec<Warning>) -> Vec<IpAddr> {
    let network = resolved.arms.map(|arms| arms.vips).filter(|it| it.announce == Announce::Bgp);
    let Some((network, settings)) = network.zip(resolved.spec.forwarding.as_ref()) else {
        return Vec::new();
    };
    let mut hidden = settings.cluster_ips.clone();
    hidden.retain(|&it| {
        vips.contains(&it) && !network.offers(it, &resolved.service.name.namespace, true)
    });
    if hidden == settings.cluster_ips
        && settings.load_balancer.is_none()
        && settings.external_ips.is_empty()
    {
        warnings.push(Warning::new(
            Reason::NotHonoured,
            format_args!(
                "its cluster IP is not announced by BGP, since it is in no pool of {}",
                network.name
            ),
            format_args!("use type LoadBalancer with loadBalancerClass {}", keys::OUR_CLASS),
        ));
    }
    hidden
}

/// Takes out the backends that the dataplane would refuse, since no pod may cost a Service its
/// others. Returns whether there were any.
fn leave_out_refused(
    resolved: &Resolved,
    service: &mut config::Service,
    problems: &[Problem],
    warnings: &mut Vec<Warning>,
) -> bool {
    let refused: BTreeMap<usize, _> =
        problems.iter().filter_map(|it| Some((it.key.item_of(key!(backends))?.0, it))).collect();
    if refused.is_empty() && service.backends.len() <= MAX_BACKENDS {
        return false;
    }
    let pods: BTreeMap<_, _> =
        resolved.members.iter().filter_map(|it| Some((&it.name, it.pod?.0))).collect();
    for (at, backend) in std::mem::take(&mut service.backends).into_iter().enumerate() {
        let name = backend.identity();
        let (cause, remedy) = match refused.get(&at) {
            Some(problem) => (problem.cause.as_str(), problem.remedy.as_str()),
            None if service.backends.len() == MAX_BACKENDS => ("the Service is full", "split it"),
            None => {
                service.backends.push(backend);
                continue;
            }
        };
        let cause = format_args!("{name} is left out: {cause}");
        let warning = Warning::new(Reason::BackendLeftOut, cause, remedy);
        warnings.push(pods.get(&name).map_or(warning.clone(), |pod| warning.about(pod)));
    }
    true
}

/// A group for each cluster that has backends, where clusters have weights.
fn groups(backends: &[Backend], weights: Option<&BTreeMap<String, u16>>) -> Vec<config::Group> {
    let clusters: BTreeSet<_> = backends.iter().filter_map(|it| it.group.as_ref()).collect();
    let group = |name: &String| config::Group {
        name: name.clone(),
        weight: weights.and_then(|all| all.get(name).copied()),
    };
    clusters.into_iter().map(group).collect()
}

/// Warns of a label that no backend's node has, which is mostly a slip of the pen.
fn unplaced(service: &config::Service) -> Option<Warning> {
    let lacking = |key: &&String| service.backends.iter().all(|it| !it.topology.contains_key(*key));
    let key = &service.locality.first().filter(|_| !service.backends.is_empty())?.key;
    Some(key).filter(lacking).map(|key| {
        Warning::new(
            Reason::NotHonoured,
            format_args!("no endpoint is on a node with the label {key}, so none is ever local"),
            "label the nodes or correct sidelane.io/topology-key; give hand-written endpoints a nodeName",
        )
    })
}

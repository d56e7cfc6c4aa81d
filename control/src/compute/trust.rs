//! Which addresses and MACs a tenant may name as its endpoints.

use std::net::IpAddr;

use super::arms::Arms;
use crate::index::Index;
use crate::index::addresses::{Key, Usage, Use};
use crate::model::addressing::SubnetSource;
use crate::model::network::ServiceNetwork;
use crate::model::range::within;
use crate::model::{Name, Reason, Warning, joined};

pub const NO_SUBNETS: &str = "set podSubnets in the ServiceNetwork, give its attachments IPAM with \
                              ranges, or give the balancers addresses on it";

/// The uses of an address or MAC that are on this network.
pub fn uses_on<'a>(
    index: &'a Index,
    network: &'a ServiceNetwork,
    key: Key,
) -> impl Iterator<Item = &'a Use> {
    index.uses.of(key).iter().filter(|it| is_on(index, network, &it.usage))
}

fn is_on(index: &Index, network: &ServiceNetwork, usage: &Usage) -> bool {
    match usage {
        Usage::Pod { attachment, .. } | Usage::ClusterIp { attachment } => {
            index.belongs_to(attachment, network)
        }
        Usage::Granted { network: name } => *name == network.name,
        Usage::Across { service } => index.services.get(service).is_some_and(|service| {
            let access = service.spec.as_ref().map(|spec| Arms::of(index, service, spec));
            access.flatten().zip(service.grant()).is_some_and(|(arms, grant)| {
                arms.pods.name == network.name && arms.vips.name == grant.network
            })
        }),
        Usage::Endpoint { service } => {
            let spec = index.services.get(service).and_then(|it| it.spec.as_deref());
            spec.is_some_and(|spec| index.belongs_to(&spec.network, network))
        }
    }
}

/// Who names an endpoint: a pod itself, or a Service's slice.
#[derive(Clone, Copy)]
pub enum EndpointSource<'a> {
    Pod(&'a Name),
    Slice { namespace: &'a str },
}

/// What an address or MAC is already, if that keeps it from `source`.
///
/// Between pods of two namespaces, a plugin's report comes before a pod's own word, a pod that
/// stays before one on its way out, and then the first to have had it.
pub fn taken_as(
    index: &Index,
    network: &ServiceNetwork,
    key: Key,
    source: EndpointSource,
) -> Option<&'static str> {
    let weakness = |it: &Use| match it.usage {
        Usage::Pod { declared, terminating, .. } => Some((declared, terminating, it.since)),
        _ => None,
    };
    let (namespace, pod) = match source {
        // Its only use is the pod's own.
        EndpointSource::Pod(_) if !index.uses.is_shared(key) => return None,
        EndpointSource::Pod(name) => (&*name.namespace, Some(name)),
        EndpointSource::Slice { namespace } => (namespace, None),
    };
    let own = || {
        uses_on(index, network, key).filter(|it| Some(&it.object) == pod).filter_map(weakness).min()
    };
    index.uses.of(key).iter().find_map(|it| {
        let what = match it.usage {
            Usage::Granted { .. } | Usage::Across { .. } | Usage::ClusterIp { .. } => "a VIP",
            Usage::Pod { .. } if *it.object.namespace == *namespace => return None,
            Usage::Pod { .. } if own().is_some_and(|own| Some(own) < weakness(it)) => return None,
            Usage::Pod { .. } => "in use by a pod of another namespace",
            Usage::Endpoint { .. } => return None,
        };
        is_on(index, network, &it.usage).then_some(what)
    })
}

/// Why `owner` cannot be reached at an address, if it cannot.
pub fn objection(
    index: &Index,
    network: &ServiceNetwork,
    address: IpAddr,
    source: EndpointSource,
    owner: &str,
) -> Option<Warning> {
    let warning = |cause: String, remedy: &str| {
        let cause = format_args!("{address} of {owner} {cause}");
        Some(Warning::new(Reason::AddressNotBelieved, cause, remedy))
    };
    let taken = || taken_as(index, network, Key::Address(address), source);
    if let Some(what) = network.reserved_as(address).or_else(taken) {
        return warning(format!("is {what}"), "give the endpoint an address of its own");
    }
    let subnets = network.believed().filter(|subnets| !within(subnets, address))?;
    let name = &network.name;
    let default = match network.addressing.pod_subnets_from {
        _ if network.pod_subnets.is_some() => {
            let remedy = "use an address within them, or ask the administrator to add its subnet";
            return warning(format!("is outside the podSubnets of ServiceNetwork {name}"), remedy);
        }
        _ if subnets.is_empty() => {
            let cause =
                format!("is not believed, since no subnet of ServiceNetwork {name} is known");
            return warning(cause, &format!("ask the administrator to {NO_SUBNETS}"));
        }
        Some(SubnetSource::Ipam) => "IPAM ranges",
        _ => "subnets",
    };
    warning(
        format!("is outside the {default} of ServiceNetwork {name} [{}]", joined(subnets)),
        "use an address within them, or ask the administrator to set the network's podSubnets",
    )
}

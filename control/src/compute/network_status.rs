//! A ServiceNetwork's status.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::allocation::VipAllocator;
use super::coverage::Coverage;
use super::status::{gravest, validity};
use super::trust::NO_SUBNETS;
use crate::index::Index;
use crate::model::addressing::Addressing;
use crate::model::condition::Condition;
use crate::model::network::ServiceNetwork;
use crate::model::range::Range;
use crate::model::report::NetworkReport;
use crate::model::{Reason, Warning};

pub const SERVED: &str = "Served";
/// A DaemonSet has one on each node. Those with errors are listed first.
const BALANCERS_LISTED: usize = 32;
const ERRORS_LISTED: usize = 4;

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkStatus {
    pub conditions: Vec<meta::Condition>,
    pub serving_balancers: usize,
    pub balancers: Vec<BalancerStatus>,
    pub pools: Vec<PoolStatus>,
    /// As `USED/SIZE`, for kubectl.
    pub pool_usage: String,
    /// The longest at rest first.
    pub resting_addresses: Vec<IpAddr>,
    #[serde(flatten)]
    pub addressing: Addressing,
    /// Its own mistakes, and the balancers that have errors.
    #[serde(skip)]
    pub errors: usize,
}

#[derive(Serialize)]
pub struct BalancerStatus {
    name: String,
    serving: bool,
    errors: Vec<String>,
}

#[derive(Serialize)]
pub struct PoolStatus {
    pub addresses: Range,
    pub size: i64,
    pub used: i64,
}

impl NetworkStatus {
    pub fn of(
        index: &Index,
        network: &ServiceNetwork,
        coverage: &Coverage,
        allocator: &VipAllocator,
        now: Timestamp,
    ) -> Self {
        let reports = index.reports_on(&network.name);
        let mut balancers: Vec<_> =
            reports.map(|(it, report)| balancer(&it.name, report)).collect();
        balancers.sort_by_cached_key(|it| {
            (it.errors.is_empty(), it.name.clone(), it.serving, it.errors.clone())
        });
        let serving_balancers = balancers.iter().filter(|it| it.serving).count();
        let mistakes = mistakes(index, network, coverage);
        let reports = index.reports_on(&network.name);
        let failing = reports.filter(|(_, it)| it.misfit.is_some() || it.outage.is_some());
        let errors = mistakes.len() + failing.count();
        balancers.truncate(BALANCERS_LISTED);

        let served = match &coverage.common.outage {
            Some(why) => Condition::new(SERVED, false, why.reason.as_ref(), &why.message),
            None => Condition::new(SERVED, true, "Served", "a balancer serves it"),
        };
        let old = Vec::deserialize(&network.stored.status["conditions"]).unwrap_or_default();
        let conditions = [validity("Valid", &mistakes), served];
        let conditions = conditions.map(|it| it.over(&old, network.stored.generation, now)).into();

        let pools = pools(network, allocator);
        let used: i64 = pools.iter().map(|pool| pool.used).sum();
        let pool_usage = match pools.iter().fold(0, |sum, pool| pool.size.saturating_add(sum)) {
            size @ ..1_000_000 => format!("{used}/{size}"),
            _ => format!("{used}/many"),
        };
        Self {
            conditions,
            serving_balancers,
            balancers,
            pools,
            pool_usage,
            resting_addresses: allocator.resting(&network.name).to_vec(),
            addressing: network.addressing.clone(),
            errors,
        }
    }
}

/// Any reader of JSON can hold this.
const LARGEST_SIZE: u128 = 1 << 53;

fn pools(network: &ServiceNetwork, allocator: &VipAllocator) -> Vec<PoolStatus> {
    let usage = |addresses: Range| {
        let nat = network.addressing.nat_addresses.iter().filter(|&&it| addresses.contains(it));
        let used = allocator.count(&network.name, addresses) + nat.count();
        PoolStatus { addresses, size: addresses.size().min(LARGEST_SIZE) as i64, used: used as i64 }
    };
    network.pools.all().into_iter().map(usage).collect()
}

fn balancer(name: &str, report: &NetworkReport) -> BalancerStatus {
    let refusals = report.refusals.iter().map(|refusal| {
        let first = refusal.services.first().map_or("", String::as_str);
        match refusal.services.len() {
            ..=1 => format!("{first}: {}", refusal.message),
            count => format!("{first} and {} more: {}", count - 1, refusal.message),
        }
    });
    let errors = report.outage.iter().chain(&report.misfit).cloned().chain(refusals);
    let errors = errors.take(ERRORS_LISTED).collect();
    BalancerStatus { name: name.into(), serving: report.serving, errors }
}

fn mistakes(index: &Index, network: &ServiceNetwork, coverage: &Coverage) -> Vec<Warning> {
    let mut warnings = network.warnings.clone();
    for attachment in &network.attachments {
        if let Some(owner) = index.network_of(attachment).filter(|it| it.name != network.name) {
            let cause =
                format_args!("{attachment} belongs to the older ServiceNetwork {}", owner.name);
            warnings.push(Warning::new(Reason::InvalidNetwork, cause, "list it in one of them"));
        }
    }
    let subnets = network.believed().unwrap_or(&network.addressing.pod_subnets);
    if subnets.is_empty() {
        let cause = "no subnet of its pods is known, so no balancer believes an endpoint's address";
        warnings.push(Warning::new(Reason::AddressNotBelieved, cause, NO_SUBNETS));
    }
    warnings.extend(coverage.common.lacks_nat.clone());
    gravest(warnings)
}

//! A ServiceNetwork's status.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1 as meta;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::allocation::Ledger;
use super::coverage::Coverage;
use super::status::{digest, validity};
use super::trust::NO_SUBNETS;
use crate::index::Index;
use crate::model::condition::Condition;
use crate::model::network::ServiceNetwork;
use crate::model::range::Range;
use crate::model::report::NetworkReport;
use crate::model::survey::Survey;
use crate::model::{Notice, Reason};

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
    pub survey: Survey,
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
        ledger: &Ledger,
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
            Some(why) => Condition::new(SERVED, false, why.reason.as_str(), &why.message),
            None => Condition::new(SERVED, true, "Served", "a balancer serves it"),
        };
        let old = Vec::deserialize(&network.stored.status["conditions"]).unwrap_or_default();
        let conditions = [validity("Valid", &mistakes), served];
        let conditions = conditions.map(|it| it.over(&old, network.stored.generation, now)).into();

        let pools = pools(network, ledger);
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
            resting_addresses: ledger.resting(&network.name).to_vec(),
            survey: network.survey.clone(),
            errors,
        }
    }
}

/// Any reader of JSON can hold this.
const LARGEST_SIZE: u128 = 1 << 53;

fn pools(network: &ServiceNetwork, ledger: &Ledger) -> Vec<PoolStatus> {
    let usage = |addresses: Range| {
        let nat = network.survey.nat_addresses.iter().filter(|&&it| addresses.contains(it));
        let used = ledger.count(&network.name, addresses) + nat.count();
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

fn mistakes(index: &Index, network: &ServiceNetwork, coverage: &Coverage) -> Vec<Notice> {
    let mut notices = network.notices.clone();
    for attachment in &network.attachments {
        if let Some(owner) = index.network_of(attachment).filter(|it| it.name != network.name) {
            let cause =
                format_args!("{attachment} belongs to the older ServiceNetwork {}", owner.name);
            notices.push(Notice::new(Reason::InvalidNetwork, cause, "list it in one of them"));
        }
    }
    let subnets = network.believed().unwrap_or(&network.survey.pod_subnets);
    if subnets.is_empty() {
        let cause = "no subnet of its pods is known, so no balancer believes an endpoint's address";
        notices.push(Notice::new(Reason::AddressNotBelieved, cause, NO_SUBNETS));
    }
    notices.extend(coverage.common.lacks_nat.clone());
    digest(notices)
}

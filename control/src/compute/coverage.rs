//! What the balancers' reports, taken together, mean for one network's Services.

use std::collections::{BTreeMap, BTreeSet};

use super::addressing::Families;
use super::trust::NO_SUBNETS;
use crate::index::Index;
use crate::model::network::ServiceNetwork;
use crate::model::service::Service;
use crate::model::{Name, Reason, Warning};

#[derive(Default, PartialEq)]
pub struct Coverage {
    pub common: Common,
    /// The Services that some balancer does not serve in full.
    pub refused: BTreeMap<Name, Refused>,
}

/// What holds for all Services. It has no count and no balancer's name, so that a replica which
/// comes or goes rewrites none of them.
#[derive(Default, PartialEq)]
pub struct Common {
    /// Why no balancer serves the network.
    pub outage: Option<Warning>,
    pub misfits: BTreeSet<Warning>,
    /// For the Services in `full-nat`.
    pub lacks_nat: Option<Warning>,
    /// For the Services that have their VIPs on another network, by its name.
    across: BTreeMap<String, Across>,
}

#[derive(PartialEq)]
struct Across {
    /// Why no balancer serves both networks.
    outage: Option<Warning>,
    misfits: BTreeSet<Warning>,
}

#[derive(Default, PartialEq)]
pub struct Refused {
    by_all: bool,
    warnings: BTreeSet<Warning>,
}

impl Coverage {
    /// `lacks_nat` are the families in which the network has too few NAT addresses.
    pub fn of(index: &Index, network: &ServiceNetwork, lacks_nat: &Families) -> Self {
        let name = &network.name;
        let (balancers, reports): (Vec<_>, Vec<_>) = index.reports_on(name).unzip();
        let serving = reports.iter().filter(|it| it.serving).count();
        let mut refused = BTreeMap::<Name, Refused>::new();
        let mut refusers = BTreeMap::<Name, BTreeSet<usize>>::new();
        for (at, report) in reports.iter().enumerate() {
            for refusal in &report.refusals {
                for service in refusal.services.iter().map(|text| Name::parse(text, "")) {
                    let refusers = refusers.entry(service.clone()).or_default();
                    refusers.extend((refusal.whole && report.serving).then_some(at));
                    let spec = index.services.get(&service).and_then(|it| it.spec.as_ref());
                    let vips = spec.and_then(|spec| spec.vip_network()).unwrap_or(name);
                    let mut able = (0..).zip(&balancers).filter(|(_, it)| it.serves([name, vips]));
                    let entry = refused.entry(service).or_default();
                    entry.by_all = able.all(|(at, _)| refusers.contains(&at));
                    entry.warnings.insert(relay(&refusal.message));
                }
            }
        }
        let outage = (serving == 0).then(|| {
            let trouble = reports.iter().filter_map(|it| it.outage.as_ref().or(it.misfit.as_ref()));
            let cause = format!("no balancer serves ServiceNetwork {name}");
            let start = "ask the administrator to start one for it";
            match trouble.min() {
                Some(trouble) => {
                    Warning::relayed(Reason::NotServed, &format!("{cause}: {trouble}"))
                }
                None if network.believed().is_some() => {
                    Warning::new(Reason::NotServed, cause, start)
                }
                None => Warning::new(
                    Reason::NotServed,
                    cause,
                    format_args!("{start}, and to {NO_SUBNETS}"),
                ),
            }
        });
        let lacks_nat = lacks_nat.first().map(|family| {
            Warning::new(
                Reason::NatSourceMissing,
                format_args!(
                    "full-nat connections end with their balancer's pod, since the vipPools of \
                     ServiceNetwork {name} have too few free {family} addresses in the balancers' subnet"
                ),
                "ask the administrator to give it natPools that the backends can reach",
            )
        });
        let misfits = reports.iter().filter_map(|it| it.misfit.as_ref()).map(relay).collect();
        let fronts = index.networks.iter().filter(|it| it.backend_networks.contains(name));
        let across =
            fronts.map(|it| (it.name.clone(), Across::of(index, &it.name, name))).collect();
        Self { common: Common { outage, misfits, lacks_nat, across }, refused }
    }

    fn across(&self, service: &Service) -> Option<&Across> {
        self.common.across.get(service.spec.as_ref()?.vip_network()?)
    }

    /// What balancers have against a Service.
    pub fn warnings(&self, service: &Service) -> impl Iterator<Item = &Warning> + use<'_> {
        let own = self.refused.get(&service.name).into_iter().flat_map(|it| &it.warnings);
        let across = self.across(service).into_iter().flat_map(|it| &it.misfits);
        self.common.misfits.iter().chain(across).chain(own)
    }

    /// Why no balancer serves a Service, if none does.
    pub fn outage(&self, service: &Service) -> Option<Warning> {
        let across = self.across(service).and_then(|it| it.outage.as_ref());
        self.common.outage.as_ref().or(across).cloned().or_else(|| {
            let why = self.refused.get(&service.name).filter(|it| it.by_all)?.warnings.first()?;
            let message = format!("no balancer serves the Service: {}", why.message);
            Some(Warning::relayed(Reason::NotServed, &message))
        })
    }
}

impl Across {
    fn of(index: &Index, vips: &str, pods: &str) -> Self {
        let on_both =
            || index.reports_on(vips).filter(|(it, _)| it.report.networks.contains_key(pods));
        let outage = on_both().all(|(it, _)| !it.serves([vips, pods])).then(|| {
            let cause = format!("no balancer serves both ServiceNetworks {vips} and {pods}");
            let reports = on_both().flat_map(|(it, report)| [report, &it.report.networks[pods]]);
            match reports.filter_map(|it| it.outage.as_ref().or(it.misfit.as_ref())).min() {
                Some(trouble) => {
                    Warning::relayed(Reason::NotServed, &format!("{cause}: {trouble}"))
                }
                None => {
                    let remedy = "ask the administrator to list both in one balancer's networks";
                    Warning::new(Reason::NotServed, cause, remedy)
                }
            }
        });
        Self {
            outage,
            misfits: on_both().filter_map(|(_, it)| it.misfit.as_ref()).map(relay).collect(),
        }
    }
}

fn relay(message: impl AsRef<str>) -> Warning {
    Warning::relayed(Reason::BalancerCannotServe, message.as_ref())
}

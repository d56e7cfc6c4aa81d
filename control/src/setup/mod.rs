//! Sets up the calling thread's network namespace for its VIPs, and undoes what is left over.

mod filter;
mod genetlink;
mod hosted;
mod interface;
mod item;
mod journal;
mod kernel;
mod messages;
mod nftables;
mod plan;
pub mod relay;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Context;
use ipnet::IpNet;
use sidelane_api::config::{Mode, PortRange, Protocol, Route};

pub use self::hosted::HostedVip;
use self::item::Item;
pub use self::journal::Journal;
pub use self::kernel::Kernel;
use crate::model::IpFamily;

/// Routing rules cannot name port 65535.
pub const LAST_ROUTED_PORT: u16 = u16::MAX - 1;

/// What one VIP asks of a namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct VipSetup {
    pub interface: String,
    pub vip: IpAddr,
    pub role: VipRole,
    /// The network's routes.
    pub routes: Arc<[Route]>,
    pub transit: Arc<Transit>,
    /// Of the VIPs that may reach one peer, the lowest and then the first is the source.
    pub precedence: usize,
}

/// What is routed through the balancer.
#[derive(Debug, Default, PartialEq)]
pub struct Transit {
    /// The balancer's gateway addresses. An interface uses the first in its subnets.
    pub gateways: Vec<IpAddr>,
    /// Present with two arms: the prefixes that are known to be on the VIPs' network.
    pub far_side: Option<Vec<IpNet>>,
    /// The peers' prefixes. One without a next hop goes by `gateways`.
    pub egress: Vec<Route>,
    /// Addresses of the cluster's primary network, which egress must leave reachable.
    pub cluster_ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum VipRole {
    /// `announced`: the balancer answers ARP and NDP for the VIP.
    Client { announced: bool },
    Backend {
        mode: Mode,
        /// Where the balancer sends to. If empty, all of the interface's addresses.
        addresses: Vec<IpAddr>,
        /// The ports that it listens on.
        ports: Vec<(Protocol, PortRange)>,
    },
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("there is no interface {0}; name one that the kernel has")]
    NoInterface(String),
    #[error("{0} has no address for the balancer to send to; give it one of the VIP's family")]
    NoAddress(String),
    #[error(
        "{0} is an ipvlan, which gets no packets for a VIP; use mode full-nat or a tunnel, or a macvlan"
    )]
    Ipvlan(String),
    #[error(
        "{0} is an ipvlan of mode l3, which cannot send replies to the balancer; use mode full-nat"
    )]
    RoutedIpvlan(String),
    #[error(
        "no gateway address is in an {1} subnet of {0}; give one of the balancer's on that link"
    )]
    NoGateway(String, IpFamily),
    #[error(
        "egress to {0} has no way to the balancer; give a VIP of that family, and a gateway \
         address in a subnet of its interface"
    )]
    NoWayOut(IpNet),
    #[error("cannot add {item}: {cause}; {remedy}")]
    Refused { item: String, cause: String, remedy: &'static str },
}

/// A VIP that is set up may still lack something that only some servers or clients need.
pub type Outcome = Result<Option<Failure>, Failure>;

/// Makes the namespace fit `setups`, and gives the outcome of each.
pub fn converge(setups: &[VipSetup], journal: &mut Journal) -> anyhow::Result<Vec<Outcome>> {
    let mut kernel = Kernel::open()?;
    let Plans { plans, lack } = Plans::of(&mut kernel, setups)?;
    let wanted: BTreeSet<&Item> = plans.iter().flatten().flatten().collect();

    // The new comes before the old goes, so that traffic always has a way.
    let mut failures = add(&mut kernel, journal, &wanted)?;
    let stale: Vec<_> = journal.items().filter(|item| !wanted.contains(item)).cloned().collect();
    for item in stale.iter().rev() {
        kernel
            .remove(item, journal.former(item))
            .with_context(|| format!("cannot remove {item}"))?;
        journal.forget(item);
    }
    if !stale.is_empty() {
        // A stale item may have stood where a wanted one belongs.
        failures = add(&mut kernel, journal, &wanted)?;
    }
    let outcome = |plan: &Result<Vec<Item>, Failure>| match plan {
        Ok(items) => {
            let failed = |optional| {
                let mut alike = items.iter().filter(|item| item.is_optional() == optional);
                alike.find_map(|item| failures.get(item)).cloned()
            };
            failed(false).map_or_else(|| Ok(failed(true).or(lack.clone())), Err)
        }
        Err(failure) => Err(failure.clone()),
    };
    Ok(plans.iter().map(outcome).collect())
}

/// Finds whether the namespace has what `setups` build on, and changes nothing.
pub fn rehearse(setups: &[VipSetup]) -> anyhow::Result<Result<(), Failure>> {
    let Plans { plans, lack } = Plans::of(&mut Kernel::open()?, setups)?;
    Ok(plans.into_iter().try_for_each(|plan| plan.map(drop)).and(lack.map_or(Ok(()), Err)))
}

struct Plans {
    /// One for each set-up.
    plans: Vec<Result<Vec<Item>, Failure>>,
    /// Egress that is left out. The VIPs still take traffic.
    lack: Option<Failure>,
}

impl Plans {
    fn of<'a>(kernel: &mut Kernel, setups: &'a [VipSetup]) -> anyhow::Result<Self> {
        let mut interfaces = BTreeMap::new();
        for setup in setups {
            if !interfaces.contains_key(&setup.interface) {
                let interface =
                    kernel.describe(&setup.interface).context("cannot read an interface")?;
                interfaces.insert(&setup.interface, interface);
            }
        }
        let placed = |setup: &'a VipSetup| Some((setup, interfaces[&setup.interface].as_ref()?));
        let mut backends: Vec<_> = setups.iter().filter_map(placed).collect();
        backends.retain(|(setup, _)| matches!(setup.role, VipRole::Backend { .. }));
        let plan = |setup| match placed(setup) {
            Some((setup, interface)) => plan::items(setup, interface, &backends),
            None => Err(Failure::NoInterface(setup.interface.clone())),
        };
        let mut plans: Vec<_> = setups.iter().map(plan).collect();

        let sound = setups.iter().zip(&plans).filter(|(_, plan)| plan.is_ok());
        let sound: Vec<_> = sound.filter_map(|(setup, _)| placed(setup)).collect();
        let egress = plan::egress::items(&sound);
        for (setup, plan) in setups.iter().zip(&mut plans) {
            if let (Ok(items), false) = (plan, setup.transit.egress.is_empty()) {
                items.extend_from_slice(&egress);
            }
        }
        Ok(Self { plans, lack: plan::egress::stranded(&sound).map(Failure::NoWayOut) })
    }
}

/// Adds what is missing. What turns out to be there already is somebody else's, and stays so.
fn add<'a>(
    kernel: &mut Kernel,
    journal: &mut Journal,
    wanted: &BTreeSet<&'a Item>,
) -> anyhow::Result<BTreeMap<&'a Item, Failure>> {
    // Recorded first, so that being killed midway leaves nothing that we would not undo.
    let new: BTreeSet<&Item> = wanted.iter().copied().filter(|item| !journal.has(item)).collect();
    new.iter().for_each(|item| journal.record(item, kernel::former_value(item)));
    journal.save()?;
    let mut failures = BTreeMap::new();
    for &item in wanted {
        let added = kernel.add(item);
        if new.contains(item) && !matches!(added, Ok(true)) {
            journal.forget(item);
        }
        if let Err(error) = added {
            let (remedy, cause) = (item.remedy(&error), error.to_string());
            failures.insert(item, Failure::Refused { item: item.to_string(), cause, remedy });
        }
    }
    journal.save()?;
    Ok(failures)
}

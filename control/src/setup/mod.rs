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
use sidelane_api::config::{Mode, PortRange, Protocol, Route};

pub use self::hosted::HostedVip;
use self::item::Item;
pub use self::journal::Journal;
pub use self::kernel::Kernel;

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
    #[error("cannot add {item}: {cause}; {remedy}")]
    Refused { item: String, cause: String, remedy: &'static str },
}

/// A VIP that is set up may still lack something that only some servers or clients need.
pub type Outcome = Result<Option<Failure>, Failure>;

/// Makes the namespace fit `setups`, and gives the outcome of each.
pub fn converge(setups: &[VipSetup], journal: &mut Journal) -> anyhow::Result<Vec<Outcome>> {
    let mut kernel = Kernel::open()?;
    let plans = plans(&mut kernel, setups)?;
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
            failed(false).map_or_else(|| Ok(failed(true)), Err)
        }
        Err(failure) => Err(failure.clone()),
    };
    Ok(plans.iter().map(outcome).collect())
}

/// Finds whether the namespace has what `setups` build on, and changes nothing.
pub fn rehearse(setups: &[VipSetup]) -> anyhow::Result<Result<(), Failure>> {
    let plans = plans(&mut Kernel::open()?, setups)?;
    Ok(plans.into_iter().try_for_each(|plan| plan.map(drop)))
}

fn plans(
    kernel: &mut Kernel,
    setups: &[VipSetup],
) -> anyhow::Result<Vec<Result<Vec<Item>, Failure>>> {
    let mut interfaces = BTreeMap::new();
    for setup in setups {
        if !interfaces.contains_key(&setup.interface) {
            let interface =
                kernel.describe(&setup.interface).context("cannot read an interface")?;
            interfaces.insert(&setup.interface, interface);
        }
    }
    let backends = setups.iter().filter(|setup| matches!(setup.role, VipRole::Backend { .. }));
    let backends: Vec<_> = backends
        .filter_map(|setup| Some((setup, interfaces[&setup.interface].as_ref()?)))
        .collect();
    let plans = setups.iter().map(|setup| match &interfaces[&setup.interface] {
        Some(interface) => plan::items(setup, interface, &backends),
        None => Err(Failure::NoInterface(setup.interface.clone())),
    });
    Ok(plans.collect())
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

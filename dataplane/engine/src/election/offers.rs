//! Reads from a snapshot which addresses this replica has to offer, and how well it serves them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sidelane_api::config::{Announce, Mode};

use super::seat::{AddressOffer, Purpose};
use crate::snapshot::{NetworkId, Tables};
use crate::wire::address::is_unicast;

/// The rank that follows from a merit must fit a byte.
const HIGHEST_MERIT: usize = 126;

/// What one network has to attract.
#[derive(Default)]
pub struct Offers {
    /// The addresses of which one replica holds each.
    pub elected: BTreeMap<IpAddr, AddressOffer>,
    /// The VIPs that all replicas announce by BGP, unless there is a reason not to.
    pub routed: BTreeMap<IpAddr, Option<&'static str>>,
}

/// The services on one VIP.
#[derive(Default)]
struct Users {
    with_backends: bool,
    without_backends: bool,
    healthy: bool,
    dnat: bool,
    full_nat: bool,
    announced: bool,
}

/// `unhealthy` are the services of which fewer backends than `min_ready` pass.
pub fn offers(tables: &Tables, unhealthy: &BTreeSet<String>) -> BTreeMap<NetworkId, Offers> {
    let mut vips = BTreeMap::<_, Users>::new();
    for service in tables.services.iter().flatten() {
        for &vip in service.config.vips.iter().filter(|&&vip| is_unicast(vip)) {
            let users = vips.entry((service.network, vip)).or_default();
            users.with_backends |= !service.backends.is_empty();
            users.without_backends |= service.backends.is_empty();
            users.healthy |=
                !service.backends.is_empty() && !unhealthy.contains(&service.config.name);
            users.dnat |= service.config.mode == Mode::Dnat;
            users.full_nat |= service.config.mode == Mode::FullNat;
            users.announced |= !service.config.unannounced.contains(&vip);
        }
    }

    let mut all = BTreeMap::<_, Offers>::new();
    for ((network, vip), users) in vips {
        let offers = all.entry(network).or_default();
        let obstacle = if !users.with_backends {
            Some("it has no backend")
        } else if tables.index.role(network, vip).is_shunned {
            Some("it has no backend where this replica stands")
        } else {
            None
        };
        if tables.claims.is_shared(network, vip) {
            let purpose = if users.full_nat { Purpose::FullNatVip } else { Purpose::Vip };
            let merit = match obstacle {
                Some(_) => 0,
                None if users.without_backends => 1,
                None => 2,
            };
            let is_tied = tables.index.nat(network).dnat && (users.dnat || users.full_nat);
            offers.elected.insert(vip, AddressOffer { purpose, merit, is_tied });
        } else if tables.networks[network].config.announce == Announce::Bgp
            && users.announced
            && !tables.networks[network].has_address(vip)
        {
            let sickness = "fewer backends than `min_ready` pass the health check";
            offers.routed.insert(vip, obstacle.or((!users.healthy).then_some(sickness)));
        }
    }
    for network in tables.networks.iter() {
        let elected = &mut all.entry(network.id).or_default().elected;
        // Backends may send their dnat replies by way of any dnat VIP or NAT address.
        let is_tied = tables.index.nat(network.id).dnat;
        let merits = elected.values().filter(|it| it.is_tied).map(|it| usize::from(it.merit));
        let merit = merits.sum::<usize>().min(HIGHEST_MERIT) as u8;
        for &source in &network.config.nat_addresses {
            if tables.claims.is_shared(network.id, source) {
                elected
                    .insert(source, AddressOffer { purpose: Purpose::NatSource, merit, is_tied });
            }
        }
        elected.values_mut().filter(|offer| offer.is_tied).for_each(|offer| offer.merit = merit);
    }
    all
}

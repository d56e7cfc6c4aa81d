//! Reads from a snapshot which addresses this replica has to offer, and how well it serves them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sidelane_api::config::{Announce, Mode};

use super::arms::{Arms, Reach};
use super::seat::{AddressOffer, Purpose};
use super::ties::{Ties, Worth};
use crate::snapshot::{Network, NetworkId, Service, Tables};
use crate::wire::address::{family, is_unicast};

pub const LACKS_ROUTES: &str = "it has not learned the routers' routes yet";

/// What one network has to attract.
#[derive(Default)]
pub struct Offers {
    /// The addresses of which one replica holds each.
    pub elected: BTreeMap<IpAddr, AddressOffer>,
    /// The VIPs that all replicas announce by BGP, unless there is a reason not to.
    pub routed: BTreeMap<IpAddr, Option<&'static str>>,
    /// The addresses whose traffic needs an arm that is in trouble, and what the trouble is.
    pub impaired: BTreeMap<IpAddr, &'static str>,
}

impl Offers {
    fn add(&mut self, address: IpAddr, offer: AddressOffer, reach: Option<Reach>) {
        self.elected.insert(address, offer);
        self.impaired.extend(reach.and_then(Reach::complaint).map(|why| (address, why)));
    }
}

/// What the offers depend on.
pub struct Situation<'a> {
    pub tables: &'a Tables,
    /// The services of which fewer backends than `min_ready` pass.
    pub unhealthy: &'a BTreeSet<String>,
    pub arms: &'a Arms,
    pub has_sync: bool,
}

/// The services on one VIP. One whose backends' network is lost counts as having no backends.
#[derive(Default)]
struct VipUsers {
    with_backends: bool,
    without_backends: bool,
    healthy: bool,
    /// On the VIP's own network, and on another where this replica has no NAT address.
    full_nat: bool,
    lacks_nat_source: bool,
    announced: bool,
    is_tied: bool,
    /// Of the other networks that they have backends on.
    arms: Worth,
}

/// The services that have their backends on one network.
#[derive(Default)]
struct BackendSide {
    dnat: bool,
    /// Whether a VIP needs the same owner as the gateway addresses.
    ties_gateways: bool,
    gateways: Worth,
    nat_sources: Worth,
}

pub fn offers(situation: &Situation) -> BTreeMap<NetworkId, Offers> {
    let tables = situation.tables;
    let (mut sides, mut ties) = (situation.backend_sides(), Ties::default());
    let mut all = BTreeMap::<_, Offers>::new();
    for ((network, vip), users) in situation.vip_users(&mut sides, &mut ties) {
        let offers = all.entry(network).or_default();
        situation.offer_vip(&tables.networks[network], vip, &users, offers, &mut ties);
    }
    for network in tables.networks.iter() {
        let side = sides.remove(&network.id).unwrap_or_default();
        situation.offer_side(network, &side, all.entry(network.id).or_default(), &mut ties);
    }
    for (&network, Offers { elected, impaired, .. }) in &mut all {
        let worth = ties.worth(network);
        for (&address, offer) in elected.iter_mut().filter(|(_, offer)| offer.is_tied) {
            offer.merit = worth.merit();
            offer.spans_arms = worth.reach.is_some() && offer.merit > 0;
            impaired.extend(worth.reach.and_then(Reach::complaint).map(|why| (address, why)));
        }
    }
    all
}

impl Situation<'_> {
    /// Each with the network of its backends.
    fn services(&self) -> impl Iterator<Item = (&Service, NetworkId)> {
        self.tables.services.iter().flatten().map(|it| (&**it, it.backend_network))
    }

    fn backend_sides(&self) -> BTreeMap<NetworkId, BackendSide> {
        let mut sides = BTreeMap::<_, BackendSide>::new();
        for (service, back) in self.services() {
            let side = sides.entry(back).or_default();
            let front = (service.network != back).then(|| self.arms.state(service.network).reach);
            let passes = front != Some(Reach::Lost);
            side.dnat |= service.config.mode == Mode::Dnat;
            side.gateways.points |= usize::from(passes && !service.backends.is_empty());
            front.into_iter().for_each(|reach| side.gateways.needs(reach));
            if let Some(reach) = front.filter(|_| service.config.mode == Mode::FullNat) {
                side.nat_sources.points |= usize::from(passes);
                side.nat_sources.needs(reach);
            }
        }
        sides
    }

    /// It also notes which VIPs go with the addresses of the backends' side.
    fn vip_users(
        &self,
        sides: &mut BTreeMap<NetworkId, BackendSide>,
        ties: &mut Ties,
    ) -> BTreeMap<(NetworkId, IpAddr), VipUsers> {
        let mut vips = BTreeMap::<_, VipUsers>::new();
        for (service, back) in self.services() {
            let (config, side) = (&service.config, sides.entry(back).or_default());
            let arm = (service.network != back).then(|| self.arms.state(back));
            let has_backends =
                !service.backends.is_empty() && arm.is_none_or(|it| it.reach != Reach::Lost);
            let is_full_nat = config.mode == Mode::FullNat;
            // Only the replica that passed an egress flow knows where its answers belong.
            let has_unshared_egress = config.egress.is_some()
                && !self.has_sync
                && !self.tables.networks[back].config.gateway_addresses.is_empty();
            let is_tied = side.dnat && config.mode.is_nat() || has_unshared_egress;
            for &vip in config.vips.iter().filter(|&&vip| is_unicast(vip)) {
                let users = vips.entry((service.network, vip)).or_default();
                users.with_backends |= has_backends;
                users.without_backends |= !has_backends;
                users.healthy |= has_backends && !self.unhealthy.contains(&config.name);
                users.announced |= !config.unannounced.contains(&vip);
                match arm {
                    Some(arm) => {
                        users.arms.needs(arm.reach);
                        users.lacks_nat_source |= is_full_nat && arm.lacks_nat_source[family(vip)];
                    }
                    None => users.full_nat |= is_full_nat,
                }
                if is_tied && self.tables.claims.is_shared(service.network, vip) {
                    (users.is_tied, side.ties_gateways) = (true, true);
                    ties.join(service.network, back);
                }
            }
        }
        vips
    }

    fn offer_vip(
        &self,
        network: &Network,
        vip: IpAddr,
        users: &VipUsers,
        offers: &mut Offers,
        ties: &mut Ties,
    ) {
        let reach = users.arms.reach;
        let obstacle = if !users.with_backends {
            let lost = reach.filter(|&reach| reach == Reach::Lost).and_then(Reach::complaint);
            lost.or(Some("it has no backend"))
        } else if self.tables.index.role(network.id, vip).is_shunned {
            Some("it has no backend where this replica stands")
        } else if network.awaits_routes(family(vip)) {
            Some(LACKS_ROUTES)
        } else {
            None
        };
        let points = if obstacle.is_some() { 0 } else { 2 - usize::from(users.without_backends) };
        let mut worth = Worth { points, reach };
        if self.tables.claims.is_shared(network.id, vip) {
            let purpose = if users.full_nat { Purpose::FullNatVip } else { Purpose::Vip };
            if users.is_tied {
                // Those that it is tied to must know how its own network is.
                if reach.is_some() {
                    let own = self.arms.state(network.id).reach;
                    worth.needs(own);
                    worth.points *= usize::from(own != Reach::Lost);
                }
                ties.add(network.id, worth);
            } else if reach.is_some() && points > 0 {
                // The lack of a NAT address only decides between equals.
                worth.points = 2 * points - usize::from(users.lacks_nat_source);
            }
            let offer = AddressOffer::new(purpose, worth.merit());
            offers.add(vip, AddressOffer { is_tied: users.is_tied, ..offer }, reach);
        } else if network.config.announce == Announce::Bgp
            && users.announced
            && !network.has_address(vip)
        {
            let sickness = "fewer backends than `min_ready` pass the health check";
            let why_not = obstacle.or((!users.healthy).then_some(sickness));
            offers.routed.insert(vip, why_not);
            if reach.is_some() {
                let merit = if why_not.is_some() { 0 } else { worth.merit() };
                offers.add(vip, AddressOffer::new(Purpose::Route, merit), reach);
            }
        }
    }

    /// Backends may send their dnat replies by way of any gateway address, dnat VIP or NAT address.
    fn offer_side(
        &self,
        network: &Network,
        side: &BackendSide,
        offers: &mut Offers,
        ties: &mut Ties,
    ) {
        let config = &network.config;
        let kinds = [
            (&config.gateway_addresses, Purpose::Gateway, side.gateways, side.ties_gateways),
            (&config.nat_addresses, Purpose::NatSource, side.nat_sources, false),
        ];
        for (addresses, purpose, worth, is_tied) in kinds {
            let is_tied = is_tied || side.dnat;
            if is_tied && !addresses.is_empty() {
                ties.add(network.id, worth);
            }
            let is_shared = |address: &&IpAddr| self.tables.claims.is_shared(network.id, **address);
            for &address in addresses.iter().filter(is_shared) {
                // An address may have several uses.
                let is_tied = is_tied || offers.elected.get(&address).is_some_and(|it| it.is_tied);
                let mut worth = worth;
                if purpose == Purpose::NatSource && config.gateway_addresses.contains(&address) {
                    worth.add(side.gateways);
                }
                let offer = AddressOffer { is_tied, ..AddressOffer::new(purpose, worth.merit()) };
                offers.add(address, offer, worth.reach);
            }
        }
    }
}

//! The ways from one VIP's interface to its clients and peers. Pure.

use std::net::IpAddr;

use ipnet::IpNet;
use sidelane_api::config::Route;

use super::everywhere;
use crate::model::has_family;
use crate::setup::VipSetup;
use crate::setup::interface::Interface;

/// The gateway address of the VIP's family that is on the interface's link.
pub fn gateway(setup: &VipSetup, interface: &Interface) -> Option<IpAddr> {
    let is_near =
        |via: &IpAddr| interface.can_use(&Route { to: everywhere(*via), via: Some(*via) });
    setup.transit.gateways.iter().copied().filter(|&it| has_family([it], setup.vip)).find(is_near)
}

pub fn subnets(interface: &Interface) -> impl Iterator<Item = IpNet> {
    interface.addresses.iter().map(IpNet::trunc)
}

/// The interface's subnets, the network's routes and the interface's own, in the VIP's family.
pub fn link_routes(setup: &VipSetup, interface: &Interface) -> Vec<Route> {
    let routes = given(setup, interface).chain(interface.routes.iter().copied());
    tidy(setup, interface, routes)
}

/// The routes of what is sent from the VIP. A reply to a peer of egress can't be told from a
/// request, so it takes the same way. Other `backends` may have the same VIP, and peers of their own.
pub fn reply_routes(
    setup: &VipSetup,
    interface: &Interface,
    backends: &[(&VipSetup, &Interface)],
) -> Vec<Route> {
    let others = backends.iter().map(|(other, _)| *other);
    let sharers = others.filter(|it| (it.vip, &it.interface) == (setup.vip, &setup.interface));
    let peers: Vec<_> = sharers.chain([setup]).flat_map(|it| egress(it, interface)).collect();
    let mut routes = to_clients(setup, interface);
    routes.retain(|route| !peers.iter().any(|peer| peer.to.contains(&route.to)));
    tidy(setup, interface, peers.into_iter().chain(routes))
}

/// The prefixes that belong to the VIP's networks, rather than to another interface's.
pub fn own_prefixes(setup: &VipSetup, interface: &Interface) -> Vec<IpNet> {
    let routes = to_clients(setup, interface).into_iter();
    routes.map(|route| route.to).filter(|to| to.prefix_len() > 0).collect()
}

/// The routes to those peers of the VIP's family whose gateway is on the interface's link.
pub fn egress(setup: &VipSetup, interface: &Interface) -> Vec<Route> {
    let usual = gateway(setup, interface);
    let alike = setup.transit.egress.iter().filter(|it| has_family([it.to.addr()], setup.vip));
    let routes = alike.map(|it| Route { to: it.to, via: it.via.or(usual) });
    routes.filter(|route| route.via.is_some() && interface.can_use(route)).collect()
}

fn to_clients(setup: &VipSetup, interface: &Interface) -> Vec<Route> {
    let Some(far_side) = &setup.transit.far_side else { return link_routes(setup, interface) };
    let via = gateway(setup, interface);
    let is_far = |to: &IpNet| !subnets(interface).any(|subnet| subnet.contains(to));
    let across = far_side.iter().copied().filter(is_far).chain([everywhere(setup.vip)]);
    tidy(setup, interface, across.map(|to| Route { to, via }).chain(given(setup, interface)))
}

fn given(setup: &VipSetup, interface: &Interface) -> impl Iterator<Item = Route> {
    setup.routes.iter().filter(|route| interface.can_use(route)).copied()
}

/// Puts the subnets first, and keeps the first route to each prefix of the VIP's family.
fn tidy(
    setup: &VipSetup,
    interface: &Interface,
    routes: impl Iterator<Item = Route>,
) -> Vec<Route> {
    let on_link = subnets(interface).map(|to| Route { to, via: None });
    let mut routes: Vec<_> = on_link.chain(routes).collect();
    routes.retain(|route| has_family([route.to.addr()], setup.vip));
    routes.sort_by_key(|route| route.to);
    routes.dedup_by_key(|route| route.to);
    routes
}

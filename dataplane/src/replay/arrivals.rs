//! Tells which network a captured frame came from, where its VLAN tag alone doesn't.

use std::net::IpAddr;

use sidelane_api::config::{Config, Network};

use super::capture::CapturedFrame;

/// Whether a service has two arms, and a tag leaves open which network a frame is on.
pub fn needs_more_than_tags(config: &Config) -> bool {
    let has_twin = |(index, network): (usize, &Network)| {
        config.networks[..index].iter().any(|other| other.vlan == network.vlan)
    };
    has_two_arms(config) && config.networks.iter().enumerate().any(has_twin)
}

pub fn has_two_arms(config: &Config) -> bool {
    config.services.iter().any(|service| {
        let [front, back] =
            [service.network_in(&config.networks), service.backend_network_in(&config.networks)];
        front.map(|it| &it.name) != back.map(|it| &it.name)
    })
}

/// The networks that the frame may be on. `choice` is that of `--network`.
pub fn candidates<'a>(
    networks: &'a [Network],
    choice: Option<&str>,
    record: &CapturedFrame,
) -> Vec<&'a Network> {
    let Some((macs, rest)) = record.frame.as_deref().and_then(|it| it.split_at_checked(12)) else {
        return Vec::new();
    };
    let (vlan, rest) = match rest {
        [0x81, 0x00, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]) & 0xfff, rest),
        _ => (0, rest),
    };
    let is_chosen = |network: &Network| Some(&*network.name) == choice;
    let has_its_tag = |network: &&Network| match (vlan, choice) {
        (0, Some(_)) => is_chosen(network),
        _ => network.vlan.unwrap_or(0) == vlan,
    };
    let interface = record.interface.as_deref();
    // Such as ARP and NDP, which are sent to nobody's MAC and never from beyond a router.
    let neighbor = sender(rest).filter(|_| macs[0] & 1 == 1);
    let clues: [&dyn Fn(&Network) -> bool; 4] = [
        &is_chosen,
        &|it| interface.is_some_and(|name| it.name == name || it.port.as_deref() == Some(name)),
        &|it| it.mac.is_some_and(|mac| mac.0 == macs[..6]),
        &|it| neighbor.is_some_and(|from| it.addresses.iter().any(|own| own.contains(&from))),
    ];
    let mut found: Vec<_> = networks.iter().filter(has_its_tag).collect();
    for clue in clues {
        if found.iter().any(|network| clue(network)) {
            found.retain(|network| clue(network));
        }
    }
    found
}

/// `rest` starts with the EtherType.
fn sender(rest: &[u8]) -> Option<IpAddr> {
    match rest.split_first_chunk()? {
        ([0x08, 0x06], arp) => arp.get(14..)?.first_chunk::<4>().copied().map(IpAddr::from),
        ([0x86, 0xdd], ip) => ip.get(8..)?.first_chunk::<16>().copied().map(IpAddr::from),
        _ => None,
    }
}

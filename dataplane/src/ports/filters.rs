//! What a port must let in beyond untagged frames to its own MAC, and getting a card to do so.

use std::collections::BTreeSet;
use std::net::IpAddr;

use sidelane_api::config::{Mac, Network, Service};

use crate::dpdk::Ethdev;

const ALL_NODES: Mac = Mac([0x33, 0x33, 0, 0, 0, 1]);
/// The igb and ixgbe VF drivers cut the list here, and report success.
const GROUPS_OF_A_VF: usize = 30;
const TRUST: &str = "`ip link set PF vf N trust on`";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct RxFilters {
    pub macs: BTreeSet<Mac>,
    vlans: BTreeSet<u16>,
    /// Where IPv6 neighbours ask for our addresses.
    groups: BTreeSet<Mac>,
}

impl RxFilters {
    /// For the networks on a port whose MAC is `own`, and those of `services` that are on them.
    pub fn new<'a>(
        own: Mac,
        networks: &[&Network],
        services: impl Iterator<Item = &'a Service>,
    ) -> Self {
        let solicited = |[.., a, b, c]: [u8; 6]| Mac([0x33, 0x33, 0xff, a, b, c]);
        let is_here = |service: &&Service| {
            let is_its =
                |it: &&Network| service.network.as_ref().is_none_or(|name| *name == it.name);
            networks.iter().any(is_its)
        };
        let vips = services.filter(is_here).flat_map(|service| service.vips.iter().copied());
        let addresses = networks.iter().flat_map(|network| &network.addresses).map(|it| it.addr());
        let shared =
            networks.iter().flat_map(|it| it.nat_addresses.iter().chain(&it.gateway_addresses));
        let mut groups: BTreeSet<Mac> = (vips.chain(addresses).chain(shared.copied()))
            .filter_map(|address| match address {
                IpAddr::V4(_) => None,
                IpAddr::V6(address) => address.octets().last_chunk().copied().map(solicited),
            })
            .collect();
        let macs = networks.iter().map(|network| network.mac.unwrap_or(own));
        if !groups.is_empty() {
            // A link-local address ends as its MAC does.
            groups.extend(macs.clone().map(|mac| solicited(mac.0)).chain([ALL_NODES]));
        }
        Self {
            macs: macs.filter(|&mac| mac != own).collect(),
            vlans: networks.iter().filter_map(|network| network.vlan).collect(),
            groups,
        }
    }

    /// Changes a card's filters from `old` to these, and says what won't work.
    pub fn program(&self, old: &Self, card: &Ethdev, is_vf: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        if card.limits().filters_vlans() {
            warnings.extend(self.program_vlans(old, card));
        }
        if self.macs != old.macs {
            warnings.extend(self.program_macs(old, card, is_vf));
        }
        if self.groups != old.groups {
            warnings.extend(self.program_groups(card, is_vf));
        }
        warnings
    }

    pub fn has_vlans(&self) -> bool {
        !self.vlans.is_empty()
    }

    fn program_vlans(&self, old: &Self, card: &Ethdev) -> Vec<String> {
        old.vlans.difference(&self.vlans).for_each(|&vlan| drop(card.accept_vlan(vlan, false)));
        let refusal = |&vlan: &u16| {
            let error = card.accept_vlan(vlan, true).err()?;
            Some(format!(
                "the device refuses VLAN {vlan}, so its network gets no traffic; if the PF tags for \
                 this VF, remove `vlan`, and otherwise run {TRUST} ({error:#})"
            ))
        };
        self.vlans.difference(&old.vlans).filter_map(refusal).collect()
    }

    fn program_macs(&self, old: &Self, card: &Ethdev, is_vf: bool) -> Option<String> {
        old.macs.difference(&self.macs).for_each(|&mac| drop(card.accept_mac(mac, false)));
        let added = self.macs.difference(&old.macs).try_for_each(|&mac| card.accept_mac(mac, true));
        let remedy = "remove `mac`, or for a VF run `ip link set PF vf N trust on spoofchk off`";
        match added.or_else(|_| card.accept_all_unicast()) {
            Err(error) => Some(format!(
                "the device refuses other MACs and promiscuous mode, so a network with its own \
                 `mac` gets no traffic; {remedy} ({error:#})"
            )),
            // A PF may turn the request down without the driver saying so.
            Ok(()) => (is_vf && !self.macs.is_empty()).then(|| {
                format!(
                    "a network with its own `mac` gets no traffic unless the VF is trusted and has \
                     no spoof checking; {remedy}"
                )
            }),
        }
    }

    /// The list comes first, since an untrusted VF may be told that it has all-multicast mode.
    fn program_groups(&self, card: &Ethdev, is_vf: bool) -> Option<String> {
        let count = self.groups.len();
        let is_listed = card.accept_groups(self.groups.iter().copied()).is_ok()
            && (count <= GROUPS_OF_A_VF || !is_vf);
        if is_listed || count == 0 {
            return None;
        }
        let condition = match card.accept_all_multicast() {
            Ok(()) if !is_vf => return None,
            Ok(()) => "unless the VF is trusted",
            Err(_) => "as it also refuses all-multicast mode",
        };
        Some(format!(
            "the device doesn't take all {count} multicast groups, so IPv6 neighbours may not find \
             the VIPs {condition}; for a VF, run {TRUST}"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_listens_for_its_own_networks_alone() {
        let config: sidelane_api::config::Config = serde_json::from_str(
            r#"{"networks": [{"name": "a", "vlan": 7, "addresses": ["fd00::1:2/64", "10.0.0.2/24"],
                              "gateway_addresses": ["fd00::fe"]}],
                "services": [
                    {"name": "here", "network": "a", "vips": ["fd00::ab:cdef"], "ports": []},
                    {"name": "there", "network": "b", "vips": ["fd00::99"], "ports": []}]}"#,
        )
        .unwrap();
        let own = Mac([2, 0, 0, 0x11, 0x22, 0x33]);
        let filters = RxFilters::new(own, &[&config.networks[0]], config.services.iter());
        let groups: Vec<_> = filters.groups.iter().map(Mac::to_string).collect();
        let expected = [
            "33:33:00:00:00:01",
            "33:33:ff:00:00:fe",
            "33:33:ff:01:00:02",
            "33:33:ff:11:22:33",
            "33:33:ff:ab:cd:ef",
        ];
        assert_eq!(groups, expected);
        assert_eq!((filters.vlans, filters.macs), ([7].into(), [].into()));
    }
}

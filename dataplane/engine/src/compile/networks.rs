//! Compiles the networks, and ties each to its port and VLAN.

use sidelane_api::config::{self, Mac};

use super::ids::IdRegistry;
use crate::snapshot::{Network, NetworkId, Networks};

/// The source of frames in replay, for networks that name no MAC.
const REPLAY_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

#[derive(Clone, Debug)]
pub struct PortInfo {
    pub name: String,
    pub mac: Mac,
}

/// Where packets come from.
#[derive(Clone, Debug)]
pub enum Attachment {
    Ports(Vec<PortInfo>),
    /// A capture, as port 0. Any destination MAC is accepted, nothing is sent unprompted, and the
    /// same input gives the same output. `untagged` names the network of untagged frames.
    Replay {
        untagged: Option<String>,
    },
    /// As `Replay`, but each of these networks is a port of its own, which takes untagged frames too.
    ReplayByNetwork(Vec<String>),
}

impl Attachment {
    pub(crate) fn is_live(&self) -> bool {
        matches!(self, Self::Ports(_))
    }

    pub(crate) fn ports(&self) -> usize {
        match self {
            Self::Ports(ports) => ports.len(),
            Self::Replay { .. } => 1,
            Self::ReplayByNetwork(names) => names.len(),
        }
    }
}

pub fn compile(
    configs: &[config::Network],
    old: &Networks,
    attachment: &Attachment,
    ids: &mut IdRegistry,
) -> Networks {
    let mut networks = Networks::default();
    for config in configs {
        let id = old
            .named(&config.name)
            .map_or_else(|| NetworkId(ids.new_network(&config.name) as u16), |old| old.id);
        match attachment {
            Attachment::Ports(ports) => {
                let port = ports
                    .iter()
                    .position(|port| Some(&port.name) == config.port.as_ref())
                    .unwrap_or(0);
                let network =
                    Network::new(id, config, port, config.mac.unwrap_or(ports[port].mac), false);
                networks.add(network, [config.vlan.unwrap_or(0)].into_iter());
            }
            Attachment::Replay { untagged } => {
                // Of networks that only their ports tell apart, a capture can reach the named one.
                let is_named = untagged.as_ref() == Some(&config.name);
                let is_alone =
                    configs.iter().filter(|other| other.vlan == config.vlan).count() == 1;
                let tagged = config.vlan.filter(|_| is_named || is_alone);
                let takes_untagged =
                    is_named || (untagged.is_none() && config.vlan.is_none() && is_alone);
                let network = Network::new(id, config, 0, config.mac.unwrap_or(REPLAY_MAC), true);
                networks.add(network, tagged.into_iter().chain(takes_untagged.then_some(0)));
            }
            Attachment::ReplayByNetwork(names) => {
                let port = names.iter().position(|name| *name == config.name).unwrap_or(0);
                let network =
                    Network::new(id, config, port, config.mac.unwrap_or(REPLAY_MAC), true);
                networks.add(network, config.vlan.into_iter().chain([0]));
            }
        }
    }
    networks
}

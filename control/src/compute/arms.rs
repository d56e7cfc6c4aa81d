//! The ServiceNetworks of a Service's pods and of its VIPs, and whether it may use them.

use super::members::Access;
use crate::index::Index;
use crate::model::network::ServiceNetwork;
use crate::model::service::{Service, Spec};
use crate::model::{Name, Reason, Warning, keys};

/// With one arm, both are the same.
#[derive(Clone, Copy)]
pub struct Arms<'a> {
    pub vips: &'a ServiceNetwork,
    pub pods: &'a ServiceNetwork,
}

impl<'a> Arms<'a> {
    /// `None` unless the Service may use both.
    pub fn of(index: &'a Index, service: &Service, spec: &Spec) -> Option<Self> {
        Self::behind(index, spec, Access::of(index, service, spec).network()?).ok()
    }

    /// For a Service that may use the network of its pods.
    pub fn behind(
        index: &'a Index,
        spec: &Spec,
        pods: &'a ServiceNetwork,
    ) -> Result<Self, Warning> {
        let Some(name) = spec.vip_network().filter(|&name| name != pods.name) else {
            return Ok(Self { vips: pods, pods });
        };
        let key = keys::VIP_NETWORK;
        match index.networks.get(&Name::new("", name)).filter(|it| !it.addressing.uninstalled) {
            Some(vips) if vips.backend_networks.contains(&pods.name) => Ok(Self { vips, pods }),
            Some(_) => Err(Warning::new(
                Reason::NetworkNotGranted,
                format_args!(
                    "ServiceNetwork {name}, which {key} names, gives no VIPs to the Services of {}",
                    pods.name
                ),
                format_args!(
                    "ask the administrator to add {} to the spec.backendNetworks of {name}",
                    pods.name
                ),
            )),
            None => Err(Warning::new(
                Reason::UnknownNetwork,
                format_args!("`{name}` in {key} is no ServiceNetwork, so nothing forwards"),
                "name a ServiceNetwork, and not an attachment, or ask the administrator for one",
            )),
        }
    }

    pub fn are_two(self) -> bool {
        self.vips.name != self.pods.name
    }

    /// Each network once, that of the VIPs first.
    pub fn each(self) -> impl Iterator<Item = &'a ServiceNetwork> {
        [self.vips].into_iter().chain(self.are_two().then_some(self.pods))
    }
}

//! The dataplane's ports, and which networks fit on them.

use sidelane_api::config::Network;
use sidelane_api::key;
use sidelane_api::messages::PortRow;
use sidelane_api::validate::{self, Problem};

#[derive(Clone)]
pub struct Ports(pub Vec<PortRow>);

/// Equal ports take the same networks; their counters and links don't matter.
impl PartialEq for Ports {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| it.0.iter().map(|port| (&port.name, port.mtu)));
        ours.eq(theirs)
    }
}

impl Ports {
    /// Whether the dataplane had this network when it was asked.
    pub fn carried(&self, network: &Network) -> bool {
        self.0.iter().any(|port| port.networks.contains(&network.name))
    }

    /// Why the dataplane would refuse `network` beside `others`, which fit.
    pub fn misfit(&self, network: &Network, others: &[Network]) -> Option<Problem> {
        let names: Vec<_> = self.0.iter().map(|port| port.name.as_str()).collect();
        let rivals = others.iter().filter(|other| other.vlan == network.vlan);
        let together: Vec<_> = rivals.chain([network]).cloned().collect();
        if let Some(problem) = validate::attachments(&names, &together).pop() {
            let remedy = if problem.key.ends_with(key!(port)) {
                let (name, ports) = (&network.name, names.join(" or "));
                format!("give its agent --port {name}=PORT, where PORT is {ports}")
            } else {
                "give one of them another spec.vlan, or another --port in the agent".into()
            };
            return Some(Problem { remedy, ..problem });
        }
        let is_its = |port: &&PortRow| network.port.as_ref().is_none_or(|name| *name == port.name);
        let port = self.0.iter().find(is_its)?;
        let mtu = network.mtu.filter(|&mtu| mtu > port.mtu)?;
        Some(Problem::new(
            "mtu",
            format_args!("port `{}` has an MTU of {}, less than {mtu}", port.name, port.mtu),
            "lower spec.mtu, or raise the port's MTU and restart the dataplane",
        ))
    }
}

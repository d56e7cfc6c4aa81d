//! The port and the addresses that one attachment comes to. Pure.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Map, Value};
use tracing::warn;

use crate::model::multus::Attachment;
use crate::setup::relay::{self, LinkKind};

const RESOURCE_NAME: &str = "k8s.v1.cni.cncf.io/resourceName";
/// DPDK drives these cards while the kernel keeps its own interface on them.
const SHARING_DRIVERS: [&str; 1] = ["mlx5_core"];

/// All that is known of an attachment.
pub struct AttachmentFacts<'a> {
    pub interface: &'a str,
    pub attachment: &'a Attachment,
    /// Its entry in `network-status`.
    pub status: &'a Value,
    /// Its NetworkAttachmentDefinition, or null.
    pub definition: Value,
    /// All ServiceNetworks.
    pub networks: &'a [Value],
    /// Its kernel interface, if it has one.
    pub kernel: Option<LinkKind>,
    /// The kernel driver of its PCI device.
    pub driver: Option<String>,
    /// The addresses that its kernel interface has, or had.
    pub known: Vec<IpNet>,
}

impl AttachmentFacts<'_> {
    /// Fills in what `given` leaves out. The error is a cause with its remedy.
    pub fn port(
        &self,
        name: &str,
        number: usize,
        mut given: Map<String, Value>,
    ) -> Result<Map<String, Value>, String> {
        given.insert("name".into(), name.into());
        if given.get("device").is_some_and(|device| device == name) {
            // Settings know an interface by its port's name.
            given.insert("device".into(), self.interface.into());
        } else if !given.contains_key("device") {
            let mut device = self.device(name)?;
            if device == self.interface && self.kernel == Some(LinkKind::Software) {
                device = relay::dataplane_end(number);
                given.insert("relayed_from".into(), self.interface.into());
            }
            given.insert("device".into(), device.into());
        }
        // The dataplane asks a kernel interface for its MTU.
        if let Some(mtu) = self.mtu().filter(|_| self.kernel.is_none() || self.shares_device()) {
            given.entry("mtu").or_insert(mtu.into());
        }
        Ok(given)
    }

    fn device(&self, name: &str) -> Result<String, String> {
        let info = &self.status["device-info"];
        let kind = info["type"].as_str().unwrap_or_default();
        let field = |key: &str| {
            // A comma would start another of DPDK's arguments.
            let text = info[kind][key].as_str().filter(|it| !it.is_empty() && !it.contains(','));
            text.ok_or_else(|| {
                format!("its device-info has no usable `{key}`; check its CNI plugin")
            })
        };
        let unknown = |key: &str, value: &str| {
            format!("sidelane does not know the {kind} {key} `{value}`; change the attachment")
        };
        let mac = self.attachment.mac.map(|mac| format!(",mac={mac}")).unwrap_or_default();
        match kind {
            "memif" => {
                let role = match field("role")? {
                    "master" | "server" => "server",
                    "slave" | "client" => "client",
                    other => return Err(unknown("role", other)),
                };
                if let Some(mode) = field("mode").ok().filter(|&mode| mode != "ethernet") {
                    return Err(unknown("mode", mode) + " to `ethernet`");
                }
                let path = field("path")?;
                Ok(format!("net_memif_{name},role={role},socket={path},socket-abstract=no{mac}"))
            }
            // The switch is the vhost end, whichever end makes the socket.
            "vhost-user" => {
                let server = match field("mode")? {
                    "server" => ",server=1",
                    "client" => "",
                    other => return Err(unknown("mode", other)),
                };
                Ok(format!("net_virtio_user_{name},path={}{server}{mac}", field("path")?))
            }
            _ if self.kernel == Some(LinkKind::Ipvlan) => {
                Err("an ipvlan gets no traffic for VIPs; give the balancer a macvlan or a VF"
                    .into())
            }
            _ if self.kernel.is_some() && !self.shares_device() => Ok(self.interface.into()),
            "pci" => field("pci-address").map(String::from),
            "" => self.plugin_variable().ok_or_else(|| {
                format!(
                    "it has no kernel interface, no device-info and no device plugin's resource; \
                     annotate it with {RESOURCE_NAME}, give userspace-cni a `kubeconfig`, or give the port a `device`"
                )
            }),
            _ => Err(format!("sidelane cannot drive a {kind} device; give the port a `device`")),
        }
    }

    fn shares_device(&self) -> bool {
        self.driver.as_deref().is_some_and(|driver| SHARING_DRIVERS.contains(&driver))
    }

    /// The device plugin sets it in the dataplane's container alone, so it is expanded there.
    fn plugin_variable(&self) -> Option<String> {
        let resource = self.definition["metadata"]["annotations"][RESOURCE_NAME].as_str()?;
        Some(format!("$PCIDEVICE_{}", resource.trim().replace(['.', '/'], "_").to_uppercase()))
    }

    fn mtu(&self) -> Option<u64> {
        let wanted = self.specs().filter_map(|spec| spec["mtu"].as_u64()).max();
        let config = self.cni_config();
        let configured = || config["mtu"].as_u64().or(config["plugins"][0]["mtu"].as_u64());
        self.status["mtu"].as_u64().filter(|&mtu| mtu > 0).or_else(configured).max(wanted)
    }

    /// `network-status` seldom has prefix lengths, so they come from the best source that does.
    pub fn addresses(&self) -> Vec<IpNet> {
        let mut prefixes = self.known.clone();
        find_prefixes(&self.status["ips"], &mut prefixes);
        let config = self.cni_config();
        for plugin in config["plugins"].as_array().into_iter().flatten().chain([&config]) {
            find_prefixes(&plugin["ipam"], &mut prefixes);
        }
        self.specs().for_each(|spec| find_prefixes(&spec["podSubnets"], &mut prefixes));
        let with_length = |&address: &IpAddr| {
            let exact = prefixes.iter().find(|prefix| prefix.addr() == address);
            let found = exact.or_else(|| prefixes.iter().find(|prefix| prefix.contains(&address)));
            let own = found.and_then(|prefix| IpNet::new(address, prefix.prefix_len()).ok());
            own.unwrap_or_else(|| {
                warn!("the subnet of {address} is not known; give its network `podSubnets`");
                address.into()
            })
        };
        self.attachment.addresses.iter().map(with_length).collect()
    }

    fn cni_config(&self) -> Value {
        let text = self.definition["spec"]["config"].as_str().unwrap_or_default();
        serde_json::from_str(text).unwrap_or_default()
    }

    /// The specs of the ServiceNetworks that list this attachment.
    fn specs(&self) -> impl Iterator<Item = &Value> {
        let name = Value::from(self.attachment.network.to_string());
        let specs = self.networks.iter().map(|network| &network["spec"]);
        specs
            .filter(move |spec| spec["attachments"].as_array().is_some_and(|it| it.contains(&name)))
    }
}

/// Every IPAM plugin has keys of its own for its subnets, so this takes any that may be one.
fn find_prefixes(value: &Value, found: &mut Vec<IpNet>) {
    match value {
        // whereabouts writes FIRST-LAST/LENGTH.
        Value::String(text) => {
            found.extend(text.rsplit('-').next().and_then(|it| it.trim().parse::<IpNet>().ok()));
        }
        Value::Array(items) => items.iter().for_each(|item| find_prefixes(item, found)),
        Value::Object(fields) => {
            let ours =
                fields.iter().filter(|(key, _)| !matches!(key.as_str(), "routes" | "exclude"));
            ours.for_each(|(_, field)| find_prefixes(field, found));
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::Name;

    /// No test machine has a VF on a kernel driver.
    #[test]
    fn a_vf_is_driven_as_its_kernel_driver_allows() {
        let attachment = Attachment {
            network: Name::new("telco", "n2"),
            interface: Some("net1".into()),
            addresses: Vec::new(),
            mac: None,
            kernel: false,
        };
        let status =
            json!({"device-info": {"type": "pci", "pci": {"pci-address": "0000:3b:02.1"}}});
        for (driver, has_interface, device) in [
            ("vfio-pci", false, "0000:3b:02.1"),
            ("mlx5_core", true, "0000:3b:02.1"),
            ("iavf", true, "net1"),
        ] {
            let facts = AttachmentFacts {
                interface: "net1",
                attachment: &attachment,
                status: &status,
                definition: Value::Null,
                networks: &[],
                kernel: has_interface.then_some(LinkKind::Device),
                driver: Some(driver.into()),
                known: Vec::new(),
            };
            assert_eq!(facts.device("net1").as_deref(), Ok(device), "{driver}");
        }
    }
}

//! Whether what a PF allows its VF is enough for the port's networks.

use sidelane_api::config::Network;

use super::CheckResult;
use crate::host::links::KernelLinks;
use crate::host::pci::PciDevice;

pub fn check(card: &PciDevice, links: &KernelLinks, networks: &[&Network]) -> Vec<CheckResult> {
    let Some((parent, number)) = card.physical_function() else { return Vec::new() };
    let link = parent.interfaces().iter().find_map(|name| links.named(name));
    let Some((link, settings)) = link.and_then(|it| Some((it, it.functions.get(number as usize)?)))
    else {
        let message = format!(
            "VF {number} of {}, whose trust and spoof checking show only in the host's network \
             namespace",
            parent.address
        );
        return vec![CheckResult::ok("vf", message)];
    };
    let name = &link.name;
    let set = |setting| format!("run `ip link set {name} vf {number} {setting}`");
    let mut faults = Vec::new();
    if !link.is_up {
        faults.push((format!("its PF {name} is down"), format!("run `ip link set {name} up`")));
    }
    if let Some(network) = networks.iter().find(|it| it.mac.is_some_and(|mac| mac != settings.mac))
    {
        let own = format!("network `{}` has a `mac` of its own", network.name);
        if settings.checks_spoofing {
            let cause = format!("{own}, and spoof checking drops frames from it");
            faults.push((cause, format!("remove `mac`, or {}", set("spoofchk off"))));
        }
        if !settings.is_trusted {
            let cause = format!("{own}, and an untrusted VF gets no frames for it");
            faults.push((cause, format!("remove `mac`, or {}", set("trust on"))));
        }
    }
    if let Some(network) = networks.iter().find(|it| it.vlan.is_some() && settings.vlan != 0) {
        let (vlan, network) = (settings.vlan, &network.name);
        let cause = format!("the PF strips VLAN {vlan}, so network `{network}` never sees its tag");
        faults.push((cause, format!("remove `vlan`, or {}", set("vlan 0"))));
    }
    let switch = |is_on| if is_on { "on" } else { "off" };
    let (trust, spoofing) = (switch(settings.is_trusted), switch(settings.checks_spoofing));
    let summary =
        format!("VF {number} of {name}, with trust {trust} and spoof checking {spoofing}");
    let warnings =
        faults.into_iter().map(|(cause, remedy)| CheckResult::warning("vf", cause, remedy));
    [CheckResult::ok("vf", summary)].into_iter().chain(warnings).collect()
}

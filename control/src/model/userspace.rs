//! What userspace-cni tells a pod. It reports no `device-info`, and has annotations of its own.

use serde_json::{Value, json};

use super::Labels;

const CONFIGURATION: &str = "userspace/configuration-data";
const DIRECTORY: &str = "userspace/mapped-dir";
/// What the plugin assumes of a pod that does not mount the volume `shared-dir`.
const USUAL_DIRECTORY: &str = "/var/lib/cni/usrspcni";

/// Adds what the plugin has left out of the entries of `network-status`.
pub fn complete(entries: &mut [Value], annotations: &Labels) {
    let data = annotations.get(CONFIGURATION).map(|text| serde_json::from_str::<Vec<Value>>(text));
    let Some(Ok(data)) = data else { return };
    let directory =
        annotations.get(DIRECTORY).map_or(USUAL_DIRECTORY, |it| it.trim_end_matches('/'));
    for entry in entries.iter_mut().filter(|it| it.is_object() && it["device-info"].is_null()) {
        // Each new sandbox of the pod appends its own.
        let Some(own) = data.iter().rfind(|it| it["ifName"] == entry["interface"]) else {
            continue;
        };
        let (kind, end) = match own["config"]["iftype"].as_str() {
            Some("memif") => ("memif", &own["config"]["memif"]),
            Some("vhostuser") => ("vhost-user", &own["config"]["vhost"]),
            _ => continue,
        };
        let path = end["socketfile"].as_str().map(|file| format!("{directory}/{file}"));
        let device = json!({"role": end["role"], "mode": end["mode"], "path": path});
        entry["device-info"] = json!({"type": kind, kind: device});
        // These have their prefix lengths.
        if let Some(ips) = own["ipResult"]["ips"].as_array() {
            entry["ips"] = ips.iter().map(|ip| ip["address"].clone()).collect();
        }
    }
}

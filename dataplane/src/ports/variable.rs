//! A `device` of the form `$NAME`, which is how a device plugin tells a container what it got.

use sidelane_api::validate::Problem;

const PLUGIN_PREFIX: &str = "PCIDEVICE_";

/// Replaces the variable that `device` starts with.
pub fn expand(device: &str) -> Result<String, Problem> {
    let Some(rest) = device.trim_start().strip_prefix('$') else { return Ok(device.into()) };
    let (name, arguments) = rest.split_at(rest.find(',').unwrap_or(rest.len()));
    let name = name.trim().trim_start_matches('{').trim_end_matches('}');
    let value = std::env::var(name).unwrap_or_default();
    match value.split(',').map(str::trim).filter(|it| !it.is_empty()).collect::<Vec<_>>()[..] {
        [one] => Ok(format!("{one}{arguments}")),
        [] => Err(Problem::new("", format!("the variable {name} is not set"), remedy_for_unset())),
        _ => Err(Problem::new(
            "",
            format!("{name} lists several devices ({value}), and not which network each is on"),
            "give each network a resource of its own, or name the device",
        )),
    }
}

fn remedy_for_unset() -> String {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut offered: Vec<_> =
        names.filter(|name| name.starts_with(PLUGIN_PREFIX) && !name.ends_with("_INFO")).collect();
    offered.sort();
    if offered.is_empty() {
        "set it; in a pod, put the device plugin's resource in this container's limits".into()
    } else {
        format!("the device plugin has set {}", offered.join(" and "))
    }
}

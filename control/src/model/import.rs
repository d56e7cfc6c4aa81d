//! The Services that stand for a ServiceImport, and its weights.

use std::collections::BTreeMap;

use super::{Name, Reason, Warning, digest, keys};

pub const DNS_SUFFIX: &str = "-clusterset";
pub const VIP_SUFFIX: &str = "-clusterset-vip";
const LONGEST_NAME: usize = 63;

/// The headless Service by which DNS finds an import's endpoints.
pub fn dns_service(import: &Name) -> Name {
    derived(import, DNS_SUFFIX)
}

/// The Service that has an import's VIP. It is allocated and forwarded like any other.
pub fn vip_service(import: &Name) -> Name {
    derived(import, VIP_SUFFIX)
}

fn derived(Name { namespace, name }: &Name, suffix: &str) -> Name {
    if name.len() + suffix.len() <= LONGEST_NAME {
        return Name::new(namespace, &format!("{name}{suffix}"));
    }
    let tail = format!("-{:08x}{suffix}", digest(&[name]) as u32);
    let stem: String = name.chars().take(LONGEST_NAME - tail.len()).collect();
    Name::new(namespace, &(stem + &tail))
}

/// Reads `east=3,west=1`, or the same as a YAML or JSON map. A bad item costs only itself, so that
/// a slip sends no traffic to another cluster that is drained.
pub fn weights(text: &str, warnings: &mut Vec<Warning>) -> BTreeMap<String, u16> {
    let bare = |text: &str| {
        text.trim_matches(|c: char| c.is_whitespace() || "{}\"'".contains(c)).to_owned()
    };
    let mut weights = BTreeMap::new();
    for item in text.split([',', '\n']).filter(|item| !bare(item).is_empty()) {
        let pair =
            item.split_once(['=', ':']).map(|(cluster, weight)| (bare(cluster), bare(weight)));
        let fault = match pair.map(|(cluster, weight)| (cluster, weight.parse())) {
            Some((cluster, _)) if weights.contains_key(&cluster) => "repeats a cluster",
            Some((cluster, Ok(weight))) if !cluster.is_empty() => {
                weights.insert(cluster, weight);
                continue;
            }
            _ => "cannot be read",
        };
        warnings.push(Warning::new(
            Reason::InvalidAnnotation,
            format_args!("`{}` in {} {fault}", item.trim(), keys::CLUSTER_WEIGHTS),
            "give each cluster one weight from 0 to 65535, like east=3,west=1",
        ));
    }
    weights
}

//! Makes one service of several clusters' exports. Where they differ, the oldest export wins.

use k8s_openapi::api::discovery::v1::EndpointPort;
use serde_json::Value;

use super::export_info::{ExportInfo, Port};
use super::sources::Source;
use crate::model::joined;

const PROPERTIES: [(&str, &str); 4] = [
    ("sessionAffinity", "SessionAffinityConflict"),
    ("sessionAffinityConfig", "SessionAffinityConfigConflict"),
    ("internalTrafficPolicy", "InternalTrafficPolicyConflict"),
    ("trafficDistribution", "TrafficDistributionConflict"),
];

pub struct Merged<'a> {
    pub oldest: &'a ExportInfo,
    /// The union of all ports, less those whose name or number an older export has taken.
    ports: Vec<Port>,
    /// A reason and a message for each thing on which the clusters differ.
    pub conflicts: Vec<(&'static str, String)>,
}

/// `sources` are the oldest first. Dropped clusters have a say only if there are no others.
pub fn merge<'a>(sources: &'a [Source<'a>]) -> Option<Merged<'a>> {
    let all_dropped = sources.iter().all(|source| source.dropped);
    let voters: Vec<_> = sources.iter().filter(|source| all_dropped || !source.dropped).collect();
    let oldest = *voters.first()?;
    let mut ports = Vec::<Port>::new();
    for port in voters.iter().flat_map(|source| &source.info.ports) {
        if ports.iter().all(|taken| taken.name != port.name && !taken.collides(port)) {
            ports.push(port.clone());
        }
    }
    let mut conflicts = Vec::new();
    let mut compare = |reason, what: &str, differs: &dyn Fn(&ExportInfo, &ExportInfo) -> bool| {
        let others = voters.iter().filter(|source| differs(&source.info, &oldest.info));
        let (others, winner) = (joined(others.map(|source| source.cluster)), oldest.cluster);
        if !others.is_empty() {
            let message = format!(
                "the {what} in {others} is not as in {winner}, whose export is the oldest and wins; \
                 make them equal"
            );
            conflicts.push((reason, message));
        }
    };
    compare("TypeConflict", "type (headless or not)", &|a, b| a.headless != b.headless);
    compare("PortConflict", "list of ports", &|a, b| a.ports != b.ports);
    for (key, reason) in PROPERTIES {
        compare(reason, key, &|a, b| a.properties.get(key) != b.properties.get(key));
    }
    compare("LabelsConflict", "exportedLabels", &|a, b| a.labels != b.labels);
    compare("AnnotationsConflict", "exportedAnnotations", &|a, b| a.annotations != b.annotations);
    conflicts.extend(family_conflict(&voters));
    Some(Merged { oldest: &oldest.info, ports, conflicts })
}

fn family_conflict(voters: &[&Source]) -> Option<(&'static str, String)> {
    let all = voters.iter().map(|source| (source.cluster, source.families()));
    let mut all = all.filter(|(_, families)| !families.is_empty());
    let (one, its) = all.next()?;
    let (other, theirs) = all.find(|(_, families)| *families != its)?;
    let [its, theirs] = [its, theirs].map(|all| joined(all).replace(", ", " and "));
    let message = format!(
        "the endpoints are {its} in {one} but {theirs} in {other}, so a family reaches only some; \
         give them the same families"
    );
    Some(("IPFamilyConflict", message))
}

impl Merged<'_> {
    pub fn ports(&self) -> Vec<Port> {
        self.ports.iter().map(|port| Port { name: self.name_of(port), ..port.clone() }).collect()
    }

    /// The properties that this release knows. A later one may offer more.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &Value)> {
        PROPERTIES.iter().filter_map(|&(key, _)| Some((key, self.oldest.properties.get(key)?)))
    }

    /// A slice's ports under the names that they have in the import, by which they are matched.
    pub fn rename(&self, info: &ExportInfo, ports: &[EndpointPort]) -> Vec<EndpointPort> {
        let mut renamed = Vec::<EndpointPort>::new();
        for port in ports {
            let name = port.name.as_deref().unwrap_or_default();
            let protocol = port.protocol.as_deref().unwrap_or("TCP");
            let own = info.ports.iter().find(|own| own.name == name);
            let by_name = |it: &&Port| {
                (it.name == name || self.name_of(it) == name) && it.protocol == protocol
            };
            let by_number = || self.ports.iter().find(|it| own.is_some_and(|own| own.collides(it)));
            let Some(merged) = self.ports.iter().find(by_name).or_else(by_number) else { continue };
            let name = Some(self.name_of(merged));
            if renamed.iter().all(|other| other.name != name) {
                // A port without a number crashes some releases of CoreDNS.
                let number = port.port.or(Some(own.unwrap_or(merged).port));
                renamed.push(EndpointPort { name, port: number, ..port.clone() });
            }
        }
        renamed
    }

    /// Only a Service's sole port may lack a name.
    fn name_of(&self, port: &Port) -> String {
        if port.name.is_empty() && self.ports.len() > 1 {
            return format!("unnamed-{}", port.port);
        }
        port.name.clone()
    }
}

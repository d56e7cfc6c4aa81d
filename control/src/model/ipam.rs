//! What a NetworkAttachmentDefinition's IPAM says about its pods' addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use super::objects;
use super::parse_address;
use super::range::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ipam {
    /// Empty if the plugin is not one that we can read, or gets its addresses elsewhere.
    pub ranges: Vec<Range>,
    pub gateways: Vec<IpAddr>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn address(value: &Value) -> Option<IpAddr> {
    parse_address(value.as_str()?)
}

fn prefix(value: &Value) -> Option<IpNet> {
    value.as_str()?.trim().parse().ok()
}

/// The part of a subnet between two bounds that may be absent.
fn between(subnet: IpNet, first: &Value, last: &Value) -> Option<Range> {
    let (first, last) = (address(first), address(last));
    Range::new(first.unwrap_or(subnet.network()), last.unwrap_or(subnet.broadcast()))
}

impl Ipam {
    pub fn read(config: &str) -> Self {
        let config: Value = serde_json::from_str(config).unwrap_or_default();
        let mut found = Self::default();
        for ipam in list(&config["plugins"]).chain([&config]).map(|plugin| &plugin["ipam"]) {
            found.gateways.extend(address(&ipam["gateway"]));
            found.gateways.extend(list(&ipam["routes"]).filter_map(|route| address(&route["gw"])));
            match ipam["type"].as_str() {
                Some("host-local") => {
                    let ranges = list(&ipam["ranges"]).flat_map(list).chain([ipam]);
                    ranges.for_each(|it| found.host_local(it));
                }
                Some("whereabouts") => {
                    let ranges = list(&ipam["ipRanges"]).chain([ipam]);
                    found.ranges.extend(ranges.filter_map(whereabouts).flatten());
                }
                // Pods may ask for other addresses of the same subnet.
                Some("static") => {
                    for entry in list(&ipam["addresses"]) {
                        found.ranges.extend(prefix(&entry["address"]).map(Range::from));
                        found.gateways.extend(address(&entry["gateway"]));
                    }
                }
                _ => {}
            }
        }
        found
    }

    fn host_local(&mut self, range: &Value) {
        let Some(subnet) = prefix(&range["subnet"]) else { return };
        self.ranges.extend(between(subnet, &range["rangeStart"], &range["rangeEnd"]));
        let second = || subnet.hosts().find(|&host| host != subnet.network());
        self.gateways.extend(address(&range["gateway"]).or_else(second));
    }
}

fn whereabouts(range: &Value) -> Option<Vec<Range>> {
    let text = range["range"].as_str()?;
    let whole = match text.split_once('-') {
        Some((first, last)) => Range::new(parse_address(first)?, parse_address(last)?),
        None => between(text.parse().ok()?, &range["range_start"], &range["range_end"]),
    };
    let gaps = list(&range["exclude"]).filter_map(prefix);
    Some(gaps.fold(vec![whole?], |left, gap| {
        left.into_iter().flat_map(|part| part.without(gap.into())).collect()
    }))
}

impl From<objects::AttachmentDefinition> for Ipam {
    fn from(object: objects::AttachmentDefinition) -> Self {
        Self::read(object.spec["config"].as_str().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::model::joined;

    #[test]
    fn reads_each_plugins_ranges_and_gateways() {
        let subnet = "10.1.0.0/24";
        let bounded = json!({"subnet": subnet, "rangeStart": "10.1.0.10", "gateway": "10.1.0.9"});
        for (ipam, ranges, gateways) in [
            (json!({"type": "host-local", "subnet": subnet}), subnet, "10.1.0.1"),
            (
                json!({"type": "host-local", "ranges": [[bounded], [{"subnet": "fd00::/64"}]]}),
                "10.1.0.10-10.1.0.255, fd00::/64",
                "10.1.0.9, fd00::1",
            ),
            (
                json!({"type": "whereabouts", "range": "10.1.0.10-10.1.0.99/24", "gateway": "10.1.0.1"}),
                "10.1.0.10-10.1.0.99",
                "10.1.0.1",
            ),
            (
                json!({"type": "whereabouts", "range": subnet, "exclude": ["10.1.0.128/25"]}),
                "10.1.0.0/25",
                "",
            ),
            (
                json!({"type": "whereabouts", "ipRanges": [{"range": subnet, "range_end": "10.1.0.9"}]}),
                "10.1.0.0-10.1.0.9",
                "",
            ),
            (json!({"type": "static", "addresses": [{"address": "10.1.0.5/24"}]}), subnet, ""),
            (
                json!({"type": "dhcp", "routes": [{"dst": "0.0.0.0/0", "gw": "10.1.0.3"}]}),
                "",
                "10.1.0.3",
            ),
            (json!({"type": "host-local", "subnet": 7, "ranges": "no"}), "", ""),
        ] {
            for config in [json!({"ipam": ipam}), json!({"plugins": [{"ipam": ipam}, {}]})] {
                let found = Ipam::read(&config.to_string());
                assert_eq!([joined(found.ranges), joined(found.gateways)], [ranges, gateways]);
            }
        }
        assert_eq!(Ipam::read("not JSON"), Ipam::default());
    }
}

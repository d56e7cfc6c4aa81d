//! What the pod's limits allow the dataplane. Pure.

use serde_json::Value;

/// A flow costs 2,700 once Services of every mode, family and protocol are in use, with affinity and
/// egress. The rest is for more queues and for Maglev tables.
const BYTES_A_FLOW: u64 = 3200;
/// DPDK's own structures, and the buffers of a few queues.
const SET_ASIDE: u64 = 64 << 20;
const FEWEST_CONNECTIONS: u64 = 1000;

/// The resource limits of the container named `dataplane`, or else of the first.
pub struct Limits<'a>(&'a Value);

impl<'a> Limits<'a> {
    pub fn of(pod: &'a Value) -> Self {
        let containers = &pod["spec"]["containers"];
        let named =
            containers.as_array().into_iter().flatten().find(|it| it["name"] == "dataplane");
        Self(&named.unwrap_or(&containers[0])["resources"]["limits"])
    }

    /// Without a limit the pod has no right to huge pages, even where no cgroup would stop it.
    pub fn has_huge_pages(&self) -> bool {
        self.bytes("hugepages-2Mi").or(self.bytes("hugepages-1Gi")).is_some()
    }

    /// As many as always fit, so that no tenant's Service can exhaust the limit. The tables are on
    /// 2 MiB pages if there are any.
    pub fn connections(&self) -> Option<u64> {
        let limit = self.bytes("hugepages-2Mi").or(self.bytes("memory"))?;
        let flows = limit.saturating_sub(SET_ASIDE) / BYTES_A_FLOW;
        Some((flows - flows % 1000).max(FEWEST_CONNECTIONS))
    }

    fn bytes(&self, resource: &str) -> Option<u64> {
        quantity(self.0[resource].as_str()?).filter(|&bytes| bytes > 0)
    }
}

/// The API server writes a quantity as a whole number and a suffix.
fn quantity(text: &str) -> Option<u64> {
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let number: u64 = digits.parse().ok()?;
    let power = |letter: &str| ["", "K", "M", "G", "T"].iter().zip(0..).find(|it| *it.0 == letter);
    let unit = match (suffix, suffix.strip_suffix('i'), suffix.strip_prefix('e')) {
        ("m", ..) => return Some(number / 1000),
        (_, Some(letter), _) => 1024_u64.pow(power(letter)?.1),
        (_, _, Some(exponent)) => 10_u64.checked_pow(exponent.parse().ok()?)?,
        _ => 1000_u64.pow(power(&suffix.to_uppercase())?.1),
    };
    number.checked_mul(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_quantity_is_read() {
        for (text, bytes) in [
            ("1536Mi", 1536 << 20),
            ("2Gi", 2 << 30),
            ("500k", 500_000),
            ("2G", 2_000_000_000),
            ("129e6", 129_000_000),
            ("1288490188800m", 1_288_490_188),
            ("4096", 4096),
        ] {
            assert_eq!(quantity(text), Some(bytes), "{text}");
        }
    }
}

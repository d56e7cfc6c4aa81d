//! tcpdump's filters, by way of libpcap.

use pcap::{BpfProgram, Capture, Linktype};
use sidelane_api::validate::Problem;

/// Unless the filter speaks of VLANs, it applies to tagged frames as it does to the others. Users
/// of tcpdump are used to that, since the kernel takes the tags off.
pub fn compile(text: &str) -> Result<BpfProgram, Problem> {
    let compile = |text: &str| Capture::dead(Linktype::ETHERNET)?.compile(text, true);
    let as_written = compile(text).map_err(|error| {
        let cause = match error {
            pcap::Error::PcapError(cause) => cause,
            other => other.to_string(),
        };
        let remedy = "write it as for tcpdump, such as `sctp and host 10.1.0.7`";
        Problem::new("filter", cause, remedy)
    })?;
    if text.split(|letter: char| !letter.is_alphanumeric()).any(|word| word == "vlan") {
        return Ok(as_written);
    }
    let both = format!("(ether[12:2] != 0x8100 and ({text})) or (vlan and ({text}))");
    Ok(compile(&both).unwrap_or(as_written))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_matters_only_to_a_filter_that_mentions_it() {
        let frame = |tag: &[u8]| [&[2; 12], tag, &[0x08, 0x06], &[0; 28]].concat();
        let frames = [frame(&[]), frame(&[0x81, 0, 0, 7])];
        for (text, expected) in [
            ("", [true, true]),
            ("arp", [true, true]),
            ("not arp", [false, false]),
            ("vlan 7 and arp", [false, true]),
            ("not vlan", [true, false]),
        ] {
            let filter = compile(text).unwrap();
            assert_eq!(frames.each_ref().map(|frame| filter.filter(frame)), expected, "{text}");
        }
    }
}

//! The commands of generic netlink that no crate has messages for: GUE ports and offloads.

use std::io;

use netlink_packet_core::{DecodeError, DefaultNla, Emitable, ParseableParametrized};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use sidelane_netlink::{Netlink, nested};

// From linux/fou.h.
pub const FOU_CMD_ADD: u8 = 1;
pub const FOU_CMD_DEL: u8 = 2;
pub const FOU_CMD_GET: u8 = 3;
const FOU_ATTR_PORT: u16 = 1;
const FOU_ATTR_AF: u16 = 2;
const FOU_ATTR_TYPE: u16 = 4;
const FOU_ENCAP_GUE: u8 = 2;

// From linux/ethtool_netlink.h.
const ETHTOOL_MSG_FEATURES_SET: u8 = 12;
const ETHTOOL_A_FEATURES_HEADER: u16 = 1;
const ETHTOOL_A_FEATURES_WANTED: u16 = 3;
const ETHTOOL_A_HEADER_DEV_NAME: u16 = 2;
const ETHTOOL_A_BITSET_BITS: u16 = 3;
const ETHTOOL_A_BITSET_BITS_BIT: u16 = 1;
const ETHTOOL_A_BITSET_BIT_NAME: u16 = 2;

/// Opens, closes or looks for the kernel's GUE receiver on a UDP port.
pub fn gue_port(command: u8, port: u16, address_family: u8) -> io::Result<()> {
    let attributes = vec![
        DefaultNla::new(FOU_ATTR_PORT, port.to_be_bytes().into()),
        DefaultNla::new(FOU_ATTR_AF, vec![address_family]),
        DefaultNla::new(FOU_ATTR_TYPE, vec![FOU_ENCAP_GUE]),
    ];
    Command { command, attributes }.send("fou")
}

/// As `ethtool -K INTERFACE FEATURE off` does.
pub fn turn_off_features(interface: &str, features: &[&str]) -> io::Result<()> {
    let text = |kind, text: &str| DefaultNla::new(kind, format!("{text}\0").into());
    // A bit that is listed without a value is cleared.
    let bit = |name| nested(ETHTOOL_A_BITSET_BITS_BIT, &[text(ETHTOOL_A_BITSET_BIT_NAME, name)]);
    let bits: Vec<_> = features.iter().copied().map(bit).collect();
    let attributes = vec![
        nested(ETHTOOL_A_FEATURES_HEADER, &[text(ETHTOOL_A_HEADER_DEV_NAME, interface)]),
        nested(ETHTOOL_A_FEATURES_WANTED, &[nested(ETHTOOL_A_BITSET_BITS, &bits)]),
    ];
    Command { command: ETHTOOL_MSG_FEATURES_SET, attributes }.send("ethtool")
}

/// A request to a family of generic netlink.
#[derive(Debug)]
struct Command {
    command: u8,
    attributes: Vec<DefaultNla>,
}

impl Command {
    fn send(self, family: &str) -> io::Result<()> {
        let mut netlink = Netlink::generic()?;
        let nlas = vec![GenlCtrlAttrs::FamilyName(family.into())];
        let question = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
        let answers = netlink.request(question, 0)?;
        let id = answers.iter().flat_map(|answer| &answer.payload.nlas).find_map(|nla| match nla {
            GenlCtrlAttrs::FamilyId(id) => Some(*id),
            _ => None,
        });
        let mut message = GenlMessage::from_payload(self);
        message.set_resolved_family_id(id.ok_or(io::ErrorKind::Unsupported)?);
        netlink.request(message, 0).map(drop)
    }
}

impl GenlFamily for Command {
    /// Not used: `send` finds the family.
    fn family_name() -> &'static str {
        ""
    }

    fn command(&self) -> u8 {
        self.command
    }

    fn version(&self) -> u8 {
        1
    }
}

impl Emitable for Command {
    fn buffer_len(&self) -> usize {
        self.attributes.as_slice().buffer_len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        self.attributes.as_slice().emit(buffer);
    }
}

/// Only the acknowledgement of a command matters.
impl ParseableParametrized<[u8], GenlHeader> for Command {
    fn parse_with_param(_: &[u8], header: GenlHeader) -> Result<Self, DecodeError> {
        Ok(Self { command: header.cmd, attributes: Vec::new() })
    }
}

//! The commands of generic netlink that no crate has messages for: GUE ports and offloads.

use std::io;

use netlink_packet_core::DefaultNla;
use netlink_packet_generic::GenlMessage;
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use sidelane_netlink::{Netlink, RawMessage, nested, text};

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
    send("fou", command, attributes)
}

/// As `ethtool -K INTERFACE FEATURE off` does.
pub fn turn_off_features(interface: &str, features: &[&str]) -> io::Result<()> {
    // A bit that is listed without a value is cleared.
    let bit = |name| nested(ETHTOOL_A_BITSET_BITS_BIT, &[text(ETHTOOL_A_BITSET_BIT_NAME, name)]);
    let bits: Vec<_> = features.iter().copied().map(bit).collect();
    let attributes = vec![
        nested(ETHTOOL_A_FEATURES_HEADER, &[text(ETHTOOL_A_HEADER_DEV_NAME, interface)]),
        nested(ETHTOOL_A_FEATURES_WANTED, &[nested(ETHTOOL_A_BITSET_BITS, &bits)]),
    ];
    send("ethtool", ETHTOOL_MSG_FEATURES_SET, attributes)
}

fn send(family: &str, command: u8, attributes: Vec<DefaultNla>) -> io::Result<()> {
    const VERSION: u8 = 1;
    let mut netlink = Netlink::generic()?;
    let nlas = vec![GenlCtrlAttrs::FamilyName(family.into())];
    let question = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
    let answers = netlink.request(question, 0)?;
    let id = answers.iter().flat_map(|answer| &answer.payload.nlas).find_map(|nla| match nla {
        GenlCtrlAttrs::FamilyId(id) => Some(*id),
        _ => None,
    });
    let kind = id.ok_or(io::ErrorKind::Unsupported)?;
    netlink.request(RawMessage { kind, header: [command, VERSION, 0, 0], attributes }, 0).map(drop)
}

//! Blocking netlink requests, in the network namespace of the thread that opened the socket.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
    ParseableParametrized,
};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use netlink_sys::{Socket, SocketAddr, protocols};

/// A longer one may not fit a socket's usual buffer.
const LARGE_BATCH: usize = 128 << 10;

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    pub fn socket(&self) -> &Socket {
        &self.0
    }

    pub fn request<M>(&mut self, message: M, flags: u16) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        self.exchange([(message, NLM_F_ACK | flags)])
    }

    /// Sends the messages, each with its flags, at once. The first error or acknowledgement ends it.
    pub fn exchange<M>(&mut self, batch: impl IntoIterator<Item = (M, u16)>) -> io::Result<Vec<M>>
    where
        M: NetlinkSerializable + NetlinkDeserializable,
    {
        let mut bytes = Vec::new();
        for (message, flags) in batch {
            let payload = NetlinkPayload::InnerMessage(message);
            let mut request = NetlinkMessage::new(NetlinkHeader::default(), payload);
            request.header.flags = NLM_F_REQUEST | flags;
            request.finalize();
            let start = bytes.len();
            bytes.resize(start + request.buffer_len(), 0);
            request.serialize(&mut bytes[start..]);
        }
        if bytes.len() > LARGE_BATCH {
            rustix::net::sockopt::set_socket_send_buffer_size_force(&self.0, bytes.len())?;
        }
        self.0.send(&bytes, 0)?;
        let mut answers = Vec::new();
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while let Some(length) = rest.first_chunk().map(|it| u32::from_ne_bytes(*it) as usize) {
                // A newer kernel's message that we cannot parse is about nothing of ours.
                match NetlinkMessage::<M>::deserialize(rest).map(|message| message.payload) {
                    Ok(NetlinkPayload::Error(error)) if error.code.is_some() => {
                        return Err(error.to_io());
                    }
                    Ok(NetlinkPayload::Error(_) | NetlinkPayload::Done(_)) => return Ok(answers),
                    Ok(NetlinkPayload::InnerMessage(answer)) => answers.push(answer),
                    _ => {}
                }
                rest = rest.get(length.max(1).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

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

pub fn nested(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

/// A request to a family of generic netlink.
#[derive(Debug)]
struct Command {
    command: u8,
    attributes: Vec<DefaultNla>,
}

impl Command {
    fn send(self, family: &str) -> io::Result<()> {
        let mut netlink = Netlink::open(protocols::NETLINK_GENERIC)?;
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

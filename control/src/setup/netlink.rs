//! Blocking netlink requests, in the network namespace of the thread that opened the socket.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable, ParseableParametrized,
};
use netlink_packet_generic::ctrl::nlas::GenlCtrlAttrs;
use netlink_packet_generic::ctrl::{GenlCtrl, GenlCtrlCmd};
use netlink_packet_generic::{GenlFamily, GenlHeader, GenlMessage};
use netlink_sys::{Socket, SocketAddr, protocols};

pub struct Netlink(Socket);

impl Netlink {
    pub fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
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
        let mut request =
            NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(message));
        request.header.flags = NLM_F_REQUEST | NLM_F_ACK | flags;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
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
const FOU_ATTR_PORT: u16 = 1;
const FOU_ATTR_AF: u16 = 2;
const FOU_ATTR_TYPE: u16 = 4;
const FOU_ENCAP_GUE: u8 = 2;

/// Opens or closes the kernel's GUE receiver on a UDP port.
pub fn gue_port(command: u8, port: u16, address_family: u8) -> io::Result<()> {
    let mut netlink = Netlink::open(protocols::NETLINK_GENERIC)?;
    let nlas = vec![GenlCtrlAttrs::FamilyName(Fou::family_name().into())];
    let question = GenlMessage::from_payload(GenlCtrl { cmd: GenlCtrlCmd::GetFamily, nlas });
    let answers = netlink.request(question, 0)?;
    let id = answers.iter().flat_map(|answer| &answer.payload.nlas).find_map(|nla| match nla {
        GenlCtrlAttrs::FamilyId(id) => Some(*id),
        _ => None,
    });
    let attributes = vec![
        DefaultNla::new(FOU_ATTR_PORT, port.to_be_bytes().into()),
        DefaultNla::new(FOU_ATTR_AF, vec![address_family]),
        DefaultNla::new(FOU_ATTR_TYPE, vec![FOU_ENCAP_GUE]),
    ];
    let mut message = GenlMessage::from_payload(Fou { command, attributes });
    message.set_resolved_family_id(id.ok_or(io::ErrorKind::Unsupported)?);
    netlink.request(message, 0).map(drop)
}

#[derive(Debug)]
struct Fou {
    command: u8,
    attributes: Vec<DefaultNla>,
}

impl GenlFamily for Fou {
    fn family_name() -> &'static str {
        "fou"
    }

    fn command(&self) -> u8 {
        self.command
    }

    fn version(&self) -> u8 {
        1
    }
}

impl Emitable for Fou {
    fn buffer_len(&self) -> usize {
        self.attributes.as_slice().buffer_len()
    }

    fn emit(&self, buffer: &mut [u8]) {
        self.attributes.as_slice().emit(buffer);
    }
}

/// Our commands are answered by an acknowledgement alone.
impl ParseableParametrized<[u8], GenlHeader> for Fou {
    fn parse_with_param(_: &[u8], header: GenlHeader) -> Result<Self, DecodeError> {
        Ok(Self { command: header.cmd, attributes: Vec::new() })
    }
}

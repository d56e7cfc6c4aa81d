//! Blocking netlink requests, in the network namespace of the thread that opened the socket.
//!
//! The messages are those of the `netlink-packet-*` crates. The client that goes with them,
//! `rtnetlink`, needs an async runtime, which the threads that enter a pod or tend BIRD lack.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLA_F_NESTED, NLM_F_ACK, NLM_F_REQUEST,
    NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr, protocols};

/// A longer one may not fit a socket's usual buffer.
const LARGE_BATCH: usize = 128 << 10;

pub struct Netlink(Socket);

impl Netlink {
    /// For interfaces, addresses, routes, rules and traffic control.
    pub fn route() -> io::Result<Self> {
        Self::open(protocols::NETLINK_ROUTE)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(protocols::NETLINK_NETFILTER)
    }

    pub fn generic() -> io::Result<Self> {
        Self::open(protocols::NETLINK_GENERIC)
    }

    fn open(protocol: isize) -> io::Result<Self> {
        let mut socket = Socket::new(protocol)?;
        socket.bind_auto()?;
        socket.set_cap_ack(true)?;
        socket.connect(&SocketAddr::new(0, 0))?;
        Ok(Self(socket))
    }

    /// Of an interface in the socket's namespace.
    pub fn interface_index(&self, name: &str) -> io::Result<u32> {
        Ok(rustix::net::netdevice::name_to_index(&self.0, name)?)
    }

    /// Waits for the kernel's verdict, and gives its answers: with `NLM_F_DUMP`, a whole list.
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

/// An attribute that holds others.
pub fn nested(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

/// An attribute that holds a string.
pub fn text(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, format!("{text}\0").into())
}

/// A message of netfilter or generic netlink that no crate has a type for.
#[derive(Default)]
pub struct RawMessage {
    pub kind: u16,
    pub header: [u8; 4],
    pub attributes: Vec<DefaultNla>,
}

impl NetlinkSerializable for RawMessage {
    fn message_type(&self) -> u16 {
        self.kind
    }

    fn buffer_len(&self) -> usize {
        self.header.len() + self.attributes.as_slice().buffer_len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        let (header, rest) = buffer.split_at_mut(self.header.len());
        header.copy_from_slice(&self.header);
        self.attributes.as_slice().emit(rest);
    }
}

/// Only the acknowledgement of a message matters.
impl NetlinkDeserializable for RawMessage {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, _: &[u8]) -> Result<Self, DecodeError> {
        Ok(Self::default())
    }
}

//! Requests to the kernel about interfaces, addresses and routes.

use std::io;

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_sys::{Socket, SocketAddr, protocols};

/// Makes a change, and waits for the kernel's verdict on it.
pub fn change(request: Message, flags: u16) -> io::Result<()> {
    let (answer, _) = send(request, NLM_F_ACK | flags)?.recv_from_full()?;
    match NetlinkMessage::<Message>::deserialize(&answer).map_err(io::Error::other)?.payload {
        NetlinkPayload::Error(error) if error.code.is_some() => Err(error.to_io()),
        _ => Ok(()),
    }
}

/// Lists all objects of the kind that `question` asks for.
pub fn dump(question: Message) -> io::Result<Vec<Message>> {
    let socket = send(question, NLM_F_DUMP)?;
    let mut answers = Vec::new();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = datagram.as_slice();
        while let Some(length) = rest.first_chunk().map(|it| u32::from_ne_bytes(*it) as usize) {
            match NetlinkMessage::deserialize(rest).map(|message| message.payload) {
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                Ok(NetlinkPayload::Done(_)) => return Ok(answers),
                Ok(NetlinkPayload::InnerMessage(answer)) => answers.push(answer),
                _ => {}
            }
            rest = rest.get(length.max(1).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Returns the socket on which the answer will come.
fn send(message: Message, flags: u16) -> io::Result<Socket> {
    let mut request = NetlinkMessage::from(message);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    let mut socket = Socket::new(protocols::NETLINK_ROUTE)?;
    socket.bind_auto()?;
    socket.send_to(&bytes, &SocketAddr::new(0, 0), 0)?;
    Ok(socket)
}

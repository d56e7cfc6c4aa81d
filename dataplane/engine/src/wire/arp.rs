//! ARP for IPv4 over Ethernet (RFC 826).

use std::net::Ipv4Addr;

use sidelane_api::config::Mac;

use super::address::Address;
use super::{Frame, append, array, be16, ethernet};
use crate::DropReason;

const LENGTH: usize = 28;
const IPV4_OVER_ETHERNET: [u8; 6] = [0, 1, 8, 0, 6, 4];
const OPERATION: usize = 6;
const SENDER_MAC: usize = 8;
const SENDER: usize = 14;
const TARGET: usize = 24;

const REQUEST: u16 = 1;
const REPLY: u16 = 2;

pub struct Message {
    pub is_request: bool,
    pub sender_mac: Mac,
    pub sender: Ipv4Addr,
    pub target: Ipv4Addr,
}

impl Message {
    pub fn parse(bytes: &[u8]) -> Result<Self, DropReason> {
        let bytes = bytes.get(..LENGTH).ok_or(DropReason::Truncated)?;
        let operation = be16(bytes, OPERATION);
        if !bytes.starts_with(&IPV4_OVER_ETHERNET) || !matches!(operation, REQUEST | REPLY) {
            return Err(DropReason::Malformed);
        }
        Ok(Self {
            is_request: operation == REQUEST,
            sender_mac: Mac(array(bytes, SENDER_MAC)),
            sender: Ipv4Addr::read(&bytes[SENDER..]),
            target: Ipv4Addr::read(&bytes[TARGET..]),
        })
    }
}

/// Asks for `target`. With `sender` the same, it announces that address (RFC 5227).
pub fn request(link: ethernet::Header, sender: Ipv4Addr, target: Ipv4Addr) -> Frame {
    frame(link, REQUEST, sender, Mac::default(), target)
}

pub fn reply(link: ethernet::Header, request: &Message) -> Frame {
    frame(link, REPLY, request.target, request.sender_mac, request.sender)
}

fn frame(
    link: ethernet::Header,
    operation: u16,
    sender: Ipv4Addr,
    target_mac: Mac,
    target: Ipv4Addr,
) -> Frame {
    let mut frame = ethernet::Header { ethertype: ethernet::ARP, ..link }.frame();
    append(&mut frame, &[&IPV4_OVER_ETHERNET, &operation.to_be_bytes()]);
    append(&mut frame, &[&link.source.0, &sender.octets(), &target_mac.0, &target.octets()]);
    frame
}

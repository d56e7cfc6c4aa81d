//! Receives from a kernel interface, with the kernel's word on what it has left undone.
//!
//! A receive ring would save a system call for each batch, but the kernel stops filling one for good
//! after a large segment that it can't describe.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;

use libc::{SOL_PACKET, SOL_SOCKET, sock_filter};
use sidelane_engine::offload::{Partial, Unfinished};

use super::sys::{check, packet_socket, set_option};

const HEARTBEAT: u32 = libc::ETH_P_802_EX1 as u32;
const BATCH: usize = 32;
/// `struct virtio_net_hdr`, which precedes a frame.
const NOTES: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const MACS: usize = 12;
const TAG: usize = 4;
/// Holds room for a tag, the notes and the longest frame. It is no multiple of a page, so that frames
/// spread over the cache.
const SLOT: usize = (1 << 16) + 192;

#[derive(Clone, Copy, PartialEq)]
enum SocketTraffic {
    /// The kernel can't describe its large segments, and drops them from a socket that asks it to.
    Sctp,
    /// With several queues they go to the first, as on a card. Its worker sends them too, so a
    /// replica that has stopped hearing them falls silent as well.
    Heartbeats,
    Rest,
}

#[derive(Clone, Copy)]
pub struct SocketSetup {
    /// The interface's index.
    pub interface: i32,
    pub queues: u16,
    pub mtu: u16,
    /// The longest frame that a packet buffer holds.
    pub room: u16,
    /// What the kernel may keep for each socket.
    pub buffer_bytes: usize,
    /// Whether the port's own frames stay out of sight of packet sockets, so that what
    /// this machine sends can be taken too.
    pub bypasses_qdisc: bool,
}

pub struct PacketSocket {
    socket: OwnedFd,
    traffic: SocketTraffic,
}

impl PacketSocket {
    /// Each queue's sockets.
    pub fn open(setup: SocketSetup) -> io::Result<Vec<Vec<Self>>> {
        let rest = Self::group(setup, SocketTraffic::Rest, setup.queues)?;
        let sctp = Self::group(setup, SocketTraffic::Sctp, setup.queues)?;
        let mut queues: Vec<_> = rest.into_iter().zip(sctp).map(|(a, b)| vec![a, b]).collect();
        if setup.queues > 1 {
            queues[0].extend(Self::group(setup, SocketTraffic::Heartbeats, 1)?);
        }
        Ok(queues)
    }

    /// Sockets among which the kernel spreads the flows.
    fn group(setup: SocketSetup, traffic: SocketTraffic, count: u16) -> io::Result<Vec<Self>> {
        let mut sockets = Vec::new();
        let mut group = None;
        for _ in 0..count {
            let socket = Self::bind(setup, traffic)?;
            if count > 1 {
                group = Some(socket.join(group)?);
            }
            sockets.push(socket);
        }
        // Only now, or each would have got its own copy of a frame.
        sockets.iter().try_for_each(|socket| socket.filter(&mut program(setup, traffic)))?;
        Ok(sockets)
    }

    fn bind(setup: SocketSetup, traffic: SocketTraffic) -> io::Result<Self> {
        let this = Self { socket: packet_socket()?, traffic };
        this.filter(&mut [statement(libc::BPF_RET, 0)])?;
        let socket = &this.socket;
        set_option(socket, SOL_PACKET, libc::PACKET_AUXDATA, 1)?;
        set_option(socket, SOL_PACKET, libc::PACKET_VNET_HDR, i32::from(this.has_notes()))?;
        let bytes = i32::try_from(setup.buffer_bytes).unwrap_or(i32::MAX);
        // A user namespace is held to net.core.rmem_max.
        set_option(socket, SOL_SOCKET, libc::SO_RCVBUFFORCE, bytes)
            .or_else(|_| set_option(socket, SOL_SOCKET, libc::SO_RCVBUF, bytes))?;
        // SAFETY: the address is plain data, and the kernel is told its size.
        unsafe {
            let address = libc::sockaddr_ll {
                sll_family: libc::AF_PACKET as u16,
                sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
                sll_ifindex: setup.interface,
                ..std::mem::zeroed()
            };
            let length = size_of_val(&address) as libc::socklen_t;
            check(libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length))?;
        }
        Ok(this)
    }

    fn has_notes(&self) -> bool {
        self.traffic == SocketTraffic::Rest
    }

    /// Joins a group or founds one, and gives its id.
    fn join(&self, group: Option<u16>) -> io::Result<u16> {
        let founding = if group.is_none() { libc::PACKET_FANOUT_FLAG_UNIQUEID } else { 0 };
        let mode = libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_ROLLOVER | founding;
        let value = mode << 16 | u32::from(group.unwrap_or(0));
        set_option(&self.socket, SOL_PACKET, libc::PACKET_FANOUT, value)?;
        self.words(libc::PACKET_FANOUT).map(|[value]| value as u16)
    }

    fn filter(&self, program: &mut [sock_filter]) -> io::Result<()> {
        let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        set_option(&self.socket, SOL_SOCKET, libc::SO_ATTACH_FILTER, program)
    }

    fn words<const N: usize>(&self, option: libc::c_int) -> io::Result<[u32; N]> {
        let mut words = [0; N];
        let mut length = size_of_val(&words) as libc::socklen_t;
        let (socket, target) = (self.socket.as_raw_fd(), words.as_mut_ptr().cast());
        // SAFETY: the kernel is told the array's size.
        check(unsafe { libc::getsockopt(socket, SOL_PACKET, option, target, &mut length) })?;
        Ok(words)
    }

    /// The frames that found its buffer full since the last call.
    pub fn take_missed(&self) -> u64 {
        self.words(libc::PACKET_STATISTICS).map_or(0, |[_, missed]| missed.into())
    }
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// The classic BPF that passes this traffic. It sees frames without their VLAN tag.
fn program(setup: SocketSetup, traffic: SocketTraffic) -> [sock_filter; 16] {
    use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_LEN, BPF_RET};
    let (sctp, heartbeats, rest, nothing) = (12, 13, 14, 15);
    let outgoing = if setup.bypasses_qdisc { 2 } else { nothing };
    let load = |size, at| statement(BPF_LD | size | BPF_ABS, at);
    let jump = |from: u8, test, value, yes: u8, no: u8| sock_filter {
        jt: yes - from - 1,
        jf: no - from - 1,
        ..statement(BPF_JMP | test, value)
    };
    let pass = |kind| statement(BPF_RET, if kind == traffic { u32::MAX } else { 0 });
    [
        load(BPF_B, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE).cast_unsigned()),
        jump(1, BPF_JEQ, libc::PACKET_OUTGOING.into(), outgoing, 2),
        statement(BPF_LD | BPF_LEN, 0),
        jump(3, BPF_JGE, 24, 4, rest),
        load(BPF_H, 12),
        jump(5, BPF_JEQ, libc::ETH_P_IP as u32, 6, 8),
        // IPv4's protocol.
        load(BPF_B, 23),
        jump(7, BPF_JEQ, libc::IPPROTO_SCTP as u32, sctp, rest),
        jump(8, BPF_JEQ, libc::ETH_P_IPV6 as u32, 9, 11),
        // IPv6's next header.
        load(BPF_B, 20),
        jump(10, BPF_JEQ, libc::IPPROTO_SCTP as u32, sctp, rest),
        jump(11, BPF_JEQ, HEARTBEAT, if setup.queues > 1 { heartbeats } else { rest }, rest),
        pass(SocketTraffic::Sctp),
        pass(SocketTraffic::Heartbeats),
        pass(SocketTraffic::Rest),
        statement(BPF_RET, 0),
    ]
}

#[derive(Clone, Copy)]
#[repr(C)]
struct ControlMessage {
    header: libc::cmsghdr,
    data: libc::tpacket_auxdata,
}

/// The frames of one system call. The messages point into the other fields' allocations.
pub struct RxBatch {
    bytes: Vec<u8>,
    controls: Vec<ControlMessage>,
    _vectors: Vec<libc::iovec>,
    messages: Vec<libc::mmsghdr>,
    has_notes: bool,
    unread: Range<usize>,
}

// SAFETY: its pointers lead only to what it owns.
unsafe impl Send for RxBatch {}

/// A frame of a batch.
pub struct RxFrame {
    bytes: Range<usize>,
    pub unfinished: Unfinished,
}

impl RxBatch {
    pub fn new() -> Self {
        // SAFETY: all three are plain data.
        let (control, vector, message): (ControlMessage, _, _) = unsafe { std::mem::zeroed() };
        let (mut bytes, mut controls) = (vec![0_u8; BATCH * SLOT], vec![control; BATCH]);
        let mut vectors: Vec<libc::iovec> = vec![vector; BATCH];
        let mut messages: Vec<libc::mmsghdr> = vec![message; BATCH];
        for (index, (message, vector)) in messages.iter_mut().zip(&mut vectors).enumerate() {
            vector.iov_base = bytes.as_mut_ptr().wrapping_add(index * SLOT + TAG).cast();
            vector.iov_len = SLOT - TAG;
            let header = &mut message.msg_hdr;
            (header.msg_iov, header.msg_iovlen) = (vector, 1);
            header.msg_control = controls.as_mut_ptr().wrapping_add(index).cast();
            header.msg_controllen = size_of::<ControlMessage>();
        }
        Self { bytes, controls, _vectors: vectors, messages, has_notes: false, unread: 0..0 }
    }

    /// Replaces the frames by those that wait at the socket, and tells whether more may. The error
    /// `InvalidInput` stands for a frame that the kernel could not describe.
    pub fn refill(&mut self, socket: &PacketSocket) -> io::Result<bool> {
        (self.has_notes, self.unread) = (socket.has_notes(), 0..0);
        let (socket, messages) = (socket.socket.as_raw_fd(), self.messages.as_mut_ptr());
        // SAFETY: each message points to a slot and a control of its own, and has their sizes.
        let count = check(unsafe {
            libc::recvmmsg(socket, messages, BATCH as u32, libc::MSG_DONTWAIT, null_mut())
        })?;
        self.unread = 0..count as usize;
        Ok(count as usize == BATCH)
    }

    /// The next frame, with its VLAN tag back in place.
    pub fn pop(&mut self) -> Option<RxFrame> {
        let index = self.unread.next()?;
        let (slot, extra) = (index * SLOT + TAG, self.controls[index].data);
        let message = &mut self.messages[index];
        message.msg_hdr.msg_controllen = size_of::<ControlMessage>();
        let untagged = if self.has_notes { slot + NOTES } else { slot };
        let mut bytes = untagged..slot + message.msg_len as usize;
        let [flags, kind, _, _, s0, s1, c0, c1, f0, f1] =
            *self.bytes[slot..].first_chunk::<NOTES>()?;
        if extra.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
            let kind = match extra.tp_status & libc::TP_STATUS_VLAN_TPID_VALID {
                0 => libc::ETH_P_8021Q as u16,
                _ => extra.tp_vlan_tpid,
            };
            self.bytes.copy_within(bytes.start..bytes.start + MACS, bytes.start - TAG);
            bytes.start -= TAG;
            let tag = [kind, extra.tp_vlan_tci].map(u16::to_be_bytes);
            self.bytes[bytes.start + MACS..][..TAG].copy_from_slice(tag.as_flattened());
        }
        let unfinished = if self.has_notes {
            let word = |first, second| usize::from(u16::from_ne_bytes([first, second]));
            let start = word(c0, c1) + (untagged - bytes.start);
            let checksum = Partial { start, field: word(f0, f1) };
            Unfinished {
                checksum: (flags & NEEDS_CHECKSUM != 0).then_some(checksum),
                segment: (kind != 0).then(|| word(s0, s1)),
            }
        } else {
            let is_partial = extra.tp_status & libc::TP_STATUS_CSUMNOTREADY != 0;
            let checksum = is_partial.then(|| Partial::of(&self.bytes[bytes.clone()])).flatten();
            Unfinished { checksum, segment: None }
        };
        Some(RxFrame { bytes, unfinished })
    }

    /// Valid until the next refill.
    pub fn frame(&self, arrival: &RxFrame) -> &[u8] {
        &self.bytes[arrival.bytes.clone()]
    }
}

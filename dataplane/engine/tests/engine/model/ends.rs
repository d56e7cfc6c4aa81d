//! A client and its server: what each sends, what it must see, and how long it may be silent.

use std::net::SocketAddr;

use fastrand::Rng;
use sidelane_api::config::Protocol::{Sctp, Tcp, Udp};
use sidelane_api::messages::ConnectionRow;

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Client,
    Server,
    /// It uses the client's address and port, and neither end takes its packets for good.
    Stranger,
}

#[derive(Clone, Debug)]
pub struct Packet {
    pub connection: usize,
    pub sender: Sender,
    pub message: Message,
}

impl Packet {
    /// Whether it can be held up or doubled. A stray SYN is sent at a moment when it does no harm.
    pub fn may_linger(&self) -> bool {
        self.sender != Sender::Stranger
    }
}

type Sent = Option<(Sender, Message)>;

pub struct Connection {
    kind: Kind,
    /// The client's data.
    request: Message,
    /// As the server got the packet that opened it.
    seen: Option<Message>,
    /// The client has the server's half of the handshake.
    is_accepted: bool,
    /// The server has all of the handshake, or for UDP a second datagram has passed.
    is_proven: bool,
    /// Whose FIN or ABORT has arrived: the client's, and the server's.
    finished: [bool; 2],
    /// A stray packet has passed, and no traffic since.
    is_shaken: bool,
    /// When the balancer last saw its traffic.
    heard: u64,
    has_second_path: bool,
    is_end_checked: bool,
}

impl Connection {
    pub fn new(kind: Kind, client: u32) -> Self {
        Self::of(kind, kind.message(client))
    }

    fn of(kind: Kind, request: Message) -> Self {
        Self {
            kind,
            request,
            seen: None,
            is_accepted: kind.protocol == Udp,
            is_proven: false,
            finished: [false; 2],
            is_shaken: false,
            heard: 0,
            has_second_path: false,
            is_end_checked: false,
        }
    }

    pub fn backend(&self) -> Option<u8> {
        self.seen.as_ref().map(|seen| seen.link.to.0[5])
    }

    pub fn is_proven(&self) -> bool {
        self.is_proven
    }

    pub fn is_over(&self) -> bool {
        self.finished == [true; 2] || self.kind.protocol == Sctp && self.finished != [false; 2]
    }

    /// Whether it has been silent for longer than the manual promises to wait.
    pub fn has_lapsed(&self, now: u64) -> bool {
        let seconds = match self.kind.protocol {
            Udp => 300,
            Sctp if !self.is_proven || self.is_over() => 60,
            _ if !self.is_proven || self.is_shaken || self.is_over() => 240,
            _ => 6 * 3600,
        };
        // The schedule's next step may take a few seconds, and a repeated SYN costs a few.
        self.seen.is_some() && now - self.heard > (seconds - 8) * 1000
    }

    fn second_address(&self) -> SocketAddr {
        SocketAddr::new(self.kind.family.client(50_000).ip(), self.request.from.port())
    }

    fn of_client(&self, step: Step) -> Sent {
        Some((Sender::Client, self.request.with(step)))
    }

    fn of_server(&self, step: Step) -> Sent {
        // The rig has no INIT ACK, and the balancer needs none.
        let step = if (self.kind.protocol, step) == (Sctp, Step::Open) { Step::Data } else { step };
        Some((Sender::Server, self.seen.as_ref()?.reply().with(step)))
    }

    /// What either end, or a stranger, sends unprompted. `is_quiet` if nothing is under way.
    pub fn act(&mut self, rng: &mut Rng, now: u64, is_quiet: bool, may_open: bool) -> Sent {
        let protocol = self.kind.protocol;
        if self.is_over() {
            if is_quiet && may_open && rng.u8(..3) == 0 {
                // From the same port.
                *self = Self::of(
                    self.kind,
                    Message { tag: self.request.tag + (1 << 20), ..self.request.clone() },
                );
            }
            return None;
        } else if !self.is_proven {
            let step = if self.is_accepted { Step::Data } else { Step::Open };
            return self.of_client(step).filter(|_| is_quiet && may_open);
        }
        let is_busy = is_quiet && !self.is_shaken && now - self.heard < 3000;
        let stray =
            |step, tag| Some((Sender::Stranger, Message { tag, ..self.request.with(step) }));
        match (rng.u8(..100), protocol) {
            (0..10, Sctp) => Some((
                Sender::Client,
                Message { from: self.second_address(), ..self.request.clone() },
            )),
            (0..35, _) => self.of_client(Step::Data),
            (35..60, _) => self.of_server(Step::Data),
            (60..65, Tcp | Sctp) if is_quiet => self.of_client(Step::Close),
            (65..70, Tcp | Sctp) if is_quiet => self.of_server(Step::Close),
            (70..76, Tcp) if self.finished == [false; 2] && is_quiet => stray(Step::Reset, 7),
            (70..76, Sctp) => stray(Step::Close, 7),
            (76..82, Tcp) if self.finished == [false; 2] && is_busy => stray(Step::Open, 7),
            _ => None,
        }
    }

    /// Checks what has become of a packet, and gives the answer. `arrived` is `None` if it has
    /// bypassed the balancer. `newest` is the backend and port that new flows must reach.
    pub fn receive(
        &mut self,
        packet: &Packet,
        arrived: Option<Message>,
        now: u64,
        newest: (u8, u16),
    ) -> Sent {
        let (step, protocol) = (packet.message.step, self.kind.protocol);
        let passed = arrived.is_some();
        match (packet.sender, arrived) {
            (Sender::Server, Some(arrived)) => {
                assert_eq!(arrived.from, self.request.to, "{packet:?}");
                assert!(
                    [self.request.from, self.second_address()].contains(&arrived.to),
                    "{packet:?}"
                );
            }
            (_, Some(arrived)) => self.check_request(arrived, newest),
            (_, None) => {}
        }
        if packet.sender == Sender::Stranger {
            self.is_shaken |= protocol == Tcp;
            return None;
        }
        self.has_second_path |= packet.message.from == self.second_address();
        self.is_shaken |= step == Step::Open && self.is_proven && packet.sender == Sender::Client;
        let is_first = self.heard == 0;
        let is_from_client = packet.sender == Sender::Client;
        // Under NAT, SCTP's timeouts follow the client alone, which acknowledges all data.
        if is_first || passed && step != Step::Open && (is_from_client || protocol != Sctp) {
            (self.heard, self.is_shaken) = (now, false);
        }
        match (protocol, step, is_from_client) {
            _ if self.is_over() => None,
            (Udp, ..) => {
                self.is_proven |= !is_first && passed;
                None
            }
            (_, Step::Open, true) => self.of_server(Step::Open).filter(|_| !self.is_accepted),
            (_, Step::Close, _) => {
                self.finished[usize::from(!is_from_client)] = true;
                let ack = if is_from_client {
                    self.of_server(Step::Data)
                } else {
                    self.of_client(Step::Data)
                };
                ack.filter(|_| protocol == Tcp)
            }
            (_, _, true) => {
                self.is_proven = true;
                None
            }
            (_, _, false) => {
                self.is_accepted = true;
                self.of_client(Step::Data)
            }
        }
    }

    fn check_request(&mut self, arrived: Message, (newest, port): (u8, u16)) {
        let is_multihomed = self.kind.protocol == Sctp && !self.kind.mode.is_nat();
        let way = |it: &Message| {
            (it.link.to, it.to, it.from.port(), Some(it.from.ip()).filter(|_| !is_multihomed))
        };
        let is_newest = (arrived.link.to, arrived.to.port()) == (backend_mac(newest), port);
        match &self.seen {
            None => assert!(is_newest, "a new flow went to {arrived:?}"),
            // Until it is accepted, the client doesn't mind where its attempts go.
            Some(seen) if !self.is_accepted && way(seen) != way(&arrived) => {
                assert!(is_newest || arrived.to.port() == port, "an attempt went to {arrived:?}");
            }
            Some(seen) if self.kind.protocol == Udp && seen.to.port() != port => {
                assert_eq!((arrived.link.to, arrived.to.port()), (seen.link.to, port));
            }
            Some(seen) => return assert_eq!(way(&arrived), way(seen), "{arrived:?}"),
        }
        self.seen = Some(arrived);
    }

    pub fn has_just_ended(&self) -> bool {
        let was_seen = self.finished[0] || self.kind.mode.is_nat();
        self.is_over() && was_seen && !self.is_end_checked
    }

    pub fn check_ended(&mut self, rows: &[ConnectionRow]) {
        self.is_end_checked = true;
        let is_its = |row: &&ConnectionRow| {
            let is_second = self.has_second_path && row.client == self.second_address();
            row.network == network(None).name && (row.client == self.request.from || is_second)
        };
        let states: Vec<_> = rows.iter().filter(is_its).map(|row| &row.state).collect();
        assert!(states.iter().all(|state| *state == "closed"), "{:?}: {states:?}", self.request);
    }
}

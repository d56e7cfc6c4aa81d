//! What the balancer answers itself: ARP, NDP, pings, refusals and errors.

use std::net::{IpAddr, Ipv6Addr};

use sidelane_api::config::{Mac, Protocol};

use super::ROOM;
use super::general::{GeneralPath, Handled, Sent};
use super::limits::AnswerClass;
use crate::DropReason::{self, NeighborMessage, NoBackend, NoBuffer, RateLimited};
use crate::neighbor_table::{Claim, Echo, Event, Neighbor};
use crate::wire::address::{Address, is_unicast};
use crate::wire::ip::{Datagram, Layout};
use crate::wire::sctp::{self, Chunk, Summary};
use crate::wire::transport::Flow;
use crate::wire::{Frame, arp, ethernet, icmp, ndp, tcp};
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    pub fn reply_link(&self) -> ethernet::Header {
        self.link.reply(self.network.mac.mac())
    }

    /// Sends `frame` in the packet's place.
    pub fn answer(&mut self, frame: &Frame) -> Handled {
        *self.packet = self.pool.allocate(frame.len()).ok_or(NoBuffer)?;
        self.packet.head_mut().copy_from_slice(frame);
        Ok(Sent::Answered)
    }

    /// Whether such an answer may go to the datagram's source now.
    pub fn may_answer<A: Address>(&mut self, datagram: &Datagram<A>, answer: AnswerClass) -> bool {
        [datagram.source, datagram.destination]
            .into_iter()
            .all(|address| is_unicast(address.into()))
            && !datagram.is_later_fragment()
            && self.scratch.limits.allows(self.network.id, answer, self.cx.now)
    }

    /// Whether this replica is the one that answers ARP and NDP for the address.
    fn claims<A: Address>(&self, address: A) -> bool {
        let (claims, network) = (&self.cx.tables.claims, self.network.id);
        self.role(address).is_claimed
            && (self.cx.neighbors.exchange.claims_hold(self.cx.now)
                || !claims.is_shared(network, address.into()))
            && claims.allows(network, address.into())
    }

    pub fn arp(&mut self) -> Handled {
        let message = arp::Message::parse(&self.packet.head()[self.link.length()..])?;
        let asks_us =
            message.is_request && message.sender != message.target && self.claims(message.target);
        let claim =
            Claim { mac: Some(message.sender_mac), overrides: true, confirms: true, asks_us };
        self.heard(message.sender.into(), claim);
        if !message.is_request {
            self.echo(message.sender.into());
        }
        if asks_us {
            self.answer(&arp::reply(self.reply_link(), &message))
        } else {
            Err(NeighborMessage.into())
        }
    }

    pub fn ndp(&mut self, datagram: &Datagram<Ipv6Addr>) -> Handled {
        let message = ndp::Message::parse(datagram, self.packet.head())?;
        let role = self.role(message.target);
        let asks_us = message.is_solicitation && self.claims(message.target);
        let ndp::Message { mac, overrides, is_solicited: confirms, .. } = message;
        if message.is_solicitation {
            let claim = Claim { mac, overrides: true, confirms: false, asks_us };
            self.heard(datagram.source.into(), claim);
        } else {
            self.heard(message.target.into(), Claim { mac, overrides, confirms, asks_us });
            if confirms {
                self.echo(message.target.into());
            }
        }
        if !asks_us {
            return Err(NeighborMessage.into());
        }
        let asker = Some(datagram.source).filter(|source| !source.is_unspecified());
        self.answer(&ndp::advertisement(self.reply_link(), message.target, asker, role.is_own))
    }

    fn heard(&self, address: IpAddr, claim: Claim) {
        let is_anothers = |mac: Mac| mac.is_unicast() && mac != self.network.mac.mac();
        if is_unicast(address) && claim.mac.map_or(claim.confirms, is_anothers) {
            let neighbor = Neighbor { network: self.network.id, address };
            self.cx.neighbors.report(Event::Heard(neighbor, claim));
        }
    }

    fn echo(&self, address: IpAddr) {
        self.cx.neighbors.echo(Echo::Neighbor(Neighbor { network: self.network.id, address }));
    }

    pub fn ping<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        if !self.role(datagram.destination).is_ours() {
            return Err(DropReason::UnknownVip.into());
        }
        self.check_sender(datagram)?;
        // A source route would have to be reversed, and AH computed anew.
        if datagram.sealed || !is_unicast(datagram.source.into()) {
            return Err(DropReason::UnsupportedIcmp.into());
        }
        if !self.may_answer(datagram, AnswerClass::Ping) {
            return Err(RateLimited.into());
        }
        icmp::answer_ping(self.packet.head_mut(), datagram);
        ethernet::readdress(self.packet.head_mut(), self.link.source.into(), self.network.mac);
        Ok(Sent::Answered)
    }

    /// Tells a client that the service has no backend, as a closed port would.
    pub fn refuse<A: Address>(&mut self, datagram: &Datagram<A>, flow: &Flow<A>) -> Handled {
        let refusal = self.refusal(datagram, flow).ok_or(NoBackend)?;
        self.answer(&refusal)
    }

    /// The same for a packet that counts as dropped.
    pub fn send_refusal<A: Address>(&mut self, datagram: &Datagram<A>, flow: &Flow<A>) {
        if self.out.len() < ROOM
            && let Some(refusal) = self.refusal(datagram, flow)
            && let Some(mut packet) = self.pool.allocate(refusal.len())
        {
            packet.head_mut().copy_from_slice(&refusal);
            self.out.push(packet);
            self.cx.counters.generated.add(1);
        }
    }

    /// What a closed port would answer, if that may be sent.
    fn refusal<A: Address>(&mut self, datagram: &Datagram<A>, flow: &Flow<A>) -> Option<Frame> {
        let (link, header) = (self.reply_link(), datagram.payload_in(self.packet.head()));
        let refusal = match flow.protocol {
            Protocol::Udp => {
                return self.complaint(
                    datagram,
                    icmp::Error::PortUnreachable,
                    AnswerClass::Refusal,
                );
            }
            Protocol::Tcp => tcp::reset(link, *flow, header, datagram.end - datagram.payload),
            Protocol::Sctp => match Summary::of(header).chunk {
                Chunk::Init(tag) => Some(sctp::abort(link, *flow, tag)),
                _ => None,
            },
        };
        refusal.filter(|_| self.may_answer(datagram, AnswerClass::Refusal))
    }

    pub fn time_exceeded<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        let error = self.complaint(datagram, icmp::Error::TimeExceeded, AnswerClass::TimeExceeded);
        self.answer(&error.ok_or(DropReason::TtlExpired)?)
    }

    pub fn too_big<A: Address>(&mut self, datagram: &Datagram<A>, mtu: usize) -> Handled {
        let error = self.complaint(datagram, icmp::Error::TooBig { mtu }, AnswerClass::TooBig);
        self.answer(&error.ok_or(DropReason::TooBig)?)
    }

    /// The ICMP error about a datagram, if one may be sent. It comes from the address that the sender
    /// has tried to reach, or else from the balancer's own.
    fn complaint<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        error: icmp::Error,
        answer: AnswerClass,
    ) -> Option<Frame> {
        // The only ICMP that gets this far is an error, and no error is answered.
        if datagram.protocol == Layout::<A>::ICMP || !self.may_answer(datagram, answer) {
            return None;
        }
        let own = self
            .network
            .asker(datagram.source)
            .filter(|_| !self.role(datagram.destination).is_ours());
        let sender = own.unwrap_or(datagram.destination);
        Some(icmp::error(self.reply_link(), sender, error, datagram, self.packet.head()))
    }
}

//! TCP, UDP and SCTP on the general path, first fragments included.

use sidelane_api::config::Protocol;

use super::general::{GeneralPath, Handled, Sent};
use super::limits::AnswerClass;
use crate::DropReason::{
    NoBackend, NoBuffer, NoConnection, Truncated, TtlExpired, UnknownPort, UnknownVip,
    Untranslatable,
};
use crate::conntrack::Tagged;
use crate::packet::pieces_from;
use crate::snapshot::Frontend;
use crate::steer::fragment::FragmentRecord;
use crate::steer::sctp::{self as sctp_path, MOST_ADDRESSES, SctpPath};
use crate::steer::sctp_nat::{self, Addresses, Legs};
use crate::steer::{Plan, Stop, flow, nat};
use crate::wire::address::Address;
use crate::wire::icmp;
use crate::wire::ip::{Datagram, Layout};
use crate::wire::sctp::{self, Chunk, Summary};
use crate::wire::translate::{self, Passage};
use crate::wire::transport::{self, Flow};
use crate::wire::tunnel::entropy;
use crate::{Packet, Pool};

/// A plan, and the addresses to list if the packet is an INIT or INIT ACK under NAT.
type Steered<'a, A> = (Plan<'a, A>, Option<Addresses>);

impl<'a, L: Pool> GeneralPath<'a, L> {
    pub fn transport<A: Address>(&mut self, datagram: &Datagram<A>, protocol: Protocol) -> Handled {
        let header = datagram.payload_in(self.packet.head());
        let flow = Flow::of(datagram, self.packet.head())
            .filter(|_| header.len() >= transport::least_length(protocol));
        let flow = flow.ok_or(Truncated)?;
        let (plan, relisted) = match self.cx.tables.index.frontend_of(self.network.id, &flow) {
            Some(frontend) if frontend.mode.is_nat() && datagram.hops <= 1 => {
                return self.complain(
                    datagram,
                    icmp::Error::TimeExceeded,
                    AnswerClass::TimeExceeded,
                    TtlExpired,
                );
            }
            Some(frontend) => match self.steer_request(datagram, frontend, &flow) {
                Err(Stop::Drop(NoBackend)) => return self.refuse(datagram, &flow),
                steered => steered?,
            },
            None => match self.steer_reply(datagram, &flow) {
                Err(stop @ Stop::Drop(NoConnection | UnknownPort | UnknownVip)) => {
                    return self.answer_to_opening(datagram, &flow).unwrap_or(Err(stop));
                }
                steered => steered?,
            },
        };
        let hop = self.next_hop(&plan)?;

        let record = datagram
            .fragment
            .map(|fragment| FragmentRecord::new(self.cx, self.network.id, datagram, fragment));
        let Some(translation) = plan.translation else {
            // A first fragment that is too big for its tunnel takes the others with it.
            let sent = self.send(datagram, &plan, hop, entropy(&flow))?;
            if let (Some(record), Sent::Forwarded) = (record, sent) {
                record.start(&plan, entropy(&flow));
                self.scratch.wake = Some(record.hash());
            }
            return Ok(sent);
        };

        let mut datagram = *datagram;
        if let Some(addresses) = relisted {
            self.relist(&mut datagram, &addresses)?;
        }
        let mut length = datagram.end - datagram.payload;
        if let Some((record, fragment)) = record.zip(datagram.fragment) {
            if protocol == Protocol::Sctp && translation.ports != flow.ports {
                length = self.whole_length(&record)?;
            }
            // Datagrams from many sources now have one, and their ids must not collide.
            let id = if translation.source == flow.source {
                fragment.id
            } else {
                self.scratch.ids.next()
            };
            datagram.set_fragment_id(self.packet.head_mut(), record.start(&plan, id));
            self.scratch.wake = Some(record.hash());
        }
        let bytes = &mut self.packet.head_mut()[datagram.start..];
        translate::flow(
            bytes,
            datagram.payload - datagram.start,
            &translation,
            Passage::Routed,
            length,
        );
        self.send(&datagram, &plan, hop, 0)
    }

    fn steer_request<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        frontend: &'a Frontend,
        flow: &Flow<A>,
    ) -> Result<Steered<'a, A>, Stop> {
        let (cx, header) = (self.cx, datagram.payload_in(self.packet.head()));
        if frontend.mode.is_nat() {
            check_translatable(datagram, flow, header)?;
        }
        let backend = if !cx.tables.service(frontend.service).config.tracking() {
            cx.choose(frontend, flow)?
        } else if flow.protocol == Protocol::Sctp {
            let summary = Summary::of(header);
            let listed = listed(summary, header);
            let sctp_path::SteeredPath { binding, meta, opens } =
                SctpPath::new(cx, frontend, *flow).steer(
                    summary,
                    listed.as_deref().unwrap_or_default(),
                    self.may_wait_for_peers(frontend),
                )?;
            if frontend.mode.is_nat() {
                let legs = Legs::new(
                    cx,
                    frontend,
                    binding.backend,
                    binding.association.id,
                    Tagged::source_of(flow).into(),
                )?;
                if opens {
                    legs.end_if_outdated()?;
                }
                let offered = listed.as_deref().filter(|_| matches!(summary.chunk, Chunk::Init(_)));
                let plan = legs.steer(&mut self.scratch.ports, meta, offered)?;
                return Ok((plan, listed.map(|_| legs.peers())));
            }
            binding.backend
        } else if frontend.mode.is_nat() {
            let signal = transport::signal(flow.protocol, header);
            if nat::may_be_a_peers(cx, frontend, flow, || signal)
                && self.may_wait_for_peers(frontend)
            {
                return Err(Stop::Peers);
            }
            return Ok((
                nat::from_client(cx, &mut self.scratch.ports, frontend, flow, signal)?,
                None,
            ));
        } else {
            flow::track(cx, &mut self.scratch.reconnects, frontend, flow, header)?
        };
        Ok((Plan::to(frontend, backend, None), None))
    }

    fn may_wait_for_peers(&self, frontend: &Frontend) -> bool {
        self.cx.send_queue.has_peers()
            && self.hold.may_wait_for_peers(frontend.mode, self.held_since, self.cx.now)
    }

    /// Steers a packet that no service listens for.
    fn steer_reply<A: Address>(
        &self,
        datagram: &Datagram<A>,
        flow: &Flow<A>,
    ) -> Result<Steered<'a, A>, Stop> {
        let (cx, header) = (self.cx, datagram.payload_in(self.packet.head()));
        let steered = match flow.protocol {
            _ if !cx.tables.index.nat(self.network.id).any => None,
            Protocol::Sctp => self.steer_sctp_reply(flow, header)?,
            protocol => {
                let signal = Some(transport::signal(protocol, header));
                nat::from_backend(cx, self.network.id, flow, signal)?.map(|plan| (plan, None))
            }
        };
        let steered = steered.ok_or_else(|| self.role(flow.destination).stray_reason())?;
        check_translatable(datagram, flow, header)?;
        if datagram.hops <= 1 { Err(TtlExpired.into()) } else { Ok(steered) }
    }

    fn steer_sctp_reply<A: Address>(
        &self,
        flow: &Flow<A>,
        header: &[u8],
    ) -> Result<Option<Steered<'a, A>>, Stop> {
        let (cx, network, summary) = (self.cx, self.network.id, Summary::of(header));
        if let Chunk::Init(tag) = summary.chunk
            && !self.role(flow.destination).is_ours()
        {
            sctp_nat::open_from_backend(cx, network, flow, tag)?;
        }
        let Some((plan, id)) = sctp_nat::from_backend(cx, network, flow)? else {
            return Ok(None);
        };
        if summary.signal().closes() {
            sctp_nat::close(cx, &plan, id, summary)?;
        }
        let vips = |(listed, reply): (Addresses, Flow<A>)| {
            let client = Tagged::source_of(&reply.reversed()).into();
            Legs::new(cx, plan.frontend, plan.backend, id, client).map(|legs| legs.vips(&listed))
        };
        Ok(Some((plan, listed(summary, header).zip(plan.translation).map(vips).transpose()?)))
    }

    /// Replaces the packet, an INIT or INIT ACK, by one that lists these addresses.
    fn relist<A: Address>(
        &mut self,
        datagram: &mut Datagram<A>,
        addresses: &Addresses,
    ) -> Result<(), Stop> {
        let [old, new] = &mut self.scratch.buffers;
        old.clear();
        old.extend(pieces_from(&*self.packet, 0).flatten().take(datagram.end));
        new.clear();
        new.extend_from_slice(&old[..datagram.payload]);
        sctp::relist(&old[datagram.payload..], addresses, new);
        datagram.end = new.len();
        if datagram.end - datagram.start > u16::MAX.into() {
            return Err(Untranslatable.into());
        }
        Layout::<A>::set_total_length(&mut new[datagram.start..], datagram.end - datagram.start);
        *self.packet = self.pool.allocate(new.len()).ok_or(NoBuffer)?;
        self.packet.head_mut().copy_from_slice(new);
        Ok(())
    }
}

/// The addresses in an INIT or INIT ACK, and `None` for any other packet.
fn listed(summary: Summary, packet: &[u8]) -> Option<Addresses> {
    matches!(summary.chunk, Chunk::Init(_) | Chunk::InitAck(_))
        .then(|| sctp::listed_addresses(packet).take(MOST_ADDRESSES).collect())
}

fn check_translatable<A: Address>(
    datagram: &Datagram<A>,
    flow: &Flow<A>,
    header: &[u8],
) -> Result<(), Stop> {
    let hides_addresses = flow.protocol == Protocol::Sctp
        && match Summary::of(header).chunk {
            Chunk::Init(_) | Chunk::InitAck(_) => datagram.fragment.is_some(),
            chunk => chunk == Chunk::Opaque,
        };
    if datagram.sealed || hides_addresses { Err(Untranslatable.into()) } else { Ok(()) }
}

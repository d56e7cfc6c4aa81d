//! TCP, UDP and SCTP on the general path, first fragments included.

use sidelane_api::config::Protocol;

use super::forward::Payload;
use super::general::{GeneralPath, Handled, History, Sent};
use crate::DropReason::{
    ConnectionLimit, NewFlowLimit, NoBackend, NoBuffer, NoConnection, NoEgress, NotAllowed, Quota,
    SourcePortInUse, Truncated, UnknownPort, UnknownVip, Untranslatable,
};
use crate::packet::pieces_from;
use crate::snapshot::Frontend;
use crate::steer::fragment::FragmentRecord;
use crate::steer::sctp::ListedAddresses;
use crate::steer::{self, Arrival, Plan, Steered, Stop};
use crate::wire::address::Address;
use crate::wire::ip::{Datagram, Layout};
use crate::wire::sctp::{self, Chunk, Summary};
use crate::wire::translate::{self, Passage};
use crate::wire::transport::Flow;
use crate::wire::tunnel::entropy;
use crate::{Packet, Pool};

impl<'a, L: Pool> GeneralPath<'a, L> {
    pub fn transport<A: Address>(&mut self, datagram: &Datagram<A>) -> Handled {
        let flow = Flow::of_packet(datagram, self.packet.head()).ok_or(Truncated)?;
        let steered = match self.cx.tables.index.frontend_of(self.network.id, &flow) {
            Some(frontend) if frontend.mode.is_nat() && datagram.hops <= 1 => {
                // Who is shut out learns nothing.
                if frontend.is_guarded {
                    steer::check_access(self.cx, frontend, &flow, None)?;
                }
                return self.time_exceeded(datagram);
            }
            Some(frontend) => match self.steer_request(datagram, frontend, &flow) {
                Err(Stop::Drop(NoBackend)) => return self.refuse(datagram, &flow),
                steered => steered,
            },
            None => match self.steer_passing(datagram, &flow) {
                Err(
                    stop @ (Stop::Drop(NoConnection | UnknownPort | UnknownVip | NoEgress)
                    | Stop::Denied { reason: NotAllowed, .. }),
                ) => return self.answer_to_opening(datagram, &flow).unwrap_or(Err(stop)),
                steered => steered,
            },
        };
        if let Err(Stop::Denied { reason, .. }) = steered
            && matches!(reason, ConnectionLimit | NewFlowLimit | Quota | SourcePortInUse)
        {
            self.send_refusal(datagram, &flow);
        }
        let (plan, relisted) = steered?;
        let payload = Payload::Transport { flow: &flow, relisted: relisted.as_ref() };
        let sent = self.forward(*datagram, &plan, payload)?;
        // A first fragment that is too big for its way takes the others with it.
        if let (Some(fragment), None, Sent::Forwarded) =
            (datagram.fragment, plan.translation(), sent)
        {
            let record = FragmentRecord::new(self.cx, self.network.id, datagram, fragment);
            record.start(&plan, entropy(&flow));
            self.scratch.wake = Some(record.hash());
        }
        Ok(sent)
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
        let History { held_since, is_steered: is_repeat } = self.history;
        let may_wait = cx.send_queue.has_peers()
            && self.hold.may_wait_for_peers(frontend.mode, held_since, cx.now);
        let arrival = Arrival { header, sender: self.link.source.into(), may_wait, is_repeat };
        steer::from_client(cx, &mut self.scratch.steering, frontend, flow, &arrival)
    }

    /// Steers a packet that no service listens for.
    fn steer_passing<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        flow: &Flow<A>,
    ) -> Result<Steered<'a, A>, Stop> {
        let (network, header) = (self.network.id, datagram.payload_in(self.packet.head()));
        let History { held_since, is_steered: is_repeat } = self.history;
        let may_wait = held_since.is_none() && self.hold.has_room_for_peers();
        let arrival = Arrival { header, sender: self.link.source.into(), may_wait, is_repeat };
        let steered = steer::passing(self.cx, &mut self.scratch.steering, network, flow, &arrival)?;
        let steered = steered.ok_or_else(|| self.role(flow.destination).stray_reason())?;
        if steered.0.translation().is_some() || steered.1.is_some() {
            check_translatable(datagram, flow, header)?;
        }
        Ok(steered)
    }

    /// Makes a packet of `flow` one of `to`.
    pub fn translate_transport<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        plan: &Plan<A>,
        flow: &Flow<A>,
        to: &Flow<A>,
    ) -> Result<(), Stop> {
        let mut length = datagram.end - datagram.payload;
        if let Some(fragment) = datagram.fragment {
            let record = FragmentRecord::new(self.cx, self.network.id, datagram, fragment);
            if flow.protocol == Protocol::Sctp && to.ports != flow.ports {
                length = self.whole_length(&record)?;
            }
            // Datagrams from many sources now have one, and their ids must not collide.
            let id = if to.source == flow.source { fragment.id } else { self.scratch.ids.next() };
            datagram.set_fragment_id(self.packet.head_mut(), record.start(plan, id));
            self.scratch.wake = Some(record.hash());
        }
        let bytes = &mut self.packet.head_mut()[datagram.start..];
        translate::flow(bytes, datagram.payload - datagram.start, to, Passage::Routed, length);
        Ok(())
    }

    /// Replaces the packet, an INIT or INIT ACK, by one that lists these addresses.
    pub fn relist<A: Address>(
        &mut self,
        datagram: &mut Datagram<A>,
        addresses: &ListedAddresses,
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

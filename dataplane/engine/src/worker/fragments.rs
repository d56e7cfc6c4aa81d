//! Fragments that have no transport header. They follow the first, and wait for it if need be.

use super::forward::Payload;
use super::general::{GeneralPath, Handled};
use crate::DropReason::UnknownVip;
use crate::steer::Stop;
use crate::steer::fragment::FragmentRecord;
use crate::wire::address::Address;
use crate::wire::ip::{Datagram, Fragment};
use crate::wire::translate::{self, Passage};
use crate::wire::transport::Flow;
use crate::{Packet, Pool};

impl<L: Pool> GeneralPath<'_, L> {
    pub fn later_fragment<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        fragment: Fragment,
    ) -> Handled {
        self.check_sender(datagram)?;
        let record = FragmentRecord::new(self.cx, self.network.id, datagram, fragment);
        let Some((plan, mark)) = record.find() else {
            if !self.role(datagram.destination).is_ours()
                && !self.cx.tables.index.transit(self.network.id).from_backends
            {
                return Err(UnknownVip.into());
            }
            let total = (!fragment.more).then_some(fragment.offset + fragment.length);
            return Err(Stop::Fragment { datagram: record.hash(), total });
        };
        self.forward(*datagram, &plan, Payload::LaterFragment { record: &record, mark })
    }

    /// Gives a later fragment the id and the addresses that its first got.
    pub fn translate_fragment<A: Address>(
        &mut self,
        datagram: &Datagram<A>,
        id: u32,
        to: &Flow<A>,
    ) {
        let frame = self.packet.head_mut();
        datagram.set_fragment_id(frame, id);
        let header = &mut frame[datagram.start..];
        translate::addresses(header, to.source, to.destination, Passage::Routed);
    }

    /// The length of a fragmented datagram's payload, which only its last fragment tells. Changing
    /// an SCTP packet's ports changes its checksum by an amount that depends on it.
    pub fn whole_length<A: Address>(&self, record: &FragmentRecord<A>) -> Result<usize, Stop> {
        let total = self.hold.fragments_of(record.hash()).find_map(|held| match held.awaits {
            Stop::Fragment { total, .. } => total,
            _ => None,
        });
        total.ok_or(Stop::Fragment { datagram: record.hash(), total: None })
    }
}

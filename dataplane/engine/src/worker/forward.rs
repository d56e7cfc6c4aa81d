//! Carries out a plan on the general path. The burst path's counterpart is `burst/rewrite.rs`.

use super::general::{GeneralPath, Handled, Sent};
use crate::steer::fragment::FragmentRecord;
use crate::steer::sctp::ListedAddresses;
use crate::steer::{Plan, Rewrite};
use crate::wire::address::Address;
use crate::wire::ethernet;
use crate::wire::ip::Datagram;
use crate::wire::transport::Flow;
use crate::wire::tunnel::entropy;
use crate::{Packet, Pool};

/// What a datagram carries, which decides how it is translated.
pub enum Payload<'a, A> {
    /// TCP, UDP or SCTP, or the first fragment of it.
    Transport { flow: &'a Flow<A>, relisted: Option<&'a ListedAddresses> },
    /// With the mark that its first fragment got.
    LaterFragment { record: &'a FragmentRecord<'a, A>, mark: u32 },
    /// An ICMP error, with the flow that it travels with.
    Error { flow: &'a Flow<A>, quoted: &'a Datagram<A> },
}

impl<L: Pool> GeneralPath<'_, L> {
    /// Rewrites the packet and addresses it to its next hop. If that is unknown, nothing changes.
    #[inline]
    pub fn forward<A: Address>(
        &mut self,
        mut datagram: Datagram<A>,
        plan: &Plan<A>,
        payload: Payload<A>,
    ) -> Handled {
        let hop = self.cx.next_hop(self.network, plan)?;
        let entropy = match payload {
            Payload::Transport { flow, .. } | Payload::Error { flow, .. } => entropy(flow),
            Payload::LaterFragment { record, mark } => {
                record.pass();
                mark
            }
        };
        match (&plan.rewrite, payload) {
            (Rewrite::Nothing, _) => {}
            (Rewrite::Tunnel, _) => {
                if self.tunnel(&datagram, plan, hop, entropy)? == Sent::Answered {
                    return Ok(Sent::Answered);
                }
            }
            (Rewrite::Nat(to) | Rewrite::NatReply(to), payload) => match payload {
                Payload::Transport { flow, relisted } => {
                    if let Some(addresses) = relisted {
                        self.relist(&mut datagram, addresses)?;
                    }
                    self.translate_transport(&datagram, plan, flow, to)?;
                }
                Payload::LaterFragment { mark, .. } => {
                    self.translate_fragment(&datagram, mark, to)?
                }
                Payload::Error { flow, quoted } => {
                    let keeps_sender = !plan.is_reply() && to.source == flow.source;
                    self.translate_error(&datagram, quoted, to, keeps_sender)?;
                }
            },
        }
        ethernet::readdress(self.packet.head_mut(), hop, self.network.mac);
        if !plan.is_reply() {
            self.cx.counters.traffic().count(plan.backend, datagram.end - datagram.start);
        }
        Ok(Sent::Forwarded)
    }
}

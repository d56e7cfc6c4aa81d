//! Opens a translated flow in steps, each of which the burst path takes for many packets at once.

use super::{ServicePort, plan, reply_place};
use crate::conntrack::{FullKey, Signal, Tagged};
use crate::snapshot::Frontend;
use crate::steer::Context;
use crate::steer::ports::PortSearch;
use crate::table::{Meta, Place};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// How a client's packet is going to be translated.
#[derive(Clone, Copy)]
pub struct NatChoice<'a, A> {
    frontend: &'a Frontend,
    client: Tagged<A>,
    translation: Flow<A>,
    /// What both entries will say, for a flow that seems to have none.
    meta: Option<Meta>,
}

impl<'a, A: Address> NatChoice<'a, A> {
    /// For a new flow, this takes the choice of a port and a backend. A flow that has one `by_hash`
    /// is taken to be new.
    #[inline(always)]
    pub fn new(
        cx: &Context,
        search: &mut PortSearch,
        service_port: &ServicePort<'a, A>,
        flow: &Flow<A>,
        signal: Signal,
        by_hash: Option<u32>,
    ) -> Option<Self> {
        let (frontend, client) = (service_port.frontend, Tagged::source_of(flow));
        if by_hash.is_none() && frontend.is_guarded {
            return None;
        }
        if by_hash.is_none()
            && let Some(entry) = cx.records.of().nat.place_of(frontend.id, flow).find()
        {
            let translation = plan(cx, frontend, entry.meta, entry.value).ok()?.translation()?;
            return Some(Self { frontend, client, translation, meta: None });
        }
        let backend = match by_hash {
            Some(backend) => backend,
            None => cx.choose(frontend, flow).ok()?,
        };
        let sources = service_port.sources(cx, flow, backend).ok()?;
        let source = if sources.is_client {
            sources.offer(0, flow.ports.source())?
        } else {
            let (number, port) = search.next(backend, sources.addresses.len());
            sources.offer(number, port)?
        };
        let translation = source.flow_to(sources.backend, flow.protocol);
        let meta = Some(cx.stamp(frontend, backend, signal.first_state(true)));
        Some(Self { frontend, client, translation, meta })
    }
}

/// Where the entries of a client's packet are, or are going to be.
pub struct Opening<'a, A> {
    pub own: Place<'a, Tagged<A>, Tagged<A>>,
    pub reply: Place<'a, FullKey<A>, Tagged<A>>,
    meta: Option<Meta>,
}

impl<'a, A: Address> Opening<'a, A> {
    #[inline(always)]
    pub fn new(cx: &Context<'a>, choice: &NatChoice<A>) -> Self {
        Self {
            own: cx.records.of().nat.place(choice.frontend.id, choice.client),
            reply: reply_place(cx, choice.frontend.backend_network, &choice.translation),
            meta: choice.meta,
        }
    }

    /// Makes both entries of a new flow, and returns its backend and the source that it sees. If
    /// anything is in the way, it leaves the flow to [`super::from_client`].
    #[inline(always)]
    pub fn open(&self, cx: &Context) -> Option<(u32, Tagged<A>)> {
        let (meta, client, source) = (self.meta?, self.own.key(), self.reply.key().0);
        let (reply, own) = (self.reply.vacancy()?, self.own.vacancy()?);
        let reply = reply.claim()?;
        let Some(own) = own.claim() else {
            reply.withdraw();
            return None;
        };
        if !(reply.is_alone() && own.is_alone()) {
            reply.withdraw();
            own.withdraw();
            return None;
        }
        if !reply.commit(meta, client) {
            own.withdraw();
            return None;
        }
        if own.commit(meta, source) {
            cx.count(None, Some(meta));
            return Some((meta.backend(), source));
        }
        // Another worker that opens this flow from the client's own port relies on the same entry.
        if source.address != client.address {
            self.reply.find()?.remove();
        }
        None
    }
}

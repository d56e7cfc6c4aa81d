//! The addresses and ports from which a backend may see a translated flow come.

use sidelane_api::config::Mode;

use crate::DropReason::NoBackend;
use crate::conntrack::Tagged;
use crate::snapshot::{Addressing, Frontend, Listener, ScopedListeners, Service};
use crate::steer::{Context, Stop};
use crate::wire::address::Address;
use crate::wire::transport::{Flow, Ports};

/// Whether a backend sees the client's own address. One that is its own client can't: it would
/// answer itself directly.
pub fn keeps_source<T: PartialEq>(mode: Mode, client: T, backend: T) -> bool {
    mode == Mode::Dnat && client != backend
}

/// What the flows to one port of a frontend have in common.
pub struct ServicePort<'a, A> {
    pub frontend: &'a Frontend,
    service: &'a Service,
    port: u16,
    /// Of the backends that have none of their own.
    target_port: u16,
    /// The network's addresses for NAT. Without any, the VIP is the source.
    own: &'a Addressing<A>,
    /// Present if a service may be listening on a source.
    listeners: Option<ScopedListeners<'a>>,
}

impl<'a, A: Address> ServicePort<'a, A> {
    #[inline(always)]
    pub fn new(cx: &Context<'a>, frontend: &'a Frontend, flow: &Flow<A>) -> Self {
        let (service, port) = (cx.tables.service(frontend.service), flow.ports.destination());
        let own = cx.tables.networks[frontend.backend_network].of::<A>();
        let may_listen = !own.has_nat_sources()
            || cx.tables.index.nat(frontend.backend_network).has_vip_as_source;
        Self {
            frontend,
            service,
            port,
            target_port: service.common_target_port(flow.protocol, port),
            own,
            listeners: may_listen
                .then(|| cx.tables.index.listeners().of(frontend.backend_network, flow.protocol)),
        }
    }

    #[inline(always)]
    pub fn is_of(&self, frontend: u32, flow: &Flow<A>) -> bool {
        self.frontend.id == frontend && self.port == flow.ports.destination()
    }

    #[inline(always)]
    pub fn sources<'s>(
        &'s self,
        cx: &Context,
        flow: &'s Flow<A>,
        backend: u32,
    ) -> Result<Sources<'s, A>, Stop> {
        let address = cx.tables.backends.address(backend).ok_or(NoBackend)?;
        // A backend's own records are large, and so seldom in the cache.
        let target_port = if self.service.has_own_ports {
            let (_, backend) = cx.tables.backend(backend).ok_or(NoBackend)?;
            self.service.target_port(backend, flow.protocol, self.port)
        } else {
            self.target_port
        };
        let is_client = keeps_source(self.frontend.mode, flow.source, address);
        let addresses = if is_client {
            std::slice::from_ref(&flow.source)
        } else {
            match self.own.nat_sources(address) {
                [] => std::slice::from_ref(&flow.destination),
                own => own,
            }
        };
        let listeners = self.listeners.as_ref();
        Ok(Sources { addresses, is_client, backend: address, target_port, listeners })
    }
}

/// Where a backend may see a flow come from.
pub struct Sources<'a, A> {
    pub addresses: &'a [A],
    /// The only address is the client's, whose port comes first.
    pub is_client: bool,
    pub backend: A,
    target_port: u16,
    listeners: Option<&'a ScopedListeners<'a>>,
}

impl<A: Address> Sources<'_, A> {
    /// One of the addresses with a port, unless a service listens there: replies to it would be
    /// taken for that service's clients.
    #[inline(always)]
    pub fn offer(&self, number: usize, port: u16) -> Option<Tagged<A>> {
        let address = self.addresses[number];
        let listens =
            |all: &ScopedListeners| all.get(address, Ports::new(0, port)) != Listener::NONE;
        (!self.listeners.is_some_and(listens))
            .then(|| Tagged { address, tag: Ports::new(port, self.target_port).0 })
    }
}

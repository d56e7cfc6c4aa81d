//! Flows that backends open to peers, which see a VIP.
//!
//! A flow's first packet ties it to its backend, and waits until the other replicas know of that.
//! This file finds the backend. TCP and UDP have records of their own, and SCTP those of any
//! association.

mod flows;
mod sctp;

use std::net::IpAddr;

pub use flows::{Tie, on_service_port};
pub use sctp::dial_translated;
use sidelane_api::config::Protocol;

use super::{Arrival, Context, Plan, SteerState, Steered, Stop};
use crate::DropReason::UnknownBackend;
use crate::counters::ServiceEvent;
use crate::neighbor_table::Neighbor;
use crate::snapshot::{Backend, Frontend, NetworkId, NextHop, Service};
use crate::table::Meta;
use crate::wire::address::Address;
use crate::wire::ethernet::MacWord;
use crate::wire::transport::{Flow, Ports};

/// A backend that may open a flow.
#[derive(Clone, Copy)]
pub struct Dialler<'a> {
    pub service: &'a Service,
    /// Of the VIP that the peer sees.
    pub frontend: &'a Frontend,
    pub backend: &'a Backend,
}

impl<'a> Dialler<'a> {
    /// A backend is known by its address, or by its MAC if it sends from a VIP.
    fn of<A: Address>(
        cx: &Context<'a>,
        network: NetworkId,
        flow: &Flow<A>,
        sender: MacWord,
    ) -> Result<Option<Self>, Stop> {
        let candidates = from_vip(cx, network, flow);
        if candidates.clone().next().is_none() {
            return Ok(Self::by_address(cx, network, flow));
        }
        let known = candidates.filter_map(|(service, frontend)| {
            Some(Self { service, frontend, backend: by_mac(cx, service, sender)? })
        });
        Self::best(cx, known, flow).ok_or(UnknownBackend.into()).map(Some)
    }

    pub fn by_address<A: Address>(
        cx: &Context<'a>,
        network: NetworkId,
        flow: &Flow<A>,
    ) -> Option<Self> {
        let known = cx.tables.index.transit(network).egress.iter().filter_map(|&id| {
            let service = cx.tables.service(id);
            let egress = service.egress.as_ref()?;
            let id = *egress.backends.get(&flow.source.into())?;
            // An association is translated as a whole, and only to the address that NAT uses.
            let is_translatable = flow.protocol != Protocol::Sctp
                || service.config.mode.is_nat()
                    && cx.tables.backends.address(id) == Some(flow.source);
            let frontend = service.egress_frontend(egress.sources[A::FAMILY]?, flow.protocol)?;
            let dialler = Self { service, frontend, backend: cx.tables.backend(id)?.1 };
            (is_translatable && egress.to.contains(flow.destination)).then_some(dialler)
        });
        Self::best(cx, known, flow)
    }

    /// The first of those whose network has the best route to the peer, and that serve the port.
    fn best<A: Address>(
        cx: &Context,
        all: impl DoubleEndedIterator<Item = Self>,
        flow: &Flow<A>,
    ) -> Option<Self> {
        all.rev().max_by_key(|it| {
            let route =
                cx.tables.networks[it.service.network].route_length(flow.destination.into());
            (route, it.service_port(flow).is_some())
        })
    }

    /// The service's port that leads to the one that the backend sends from.
    fn service_port<A: Address>(&self, flow: &Flow<A>) -> Option<u16> {
        let target = flow.ports.source();
        let ports = self.service.config.ports.iter().filter(|it| it.protocol == flow.protocol);
        let candidates =
            ports.map(|it| if it.port.contains(target) { target } else { it.port.first });
        let own = self.service.config.backends[self.backend.position].target_ports.keys().copied();
        let is_listed = |port: &u16| {
            self.service
                .config
                .ports
                .iter()
                .any(|it| it.protocol == flow.protocol && it.port.contains(*port))
        };
        candidates
            .chain(own.filter(is_listed))
            .find(|&port| self.service.target_port(self.backend, flow.protocol, port) == target)
    }

    /// The flow of the peer's packets, if the backend keeps its port.
    pub fn answers<A: Address>(&self, flow: &Flow<A>) -> Flow<A> {
        let port = self.service_port(flow).unwrap_or(flow.ports.source());
        let ports = Ports::new(flow.ports.destination(), port);
        Flow { source: flow.destination, destination: self.frontend.vip(), ports, ..*flow }
    }

    /// Whether the backend of an entry has failed, so that this one may have its port.
    fn succeeds(&self, cx: &Context, holder: Meta) -> bool {
        has_failed(cx, holder.backend()) && !has_failed(cx, self.backend.id)
    }
}

/// The services whose backends may send a packet from a VIP to its destination.
pub fn from_vip<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> impl DoubleEndedIterator<Item = (&'a Service, &'a Frontend)> + Clone {
    on_vip(cx, network, flow.reversed()).filter(move |(service, _)| {
        service.backend_network == network && !service.config.mode.is_nat()
    })
}

/// The services whose egress may have this answer, on either of their networks.
fn on_vip<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    answer: Flow<A>,
) -> impl DoubleEndedIterator<Item = (&'a Service, &'a Frontend)> + Clone + use<'a, A> {
    let (tables, vip): (_, IpAddr) = (cx.tables, answer.destination.into());
    tables.index.guarded(network, vip).iter().filter_map(move |&id| {
        let service = Some(tables.service(id)).filter(|it| it.has_egress_to(answer.source))?;
        Some((service, service.egress_frontend(vip, answer.protocol)?))
    })
}

/// Whether a backend's packets go to this MAC.
fn has_mac(cx: &Context, backend: u32, mac: MacWord) -> bool {
    let Some((service, _)) = cx.tables.backend(backend) else { return false };
    (0..2).any(|family| cx.backend_hop(service.backend_network, backend, family) == Ok(mac))
}

/// The one backend on the link that has the MAC.
fn by_mac<'a>(cx: &Context, service: &'a Service, mac: MacWord) -> Option<&'a Backend> {
    let is_on_link = |backend: &Backend| {
        backend.targets.iter().flatten().all(|target| match target.next_hop {
            NextHop::Neighbor(address) => Some(address) == target.address,
            NextHop::Fixed(_) => true,
        })
    };
    let mut owners = service.backends.iter().filter(|it| has_mac(cx, it.id, mac) && is_on_link(it));
    owners.next().filter(|_| owners.next().is_none())
}

/// Whether it is down, or has stopped answering ARP or NDP.
fn has_failed(cx: &Context, backend: u32) -> bool {
    let Some((service, backend)) = cx.tables.backend(backend) else { return true };
    let is_silent = |hop| match hop {
        NextHop::Neighbor(address) => {
            cx.neighbors.is_silent(Neighbor { network: service.backend_network, address })
        }
        NextHop::Fixed(_) => false,
    };
    backend.is_down || backend.targets.iter().flatten().all(|target| is_silent(target.next_hop))
}

/// Counts a backend's packet, and holds it while the peers may not know its flow.
pub fn release(
    cx: &Context,
    service: u32,
    is_opening: bool,
    arrival: &Arrival,
) -> Result<(), Stop> {
    if !arrival.is_repeat {
        cx.counters.count_event(service, ServiceEvent::EgressPacket);
    }
    match cx.send_queue.awaited_receipt() {
        Some(receipt) if is_opening && arrival.may_wait => Err(Stop::Receipt(receipt)),
        _ => Ok(()),
    }
}

/// Steers a backend's packet, if it is egress. `reply` is the frontend whose VIP and port it comes
/// from.
pub fn from_backend<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
    reply: Option<&Frontend>,
) -> Result<Option<Steered<'a, A>>, Stop> {
    Ok(match flow.protocol {
        Protocol::Sctp => {
            sctp::from_vip(cx, network, flow, arrival, reply.is_some())?.map(|plan| {
                let vips = sctp::relisted(cx, &plan, arrival.header);
                (plan, vips)
            })
        }
        _ => flows::from_backend(cx, &mut state.ports, network, flow, arrival, reply)?
            .map(|plan| (plan, None)),
    })
}

/// Steers a packet to a port of a VIP on which no service listens, if it is of an egress flow.
pub fn from_peer<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
) -> Result<Option<Steered<'a, A>>, Stop> {
    if flow.protocol == Protocol::Sctp {
        return sctp::from_peer(cx, state, network, flow, arrival);
    }
    Ok(Tie::of_answer(cx, network, flow)?.map(|tie| (tie.answer(cx, arrival.signal(flow)), None)))
}

/// The plan that a peer's packet has already. For SCTP, `client_tag` can find an association that
/// hasn't used this path.
pub fn existing_answer<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    match flow.protocol {
        Protocol::Sctp => sctp::existing_answer(cx, network, flow, client_tag),
        _ => Ok(Tie::of_answer(cx, network, flow)?.map(|tie| tie.inward())),
    }
}

/// The plan that a backend's packet has already. Without a `sender`, it may be any backend's.
pub fn existing_outward<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    sender: Option<MacWord>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    match flow.protocol {
        Protocol::Sctp => sctp::existing_outward(cx, network, flow),
        _ => Ok(Tie::of_backend(cx, network, flow, sender)?.map(|tie| tie.outward(flow))),
    }
}

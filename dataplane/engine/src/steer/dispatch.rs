//! Hands a packet to the part of steering that keeps its flow's records.

use sidelane_api::config::Protocol;

use super::ports::PortSearch;
use super::reconnects::Reconnects;
use super::sctp::{ListedAddresses, SctpPath};
use super::{Context, Plan, Stop, access, egress, flow, lookup, nat, reply, sctp_nat};
use crate::DropReason::NoEgress;
use crate::conntrack::Signal;
use crate::snapshot::{Frontend, NetworkId, Tracking};
use crate::wire::address::{Address, is_unicast};
use crate::wire::ethernet::MacWord;
use crate::wire::sctp::{Chunk, Summary};
use crate::wire::tcp;
use crate::wire::transport::{self, Flow};

/// What steering keeps in each worker between packets.
pub struct SteerState {
    pub ports: PortSearch,
    pub reconnects: Reconnects,
}

impl SteerState {
    pub fn new(seed: u64) -> Self {
        Self { ports: PortSearch::new(seed), reconnects: Reconnects::new() }
    }
}

/// A plan, and the addresses to list if the packet is an INIT or INIT ACK that lists others.
pub type Steered<'a, A> = (Plan<'a, A>, Option<ListedAddresses>);

/// What steering knows of a packet besides its flow.
pub struct Arrival<'p> {
    /// From its transport header on.
    pub header: &'p [u8],
    /// The frame's source.
    pub sender: MacWord,
    /// Whether it can be held for the other replicas.
    pub may_wait: bool,
    /// It has been steered before, and must not count twice.
    pub is_repeat: bool,
}

impl Arrival<'_> {
    /// Of TCP or UDP.
    pub fn signal<A>(&self, flow: &Flow<A>) -> Signal {
        transport::signal(flow.protocol, self.header)
    }

    /// Whether it is a SYN or an INIT.
    fn opens<A>(&self, flow: &Flow<A>) -> bool {
        match flow.protocol {
            Protocol::Tcp => tcp::is_syn(self.header),
            Protocol::Udp => false,
            Protocol::Sctp => matches!(Summary::of(self.header).chunk, Chunk::Init(_)),
        }
    }
}

/// Steers a packet to a frontend.
pub fn from_client<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    arrival: &Arrival,
) -> Result<Steered<'a, A>, Stop> {
    let Arrival { header, may_wait, .. } = *arrival;
    if frontend.is_guarded && matches!(frontend.tracking, Tracking::Plain | Tracking::Nat) {
        let (entry, signal) = (lookup::entry(cx, frontend, flow), arrival.signal(flow));
        if let Some(tie) = egress::on_service_port(cx, frontend, flow, entry, signal)? {
            return Ok((tie.answer(cx, signal), None));
        }
    }
    // A second datagram would confirm the flow.
    if arrival.is_repeat
        && flow.protocol == Protocol::Udp
        && let Some(plan) = lookup::existing(cx, frontend, flow, None)?
    {
        return Ok((plan, None));
    }
    let backend = match frontend.tracking {
        Tracking::Stateless => stateless(cx, frontend, flow)?,
        Tracking::Plain => flow::track(cx, &mut state.reconnects, frontend, flow, header)?,
        Tracking::Sctp => {
            SctpPath::new(cx, frontend, *flow).steer(header, may_wait)?.binding.backend
        }
        Tracking::Nat => {
            let signal = arrival.signal(flow);
            if may_wait && nat::may_be_a_peers(cx, frontend, flow, || signal) {
                access::check(cx, frontend, flow.source.into(), false)?;
                return Err(Stop::Peers);
            }
            return Ok((nat::from_client(cx, &mut state.ports, frontend, flow, signal)?, None));
        }
        Tracking::SctpNat => {
            return sctp_nat::from_client(cx, &mut state.ports, frontend, flow, header, may_wait);
        }
        Tracking::Egress => unreachable!("nobody listens on an egress frontend"),
    };
    Ok((Plan::untranslated(frontend, backend), None))
}

/// The backend of a packet whose service keeps no entries.
#[inline(always)]
pub fn stateless<A: Address>(
    cx: &Context,
    frontend: &Frontend,
    flow: &Flow<A>,
) -> Result<u32, Stop> {
    if frontend.is_guarded {
        access::check(cx, frontend, flow.source.into(), false)?;
    }
    cx.choose(frontend, flow)
}

/// Steers a packet that no service listens for, if it is a reply or of an egress flow.
pub fn passing<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
) -> Result<Option<Steered<'a, A>>, Stop> {
    let index = &cx.tables.index;
    let translated = match flow.protocol {
        _ if !index.nat(network).any => None,
        Protocol::Sctp => sctp_nat::from_backend(cx, network, flow, arrival)?,
        _ => nat::from_backend(cx, network, flow, Some(arrival.signal(flow)))?.map(|it| (it, None)),
    };
    if translated.is_some() {
        return Ok(translated);
    }
    let (role, transit) = (index.role(network, flow.destination), index.transit(network));
    if role.is_vip {
        return egress::from_peer(cx, state, network, flow, arrival);
    } else if role.is_ours() || !transit.from_backends || !is_unicast(flow.destination.into()) {
        return Ok(None);
    }
    let reply = reply::frontend(cx, network, flow);
    if !transit.egress.is_empty()
        && !reply.is_some_and(Frontend::is_inner)
        && let Some(steered) = egress::from_backend(cx, state, network, flow, arrival, reply)?
    {
        return Ok(Some(steered));
    }
    match reply {
        Some(frontend) if !arrival.opens(flow) => {
            Ok(Some((reply::plan(cx, frontend, flow)?, None)))
        }
        _ if is_a_backends(cx, network, flow) => Err(NoEgress.into()),
        _ => Ok(None),
    }
}

/// Whether a packet comes from a VIP, or from a backend that has egress to somewhere.
pub fn is_a_backends<A: Address>(cx: &Context, network: NetworkId, flow: &Flow<A>) -> bool {
    let services = cx.tables.index.transit(network).egress.iter().map(|&id| cx.tables.service(id));
    let mut rules = services.filter_map(|service| service.egress.as_ref());
    let index = &cx.tables.index;
    index.transit(network).from_backends && index.role(network, flow.source).is_vip
        || rules.any(|egress| egress.backends.contains_key(&flow.source.into()))
}

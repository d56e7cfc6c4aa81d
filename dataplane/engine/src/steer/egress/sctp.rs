//! SCTP egress. The peer takes the client's part in the association's records, whose id has a mark.
//!
//! All paths of an association have the same ports, so none is ever changed. A backend that can't have
//! its port is refused.

use std::net::IpAddr;

use super::{Dialler, on_vip, release};
use crate::DropReason::{NatPortsExhausted, SourcePortInUse, UnknownAssociation};
use crate::conntrack::{Association, Tagged, may_reopen};
use crate::snapshot::{Frontend, NetworkId};
use crate::steer::sctp::{Binding, ListedAddresses, MOST_ADDRESSES, SctpPath};
use crate::steer::sctp_nat::Legs;
use crate::steer::{self, Arrival, Context, Plan, Rewrite, SteerState, Steered, Stop};
use crate::table::Meta;
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary, listed_addresses};
use crate::wire::transport::Flow;

/// Sets up the association of a backend's INIT. Also returns whether it is a new one.
fn dial<A: Address>(
    cx: &Context,
    dialler: &Dialler,
    answers: &Flow<A>,
    tag: u32,
) -> Result<(Binding, Meta, bool), Stop> {
    let Dialler { frontend, backend, .. } = *dialler;
    let path = SctpPath::new(cx, frontend, *answers);
    let repeated = path.dialled_with(backend.id, tag)?;
    check_port(cx, dialler, answers)?;
    if repeated.is_none() {
        path.admit()?;
    }
    let association = repeated.unwrap_or_else(|| path.new_egress(0, tag));
    let (binding, meta) = path.tie(backend.id, association, false)?;
    Ok((binding, meta, repeated.is_none()))
}

/// Refuses a port from which another backend reaches the peer, or on which another service listens.
fn check_port<A: Address>(cx: &Context, dialler: &Dialler, answers: &Flow<A>) -> Result<(), Stop> {
    let (network, own) = (dialler.frontend.network, dialler.frontend);
    let mut is_taken =
        cx.tables.index.frontend_of(network, answers).is_some_and(|it| it.id != own.id);
    let others = on_vip(cx, network, *answers).map(|(_, it)| it).filter(|it| it.id != own.id);
    for frontend in others.filter(|it| it.network == network).chain([own]) {
        is_taken |= SctpPath::new(cx, frontend, *answers).holder()?.is_some_and(|holder| {
            let is_own = cx.tables.counterpart(holder.backend(), dialler.service)
                == Some(dialler.backend.id);
            let has_given_up = holder.state().is_closing()
                || holder.state().is_unproven() && may_reopen(holder, cx.second);
            !(is_own || has_given_up || dialler.succeeds(cx, holder))
        });
    }
    if is_taken {
        Err(Stop::Denied { reason: SourcePortInUse, service: own.service })
    } else {
        Ok(())
    }
}

/// Sets up the association and the first leg for an INIT under NAT, if its backend may send that.
pub fn dial_translated<A: Address>(
    cx: &Context,
    network: NetworkId,
    flow: &Flow<A>,
    tag: u32,
) -> Result<(), Stop> {
    let dialler =
        Dialler::by_address(cx, network, flow).or_else(|| from_own_port(cx, network, flow));
    let Some(dialler) = dialler else { return Ok(()) };
    let answers = dialler.answers(flow);
    let (Binding { backend, association }, meta, is_new) = dial(cx, &dialler, &answers, tag)?;
    let legs = Legs::new(cx, dialler.frontend, backend, association.id, &answers)?;
    if is_new {
        legs.end();
    }
    let has_port = legs.activate(Tagged::source_of(&flow.reversed()).into(), meta)?;
    if is_new && dialler.service.egress.is_some() {
        cx.send_queue.ask_for_receipt();
    }
    has_port.then_some(()).ok_or(NatPortsExhausted.into())
}

/// A backend that sends from its target port. With one arm that needs no `egress`.
fn from_own_port<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Option<Dialler<'a>> {
    cx.tables.index.nat(network).sctp.iter().find_map(|&id| {
        let service = cx.tables.service(id);
        let has_address = |id| cx.tables.backends.address(id) == Some(flow.source);
        let backend = service.backends.iter().find(|backend| has_address(backend.id))?;
        let vip = *service.config.vips.iter().find(|vip| vip.is_ipv4() == A::V4)?;
        let frontend = service.egress_frontend(vip, flow.protocol)?;
        Some(Dialler { service, frontend, backend }).filter(|it| it.service_port(flow).is_some())
    })
}

fn outward<A>(frontend: &Frontend, backend: u32) -> Plan<'_, A> {
    Plan { frontend, backend, rewrite: Rewrite::Reply }
}

/// Steers a packet that a backend sends from a VIP, if it is egress.
pub(super) fn from_vip<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
    may_be_reply: bool,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let (summary, answers) = (Summary::of(arrival.header), flow.reversed());
    let is_init = matches!(summary.chunk, Chunk::Init(_));
    let (mut is_known, mut plan) = (false, None);
    for (_, frontend) in super::from_vip(cx, network, flow).filter(|_| !is_init) {
        let path = SctpPath::new(cx, frontend, answers);
        let Some(Binding { backend, association }) = path.find(Some(summary.tag)).ok().flatten()
        else {
            continue;
        };
        // That frees the port at once, also of an association that the peer has opened.
        if summary.signal().closes() {
            path.close(backend, association.id, summary)?;
        }
        is_known = true;
        plan = plan.or(Association::is_egress(association.id).then(|| outward(frontend, backend)));
    }
    let is_lost =
        !is_known && !may_be_reply && matches!(summary.chunk, Chunk::Other | Chunk::Probe);
    if (is_init || is_lost)
        && super::from_vip(cx, network, flow).next().is_some()
        && let Some(dialler) = Dialler::of(cx, network, flow, arrival.sender)?
    {
        let (frontend, backend) = (dialler.frontend, dialler.backend.id);
        match summary.chunk {
            Chunk::Init(tag) if dial(cx, &dialler, &answers, tag)?.2 => {
                cx.send_queue.ask_for_receipt()
            }
            Chunk::Init(_) => {}
            // It may probe a further path of an association whose INIT ACK another replica has yet to
            // tell of. Adopted by itself, that path would outlive the association.
            Chunk::Probe if dialler.service.config.multihoming() => {
                return Err(UnknownAssociation.into());
            }
            _ => {
                check_port(cx, &dialler, &answers)?;
                let path = SctpPath::new(cx, frontend, answers);
                path.tie(backend, path.new_egress(summary.tag, 0), true)?;
            }
        }
        plan = Some(outward(frontend, backend));
    }
    plan.map(|plan| release(cx, plan.frontend.service, is_init, arrival).map(|()| plan)).transpose()
}

/// What an INIT from a VIP is to list, if it has addresses that lead nowhere or to another service. A
/// socket that isn't bound lists all that its machine has.
pub(super) fn relisted<A>(cx: &Context, plan: &Plan<A>, packet: &[u8]) -> Option<ListedAddresses> {
    let Chunk::Init(_) = Summary::of(packet).chunk else { return None };
    let group = cx.tables.index.scope(cx.tables.service(plan.frontend.service).scope);
    let is_vip = |address: &IpAddr| {
        group.iter().any(|&id| cx.tables.service(id).config.vips.contains(address))
    };
    let vips = listed_addresses(packet).filter(is_vip).take(MOST_ADDRESSES);
    listed_addresses(packet).any(|it| !is_vip(&it)).then(|| vips.collect())
}

pub(super) fn existing_outward<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    for (_, frontend) in super::from_vip(cx, network, flow) {
        let binding = SctpPath::new(cx, frontend, flow.reversed()).find(None)?;
        if let Some(binding) = binding.filter(|it| Association::is_egress(it.association.id)) {
            return Ok(Some(outward(frontend, binding.backend)));
        }
    }
    Ok(None)
}

pub(super) fn from_peer<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
) -> Result<Option<Steered<'a, A>>, Stop> {
    for (_, frontend) in on_vip(cx, network, *flow).filter(|(_, it)| it.network == network) {
        if SctpPath::new(cx, frontend, *flow).is_answer(Summary::of(arrival.header))? {
            return steer::from_client(cx, state, frontend, flow, arrival).map(Some);
        }
    }
    Ok(None)
}

pub(super) fn existing_answer<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let frontends = on_vip(cx, network, *flow).filter(|(_, it)| it.network == network);
    frontends
        .map(|(_, it)| steer::existing(cx, it, flow, client_tag))
        .find_map(Result::transpose)
        .transpose()
}

//! Finds a flow's entry, and the plan that it has already, without changing it.

use sidelane_api::config::Protocol;

use super::sctp::SctpPath;
use super::sctp_nat::{self, Legs};
use super::{Context, Plan, Stop, access, egress, nat, reply};
use crate::DropReason::UnknownAssociation;
use crate::conntrack::{Association, Signal, Tagged};
use crate::snapshot::{Frontend, NetworkId, Tracking};
use crate::table::{Meta, Place, Table, Words};
use crate::wire::address::{Address, is_unicast};
use crate::wire::ethernet::MacWord;
use crate::wire::transport::Flow;

impl<A: Address, V: Words> Table<Tagged<A>, V> {
    /// Where the entry of a client's flow is. Both packet paths and all reports look here, and the
    /// vector kernels mirror it.
    #[inline(always)]
    pub fn place_of(&self, frontend: u32, flow: &Flow<A>) -> Place<'_, Tagged<A>, V> {
        self.place(frontend, Tagged::source_of(flow))
    }
}

/// The entry of a client's flow, whether or not it is live.
pub fn entry<A: Address>(cx: &Context, frontend: &Frontend, flow: &Flow<A>) -> Option<Meta> {
    Some(match frontend.tracking {
        Tracking::Stateless => return None,
        Tracking::Egress => egress::Tie::of_answer(cx, frontend.network, flow).ok()??.meta(),
        Tracking::Plain => cx.records.of().flows.place_of(frontend.id, flow).find()?.meta,
        Tracking::Nat => cx.records.of().nat.place_of(frontend.id, flow).find()?.meta,
        Tracking::Sctp | Tracking::SctpNat => {
            cx.records.of().paths.place_of(frontend.id, flow).find()?.meta
        }
    })
}

/// The plan that its entries give a client's flow, if it has any. For SCTP, `client_tag` can find an
/// association that hasn't used this path.
pub fn existing<'a, A: Address>(
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let binding = || SctpPath::new(cx, frontend, *flow).find(client_tag);
    let untranslated = |backend| Plan::untranslated(frontend, backend);
    match frontend.tracking {
        Tracking::Stateless => Ok(None),
        Tracking::Egress => egress::existing_answer(cx, frontend.network, flow, None),
        Tracking::Plain => {
            let entry = cx.read(&cx.records.of().flows.place_of(frontend.id, flow))?;
            Ok(entry.map(|(meta, ())| untranslated(meta.backend())))
        }
        Tracking::Nat => {
            let entry = cx.read(&cx.records.of().nat.place_of(frontend.id, flow))?;
            entry.map(|(meta, source)| nat::plan(cx, frontend, meta, source)).transpose()
        }
        Tracking::Sctp => Ok(binding()?.map(|binding| untranslated(binding.backend))),
        Tracking::SctpNat => match binding()? {
            Some(it) => Legs::new(cx, frontend, it.backend, it.association.id, flow)?.plan(),
            None => Ok(None),
        },
    }
}

/// The plan of a packet of any protocol, if it is a reply under NAT.
pub fn existing_reply<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    match flow.protocol {
        _ if !cx.tables.index.nat(network).any => Ok(None),
        Protocol::Sctp => Ok(sctp_nat::existing_reply(cx, network, flow)?.map(|(plan, _)| plan)),
        _ => nat::from_backend(cx, network, flow, None),
    }
}

/// The plan that a packet has already, if no service listens for it. Without a `sender`, one from a VIP
/// may be any backend's.
pub fn existing_passage<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    client_tag: Option<u32>,
    sender: Option<MacWord>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    if let Some(plan) = existing_reply(cx, network, flow)? {
        return Ok(Some(plan));
    }
    let (role, transit) =
        (cx.tables.index.role(network, flow.destination), cx.tables.index.transit(network));
    if role.is_vip {
        return egress::existing_answer(cx, network, flow, client_tag);
    } else if role.is_ours() || !transit.from_backends || !is_unicast(flow.destination.into()) {
        return Ok(None);
    }
    if !transit.egress.is_empty()
        && let Some(plan) = egress::existing_outward(cx, network, flow, sender)?
    {
        return Ok(Some(plan));
    }
    reply::frontend(cx, network, flow).map(|frontend| reply::plan(cx, frontend, flow)).transpose()
}

/// Checks a packet to a guarded frontend and changes nothing. If it is of a TCP or UDP flow that a
/// backend has opened, this returns its plan.
pub fn check_access<'a, A: Address>(
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let mut is_egress = false;
    if matches!(frontend.tracking, Tracking::Sctp | Tracking::SctpNat) {
        let binding = SctpPath::new(cx, frontend, *flow).find(client_tag)?;
        is_egress = binding.is_some_and(|it| Association::is_egress(it.association.id));
    } else if let Some(tie) =
        egress::on_service_port(cx, frontend, flow, entry(cx, frontend, flow), Signal::Progress)?
    {
        return Ok(Some(tie.inward()));
    }
    access::check(cx, frontend, flow.source.into(), is_egress).map(|()| None)
}

/// The plan of an ICMP error that travels with this flow. Without NAT, one that has no entry goes
/// where a new flow would.
pub fn for_error<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    client_tag: Option<u32>,
    sender: MacWord,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let Some(frontend) = cx.tables.index.frontend_of(network, flow) else {
        return existing_passage(cx, network, flow, client_tag, Some(sender));
    };
    if frontend.is_guarded
        && let Some(plan) = check_access(cx, frontend, flow, client_tag)?
    {
        return Ok(Some(plan));
    }
    match (existing(cx, frontend, flow, client_tag)?, frontend.tracking) {
        (Some(plan), _) => Ok(Some(plan)),
        (None, Tracking::Nat | Tracking::SctpNat | Tracking::Egress) => Ok(None),
        (None, Tracking::Sctp) if cx.tables.service(frontend.service).config.multihoming() => {
            Err(UnknownAssociation.into())
        }
        (None, Tracking::Stateless | Tracking::Plain | Tracking::Sctp) => {
            Ok(Some(Plan::untranslated(frontend, cx.choose(frontend, flow)?)))
        }
    }
}

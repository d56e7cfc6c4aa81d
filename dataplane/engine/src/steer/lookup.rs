//! Finds a flow's entry, and the plan that it has already, without changing it.

use sidelane_api::config::Protocol;

use super::sctp::SctpPath;
use super::sctp_nat::{self, Legs};
use super::{Context, Plan, Stop, nat};
use crate::DropReason::UnknownAssociation;
use crate::conntrack::Tagged;
use crate::snapshot::{Frontend, NetworkId, Tracking};
use crate::table::{Meta, Place, Table, Words};
use crate::wire::address::Address;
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

/// The plan of an ICMP error that travels with this flow. Without NAT, one that has no entry goes
/// where a new flow would.
pub fn for_error<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    client_tag: Option<u32>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let Some(frontend) = cx.tables.index.frontend_of(network, flow) else {
        return existing_reply(cx, network, flow);
    };
    match (existing(cx, frontend, flow, client_tag)?, frontend.tracking) {
        (Some(plan), _) => Ok(Some(plan)),
        (None, Tracking::Nat | Tracking::SctpNat) => Ok(None),
        (None, Tracking::Sctp) if cx.tables.service(frontend.service).config.multihoming() => {
            Err(UnknownAssociation.into())
        }
        (None, Tracking::Stateless | Tracking::Plain | Tracking::Sctp) => {
            Ok(Some(Plan::untranslated(frontend, cx.choose(frontend, flow)?)))
        }
    }
}

//! Replies that backends send from a VIP, through the balancer. They are known by that source and a
//! service's port, so any replica passes them on without an entry.

use super::{Context, Plan, Rewrite, Stop, access, entry};
use crate::snapshot::{Frontend, NetworkId};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

/// The frontend whose client a packet is a reply to, if it is one.
#[inline]
pub fn frontend<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
) -> Option<&'a Frontend> {
    let request = flow.reversed();
    let here = cx.tables.index.frontend_of(network, &request).filter(|it| it.outer.is_some())?;
    Some(of_client(cx, here, &request))
}

/// Of an inner frontend and its outer one, that to which a client's request has come. The same address
/// may be reachable on both arms.
#[inline]
pub fn of_client<'a, A: Address>(
    cx: &Context<'a>,
    here: &'a Frontend,
    request: &Flow<A>,
) -> &'a Frontend {
    let outer = here.outer.filter(|_| here.is_inner()).and_then(|id| cx.tables.index.frontend(id));
    let Some(outer) = outer else { return here };
    let route = |of: &Frontend| cx.tables.networks[of.network].route_length(request.source.into());
    let has_flow = |of| entry(cx, of, request).is_some_and(|meta| cx.live(meta) != Ok(None));
    let is_inside = route(here)
        .is_some_and(|inside| !has_flow(outer) && (has_flow(here) || Some(inside) > route(outer)));
    if is_inside { here } else { outer }
}

#[inline]
pub fn plan<'a, A: Address>(
    cx: &Context,
    frontend: &'a Frontend,
    flow: &Flow<A>,
) -> Result<Plan<'a, A>, Stop> {
    if frontend.is_guarded {
        access::check(cx, frontend, flow.destination.into(), false)?;
    }
    Ok(Plan { frontend, backend: 0, rewrite: Rewrite::Reply })
}

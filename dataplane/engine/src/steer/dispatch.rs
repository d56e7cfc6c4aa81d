//! Hands a packet to the part of steering that keeps its flow's records.

use sidelane_api::config::Protocol;

use super::ports::PortSearch;
use super::reconnects::Reconnects;
use super::sctp::{ListedAddresses, SctpPath};
use super::{Context, Plan, Stop, flow, nat, sctp_nat};
use crate::snapshot::{Frontend, NetworkId, Tracking};
use crate::wire::address::Address;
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

/// A plan, and the addresses to list if the packet is an INIT or INIT ACK under NAT.
pub type Steered<'a, A> = (Plan<'a, A>, Option<ListedAddresses>);

/// Steers a packet to a frontend. One that `may_wait` is held while a peer may still tell of its
/// flow.
pub fn from_client<'a, A: Address>(
    cx: &'a Context<'a>,
    state: &mut SteerState,
    frontend: &'a Frontend,
    flow: &Flow<A>,
    header: &[u8],
    may_wait: bool,
) -> Result<Steered<'a, A>, Stop> {
    let backend = match frontend.tracking {
        Tracking::Stateless => cx.choose(frontend, flow)?,
        Tracking::Plain => flow::track(cx, &mut state.reconnects, frontend, flow, header)?,
        Tracking::Sctp => {
            SctpPath::new(cx, frontend, *flow).steer(header, may_wait)?.binding.backend
        }
        Tracking::Nat => {
            let signal = transport::signal(flow.protocol, header);
            if may_wait && nat::may_be_a_peers(cx, frontend, flow, || signal) {
                return Err(Stop::Peers);
            }
            return Ok((nat::from_client(cx, &mut state.ports, frontend, flow, signal)?, None));
        }
        Tracking::SctpNat => {
            return sctp_nat::from_client(cx, &mut state.ports, frontend, flow, header, may_wait);
        }
    };
    Ok((Plan::untranslated(frontend, backend), None))
}

/// Steers a packet that no service listens for, if it is a reply under NAT.
pub fn from_backend<'a, A: Address>(
    cx: &'a Context<'a>,
    network: NetworkId,
    flow: &Flow<A>,
    header: &[u8],
) -> Result<Option<Steered<'a, A>>, Stop> {
    match flow.protocol {
        _ if !cx.tables.index.nat(network).any => Ok(None),
        Protocol::Sctp => sctp_nat::from_backend(cx, network, flow, header),
        protocol => {
            let signal = Some(transport::signal(protocol, header));
            Ok(nat::from_backend(cx, network, flow, signal)?.map(|plan| (plan, None)))
        }
    }
}

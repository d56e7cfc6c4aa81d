//! Explains a packet for which no service listens: a reply, egress, or a stray one.

use std::net::IpAddr;

use super::Explainer;
use crate::DropReason::{self, NoEgress};
use crate::snapshot::{Frontend, Tracking};
use crate::steer::egress::{self, Dialler};
use crate::steer::{self, Plan, Rewrite, Stop};
use crate::wire::address::Address;
use crate::wire::transport::Flow;

impl<'a, A: Address> Explainer<'a, A> {
    pub(super) fn passing(&mut self) {
        let (cx, network, flow) = (self.cx, self.network.id, self.flow);
        let opener = match egress::from_vip(cx, network, &flow).next() {
            _ if cx.tables.index.role(network, flow.destination).is_ours() => None,
            Some((_, frontend)) => Some((frontend, None, flow)),
            None => Dialler::by_address(cx, network, &flow)
                .map(|it| (it.frontend, Some(it.backend.id), it.answers(&flow).reversed())),
        };
        match (steer::existing_passage(cx, network, &flow, None, None), opener) {
            (Ok(Some(plan)), _) => self.passage(&plan),
            (_, Some((frontend, backend, seen))) => self.new_egress(frontend, backend, seen),
            (Err(Stop::Denied { reason, service }), _) => {
                let name = &cx.tables.service(service).config.name;
                let why = format!("the `allow` or `egress` of {name} excludes where it is going");
                self.drop("allow", reason, why);
            }
            _ => self.stray(),
        }
    }

    fn name_service(&mut self, frontend: &Frontend) -> &'a str {
        let name = &self.cx.tables.service(frontend.service).config.name;
        (self.told.service, self.told.mode) = (Some(name.clone()), Some(frontend.mode));
        name
    }

    /// A packet that has this plan already.
    pub(super) fn passage(&mut self, plan: &Plan<A>) {
        let (name, backend) = (self.name_service(plan.frontend), self.name_of(plan.backend));
        let to = plan.translation().unwrap_or(self.flow);
        let (source, destination) = (to.sender(), to.reversed().sender());
        let is_egress = plan.frontend.tracking == Tracking::Egress
            || self.cx.tables.index.frontend_of(plan.frontend.network, &to.reversed()).is_none();
        let (reason, entry) = match plan.rewrite {
            Rewrite::Reply if plan.backend == 0 => (
                format!("it is a reply from the VIP to the client {destination}"),
                format!("none is needed: its source is a VIP and a port of {name}"),
            ),
            _ if !plan.is_reply() => (
                "it answers a flow that this backend has opened".into(),
                format!("it is the answer to egress of {backend} of {name}"),
            ),
            _ if is_egress => (
                format!("this backend has opened the flow to {destination}"),
                format!("it is egress of {backend} of {name}"),
            ),
            _ => (
                format!("it is the reply of this backend to the client {destination}"),
                format!("it is a reply from {backend} of {name}"),
            ),
        };
        self.told.reason = reason;
        self.told.tracked = plan.backend != 0;
        self.told.backend = self.told.tracked.then(|| backend.into());
        self.say("entry", entry);
        self.say("rewrite", format_args!("it goes to {destination} from {source}"));
        match self.cx.tables.backend(plan.backend).filter(|_| !plan.is_reply()) {
            Some((_, backend)) => {
                self.cross_to(plan.exit());
                self.backend_hop(plan.frontend, backend);
            }
            None => self.route(plan.frontend, to.destination),
        }
    }

    /// `seen` is the flow that the peer sees if its port is free.
    fn new_egress(&mut self, frontend: &Frontend, backend: Option<u32>, seen: Flow<A>) {
        let (name, peer) = (self.name_service(frontend), seen.reversed().sender());
        self.told.backend = backend.map(|id| self.name_of(id).into());
        let who = backend.map_or("the backend with the frame's MAC", |id| self.name_of(id));
        self.say("egress", format_args!("{name} lets {who} open flows to {}", peer.ip()));
        self.say("entry", "none: the flow is new");
        if self.is_over_a_limit(self.cx.tables.service(frontend.service)) {
            return;
        }
        self.told.reason = format!("the service's `egress` covers {}", peer.ip());
        let source = seen.sender();
        self.say("rewrite", format_args!("it goes to {peer} from {source}, if that port is free"));
        self.route(frontend, seen.destination);
    }

    fn route(&mut self, frontend: &Frontend, destination: A) {
        self.cross_to(frontend.network);
        let exit = &self.cx.tables.networks[frontend.network];
        self.hop(self.cx.client_hop(exit, destination), exit.next_hop(destination.into()), false);
    }

    fn stray(&mut self) {
        let (address, name): (IpAddr, _) =
            (self.flow.destination.into(), &self.network.config.name);
        let (protocol, port) = (self.flow.protocol, self.flow.ports.destination());
        let reason = match self.cx.tables.index.role(self.network.id, address) {
            role if !role.is_ours()
                && steer::is_a_backends(self.cx, self.network.id, &self.flow) =>
            {
                NoEgress
            }
            role => role.stray_reason(),
        };
        let why = match reason {
            DropReason::UnknownPort => {
                format!("no service on {address} has {protocol} port {port}")
            }
            DropReason::NoConnection => {
                format!("{address} is the balancer's own, and no translated flow has this reply")
            }
            NoEgress => format!("it is no reply, and no `egress` covers {protocol} to {address}"),
            _ => format!("{address} is not a VIP on network {name}"),
        };
        self.drop("service", reason, why);
    }
}

//! Follows a flow's next packet through the lookups that workers use, and puts each into words.

mod passing;

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use sidelane_api::config::{HashInput, Protocol};
use sidelane_api::messages::{Explanation, ExplanationStep, Verdict};

use super::Inspector;
use crate::DropReason;
use crate::conntrack::Signal;
use crate::neighbor_table::Neighbor;
use crate::snapshot::{Backend, Frontend, Network, NetworkId, NextHop, Service, Tracking};
use crate::steer::choice::{self, Choice, LocalityMatch};
use crate::steer::{self, Context, Plan, Stop, limits, nat};
use crate::wire::address::Address;
use crate::wire::ethernet::MacWord;
use crate::wire::transport::Flow;

pub struct Explainer<'a, A> {
    inspector: &'a Inspector<'a>,
    cx: &'a Context<'a>,
    network: &'a Network,
    flow: Flow<A>,
    told: Explanation,
}

impl<'a, A: Address> Explainer<'a, A> {
    pub fn tell(inspector: &'a Inspector<'a>, network: &'a Network, flow: Flow<A>) -> Explanation {
        let told = Explanation { network: network.config.name.clone(), ..Explanation::default() };
        let cx = &inspector.cx;
        let mut explainer = Self { inspector, cx, network, flow, told };
        let (name, tag, mac) = (&network.config.name, tag_of(network), network.mac.mac());
        explainer.say("network", format_args!("frames of {name} come {tag}, to {mac}"));
        match cx.tables.index.frontend_of(network.id, &flow) {
            Some(frontend) => explainer.request(frontend),
            None => explainer.passing(),
        }
        explainer.told
    }

    fn say(&mut self, topic: &str, text: impl Display) {
        self.told.story.push(ExplanationStep { topic: topic.into(), text: text.to_string() });
    }

    fn drop(&mut self, topic: &str, reason: DropReason, why: String) {
        self.told.reason = format!("dropped: {why}");
        (self.told.verdict, self.told.drop_reason) = (Verdict::Dropped, Some(reason.name().into()));
        self.say(topic, why);
    }

    fn request(&mut self, frontend: &'a Frontend) {
        let service = self.cx.tables.service(frontend.service);
        let (name, port) = (&service.config.name, self.flow.ports.destination());
        let Frontend { protocol, vip, mode, .. } = frontend;
        self.say("service", format_args!("{name} has {protocol} port {port} on {vip}, in {mode}"));
        (self.told.service, self.told.mode) = (Some(name.clone()), Some(*mode));
        if !frontend.attracts {
            let text = "no ready backend stands here, so replicas that have one attract the VIP";
            self.say("announce", text);
        }

        match frontend.is_guarded.then(|| steer::check_access(self.cx, frontend, &self.flow, None))
        {
            Some(Ok(Some(answer))) => return self.passage(&answer),
            Some(Err(Stop::Denied { reason, .. })) => {
                return self.shut_out(reason, self.flow.source, name);
            }
            _ if service.allow.is_some() => self.say("allow", "the client is let in"),
            _ => {}
        }
        let course = self.entry(frontend);
        if course.is_none() && self.is_over_a_limit(service) {
            return;
        }
        let chosen = course.map(|course| course.backend).or_else(|| self.choose(frontend, service));
        let backend = chosen.and_then(|id| self.cx.tables.backend(id)).map(|(_, backend)| backend);
        let remark = self.health_remark(service);
        self.told.reason += &remark;
        let Some(backend) = backend else {
            self.told.verdict = Verdict::Refused;
            let answer = refusal(*protocol);
            return self.say("backend", format_args!("none: the client gets {answer}{remark}"));
        };
        self.backend(service, backend);
        if let Some(health) = self.told.health.clone() {
            self.say("health", format_args!("{health}{remark}"));
        }
        self.rewriting(frontend, service, backend, course.and_then(|course| course.translation()));
        self.cross_to(frontend.backend_network);
        self.backend_hop(frontend, backend);
        let takes_replies = mode.is_nat() || self.replies_cross(frontend);
        if takes_replies && self.network.next_hop(self.flow.source.into()).is_none() {
            let (client, reason) = (self.flow.source.into(), DropReason::NoRoute.name());
            let text =
                format_args!("there is no route to {client}, so they are dropped as {reason}");
            self.say("replies", text);
            if self.told.verdict == Verdict::Forwarded {
                (self.told.verdict, self.told.drop_reason) =
                    (Verdict::Dropped, Some(reason.into()));
                self.told.reason = format!(
                    "dropped: replies have no route to {client}; add one to the network's `routes`"
                );
            }
        }
    }

    fn shut_out(&mut self, reason: DropReason, remote: A, service: &str) {
        let (key, remote): (_, IpAddr) =
            (if reason == DropReason::NoEgress { "egress" } else { "allow" }, remote.into());
        self.drop(key, reason, format!("{remote} is not in the `{key}` of {service}"));
    }

    /// Says so if a new flow would be refused.
    fn is_over_a_limit(&mut self, service: &Service) -> bool {
        let Some(reason) = limits::reached(self.cx, service) else { return false };
        let name = &service.config.name;
        let why = match (reason, &service.config.quota) {
            (DropReason::Quota, Some(quota)) => {
                format!("the {} connections of quota {} are used up", quota.connections, quota.name)
            }
            (DropReason::NewFlowLimit, _) => format!("{name} has reached its `new_per_second`"),
            _ => format!("{name} has reached its limit of `connections`"),
        };
        self.told.reason = format!("refused: {why}");
        (self.told.verdict, self.told.drop_reason) = (Verdict::Refused, Some(reason.name().into()));
        self.say(
            "limits",
            format_args!("{why}, so the sender gets {}", refusal(self.flow.protocol)),
        );
        true
    }

    fn cross_to(&mut self, network: NetworkId) {
        if network != self.network.id {
            let exit = &self.cx.tables.networks[network];
            let (name, tag, mtu) = (&exit.config.name, tag_of(exit), exit.mtu);
            self.say("crossing", format_args!("it leaves on {name}, {tag}, with an MTU of {mtu}"));
        }
    }

    /// Whether the backends have a gateway here for replies from the VIP.
    fn replies_cross(&self, frontend: &Frontend) -> bool {
        let inside = &self.cx.tables.networks[frontend.backend_network];
        inside.id != self.network.id && !inside.config.gateway_addresses.is_empty()
    }

    /// What to add to a sentence about the service's choice of backends.
    fn health_remark(&self, service: &Service) -> String {
        let has_failed = |it: &&Backend| it.is_down && !it.is_set_down(&service.config);
        match service.backends.iter().filter(has_failed).count() {
            0 if self.inspector.health.fails_open(service) => {
                "; all backends fail the health check, so the service fails open".into()
            }
            0 => String::new(),
            down => format!("; the health check has taken out {down}"),
        }
    }

    /// The course that the flow's entry gives it, if the next packet will follow that.
    fn entry(&mut self, frontend: &'a Frontend) -> Option<Plan<'a, A>> {
        let (cx, flow) = (self.cx, self.flow);
        if frontend.tracking == Tracking::Stateless {
            self.say("entry", "none is kept: every packet of this service chooses for itself");
            return None;
        }
        let course = steer::existing(cx, frontend, &flow, None).ok().flatten();
        let (text, course) = match (steer::entry(cx, frontend, &flow), course) {
            (Some(meta), Some(course)) => {
                let (state, idle, name) = (
                    frontend.lifetime.name_of(meta.state()),
                    meta.age(cx.second),
                    self.name_of(course.backend),
                );
                let found = format!("{state}, for {name}, last noted {idle}s ago");
                if cx.leaves(frontend, course.backend, Signal::Datagram) {
                    (
                        format!(
                            "{found}; it is down or fails its health check, so the flow chooses again"
                        ),
                        None,
                    )
                } else if frontend.has_locality_or_affinity
                    && choice::must_come_home(cx, frontend, flow.source.into(), meta)
                {
                    (format!("{found}; it is not local, so the flow chooses again"), None)
                } else {
                    (found, Some(course))
                }
            }
            (Some(_), None) => ("it has timed out, or its backend is gone".into(), None),
            (None, _) if flow.protocol == Protocol::Sctp => {
                let text =
                    "none for this path: an INIT chooses, and other packets follow their tag";
                (text.into(), None)
            }
            (None, _) => ("none: the flow is new".into(), None),
        };
        self.say("entry", text);
        if course.is_some() {
            self.told.tracked = true;
            self.told.reason = "the flow has a connection entry for this backend".into();
        }
        course
    }

    fn name_of(&self, backend: u32) -> &'a str {
        self.cx.tables.backend(backend).map_or("", |(_, backend)| &backend.name)
    }

    fn choose(&mut self, frontend: &Frontend, service: &'a Service) -> Option<u32> {
        for finding in
            choice::locality_matches(self.cx.tables, service, frontend, self.flow.source.into())
        {
            self.say("locality", format_args!("{}: {}", finding.rule, locality(finding)));
            if finding.is_final() {
                break;
            }
        }
        let choice = choice::decide(self.cx, frontend, &self.flow).ok()?;
        if let Some(timeout) = service.config.affinity {
            let text = match choice.record {
                Some(meta) => format!(
                    "the client got {} {}s ago, and is held for {timeout}{}",
                    self.name_of(meta.backend()),
                    meta.age(self.cx.second),
                    if choice.is_remembered { "" } else { "; but that is no candidate now" }
                ),
                None => format!("the client has opened no flow to a present backend in {timeout}"),
            };
            self.say("affinity", text);
        }
        self.told.reason = match (choice.backend, choice.locality) {
            (None, Some(finding)) => format!("refused by locality: {}", locality(finding)),
            (None, None) => "refused: the service has no backend that takes new flows".into(),
            _ if choice.is_remembered => "affinity holds the client to this backend".into(),
            _ => {
                let reason = by_hash(service, &choice);
                self.say("hash", &reason);
                reason
            }
        };
        choice.backend
    }

    fn backend(&mut self, service: &Service, backend: &Backend) {
        let config = &service.config.backends[backend.position];
        let mut facts = vec![config.state.to_string(), format!("weight {}", config.weight())];
        facts.extend(config.group.iter().map(|group| format!("group {group}")));
        facts.extend(config.topology.iter().map(|(key, value)| format!("{key}={value}")));
        self.say("backend", format_args!("{}: {}", backend.name, facts.join(", ")));
        self.told.backend = Some(backend.name.clone());
        self.told.health = self.inspector.health.health_of(service, backend);
    }

    fn rewriting(
        &mut self,
        frontend: &Frontend,
        service: &Service,
        backend: &Backend,
        translation: Option<Flow<A>>,
    ) {
        let (mode, Flow { ports, protocol, .. }) = (frontend.mode, self.flow);
        self.told.nat_source = translation.map(|to| to.sender());
        let text = match backend.targets[A::FAMILY].and_then(|target| target.address) {
            Some(far_end) if mode.is_tunnel() => format!("it is wrapped in {mode} to {far_end}"),
            Some(address) if mode.is_nat() => {
                let port = service.target_port(backend, protocol, ports.destination());
                let source = match self.told.nat_source {
                    Some(source) => source.to_string(),
                    None if nat::keeps_source(mode, self.flow.source.into(), address) => {
                        "the client's own address".into()
                    }
                    None => "a NAT address and a free port".into(),
                };
                format!("it goes to {} from {source}", SocketAddr::new(address, port))
            }
            _ if frontend.backend_network != self.network.id => {
                "its addresses stay, and the backend answers from the VIP".into()
            }
            _ => "only its MACs change, and the backend answers the client directly".into(),
        };
        self.say("rewrite", text);
    }

    fn backend_hop(&mut self, frontend: &Frontend, backend: &Backend) {
        let hop = self.cx.backend_hop(frontend.backend_network, backend.id, A::FAMILY);
        let neighbor = backend.targets[A::FAMILY].and_then(|target| match target.next_hop {
            NextHop::Neighbor(address) => Some(address),
            NextHop::Fixed(_) => None,
        });
        self.hop(hop, neighbor, true);
    }

    /// The balancer asks for a backend's MAC all the time, and for a client's only on demand.
    fn hop(&mut self, hop: Result<MacWord, Stop>, neighbor: Option<IpAddr>, is_sought: bool) {
        self.told.next_hop = hop.ok().map(|hop| hop.mac());
        let asking = if A::V4 { "ARP" } else { "NDP" };
        let text = match (hop, neighbor) {
            (Ok(hop), Some(address)) => format!("{address} is at {}", hop.mac()),
            (Ok(hop), None) => format!("the backend's MAC is given as {}", hop.mac()),
            (Err(Stop::Neighbor(Neighbor { address, .. })), _)
                if is_sought && self.inspector.is_live =>
            {
                let why = format!("the next hop {address} has not answered {asking}");
                return self.drop("next hop", DropReason::Unresolved, why);
            }
            (Err(Stop::Neighbor(Neighbor { address, .. })), _) => {
                format!("{asking} has yet to find {address}")
            }
            (Err(Stop::Drop(reason)), _) => {
                let why = reason.description().trim_end_matches('.').replacen("The", "the", 1);
                return self.drop("next hop", reason, why);
            }
            (Err(_), _) => return,
        };
        self.say("next hop", text);
    }
}

fn tag_of(network: &Network) -> String {
    network.config.vlan.map_or("untagged".into(), |vlan| format!("in VLAN {vlan}"))
}

fn refusal(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "a reset",
        Protocol::Udp => "an ICMP port unreachable",
        Protocol::Sctp => "an ABORT for its INIT",
    }
}

fn locality(LocalityMatch { rule, location, is_known, locals }: LocalityMatch) -> String {
    let key = &rule.key;
    let Some(place) = location else {
        return format!("the client's {key} is not known, so no backend is local");
    };
    let who = if is_known { "the client" } else { "the client is not known, and the balancer" };
    let takers = match locals.map_or(0, |locals| locals.ids.len()) {
        0 => "no backend takes".into(),
        1 => "one backend takes".into(),
        count => format!("{count} backends take"),
    };
    format!("{who} stands at {key}={place}, where {takers} new flows")
}

fn by_hash(service: &Service, choice: &Choice) -> String {
    let input = match service.hash_input {
        HashInput::Flow => "the client's address and both ports",
        HashInput::Source => "the client's address",
        HashInput::Ports => "both ports",
    };
    let what = match service.config.groups.is_empty() {
        true => "it",
        false => "its group by the groups' weights, and then it,",
    };
    let all = service.backends.len();
    let among = match choice.locality.and_then(|it| Some((&it.rule.key, it.location?, it.locals?)))
    {
        Some((key, place, locals)) => {
            format!("the {} of {all} backends that are local to {key}={place}", locals.ids.len())
        }
        None => format!("{} of {all} backends", service.pool.count()),
    };
    format!("the hash of {input} picks {what} from {among}")
}

//! The kernel's interfaces and routes in this network namespace, read through netlink.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkFlags, LinkMessage, VfInfo};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use sidelane_api::config::Mac;
use sidelane_netlink::Netlink;

#[derive(Clone, Debug, Default)]
pub struct KernelLink {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    /// The bond or bridge that it is a member of.
    pub master: Option<u32>,
    /// What a VLAN or macvlan is on.
    pub parent: Option<u32>,
    /// By VF number.
    pub functions: Vec<VfSettings>,
}

/// What the administrator has set for a VF, on its PF.
#[derive(Clone, Copy, Debug, Default)]
pub struct VfSettings {
    pub mac: Mac,
    /// The tag that the PF adds and strips, or 0.
    pub vlan: u32,
    pub checks_spoofing: bool,
    pub is_trusted: bool,
}

#[derive(Clone, Debug)]
pub struct InterfaceRoute {
    pub to: String,
    pub link: u32,
}

#[derive(Clone, Debug, Default)]
pub struct KernelLinks {
    pub links: Vec<KernelLink>,
    /// Of every table, widest first, without those that each link gets by merely being up.
    pub routes: Vec<InterfaceRoute>,
}

impl KernelLinks {
    /// Without routes, of which a router has millions.
    pub fn read() -> io::Result<Self> {
        let mut question = LinkMessage::default();
        let mask = vec![LinkExtentMask::Vf, LinkExtentMask::SkipStats];
        question.attributes.push(LinkAttribute::ExtMask(mask));
        let links = dump(Message::GetLink(question))?.into_iter().filter_map(|it| match it {
            Message::NewLink(message) => Some(link(message)),
            _ => None,
        });
        Ok(Self { links: links.collect(), routes: Vec::new() })
    }

    pub fn with_routes(self) -> io::Result<Self> {
        let answers = dump(Message::GetRoute(RouteMessage::default()))?;
        let mut messages: Vec<_> = answers
            .into_iter()
            .filter_map(|it| if let Message::NewRoute(route) = it { Some(route) } else { None })
            .collect();
        messages.sort_by_key(|message| message.header.destination_prefix_length);
        Ok(Self { routes: messages.iter().flat_map(routes).collect(), ..self })
    }

    pub fn named(&self, name: &str) -> Option<&KernelLink> {
        self.links.iter().find(|link| link.name == name)
    }

    /// A route through `link`, or through a bond, bridge or VLAN above it, and where it leaves.
    pub fn route_over<'a>(
        &'a self,
        link: &'a KernelLink,
    ) -> Option<(&'a InterfaceRoute, &'a KernelLink)> {
        let mut stack = vec![link];
        for level in 0.. {
            let Some(&lower) = stack.get(level) else { break };
            for upper in &self.links {
                let is_above =
                    lower.master == Some(upper.index) || upper.parent == Some(lower.index);
                if is_above && stack.iter().all(|known| known.index != upper.index) {
                    stack.push(upper);
                }
            }
        }
        let exit =
            |route: &InterfaceRoute| stack.iter().copied().find(|link| link.index == route.link);
        self.routes.iter().find_map(|route| Some((route, exit(route)?)))
    }
}

fn dump(question: Message) -> io::Result<Vec<Message>> {
    Netlink::route()?.request(question, NLM_F_DUMP)
}

fn link(message: LinkMessage) -> KernelLink {
    let is_up = message.header.flags.contains(LinkFlags::Up);
    let mut link = KernelLink { index: message.header.index, is_up, ..KernelLink::default() };
    let mut parent_is_elsewhere = false;
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::Link(index) => link.parent = Some(index),
            LinkAttribute::LinkNetNsId(_) => parent_is_elsewhere = true,
            LinkAttribute::VfInfoList(list) => {
                link.functions = list.iter().map(|function| vf_settings(&function.0)).collect();
            }
            _ => {}
        }
    }
    KernelLink { parent: link.parent.filter(|_| !parent_is_elsewhere), ..link }
}

fn vf_settings(facts: &[VfInfo]) -> VfSettings {
    let mut settings = VfSettings::default();
    for fact in facts {
        match fact {
            VfInfo::Mac(it) => settings.mac = Mac(std::array::from_fn(|byte| it.mac[byte])),
            VfInfo::Vlan(it) => settings.vlan = it.vlan_id,
            VfInfo::SpoofCheck(it) => settings.checks_spoofing = it.enabled,
            VfInfo::Trust(it) => settings.is_trusted = it.enabled,
            _ => {}
        }
    }
    settings
}

fn routes(message: &RouteMessage) -> Vec<InterfaceRoute> {
    let (mut destination, mut links) = (None::<IpAddr>, Vec::new());
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet(to)) => destination = Some((*to).into()),
            RouteAttribute::Destination(RouteAddress::Inet6(to)) => {
                destination = Some((*to).into())
            }
            RouteAttribute::Oif(index) => links.push(*index),
            RouteAttribute::MultiPath(hops) => {
                links.extend(hops.iter().map(|it| it.interface_index))
            }
            _ => {}
        }
    }
    let to = match destination {
        _ if message.header.kind == RouteType::Multicast => return Vec::new(),
        Some(IpAddr::V6(to)) if to.is_unicast_link_local() || to.is_multicast() => {
            return Vec::new();
        }
        Some(to) => format!("{to}/{}", message.header.destination_prefix_length),
        None => "default".into(),
    };
    links.into_iter().map(|link| InterfaceRoute { to: to.clone(), link }).collect()
}

//! Prepares a kernel interface in a balancer's pod for the dataplane.
//!
//! What another pod of the node sends over a macvlan or a veth arrives with its segments uncut, and
//! Linux before 6.2 withholds such UDP from the dataplane. So frames are relayed through a veth pair
//! that offloads nothing, which makes the kernel cut them:
//!
//! ```text
//! net1 <── tc mirred ──> sl-k-N ══ veth ══ sl-d-N <──> dataplane
//! ```

use std::io;

use netlink_packet_core::{DefaultNla, NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoKind, InfoVeth,
    LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType, TcAttribute,
    TcFilterU32Option, TcHandle, TcMessage, TcMirror, TcMirrorActionType, TcOption, TcU32Key,
    TcU32Selector, TcU32SelectorFlags,
};
use sidelane_netlink::{Netlink, nested};

use super::genetlink;
use super::messages::{link, link_infos};

/// Without these, segmentation is not offloaded either.
const CHECKSUM_OFFLOADS: [&str; 2] = ["tx-checksum-ip-generic", "tx-checksum-sctp"];
const INGRESS_QDISC: TcHandle = TcHandle { major: 0xffff, minor: 0 };
/// A filter's priority, and the protocol ETH_P_ALL.
const FILTER_INFO: u32 = (83 << 16) | 3_u16.to_be() as u32;
const IFLA_INET_CONF: u16 = 1;
const IPV4_DEVCONF_FORWARDING: u16 = 1;

/// What kind of link a kernel interface is, as far as the dataplane cares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkKind {
    Device,
    /// Its frames may come straight from a socket on this node.
    Software,
    /// It is given only what is sent to its own addresses.
    Ipvlan,
}

pub struct Links(Netlink);

impl Links {
    pub fn open() -> io::Result<Self> {
        Netlink::route().map(Self)
    }

    pub fn kind(&mut self, name: &str) -> io::Result<LinkKind> {
        let kind = link_infos(&self.get(name)?).find_map(|info| match info {
            LinkInfo::Kind(InfoKind::MacVlan | InfoKind::Veth) => Some(LinkKind::Software),
            LinkInfo::Kind(InfoKind::IpVlan) => Some(LinkKind::Ipvlan),
            _ => None,
        });
        Ok(kind.unwrap_or(LinkKind::Device))
    }

    /// A pod inherits its node's forwarding, and would send a copy of each packet for a VIP to the
    /// primary network.
    pub fn stop_forwarding(&mut self, name: &str) -> io::Result<()> {
        let off = DefaultNla::new(IPV4_DEVCONF_FORWARDING, 0_u32.to_ne_bytes().into());
        let settings = AfSpecInet::Other(nested(IFLA_INET_CONF, &[off]));
        self.set_family(name, AfSpecUnspec::Inet(vec![settings]))
    }

    /// Relays `name`, the pod's attachment `number`, to [`dataplane_end`]. It can be run again.
    pub fn relay(&mut self, name: &str, number: usize) -> io::Result<()> {
        let (kernel_end, dataplane_end) = (format!("sl-k-{number}"), dataplane_end(number));
        let outer = self.get(name)?;
        let (mut pair, mut peer) = (link(&kernel_end), link(&dataplane_end));
        for attribute in &outer.attributes {
            if matches!(attribute, LinkAttribute::Mtu(_)) {
                pair.attributes.push(attribute.clone());
            }
            if matches!(attribute, LinkAttribute::Mtu(_) | LinkAttribute::Address(_)) {
                peer.attributes.push(attribute.clone());
            }
        }
        let data = LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)));
        pair.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), data]));
        self.create(Message::NewLink(pair))?;
        genetlink::turn_off_features(&kernel_end, &CHECKSUM_OFFLOADS)?;
        for end in [&kernel_end, &dataplane_end] {
            let silent = AfSpecInet6::AddrGenMode(In6AddrGenMode::None);
            // This fails where the kernel has no IPv6, and is then not needed.
            let _ = self.set_family(end, AfSpecUnspec::Inet6(vec![silent]));
            self.set_flag(end, LinkFlags::Up)?;
        }
        self.stop_forwarding(&dataplane_end)?;
        // Neighbour solicitations go to a group for each VIP.
        self.set_flag(name, LinkFlags::Allmulti)?;
        let inner = self.get(&kernel_end)?.header.index;
        self.redirect(outer.header.index, inner)?;
        self.redirect(inner, outer.header.index)
    }

    /// Sends all that arrives on one interface out of another.
    fn redirect(&mut self, from: u32, to: u32) -> io::Result<()> {
        let mut qdisc = TcMessage::with_index(from.cast_signed());
        (qdisc.header.parent, qdisc.header.handle) = (TcHandle::INGRESS, INGRESS_QDISC);
        qdisc.attributes.push(TcAttribute::Kind("ingress".into()));
        self.create(Message::NewQueueDiscipline(qdisc))?;

        let mut everything = TcU32Selector::default();
        everything.flags = TcU32SelectorFlags::Terminal;
        (everything.nkeys, everything.keys) = (1, vec![TcU32Key::default()]);
        let mut mirror = TcMirror::default();
        mirror.generic.action = TcActionType::Stolen;
        (mirror.eaction, mirror.ifindex) = (TcMirrorActionType::EgressRedir, to);
        let mut action = TcAction::default();
        let option = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
        action.attributes = vec![
            TcActionAttribute::Kind("mirred".into()),
            TcActionAttribute::Options(vec![option]),
        ];
        let options =
            [TcFilterU32Option::Selector(everything), TcFilterU32Option::Action(vec![action])];
        let mut filter = TcMessage::with_index(from.cast_signed());
        (filter.header.parent, filter.header.info) = (INGRESS_QDISC, FILTER_INFO);
        filter.attributes = vec![
            TcAttribute::Kind("u32".into()),
            TcAttribute::Options(options.map(TcOption::U32).into()),
        ];
        // A second run adds a second filter, which no frame reaches.
        self.create(Message::NewTrafficFilter(filter))
    }

    fn get(&mut self, name: &str) -> io::Result<LinkMessage> {
        match self.0.request(Message::GetLink(link(name)), 0)?.pop() {
            Some(Message::NewLink(found)) => Ok(found),
            _ => Err(io::Error::other("the kernel's description of it cannot be read")),
        }
    }

    fn create(&mut self, message: Message) -> io::Result<()> {
        match self.0.request(message, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            created => created.map(drop),
        }
    }

    fn set_flag(&mut self, name: &str, flag: LinkFlags) -> io::Result<()> {
        let mut message = link(name);
        (message.header.flags, message.header.change_mask) = (flag, flag);
        self.0.request(Message::SetLink(message), 0).map(drop)
    }

    fn set_family(&mut self, name: &str, settings: AfSpecUnspec) -> io::Result<()> {
        let mut message = link(name);
        message.attributes.push(LinkAttribute::AfSpecUnspec(vec![settings]));
        self.0.request(Message::SetLink(message), 0).map(drop)
    }
}

/// The interface that the dataplane attaches to.
pub fn dataplane_end(number: usize) -> String {
    format!("sl-d-{number}")
}

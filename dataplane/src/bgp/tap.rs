//! The kernel's end of a network's exception path. The tap lasts as long as its descriptor, so it
//! goes with the process however that ends, and BIRD's sessions go with it.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::Hasher;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;

use anyhow::{Context, Result};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressMessage};
use netlink_packet_route::link::{
    AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute, LinkFlags, LinkMessage,
};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteProtocol, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Request};
use sidelane_api::config::{IpNet, Mac, Network};
use sidelane_engine::election::Speaker;
use sidelane_netlink::Netlink;

use super::diagnosis::Handshakes;
use crate::host::sys;

/// Ahead of the main table's rule.
const RULE_PRIORITY: u32 = 179;

#[derive(Clone, PartialEq)]
pub struct TapPlan {
    pub name: String,
    /// The same at each start, so that the rules of a killed balancer are used again.
    table: u32,
    mac: Mac,
    mtu: u16,
    addresses: Vec<IpNet>,
}

/// Tells a network of this balancer from all others, on this machine and on its replicas.
pub fn digest(network: &Network) -> u32 {
    let mut hasher = xxhash_rust::xxh3::Xxh3::new();
    hasher.write(network.name.as_bytes());
    hasher.write(network.addresses.first().map(IpNet::to_string).unwrap_or_default().as_bytes());
    hasher.finish() as u32
}

pub fn name(network: &Network) -> String {
    format!("sl{:08x}", digest(network))
}

impl TapPlan {
    pub fn of(Speaker { network, mac, .. }: &Speaker) -> Self {
        Self {
            name: name(network),
            // From 2^30 to 2^31, far above the tables that people number by hand.
            table: digest(network) >> 1 | 1 << 30,
            mac: *mac,
            mtu: network.mtu().min(1500),
            addresses: network.addresses.clone(),
        }
    }

    /// Whatever the kernel sends from the balancer's addresses goes to the tap, where it is
    /// filtered, and the machine's other traffic never does.
    fn rules(&self) -> impl Iterator<Item = RuleMessage> {
        self.addresses.iter().map(|own| {
            let mut rule = RuleMessage::default();
            rule.header.family = family(own.addr());
            rule.header.src_len = own.max_prefix_len();
            rule.header.action = RuleAction::ToTable;
            rule.attributes = vec![
                RuleAttribute::Priority(RULE_PRIORITY),
                RuleAttribute::Source(own.addr()),
                RuleAttribute::Table(self.table),
            ];
            rule
        })
    }

    fn link(&self, index: u32) -> Request {
        let mut link = LinkMessage::default();
        link.header.index = index;
        link.header.flags = LinkFlags::Up | LinkFlags::Noarp;
        link.header.change_mask = link.header.flags;
        link.attributes =
            vec![LinkAttribute::Address(self.mac.0.into()), LinkAttribute::Mtu(self.mtu.into())];
        Request::SetLink(link)
    }

    /// BIRD names the tap's link-local address as a next hop, so that must be the one which the
    /// engine answers for, whatever the machine's default.
    fn link_local_from_mac(index: u32) -> Request {
        let mut link = LinkMessage::default();
        link.header.index = index;
        let mode = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::Eui64)]);
        link.attributes = vec![LinkAttribute::AfSpecUnspec(vec![mode])];
        Request::SetLink(link)
    }

    /// An address, and the default route of its family.
    fn addressing(&self, own: IpNet, index: u32) -> [Request; 2] {
        let mut address = AddressMessage::default();
        address.header.family = family(own.addr());
        address.header.prefix_len = own.prefix_len();
        address.header.index = index;
        address.attributes = vec![
            AddressAttribute::Local(own.addr()),
            AddressAttribute::Address(own.addr()),
            AddressAttribute::Flags(AddressFlags::Noprefixroute | AddressFlags::Nodad),
        ];
        let mut route = RouteMessage::default();
        route.header.address_family = family(own.addr());
        route.header.protocol = RouteProtocol::Static;
        route.header.kind = RouteType::Unicast;
        route.attributes = vec![RouteAttribute::Oif(index), RouteAttribute::Table(self.table)];
        [Request::NewAddress(address), Request::NewRoute(route)]
    }
}

pub struct Tap {
    pub plan: TapPlan,
    /// By peer.
    pub handshakes: BTreeMap<IpAddr, Handshakes>,
    file: File,
}

impl Tap {
    pub fn open(plan: TapPlan) -> Result<Self> {
        let file = sys::create_tap(&plan.name).context(
            "cannot make a tap for BIRD; give the balancer CAP_NET_ADMIN and /dev/net/tun",
        )?;
        let tap = Self { plan, handshakes: BTreeMap::new(), file };
        let plan = &tap.plan;
        let mut netlink = Netlink::route().context("cannot open a netlink socket")?;
        let index = netlink.interface_index(&plan.name).context("the tap for BIRD has gone")?;
        // It fails on a kernel without IPv6.
        let _ = netlink.request(TapPlan::link_local_from_mac(index), 0);
        netlink.request(plan.link(index), 0).context("cannot bring up the tap for BIRD")?;
        let addressing = plan.addresses.iter().flat_map(|&own| plan.addressing(own, index));
        for each in plan.rules().map(Request::NewRule).chain(addressing) {
            match netlink.request(each, NLM_F_CREATE | NLM_F_EXCL).map(drop) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                outcome => outcome.context(
                    "cannot give the tap for BIRD its addresses and rules; for IPv6, \
                     net.ipv6.conf.default.disable_ipv6 must be 0",
                )?,
            }
        }
        Ok(tap)
    }

    /// A frame that the kernel doesn't take is lost, as on a link.
    pub fn write(&self, frame: &[u8]) {
        let _ = (&self.file).write(frame);
    }

    pub fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        (&self.file).read(buffer).ok().and_then(|length| buffer.get(..length))
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        // One that stays leads to an empty table, and does no harm.
        let Ok(mut netlink) = Netlink::route() else { return };
        self.plan.rules().for_each(|rule| drop(netlink.request(Request::DelRule(rule), 0)));
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

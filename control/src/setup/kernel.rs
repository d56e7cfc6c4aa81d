//! Adds and removes items, and reads interfaces.

use std::collections::HashMap;
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::neighbour::NeighbourFlags;
use rustix::io::Errno;
use sidelane_netlink::Netlink;

use super::filter::Filter;
use super::genetlink::{self, FOU_CMD_ADD, FOU_CMD_DEL, FOU_CMD_GET};
use super::interface::Interface;
use super::item::Item;
use super::messages::{
    address, direct_rule, egress_route, egress_rule, family, last_resort, link, neighbor, route,
    rule, sctp_bar, throw, tunnel,
};

pub struct Kernel {
    netlink: Netlink,
    indexes: HashMap<String, u32>,
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        Ok(Self { netlink: Netlink::route()?, indexes: HashMap::new() })
    }

    pub fn describe(&mut self, name: &str) -> io::Result<Option<Interface>> {
        let index = match self.index(name) {
            Err(error) if is_any(&error, &[Errno::NODEV]) => return Ok(None),
            index => index?,
        };
        let mut state = self.netlink.request(Message::GetLink(link(name)), 0)?;
        for question in [
            Message::GetAddress(Default::default()),
            Message::GetRoute(Default::default()),
            Message::GetRule(Default::default()),
        ] {
            state.extend(self.netlink.request(question, NLM_F_DUMP)?);
        }
        Ok(Some(Interface::read(index, &state)))
    }

    /// Returns whether it was missing.
    pub fn add(&mut self, item: &Item) -> io::Result<bool> {
        let added = match item {
            Item::Sysctl { value, .. } if former_value(item) >= Some(*value) => return Ok(false),
            Item::Sysctl { path, value } => write_sysctl(path, *value),
            Item::GuePort { port, ipv6 } => {
                let ask = |command| genetlink::gue_port(command, *port, family(*ipv6).into());
                // Adding fails in the same way whether the receiver or a program has the port.
                if ask(FOU_CMD_GET).is_ok() {
                    return Ok(false);
                }
                ask(FOU_CMD_ADD)
            }
            Item::Filter { filter } => return self.add_filter(filter),
            Item::Tunnel { name, kind, local } => {
                self.create(Message::NewLink(tunnel(name, *kind, *local)))
            }
            Item::Address { interface, address: ip } => {
                let index = self.index(interface)?;
                self.create(Message::NewAddress(address(index, *ip)))
            }
            Item::Route { table, to, via, interface, fragments } => {
                let index = self.index(interface)?;
                self.create(Message::NewRoute(route(*table, *to, *via, *fragments, index)))
            }
            Item::EgressRoute { table, to, via, interface, source } => {
                let index = self.index(interface)?;
                self.create(Message::NewRoute(egress_route(*table, *to, *via, *source, index)))
            }
            Item::Throw { table, to } => self.create(Message::NewRoute(throw(*table, *to))),
            Item::Rule { from, protocol, port, table } => {
                self.create(Message::NewRule(rule(*from, *protocol, *port, *table)))
            }
            Item::EgressRule { from, table } => {
                self.create(Message::NewRule(egress_rule(*from, *table)))
            }
            Item::SctpBar { from, to } => self.create(Message::NewRule(sctp_bar(*from, *to))),
            Item::DirectRule { from, table } => {
                self.create(Message::NewRule(direct_rule(*from, *table)))
            }
            Item::LastResort { ipv6, port, table } => {
                self.create(Message::NewRule(last_resort(*ipv6, *port, *table)))
            }
        };
        match added {
            Err(error) if is_any(&error, &[Errno::EXIST, Errno::ALREADY]) => Ok(false),
            added => added.map(|()| true),
        }
    }

    pub fn remove(&mut self, item: &Item, former: Option<u16>) -> io::Result<()> {
        const GONE: [Errno; 4] = [Errno::NODEV, Errno::NOENT, Errno::SRCH, Errno::ADDRNOTAVAIL];
        match self.remove_existing(item, former) {
            Err(error) if is_any(&error, &GONE) => Ok(()),
            // This is how the kernel says that a GUE port is not open.
            Err(error)
                if is_any(&error, &[Errno::INVAL]) && matches!(item, Item::GuePort { .. }) =>
            {
                Ok(())
            }
            removed => removed,
        }
    }

    /// Removes an address that somebody else has added.
    pub fn remove_address(&mut self, interface: &str, own: IpNet) -> io::Result<()> {
        let mut message = address(self.index(interface)?, own.addr());
        message.header.prefix_len = own.prefix_len();
        match self.netlink.request(Message::DelAddress(message), 0) {
            // It has gone with the first address of its subnet.
            Err(error) if is_any(&error, &[Errno::ADDRNOTAVAIL]) => Ok(()),
            removed => removed.map(drop),
        }
    }

    fn remove_existing(&mut self, item: &Item, former: Option<u16>) -> io::Result<()> {
        let message = match item {
            // A value that somebody has changed since is theirs.
            Item::Sysctl { value, .. } if former_value(item) != Some(*value) => return Ok(()),
            Item::Sysctl { path, .. } => return former.map_or(Ok(()), |it| write_sysctl(path, it)),
            Item::GuePort { port, ipv6 } => {
                return genetlink::gue_port(FOU_CMD_DEL, *port, family(*ipv6).into());
            }
            Item::Filter { filter } => return filter.table().remove(),
            Item::Tunnel { name, .. } => {
                self.indexes.remove(name);
                Message::DelLink(link(name))
            }
            Item::Address { interface, address: ip } => {
                Message::DelAddress(address(self.index(interface)?, *ip))
            }
            Item::Route { table, to, via, interface, fragments } => {
                Message::DelRoute(route(*table, *to, *via, *fragments, self.index(interface)?))
            }
            // Without its source, which the kernel takes out of an IPv6 route when the address goes.
            Item::EgressRoute { table, to, via, interface, .. } => {
                Message::DelRoute(route(*table, *to, Some(*via), false, self.index(interface)?))
            }
            Item::Throw { table, to } => Message::DelRoute(throw(*table, *to)),
            Item::Rule { from, protocol, port, table } => {
                Message::DelRule(rule(*from, *protocol, *port, *table))
            }
            Item::EgressRule { from, table } => Message::DelRule(egress_rule(*from, *table)),
            Item::SctpBar { from, to } => Message::DelRule(sctp_bar(*from, *to)),
            Item::DirectRule { from, table } => Message::DelRule(direct_rule(*from, *table)),
            Item::LastResort { ipv6, port, table } => {
                Message::DelRule(last_resort(*ipv6, *port, *table))
            }
        };
        self.netlink.request(message, 0).map(drop)
    }

    fn add_filter(&mut self, filter: &Filter) -> io::Result<bool> {
        let added = filter.table().add()?;
        if let (true, Filter::MarkDirect { interface, vips }) = (added, filter) {
            let index = self.index(interface)?;
            // Has the kernel ask for the VIPs again, so that the new table hears who answers.
            // Failing that, it waits for the balancers' next announcements.
            for &vip in vips {
                let mut entry = neighbor(index, vip);
                let _ = self.netlink.request(Message::DelNeighbour(entry.clone()), 0);
                entry.header.flags = NeighbourFlags::Use;
                let _ = self.netlink.request(Message::NewNeighbour(entry), NLM_F_CREATE);
            }
        }
        Ok(added)
    }

    fn create(&mut self, message: Message) -> io::Result<()> {
        self.netlink.request(message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    fn index(&mut self, name: &str) -> io::Result<u32> {
        if let Some(&index) = self.indexes.get(name) {
            return Ok(index);
        }
        let index = self.netlink.interface_index(name)?;
        self.indexes.insert(name.into(), index);
        Ok(index)
    }
}

fn is_any(error: &io::Error, numbers: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|number| numbers.contains(&number))
}

/// The value that an item would replace.
pub fn former_value(item: &Item) -> Option<u16> {
    let Item::Sysctl { path, .. } = item else { return None };
    fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

fn write_sysctl(path: &str, value: u16) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{path}"), value.to_string())
}

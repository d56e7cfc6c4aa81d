//! Adds and removes items, and reads interfaces.

use std::collections::HashMap;
use std::{fs, io};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use netlink_packet_route::RouteNetlinkMessage as Message;
use rustix::io::Errno;

use super::item::Item;
use super::messages::{
    address, family, link, read_address, read_route, route, rule, sctp_bar, tunnel,
};
use super::netlink::{self, FOU_CMD_ADD, FOU_CMD_DEL, FOU_CMD_GET, Netlink};
use super::plan::Interface;

pub struct Kernel {
    netlink: Netlink,
    indexes: HashMap<String, u32>,
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        let netlink = Netlink::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        Ok(Self { netlink, indexes: HashMap::new() })
    }

    pub fn describe(&mut self, name: &str) -> io::Result<Option<Interface>> {
        let index = match self.index(name) {
            Err(error) if is_any(&error, &[Errno::NODEV]) => return Ok(None),
            index => index?,
        };
        let addresses =
            self.netlink.request(Message::GetAddress(Default::default()), NLM_F_DUMP)?;
        let routes = self.netlink.request(Message::GetRoute(Default::default()), NLM_F_DUMP)?;
        Ok(Some(Interface {
            addresses: addresses.iter().filter_map(|it| read_address(it, index)).collect(),
            routes: routes.iter().filter_map(|it| read_route(it, index)).collect(),
        }))
    }

    /// Returns whether it was missing.
    pub fn add(&mut self, item: &Item) -> io::Result<bool> {
        let added = match item {
            Item::Sysctl { value, .. } if former_value(item) >= Some(*value) => return Ok(false),
            Item::Sysctl { path, value } => write_sysctl(path, *value),
            Item::GuePort { port, ipv6 } => {
                let ask = |command| netlink::gue_port(command, *port, family(*ipv6).into());
                // Adding fails in the same way whether the receiver or a program has the port.
                if ask(FOU_CMD_GET).is_ok() {
                    return Ok(false);
                }
                ask(FOU_CMD_ADD)
            }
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
            Item::Rule { from, protocol, port, table } => {
                self.create(Message::NewRule(rule(*from, *protocol, *port, *table)))
            }
            Item::SctpBar { from, to } => self.create(Message::NewRule(sctp_bar(*from, *to))),
        };
        match added {
            Err(error) if is_any(&error, &[Errno::EXIST, Errno::ALREADY]) => Ok(false),
            added => added.map(|()| true),
        }
    }

    pub fn remove(&mut self, item: &Item, former: Option<u8>) -> io::Result<()> {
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

    fn remove_existing(&mut self, item: &Item, former: Option<u8>) -> io::Result<()> {
        let message = match item {
            // A value that somebody has changed since is theirs.
            Item::Sysctl { value, .. } if former_value(item) != Some(*value) => return Ok(()),
            Item::Sysctl { path, .. } => return former.map_or(Ok(()), |it| write_sysctl(path, it)),
            Item::GuePort { port, ipv6 } => {
                return netlink::gue_port(FOU_CMD_DEL, *port, family(*ipv6).into());
            }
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
            Item::Rule { from, protocol, port, table } => {
                Message::DelRule(rule(*from, *protocol, *port, *table))
            }
            Item::SctpBar { from, to } => Message::DelRule(sctp_bar(*from, *to)),
        };
        self.netlink.request(message, 0).map(drop)
    }

    fn create(&mut self, message: Message) -> io::Result<()> {
        self.netlink.request(message, NLM_F_CREATE | NLM_F_EXCL).map(drop)
    }

    fn index(&mut self, name: &str) -> io::Result<u32> {
        if let Some(&index) = self.indexes.get(name) {
            return Ok(index);
        }
        let index = rustix::net::netdevice::name_to_index(self.netlink.socket(), name)?;
        self.indexes.insert(name.into(), index);
        Ok(index)
    }
}

fn is_any(error: &io::Error, numbers: &[Errno]) -> bool {
    Errno::from_io_error(error).is_some_and(|number| numbers.contains(&number))
}

/// The value that an item would replace.
pub fn former_value(item: &Item) -> Option<u8> {
    let Item::Sysctl { path, .. } = item else { return None };
    fs::read_to_string(format!("/proc/sys/net/{path}")).ok()?.trim().parse().ok()
}

fn write_sysctl(path: &str, value: u8) -> io::Result<()> {
    fs::write(format!("/proc/sys/net/{path}"), value.to_string())
}

//! The nftables tables of a backend, and their rules. Pure.

use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sidelane_api::config::{PortRange, Protocol};

use super::nftables::{Chain, Family, Field, Hook, Set, Step, Table, octets};
use crate::model::digest;

/// The bit of a packet's mark that says that its flow does not pass a balancer.
pub const DIRECT: u32 = 0x40;
/// A balancer lowers the TTL under NAT, so a packet that still has one of these has passed none.
const FIRST_TTLS: [u8; 3] = [64, 128, 255];
const DIRECT_FLOWS: u32 = 1 << 18;
const DIRECT_TIMEOUT: Duration = Duration::from_secs(60 * 60);
const BALANCERS: u32 = 1 << 16;
const ICMPV6: u8 = 58;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    /// Has a UDP server that does not bind the VIP answer from it.
    ///
    /// Such a server answers from the address of its route to the client. So a request is
    /// translated to that very address, by the first of `targets` that has the client, and
    /// connection tracking then knows the answer.
    Redirect { vip: IpAddr, ports: Vec<PortRange>, targets: Vec<(IpNet, IpAddr)> },
    /// Marks as [`DIRECT`] what arrives from others than the balancers, which are known by the
    /// MACs that have claimed one of the VIPs. These are of one family.
    MarkDirect { interface: String, vips: Vec<IpAddr> },
    /// Gives that mark to the replies of the flows that opened with it. It needs no connection
    /// tracking, whose table would limit the balanced flows.
    AnswerDirect { own: IpAddr, ports: Vec<(Protocol, PortRange)> },
}

impl Filter {
    /// A table is named by what it is for, so a change makes a new one beside the old.
    pub fn table(&self) -> Table {
        let family = |it: &IpAddr| if it.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 };
        let (family, (sets, chains)) = match self {
            Self::Redirect { vip, ports, targets } => {
                (family(vip), (Vec::new(), redirect(*vip, ports, targets)))
            }
            Self::MarkDirect { interface, vips } => (Family::Netdev, mark_direct(interface, vips)),
            Self::AnswerDirect { own, ports } => (family(own), answer_direct(*own, ports)),
        };
        let stored = serde_json::to_string(self).unwrap_or_default();
        Table { family, name: format!("sidelane-{:016x}", digest(&[&stored])), sets, chains }
    }
}

fn redirect(vip: IpAddr, ports: &[PortRange], targets: &[(IpNet, IpAddr)]) -> Vec<Chain> {
    let for_each_port = |address, port, rest: &[Step]| -> Vec<Vec<Step>> {
        let start = |&ports| [is(address, vip), carries(Protocol::Udp), within(port, ports)];
        ports.iter().map(|ports| [&start(ports), rest].concat()).collect()
    };
    let requests = |rest: &[Step]| for_each_port(Field::Destination, Field::DestinationPort, rest);
    // A server that binds the VIP is left alone.
    let mut untracked = requests(&[Step::Is(Field::SocketIsWildcard, vec![0]), Step::NoTrack]);
    if vip.is_ipv6() {
        // Untranslated, "packet too big" lowers the MTU of the route that replies really take.
        untracked.push([&[is(Field::Destination, vip)], &icmpv6(2)[..], &[Step::NoTrack]].concat());
    }
    let translations = targets.iter().flat_map(|&(clients, target)| {
        let (mask, value) = (octets(clients.netmask()), octets(clients.network()));
        requests(&[Step::Masked { field: Field::Source, mask, value }, Step::Dnat(target)])
    });
    // NAT would change the source only after routing, which has to go by the VIP.
    let reply = vec![
        Step::Is(Field::IsReply, vec![1]),
        is(Field::OriginalDestination, vip),
        Step::SetSource(vip),
    ];
    let from_the_vip = for_each_port(Field::Source, Field::SourcePort, &[Step::NoTrack]);
    vec![
        Chain { hook: Hook::RawPrerouting, rules: untracked },
        Chain { hook: Hook::DestinationNat, rules: translations.collect() },
        Chain { hook: Hook::RawOutput, rules: from_the_vip },
        Chain { hook: Hook::Reroute, rules: vec![reply] },
    ]
}

fn mark_direct(interface: &str, vips: &[IpAddr]) -> (Vec<Set>, Vec<Chain>) {
    let ether_type = |number: u16| Step::Is(Field::EtherType, number.to_be_bytes().into());
    let (ip, ttl) = match vips.iter().any(IpAddr::is_ipv6) {
        false => (ether_type(0x0800), Field::Network(8, 1)),
        true => (ether_type(0x86dd), Field::Network(7, 1)),
    };
    let set =
        |name: &str, key, size| Set { name: name.into(), key: vec![key], size, timeout: None };
    let mut sets = vec![set("balancers", Field::SourceMac, BALANCERS)];
    let (mut rules, mut doubts) = (Vec::new(), Vec::new());
    for (number, &vip) in vips.iter().enumerate() {
        // The sender of an ARP message, or the target of a neighbour advertisement.
        let mut claim = match vip {
            IpAddr::V4(_) => vec![ether_type(0x0806), is(Field::Network(14, 4), vip)],
            IpAddr::V6(_) => {
                [vec![ip.clone()], icmpv6(136).into(), vec![is(Field::Transport(8, 16), vip)]]
                    .concat()
            }
        };
        let heard = format!("heard_{number}");
        sets.push(set(&heard, Field::Interface, 2));
        claim.push(Step::Remember(vec![Field::SourceMac], "balancers".into()));
        claim.push(Step::Remember(vec![Field::Interface], heard.clone()));
        rules.push(claim);
        doubts.push(vec![Step::NotIn(vec![Field::Interface], heard), Step::Accept]);
    }
    rules.push(vec![Step::In(vec![Field::SourceMac], "balancers".into()), Step::Accept]);
    let mark = Step::SetMarkBits(DIRECT);
    rules.extend(FIRST_TTLS.map(|it| vec![ip.clone(), Step::Is(ttl, vec![it]), mark.clone()]));
    // Until every VIP's balancer is known, any other packet may be from one.
    rules.extend(doubts);
    rules.push(vec![ip, mark]);
    (sets, vec![Chain { hook: Hook::Ingress(interface.into()), rules }])
}

fn answer_direct(own: IpAddr, ports: &[(Protocol, PortRange)]) -> (Vec<Set>, Vec<Chain>) {
    use Field::{Destination, DestinationPort, Source, SourcePort};
    let request = vec![Source, Field::Protocol, SourcePort, DestinationPort];
    let reply = vec![Destination, Field::Protocol, DestinationPort, SourcePort];
    let name = || String::from("direct");
    let marked = |bits: u32| Step::Masked {
        field: Field::Mark,
        mask: DIRECT.to_ne_bytes().into(),
        value: bits.to_ne_bytes().into(),
    };
    let mut openings = Vec::new();
    for &(protocol, ports) in ports {
        let mut opens =
            vec![is(Destination, own), carries(protocol), within(DestinationPort, ports)];
        // SYN or INIT alone decides, so nothing can turn a balanced connection's replies away.
        opens.extend(match protocol {
            Protocol::Tcp => Some(Step::Masked {
                field: Field::Transport(13, 1),
                mask: vec![0x12],
                value: vec![2],
            }),
            Protocol::Sctp => Some(Step::Is(Field::Transport(12, 1), vec![1])),
            Protocol::Udp => None,
        });
        for outcome in [
            [marked(DIRECT), Step::Remember(request.clone(), name())],
            [marked(0), Step::Forget(request.clone(), name())],
        ] {
            openings.push([&opens[..], &outcome].concat());
        }
    }
    let answer = vec![
        is(Source, own),
        Step::In(reply.clone(), name()),
        Step::SetMarkBits(DIRECT),
        Step::Remember(reply, name()),
    ];
    let flows =
        Set { name: name(), key: request, size: DIRECT_FLOWS, timeout: Some(DIRECT_TIMEOUT) };
    let chains = vec![
        Chain { hook: Hook::Input, rules: openings },
        Chain { hook: Hook::Reroute, rules: vec![answer] },
    ];
    (vec![flows], chains)
}

fn is(field: Field, address: IpAddr) -> Step {
    Step::Is(field, octets(address))
}

fn carries(protocol: Protocol) -> Step {
    let number = match protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Sctp => 132,
    };
    Step::Is(Field::Protocol, vec![number])
}

fn icmpv6(kind: u8) -> [Step; 2] {
    [Step::Is(Field::Protocol, vec![ICMPV6]), Step::Is(Field::Transport(0, 1), vec![kind])]
}

fn within(field: Field, ports: PortRange) -> Step {
    Step::Between(field, ports.first.to_be_bytes().into(), ports.last.to_be_bytes().into())
}

//! Why a packet went no further.

macro_rules! drop_reasons {
    ($($variant:ident = $name:literal: $description:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $(#[doc = $description] $variant),*
        }

        impl DropReason {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in counters and JSON.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name),*
                }
            }

            pub fn description(self) -> &'static str {
                match self {
                    $(Self::$variant => $description),*
                }
            }
        }
    };
}

drop_reasons! {
    Truncated = "truncated": "The frame is shorter than its headers say.",
    Malformed = "malformed": "A header contradicts itself or has a bad checksum.",
    UnknownNetwork = "unknown_network": "No network has this port and VLAN.",
    StackedVlan = "stacked_vlan": "The frame has two VLAN tags, or an 802.1ad tag.",
    OtherMac = "other_mac": "The frame is addressed to another MAC.",
    NotIp = "not_ip": "The frame is not IPv4, IPv6 or ARP.",
    NeighborMessage = "neighbor_message": "An ARP or NDP message that was read and needs no answer.",
    ProbeAnswer = "probe_answer": "The answer to a health probe, which was read.",
    Heartbeat = "heartbeat": "Another balancer's heartbeat, which was read.",
    RoutingMessage = "routing_message": "A router's BGP or BFD packet, which was passed to BIRD.",
    ControlFull = "control_full": "Too many heartbeats, or BGP and BFD packets, were waiting to be read.",
    UnknownVip = "unknown_vip": "The destination is not a VIP, and the packet is no reply under NAT.",
    UnknownPort = "unknown_port": "No service has this protocol and port on the VIP.",
    UnsupportedProtocol = "unsupported_protocol": "The packet is not TCP, UDP, SCTP or ICMP.",
    UnsupportedIcmp = "unsupported_icmp": "An ICMP message that is not a whole error, or a whole ping from one host.",
    UnrelatedIcmp = "unrelated_icmp": "An ICMP error that quotes no flow of a service.",
    PathMtu = "path_mtu": "An ICMP error that gives the MTU of a tunnel's path, which was read.",
    NoBackend = "no_backend": "The service has no backend for a new flow, and no refusal was sent.",
    NoConnection = "no_connection": "A packet to a NAT address belongs to no connection.",
    TableFull = "table_full": "A NAT flow found no room in the connection table.",
    NatPortsExhausted = "nat_ports_exhausted": "No NAT port is free towards the backend.",
    Untranslatable = "untranslatable": "NAT would break the packet or be bypassed by it: a source route, AH, ASCONF or a fragmented INIT.",
    TtlExpired = "ttl_expired": "The TTL ran out under NAT, and no error was sent.",
    TooBig = "too_big": "The packet doesn't fit the tunnel and may not be fragmented, and no error was sent.",
    UnknownAssociation = "unknown_association": "An SCTP path probe of an association that isn't known.",
    AmbiguousAssociation = "ambiguous_association": "Two SCTP associations have this tag, and the address doesn't tell them apart.",
    BackendNotOnNetwork = "backend_not_on_network": "The association's backend is not in the service of this path.",
    FragmentTimeout = "fragment_timeout": "The rest of the fragment's datagram didn't come in time.",
    NoRoute = "no_route": "The network has no route to the client of a NAT reply.",
    Unresolved = "unresolved": "The next hop doesn't answer ARP or NDP.",
    HoldFull = "hold_full": "Too many packets were waiting for a next hop or a first fragment.",
    RateLimited = "rate_limited": "A ping beyond the limit on answers.",
    NoBuffer = "no_buffer": "No packet buffer or headroom was left.",
    TxFull = "tx_full": "The device's transmit queue was full, or its link was down.",
    WorkerFull = "worker_full": "The worker for its flow had too many packets waiting.",
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_exactly_these_reasons() {
        let rows = include_str!("../../../docs/reference/drops.md")
            .lines()
            .filter_map(|line| line.strip_prefix("| `"));
        let listed: Vec<_> = rows.filter_map(|row| row.split('`').next()).collect();
        assert_eq!(listed, DropReason::ALL.iter().map(|reason| reason.name()).collect::<Vec<_>>());
    }
}

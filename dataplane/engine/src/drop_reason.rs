//! Why a packet went no further. The comment on a reason says what an operator can do about it;
//! `scripts/reference` copies both to the manual.

macro_rules! drop_reasons {
    ($($(#[$remedy:meta])* $variant:ident = $name:literal: $description:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $(#[doc = $description] $(#[$remedy])* $variant),*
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
    /// Check the port's MTU.
    Truncated = "truncated": "The frame is shorter than its headers say.",
    /// Look at the sender.
    Malformed = "malformed": "A header contradicts itself or has a bad checksum.",
    /// Set `vlan` to the tag as sidelane sees it, which is none if a virtual function strips it. In
    /// `replay`, give `--network`.
    UnknownNetwork = "unknown_network": "No network has this port and VLAN.",
    /// Have the switch or the virtual function strip the outer tag.
    StackedVlan = "stacked_vlan": "The frame has two VLAN tags, or an 802.1ad tag.",
    /// If it is meant for a VIP, clear the sender's neighbour cache.
    OtherMac = "other_mac": "The frame is addressed to another MAC.",
    /// Nothing. An idle virtual function may count its own keepalives here.
    NotIp = "not_ip": "The frame is not IPv4, IPv6 or ARP.",
    NeighborMessage = "neighbor_message": "An ARP or NDP message that was read and needs no answer.",
    ProbeAnswer = "probe_answer": "The answer to a health probe, which was read.",
    Heartbeat = "heartbeat": "Another balancer's heartbeat, which was read.",
    RoutingMessage = "routing_message": "A router's BGP or BFD packet, which was passed to BIRD.",
    /// Look for a flood, and give the balancer a CPU beside its workers'.
    ControlFull = "control_full": "Too many heartbeats, or BGP and BFD packets, were waiting to be read.",
    /// Check `vips` and the service's `network`. Under `dnat`, a backend's packet of no known flow
    /// ends here too.
    UnknownVip = "unknown_vip": "The destination is not a VIP, and the packet is no reply under NAT.",
    /// Check the service's `ports`.
    UnknownPort = "unknown_port": "No service has this protocol and port on the VIP.",
    UnsupportedProtocol = "unsupported_protocol": "The packet is not TCP, UDP, SCTP or ICMP.",
    UnsupportedIcmp = "unsupported_icmp": "An ICMP message that is not a whole error, or a whole ping from one host.",
    UnrelatedIcmp = "unrelated_icmp": "An ICMP error that quotes no flow of a service.",
    /// Nothing. It quoted too little to be passed on to the client.
    PathMtu = "path_mtu": "An ICMP error that gives the MTU of a tunnel's path, which was read.",
    /// Add the client to the service's `allow`, if it should be let in.
    NotAllowed = "not_allowed": "The service's `allow` excludes the client.",
    /// Raise it, or lower `idle_timeout`. The sender was refused as by a closed port.
    ConnectionLimit = "connection_limit": "A new flow of a service that has reached its `limits.connections`.",
    /// Raise it. The sender was refused as by a closed port.
    NewFlowLimit = "new_flow_limit": "A new flow beyond its service's `limits.new_per_second`.",
    /// Raise it. The sender was refused as by a closed port.
    Quota = "quota": "A new flow of a service whose `quota` is used up.",
    /// Add the peer to the service's `egress`. For SCTP, the service needs an SCTP port.
    NoEgress = "no_egress": "A backend's packet is no reply, and no `egress` covers its destination.",
    /// A backend that sends from a VIP must be on the link, and have a MAC of its own.
    UnknownBackend = "unknown_backend": "A packet from a VIP opens a flow, and its MAC is no backend's.",
    /// Nothing, if that one is a standby. It was refused with an ABORT.
    SourcePortInUse = "source_port_in_use": "Another backend has an association with this peer from the same VIP and port.",
    /// Look in `sidelane show backends` for one with a weight above 0.
    NoBackend = "no_backend": "The service has no backend for a new flow, and no refusal was sent.",
    /// Raise `idle_timeout` if backends speak after long silences.
    NoConnection = "no_connection": "A packet to a NAT address, or from the middle of an egress flow, belongs to no connection.",
    /// Raise `connections`.
    TableFull = "table_full": "A NAT flow found no room in the connection table.",
    /// Add `nat_addresses` or backends, or lower `idle_timeout`.
    NatPortsExhausted = "nat_ports_exhausted": "No NAT port is free towards the backend.",
    /// Use `dsr` or a tunnel.
    Untranslatable = "untranslatable": "NAT would break the packet or be bypassed by it: a source route, AH, ASCONF or a fragmented INIT.",
    /// Look for a routing loop.
    TtlExpired = "ttl_expired": "The TTL ran out, and no error was sent.",
    /// Raise the network's `mtu`.
    TooBig = "too_big": "The packet doesn't fit the tunnel or the other network and may not be fragmented, and no error was sent.",
    /// Put all of the association's VIPs in one service or `association_group`.
    UnknownAssociation = "unknown_association": "An SCTP path probe of an association that isn't known.",
    /// Have the client list all its addresses in its INIT.
    AmbiguousAssociation = "ambiguous_association": "Two SCTP associations have this tag, and the address doesn't tell them apart.",
    /// Give backends the same names in all services of the group.
    BackendNotOnNetwork = "backend_not_on_network": "The association's backend is not in the service of this path.",
    /// The wait is 3 s. Look for loss, or for ECMP that splits a datagram's fragments.
    FragmentTimeout = "fragment_timeout": "The rest of the fragment's datagram didn't come in time.",
    /// Add `routes`.
    NoRoute = "no_route": "The network has no route to the client of a reply, or to a peer.",
    /// The wait is 3 s. Look at `sidelane show neighbors`. In `replay`, give `mac` or `neighbors`.
    Unresolved = "unresolved": "The next hop doesn't answer ARP or NDP.",
    /// A worker holds 512 of each. See `unresolved` and `fragment_timeout`.
    HoldFull = "hold_full": "Too many packets were waiting for a next hop or a first fragment.",
    /// Send fewer: a worker answers 1,000 a second on each network.
    RateLimited = "rate_limited": "A ping beyond the limit on answers.",
    NoBuffer = "no_buffer": "No packet buffer or headroom was left.",
    /// Look at `sidelane show ports`. The peer is too slow, or is gone.
    TxFull = "tx_full": "The device's transmit queue was full, or its link was down.",
    /// Software RSS queues 1,023 packets for a worker. Add `cores`, unless one flow carries most of
    /// the traffic.
    WorkerFull = "worker_full": "The worker for its flow had too many packets waiting.",
}

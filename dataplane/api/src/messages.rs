//! What the socket's routes take and give. The commands' `--json` prints the same types.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::config::{
    BackendState, ClientPlace, IpNet, Mac, Mode, Protocol, Service, ServicePort, Topology,
};
use crate::validate::Problem;

/// `PATCH /v1/services`: applied all or nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServiceChanges {
    /// Services to add, or to replace by name.
    pub put: Vec<Service>,
    /// Names of services to remove.
    pub delete: Vec<String>,
}

/// `PATCH /v1/clients`: applied all or nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientChanges {
    pub network: String,
    /// Clients to add, or to replace by prefix.
    #[serde(default)]
    pub put: Vec<ClientPlace>,
    #[serde(default)]
    pub delete: Vec<IpNet>,
}

/// The answer to an accepted change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    /// Counts the changes that this process has accepted.
    pub generation: u64,
    pub services_changed: usize,
    /// Maglev tables that had to be built.
    pub tables_built: usize,
    /// Backends that stay drained, though the configuration has them ready.
    #[serde(default)]
    pub drains_kept: usize,
}

/// What a configuration would change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preview {
    pub differences: Vec<crate::difference::Difference>,
    pub drains_kept: usize,
}

/// What became of the packets so far. `received` is the sum of `forwarded`, `answered`,
/// `dropped` and `held`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub received: u64,
    pub forwarded: u64,
    /// Replaced by an answer: ARP, NDP, ping, a refusal or an ICMP error.
    pub answered: u64,
    pub dropped: u64,
    /// Waiting for a neighbour or for a first fragment.
    pub held: u64,
    /// Frames sent beyond those above: solicitations, announcements, probes, heartbeats, BGP and
    /// extra fragments.
    pub generated: u64,
    /// Forwarded by hash alone because the connection table had no room.
    pub untracked: u64,
    /// Unconfirmed, closed or long-idle entries that gave way to a new flow.
    pub evicted: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceRow {
    pub name: String,
    pub network: String,
    /// Absent if the backends are on `network`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend_network: Option<String>,
    pub vips: Vec<IpAddr>,
    pub ports: Vec<ServicePort>,
    pub mode: Mode,
    pub backends: usize,
    /// Backends in the state `ready` that a health check has not taken out.
    pub ready: usize,
    /// Backends that fail their health checks.
    pub failing: usize,
    /// Whether all backends fail their health checks, so that all of them are used.
    pub fails_open: bool,
    pub packets: u64,
    pub bytes: u64,
    /// The flows that it has, as `limits` and `quota` count them.
    #[serde(default)]
    pub connections: u64,
    /// New flows that its `limits` or `quota` have refused.
    #[serde(default)]
    pub limited: u64,
    /// Packets of clients that `allow` excludes.
    #[serde(default)]
    pub not_allowed: u64,
    /// What its backends have sent out through the balancer as egress.
    #[serde(default)]
    pub egress_packets: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BackendRow {
    pub service: String,
    pub network: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    /// The next hop's MAC, once it is known.
    pub mac: Option<Mac>,
    pub state: BackendState,
    /// Absent without a health check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<BackendHealth>,
    pub weight: u16,
    /// Its part of the new flows, from 0 to 1.
    pub share: f64,
    /// Traffic towards the backend.
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackendHealth {
    pub state: Health,
    /// Whether the check keeps new flows away from it. Not so while its service fails open.
    pub down: bool,
    /// What is wrong, on each path on which something is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}

impl fmt::Display for BackendHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.state)?;
        if self.state == Health::Failing && !self.down {
            f.write_str(", but in use")?;
        }
        self.trouble.iter().try_for_each(|trouble| write!(f, " ({trouble})"))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Health {
    /// Its probes have not told yet. It takes flows.
    #[default]
    Unknown,
    Passing,
    Failing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectionRow {
    pub network: String,
    pub service: String,
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub vip: SocketAddr,
    pub backend: String,
    /// `new`, `established`, `confirmed` or `closed`.
    pub state: String,
    pub idle_seconds: u32,
    /// Under NAT, the source that the backend sees.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nat_source: Option<SocketAddr>,
    /// Whether the backend opened it. `client` is then the peer.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub egress: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NeighborRow {
    pub network: String,
    pub address: IpAddr,
    pub mac: Option<Mac>,
    /// `static`, `reachable`, `stale` or `unresolved`.
    pub state: String,
}

/// A VIP, NAT or gateway address, and the replicas that attract its traffic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnerRow {
    pub network: String,
    pub address: IpAddr,
    pub role: OwnerRole,
    pub state: OwnerState,
    /// More than one only while the address changes hands. Of a BGP route, only this replica.
    pub owners: Vec<ReplicaName>,
    /// Those that could take it over.
    pub standby: Vec<ReplicaName>,
    /// Why this replica doesn't want the traffic.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OwnerRole {
    Vip,
    Nat,
    Gateway,
}

/// What this replica is to an address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OwnerState {
    Owner,
    Standby,
    Listening,
    /// By BGP.
    Announced,
    Withdrawn,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReplicaName {
    /// Its host name.
    pub name: String,
    pub mac: Mac,
}

impl fmt::Display for ReplicaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.name, self.mac)
    }
}

/// A BGP session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BgpRow {
    pub network: String,
    pub peer: IpAddr,
    pub asn: u32,
    pub bfd: bool,
    /// The tap through which BIRD speaks.
    pub interface: String,
    pub state: BgpState,
    /// The addresses that it announces.
    pub routes: usize,
    /// The routes that the router has sent, under `learn_routes`.
    #[serde(default)]
    pub learned: usize,
    /// Why it is down, or what else needs attention.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BgpState {
    /// BIRD doesn't run the session.
    Down,
    Established,
    /// BIRD's word for any other state, in lower case.
    #[serde(untagged)]
    Other(String),
}

impl BgpRow {
    pub fn is_established(&self) -> bool {
        self.state == BgpState::Established
    }
}

/// A route that a network uses.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteRow {
    pub network: String,
    pub to: IpNet,
    /// Absent if the prefix is on the link.
    pub via: Option<IpAddr>,
    /// The BGP peer that it was learned from. Absent if it is configured.
    pub peer: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DropRow {
    /// Absent for frames that belong to no network.
    pub network: Option<String>,
    pub reason: String,
    pub packets: u64,
}

/// The engine's part of `GET /v1/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TablesStatus {
    pub generation: u64,
    pub services: usize,
    /// Memory in Maglev tables and indexes.
    pub table_bytes: usize,
    /// Memory of each kind of connection record that is in use.
    pub connection_bytes: BTreeMap<String, usize>,
    /// Snapshots that were replaced and that a worker still holds.
    pub retired_snapshots: usize,
}

/// `POST /v1/explain`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FlowQuery {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub vip: SocketAddr,
    pub network: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub network: String,
    pub service: Option<String>,
    pub backend: Option<String>,
    /// Why, in a sentence.
    pub reason: String,
    pub mode: Option<Mode>,
    /// Whether a connection entry decided, and not the hash.
    pub tracked: bool,
    pub next_hop: Option<Mac>,
    /// The backend's, if its service has a health check.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health: Option<BackendHealth>,
    pub verdict: Verdict,
    /// The counter that a dropped packet goes to.
    pub drop_reason: Option<String>,
    /// The source that the backend sees, once a translated flow has one.
    pub nat_source: Option<SocketAddr>,
    /// Every step on the way, in order.
    pub story: Vec<ExplanationStep>,
}

/// What becomes of a flow's next packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Forwarded,
    /// Answered as a closed port would.
    Refused,
    Dropped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExplanationStep {
    pub topic: String,
    pub text: String,
}

/// `GET /v1/status`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Random for each process, so that a client can tell that the balancer has restarted.
    pub instance: String,
    pub version: String,
    /// Whether the packet buffers are on huge pages.
    pub huge_pages: bool,
    /// Whether an operator has stopped forwarding.
    pub stopped: bool,
    /// Whether an agent has called since the start.
    pub has_agent: bool,
    /// Where the balancer stands.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topology: Topology,
    pub totals: Totals,
    pub tables: TablesStatus,
    pub workers: Vec<WorkerRow>,
    /// Absent without a state directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<StateStatus>,
    /// Absent without `sync`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync: Option<SyncStatus>,
}

/// `PUT /v1/peers`: the replicas to sync with, besides those of the configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Peers {
    /// Addresses or names. One without a port has that of `sync.listen`. The balancer's own may be
    /// among them.
    pub peers: Vec<String>,
}

/// What a replica holds, in a form that is equal on replicas that agree.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Digests {
    /// Of the services, as far as they decide where a new flow goes.
    pub services: String,
    /// Of the open flows that replicas share.
    pub flows: String,
    /// The records that `flows` covers.
    pub records: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SyncStatus {
    /// Whether it has the flows of its peers, since it started or was last away.
    pub loaded: bool,
    pub digests: Digests,
    /// Records that name a service or backend which this replica doesn't have.
    pub waiting: u64,
    /// Records for which the connection table had no room.
    pub refused: u64,
    /// Flows that this replica and a peer had on different backends.
    pub conflicts: u64,
    /// Snapshots that it sent because a peer's digest of flows stayed different.
    #[serde(default)]
    pub repairs: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerRow {
    pub address: String,
    pub state: PeerState,
    /// How long a change takes to be applied by the peer and acknowledged.
    pub lag_seconds: Option<f64>,
    pub digests: Option<Digests>,
    /// Records.
    pub sent: u64,
    pub received: u64,
    /// How often the queue to the peer ran over, so that it had to be sent a snapshot.
    pub gaps: u64,
    /// Why it is down.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    #[serde(rename = "self")]
    Itself,
    #[default]
    Connecting,
    Down,
    /// A snapshot is under way.
    Loading,
    Synced,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StateStatus {
    pub directory: String,
    /// Those that this process took over from the last.
    pub restored_connections: usize,
    /// What found no room there: tables by name, and `configuration`.
    pub unsaved: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerRow {
    pub core: u32,
    /// Received packets that it has handled.
    pub packets: u64,
    /// The time of the turns of its loop in which there were packets.
    pub busy_seconds: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PortRow {
    pub name: String,
    pub device: String,
    pub driver: String,
    pub mac: Mac,
    pub mtu: u16,
    pub link_up: bool,
    /// How often the link has come up.
    pub link_ups: u64,
    /// Pairs of a receive and a transmit queue.
    pub queues: u16,
    pub rss: Rss,
    /// The NUMA node of its card.
    pub numa_node: Option<u32>,
    /// How often its card has been restarted after a reset.
    pub resets: u64,
    pub networks: Vec<String>,
    pub rx_packets: u64,
    pub rx_bytes: u64,
    /// Frames that the device lost: its queue was full, it had no buffer, or they were damaged.
    pub rx_dropped: u64,
    pub tx_packets: u64,
    pub tx_bytes: u64,
    pub tx_errors: u64,
}

/// What spreads a port's flows over the workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rss {
    #[default]
    None,
    /// The card, the kernel or the peer.
    Device,
    Software,
    /// The workers spread SCTP, and the device the rest.
    SoftwareForSctp,
}

/// How full one of the connection tables is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableRow {
    pub name: String,
    pub entries: u64,
    /// Whether `entries` comes from a sample.
    pub is_estimate: bool,
    /// The entries that it is sized for. It can hold more, with a growing share of misfits.
    pub capacity: u64,
}

impl TableRow {
    pub fn fill(&self) -> f64 {
        self.entries as f64 / self.capacity as f64
    }
}

/// Counters that are cleared together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CounterSet {
    Ports,
    Xstats,
    Forwarding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CounterRow {
    /// Absent for a counter of the whole balancer.
    pub port: Option<String>,
    pub name: String,
    pub value: u64,
}

/// `PUT /v1/forwarding`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ForwardingSwitch {
    pub running: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switched {
    pub changed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Flushed {
    pub connections: u64,
}

/// `POST /v1/capture`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CaptureQuery {
    /// As for tcpdump. An empty one takes all.
    pub filter: String,
    pub port: Option<String>,
    /// Only packets that are dropped.
    pub drops: bool,
    /// The bytes to keep of each frame, or 0 for all.
    pub snap_length: usize,
}

/// Networks and services that a balancer was given whole, or that `save` has written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Revision {
    pub digest: String,
    /// The file that had them, if that is known.
    pub file: Option<String>,
}

macro_rules! display_as_in_json {
    ($($name:ty),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}

display_as_in_json!(CounterSet, Health, OwnerRole, BgpState, OwnerState, PeerState, Rss);

/// The body of every answer that is not a success. Invalid input has status 400, and an unknown
/// name 404.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<Problem>,
}

impl fmt::Display for ErrorBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error)?;
        self.problems.iter().try_for_each(|problem| write!(f, "\n  {problem}"))
    }
}

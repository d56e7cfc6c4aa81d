//! Where the balancer listens, and the paths of its API. Bodies are JSON.

pub const DEFAULT_SOCKET: &str = "/run/sidelane/sidelane.sock";
/// The `User-Agent` by which a balancer knows that an agent configures it.
pub const AGENT: &str = "sidelane-agent";

/// `GET` gives a `Status`.
pub const STATUS: &str = "/v1/status";
/// `GET` gives a `Config`. `PUT` takes one, replaces networks and services, and gives `Applied`.
pub const CONFIG: &str = "/v1/config";
/// `POST` takes a `Config`, changes nothing, and gives a `Preview`.
pub const PREVIEW: &str = "/v1/preview";
/// `GET` gives `ServiceRow`s. `PATCH` takes `ServiceChanges` and gives `Applied`.
pub const SERVICES: &str = "/v1/services";
/// `PUT` takes a `Service`; it and `DELETE` give `Applied`. A name may hold `/`.
pub const SERVICE: &str = "/v1/services/{*name}";
/// `PATCH` takes `ClientChanges` and gives `Applied`.
pub const CLIENTS: &str = "/v1/clients";
/// `GET` gives `PortRow`s. Like every listing, it takes `?network=NAME`.
pub const PORTS: &str = "/v1/ports";
/// `GET` gives `BackendRow`s.
pub const BACKENDS: &str = "/v1/backends";
/// `GET` gives `NeighborRow`s.
pub const NEIGHBORS: &str = "/v1/neighbors";
/// `GET` gives `OwnerRow`s.
pub const OWNERS: &str = "/v1/owners";
/// `GET` gives `BgpRow`s.
pub const BGP: &str = "/v1/bgp";
/// `GET` gives `RouteRow`s.
pub const ROUTES: &str = "/v1/routes";
/// `GET` gives `DropRow`s.
pub const DROPS: &str = "/v1/drops";
/// `GET` streams one `ConnectionRow` a line, and `DELETE` gives `Flushed`. The query of both is a
/// `ConnectionFilter`.
pub const CONNECTIONS: &str = "/v1/connections";
/// `GET` gives `PeerRow`s. `PUT` takes `Peers` and gives them back. Without `sync` both give 409.
pub const PEERS: &str = "/v1/peers";
/// `POST` takes a `FlowQuery` and gives an `Explanation`.
pub const EXPLAIN: &str = "/v1/explain";
/// `GET` gives `TableRow`s.
pub const TABLES: &str = "/v1/tables";
/// `GET` gives the `CounterRow`s of a `CounterSet`. `DELETE` clears them, or with `?port=NAME` those
/// of one port.
pub const COUNTERS: &str = "/v1/counters/{set}";
/// `PUT` takes `ForwardingSwitch` and gives `Switched`.
pub const FORWARDING: &str = "/v1/forwarding";
/// `POST` takes a `CaptureQuery` and streams pcapng.
pub const CAPTURE: &str = "/v1/capture";
/// `GET` gives `Revision`s, the oldest first. `POST` takes one, and gives it back.
pub const REVISIONS: &str = "/v1/revisions";

//! Where the balancer listens, and the paths of its API. Bodies are JSON.

pub const DEFAULT_SOCKET: &str = "/run/sidelane/sidelane.sock";

/// `GET` gives a `Status`.
pub const STATUS: &str = "/v1/status";
/// `GET` gives a `Config`. `PUT` takes one, replaces networks and services, and gives `Applied`.
pub const CONFIG: &str = "/v1/config";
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
/// `GET` gives `DropRow`s.
pub const DROPS: &str = "/v1/drops";
/// `GET` streams one `ConnectionRow` a line.
pub const CONNECTIONS: &str = "/v1/connections";
/// `GET` gives `PeerRow`s. `PUT` takes `Peers` and gives them back. Without `sync` both give 409.
pub const PEERS: &str = "/v1/peers";
/// `POST` takes a `FlowQuery` and gives an `Explanation`.
pub const EXPLAIN: &str = "/v1/explain";

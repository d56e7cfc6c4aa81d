//! A client for a running balancer's socket.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::UnixStream;

use crate::config::{Config, Network, Service};
use crate::filter::ConnectionFilter;
use crate::messages::*;
use crate::routes;

/// Long enough to build the tables of the largest configuration.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach a balancer at {}: {cause}; {}", socket.display(), remedy(cause))]
    Unreachable { socket: PathBuf, cause: io::Error },
    /// The balancer understood the request and said no. Nothing was changed.
    #[error("{body}")]
    Refused { status: u16, body: ErrorBody },
    /// The request may or may not have been carried out.
    #[error("the exchange with the balancer failed: {0}; see the balancer's log")]
    Broken(String),
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => "run this as the user who runs the balancer",
        _ => "start `sidelane run`, or name its socket with --socket or SIDELANE_SOCKET",
    }
}

fn broken(cause: impl ToString) -> Error {
    Error::Broken(cause.to_string())
}

/// Connects anew for each request, so it outlives restarts of the balancer.
#[derive(Clone, Debug)]
pub struct Client {
    socket: PathBuf,
    user_agent: &'static str,
}

impl Client {
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), user_agent: "sidelane" }
    }

    /// One whose calls make the balancer warn operators that their changes won't last.
    pub fn for_agent(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), user_agent: routes::AGENT }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.get(routes::STATUS).await
    }

    pub async fn config(&self) -> Result<Config, Error> {
        self.get(routes::CONFIG).await
    }

    /// Replaces the networks and services with those of `config`, all or nothing.
    pub async fn apply(&self, config: &Config) -> Result<Applied, Error> {
        self.call(Method::PUT, routes::CONFIG, config).await
    }

    /// What [`Self::apply`] would change.
    pub async fn preview(&self, config: &Config) -> Result<Preview, Error> {
        self.call(Method::POST, routes::PREVIEW, config).await
    }

    pub async fn revisions(&self) -> Result<Vec<Revision>, Error> {
        self.get(routes::REVISIONS).await
    }

    pub async fn note_revision(&self, revision: &Revision) -> Result<Revision, Error> {
        self.call(Method::POST, routes::REVISIONS, revision).await
    }

    pub async fn replace(
        &self,
        networks: Vec<Network>,
        services: Vec<Service>,
    ) -> Result<Applied, Error> {
        self.apply(&Config { networks, services, ..Config::default() }).await
    }

    pub async fn change(&self, changes: ServiceChanges) -> Result<Applied, Error> {
        self.call(Method::PATCH, routes::SERVICES, &changes).await
    }

    pub async fn change_clients(&self, changes: &ClientChanges) -> Result<Applied, Error> {
        self.call(Method::PATCH, routes::CLIENTS, changes).await
    }

    pub async fn put_service(&self, service: &Service) -> Result<Applied, Error> {
        self.call(Method::PUT, &service_path(&service.name), service).await
    }

    pub async fn delete_service(&self, name: &str) -> Result<Applied, Error> {
        self.delete(&service_path(name)).await
    }

    pub async fn ports(&self, network: Option<&str>) -> Result<Vec<PortRow>, Error> {
        self.get(&listing(routes::PORTS, network)).await
    }

    pub async fn services(&self, network: Option<&str>) -> Result<Vec<ServiceRow>, Error> {
        self.get(&listing(routes::SERVICES, network)).await
    }

    pub async fn backends(&self, network: Option<&str>) -> Result<Vec<BackendRow>, Error> {
        self.get(&listing(routes::BACKENDS, network)).await
    }

    pub async fn neighbors(&self, network: Option<&str>) -> Result<Vec<NeighborRow>, Error> {
        self.get(&listing(routes::NEIGHBORS, network)).await
    }

    pub async fn owners(&self, network: Option<&str>) -> Result<Vec<OwnerRow>, Error> {
        self.get(&listing(routes::OWNERS, network)).await
    }

    pub async fn bgp(&self, network: Option<&str>) -> Result<Vec<BgpRow>, Error> {
        self.get(&listing(routes::BGP, network)).await
    }

    pub async fn routes(&self, network: Option<&str>) -> Result<Vec<RouteRow>, Error> {
        self.get(&listing(routes::ROUTES, network)).await
    }

    pub async fn drops(&self, network: Option<&str>) -> Result<Vec<DropRow>, Error> {
        self.get(&listing(routes::DROPS, network)).await
    }

    pub async fn connections(&self, filter: &ConnectionFilter) -> Result<Connections, Error> {
        let path = with_query(routes::CONNECTIONS, json!(filter));
        let body = self.send(Method::GET, &path, Vec::new()).await?;
        Ok(Connections { body, partial: Vec::new() })
    }

    pub async fn flush(&self, filter: &ConnectionFilter) -> Result<Flushed, Error> {
        self.delete(&with_query(routes::CONNECTIONS, json!(filter))).await
    }

    pub async fn tables(&self) -> Result<Vec<TableRow>, Error> {
        self.get(routes::TABLES).await
    }

    pub async fn counters(&self, set: CounterSet) -> Result<Vec<CounterRow>, Error> {
        self.get(&counters_path(set)).await
    }

    pub async fn clear_counters(
        &self,
        set: CounterSet,
        port: Option<&str>,
    ) -> Result<Vec<CounterRow>, Error> {
        self.delete(&with_query(&counters_path(set), json!({"port": port}))).await
    }

    pub async fn set_forwarding(&self, running: bool) -> Result<Switched, Error> {
        self.call(Method::PUT, routes::FORWARDING, &ForwardingSwitch { running }).await
    }

    pub async fn capture(&self, query: &CaptureQuery) -> Result<CaptureStream, Error> {
        let body = serde_json::to_vec(query).map_err(broken)?;
        self.send(Method::POST, routes::CAPTURE, body).await.map(CaptureStream)
    }

    pub async fn peers(&self) -> Result<Vec<PeerRow>, Error> {
        self.get(routes::PEERS).await
    }

    pub async fn set_peers(&self, peers: &Peers) -> Result<Peers, Error> {
        self.call(Method::PUT, routes::PEERS, peers).await
    }

    pub async fn explain(&self, query: &FlowQuery) -> Result<Explanation, Error> {
        self.call(Method::POST, routes::EXPLAIN, query).await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(self.send(Method::GET, path, Vec::new()).await?).await
    }

    async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        decode(self.send(Method::DELETE, path, Vec::new()).await?).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Error> {
        let body = serde_json::to_vec(body).map_err(broken)?;
        decode(self.send(method, path, body).await?).await
    }

    async fn send(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Incoming, Error> {
        let stream = UnixStream::connect(&self.socket)
            .await
            .map_err(|cause| Error::Unreachable { socket: self.socket.clone(), cause })?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
        // A failure of the connection shows in the response or its body.
        tokio::spawn(connection);
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "sidelane")
            .header(header::USER_AGENT, self.user_agent)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::new(Bytes::from(body)))
            .map_err(broken)?;
        let response = in_time(sender.send_request(request)).await?.map_err(broken)?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let bytes = read(response.into_body()).await?;
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| ErrorBody {
            error: format!("the balancer answered {status} {}", String::from_utf8_lossy(&bytes)),
            problems: Vec::new(),
        });
        Err(Error::Refused { status: status.as_u16(), body })
    }
}

/// The connection table as it streams in.
pub struct Connections {
    body: Incoming,
    /// The start of a line whose end has not arrived.
    partial: Vec<u8>,
}

impl Connections {
    /// The next few rows, or `None` at the end.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<ConnectionRow>>, Error> {
        let Some(frame) = in_time(self.body.frame()).await? else {
            let whole = self.partial.is_empty();
            return if whole { Ok(None) } else { Err(broken("the list was cut off")) };
        };
        self.partial.extend(frame.map_err(broken)?.into_data().unwrap_or_default());
        let end = self.partial.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let rows = serde_json::Deserializer::from_slice(&self.partial[..end]).into_iter();
        let rows = rows.collect::<Result<_, _>>().map_err(broken)?;
        self.partial.drain(..end);
        Ok(Some(rows))
    }
}

/// A capture's pcapng as it streams in. Dropping it ends the capture.
pub struct CaptureStream(Incoming);

impl CaptureStream {
    /// Waits for as long as no packet matches. `None` means that the balancer has gone.
    pub async fn next_bytes(&mut self) -> Option<Bytes> {
        Some(self.0.frame().await?.ok()?.into_data().unwrap_or_default())
    }
}

async fn in_time<T>(work: impl Future<Output = T>) -> Result<T, Error> {
    let late = |_| broken(format_args!("no answer within {} seconds", PATIENCE.as_secs()));
    tokio::time::timeout(PATIENCE, work).await.map_err(late)
}

async fn read(body: Incoming) -> Result<Bytes, Error> {
    Ok(in_time(body.collect()).await?.map_err(broken)?.to_bytes())
}

async fn decode<T: DeserializeOwned>(body: Incoming) -> Result<T, Error> {
    serde_json::from_slice(&read(body).await?).map_err(broken)
}

fn service_path(name: &str) -> String {
    format!("{}/{}", routes::SERVICES, utf8_percent_encode(name, NON_ALPHANUMERIC))
}

fn counters_path(set: CounterSet) -> String {
    routes::COUNTERS.replace("{set}", &set.to_string())
}

fn listing(route: &str, network: Option<&str>) -> String {
    with_query(route, json!({"network": network}))
}

/// Adds those of an object's fields that are text.
fn with_query(route: &str, fields: Value) -> String {
    let pair = |(key, value): (&String, &Value)| {
        Some(format!("{key}={}", utf8_percent_encode(value.as_str()?, NON_ALPHANUMERIC)))
    };
    let pairs: Vec<_> = fields.as_object().into_iter().flatten().filter_map(pair).collect();
    if pairs.is_empty() { route.to_owned() } else { format!("{route}?{}", pairs.join("&")) }
}

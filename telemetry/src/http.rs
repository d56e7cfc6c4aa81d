//! Serves HTTP within bounds of time, size and number, so that no client can keep others out or
//! take the process's memory.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

/// For a client to take the last answer and send a whole request.
const PATIENCE: Duration = Duration::from_secs(10);
/// The request line and headers, and so the buffers of a connection.
const LARGEST_HEAD: usize = 32 << 10;
/// Bodies up to this size are never refused for the sake of others.
const SMALL_BODY: usize = 64 << 10;
/// The others share the room of this many of the largest.
const LARGE_BODIES: usize = 4;
/// Before a connection that could not be accepted is tried again.
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct HttpLimits {
    pub connections: usize,
    pub body: usize,
    pub free_memory: fn() -> u64,
    /// Makes the answer to a request that is past them.
    pub refuse: fn(StatusCode, String) -> Response,
}

/// In the order in which connections give way to new ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionPhase {
    AwaitingClient(Instant),
    /// A listing or a capture goes at its reader's pace, however slow.
    Answering(Instant),
    Working,
}

struct Connection {
    phase: watch::Receiver<ConnectionPhase>,
    task: JoinHandle<()>,
}

/// For `--metrics`, which anybody may reach, and which takes no bodies.
pub async fn serve_metrics(listener: TcpListener, router: Router) {
    let refuse = |status, error| (status, error).into_response();
    let limits = HttpLimits { connections: 64, body: 0, free_memory: || 0, refuse };
    serve(|| listener.accept(), router, limits).await
}

pub async fn serve<
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    A,
    F: Future<Output = io::Result<(S, A)>>,
>(
    accept: impl Fn() -> F,
    router: Router,
    limits: HttpLimits,
) -> ! {
    let bodies = Arc::new(Semaphore::new(LARGE_BODIES * limits.body));
    let mut connections = Vec::<Connection>::new();
    loop {
        let accepted = accept().await;
        connections.retain(|connection| !connection.task.is_finished());
        let Ok((stream, _)) = accepted else {
            // Most likely the process has no descriptor left.
            close_idlest(&mut connections);
            sleep(PAUSE).await;
            continue;
        };
        while connections.len() >= limits.connections && !close_idlest(&mut connections) {
            sleep(PAUSE).await;
        }
        let (report, phase) = watch::channel(ConnectionPhase::AwaitingClient(Instant::now()));
        let server =
            Server { router: router.clone(), limits, bodies: bodies.clone(), phase: report };
        connections.push(Connection { phase, task: tokio::spawn(server.converse(stream)) });
        // Its request is read before a crowd behind it can make it the idlest.
        tokio::task::yield_now().await;
    }
}

/// Whether any was not being worked for.
fn close_idlest(connections: &mut Vec<Connection>) -> bool {
    let phases = connections.iter().map(|connection| *connection.phase.borrow()).zip(0..);
    let idlest = phases.min().filter(|(phase, _)| *phase != ConnectionPhase::Working);
    idlest.inspect(|&(_, position)| connections.swap_remove(position).task.abort()).is_some()
}

/// The server's side of one connection.
#[derive(Clone)]
struct Server {
    router: Router,
    limits: HttpLimits,
    /// A permit for each byte of the large bodies of all connections.
    bodies: Arc<Semaphore>,
    phase: watch::Sender<ConnectionPhase>,
}

impl Server {
    async fn converse(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut phase = self.phase.subscribe();
        let expiry = async {
            loop {
                let is_waiting =
                    matches!(*phase.borrow_and_update(), ConnectionPhase::AwaitingClient(_));
                if timeout(PATIENCE, phase.changed()).await.is_err() && is_waiting {
                    return;
                }
            }
        };
        let service = service_fn(|request| self.clone().answer(request));
        let mut options = http1::Builder::new();
        options.max_buf_size(LARGEST_HEAD);
        tokio::select! {
            // What has arrived counts first, even if the process has been paused for long.
            biased;
            _ = options.serve_connection(TokioIo::new(stream), service) => {}
            () = expiry => {}
        }
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response, Infallible> {
        let (head, body) = request.into_parts();
        let response = match self.receive(body).await {
            Ok(body) => {
                self.phase.send_replace(ConnectionPhase::Working);
                let request = Request::from_parts(head, Body::from(body));
                TowerToHyperService::new(self.router).call(request).await?
            }
            Err((status, error)) => (self.limits.refuse)(status, error),
        };
        self.phase.send_replace(ConnectionPhase::Answering(Instant::now()));
        let end = EndOfAnswer(self.phase);
        Ok(response.map(|body| {
            Body::new(body.map_err(move |error| {
                let _lives_as_long_as_the_body = &end;
                error
            }))
        }))
    }

    /// A refused body is read to its end, since most clients listen only when they have sent it.
    async fn receive(&self, mut body: Incoming) -> Result<Bytes, (StatusCode, String)> {
        let mut received = Ok(Received::default());
        while let Some(frame) = body.frame().await {
            let cut = |error| (StatusCode::BAD_REQUEST, format!("{error}; send the request again"));
            let more = frame.map_err(cut)?.into_data().unwrap_or_default();
            received = received.and_then(|received| self.extend(received, &more));
        }
        received.map(Bytes::from_owner)
    }

    fn extend(&self, mut body: Received, more: &[u8]) -> Result<Received, (StatusCode, String)> {
        let (length, limit) = (body.bytes.len() + more.len(), self.limits.body);
        if length > limit {
            let error = format!("the body is too large; it may have {} MiB", limit >> 20);
            return Err((StatusCode::PAYLOAD_TOO_LARGE, error));
        }
        if length > body.bytes.capacity().max(SMALL_BODY) {
            let capacity = length.next_power_of_two().min(limit);
            let shared = capacity - body.permits.iter().map(|it| it.num_permits()).sum::<usize>();
            let Ok(permit) = self.bodies.clone().try_acquire_many_owned(shared as u32) else {
                let error = "other large requests are under way; try again after them";
                return Err((StatusCode::SERVICE_UNAVAILABLE, error.into()));
            };
            body.permits.push(permit);
            if capacity as u64 > (self.limits.free_memory)()
                || body.bytes.try_reserve_exact(capacity - body.bytes.len()).is_err()
            {
                let error = "there is no memory for the body; give the balancer more, or make the \
                             change in smaller parts";
                return Err((StatusCode::INSUFFICIENT_STORAGE, error.into()));
            }
        }
        body.bytes.extend_from_slice(more);
        Ok(body)
    }
}

#[derive(Default)]
struct Received {
    bytes: Vec<u8>,
    permits: Vec<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Received {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct EndOfAnswer(watch::Sender<ConnectionPhase>);

impl Drop for EndOfAnswer {
    fn drop(&mut self) {
        self.0.send_replace(ConnectionPhase::AwaitingClient(Instant::now()));
    }
}

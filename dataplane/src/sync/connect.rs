//! Making and taking connections. Every replica dials all that it lists, and takes any caller that
//! has the secret, so it is enough for one of two to know the other.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use sidelane_api::validate::host_and_port;
use sidelane_engine::flowsync::SyncFault;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::SyncShared;
use super::peer_list::Dial;
use super::stream::{Disconnect, carry};

/// For each of resolving, connecting and the handshake.
const PATIENCE: Duration = Duration::from_secs(2);
const REDIAL: Duration = Duration::from_millis(500);
const RESOLVE_AGAIN: Duration = Duration::from_secs(5);
/// Callers that have yet to show the secret.
const HANDSHAKES: usize = 256;

/// `[::]` stands for every address, on a machine without IPv6 too.
pub fn listen(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind(address).or_else(|error| {
        if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse {
            std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))
        } else {
            Err(error)
        }
    })?;
    listener.set_nonblocking(true).map(|()| listener)
}

async fn in_time<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer within {} s", PATIENCE.as_secs()),
        )
    };
    tokio::time::timeout(PATIENCE, work).await.map_err(late)?
}

pub async fn accept(shared: Arc<SyncShared>, listener: TcpListener) {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
    while let Ok(permit) = handshakes.clone().acquire_owned().await {
        let Ok((stream, address)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            sleep(REDIAL).await;
            continue;
        };
        let shared = shared.clone();
        tokio::spawn(async move {
            let _ = stream.set_nodelay(true);
            let stream = match in_time(shared.tls.accept(stream)).await {
                Ok(stream) => stream,
                // Anyone can call, so this must not fill the log.
                Err(error) => return tracing::debug!("refused a caller from {address}: {error}"),
            };
            drop(permit);
            let session = shared.with_replica(|replica, now| replica.open(now));
            shared.peers.lock().accepted.insert(session, address);
            let cause = carry(&shared, session, stream).await;
            shared.peers.lock().accepted.remove(&session);
            tracing::debug!("the connection from {address} has ended: {cause}");
        });
    }
}

/// Resolves the listed peers, and keeps a task dialling each address.
pub async fn follow_list(shared: Arc<SyncShared>, default_port: u16) {
    loop {
        let listed: Vec<_> = shared.peers.lock().listed().cloned().collect();
        let lookups = listed.into_iter().map(|peer| tokio::spawn(resolve(peer, default_port)));
        let mut resolved = BTreeMap::new();
        for lookup in lookups.collect::<Vec<_>>() {
            resolved.extend(lookup.await);
        }
        {
            let peers = &mut *shared.peers.lock();
            for (peer, found) in &mut resolved {
                match (&*found, peers.resolved.remove(peer)) {
                    (Err(_), Some(earlier)) => *found = earlier,
                    (Err(error), None) => tracing::warn!("peer {peer} is down: {error}"),
                    (Ok(_), _) => {}
                }
            }
            peers.resolved = resolved;
            for address in peers.addresses().collect::<Vec<_>>() {
                peers.dials.entry(address).or_insert_with(|| {
                    tokio::spawn(dial(shared.clone(), address));
                    Dial::Connecting
                });
            }
        }
        let _ = tokio::time::timeout(RESOLVE_AGAIN, shared.list_changed.notified()).await;
    }
}

async fn resolve(peer: String, default_port: u16) -> (String, Result<Vec<SocketAddr>, String>) {
    let (host, port) = host_and_port(&peer).expect("it was validated");
    let found = in_time(tokio::net::lookup_host((host, port.unwrap_or(default_port)))).await;
    (peer, found.map(Vec::from_iter).map_err(|error| format!("cannot resolve it: {error}")))
}

/// A peer that is taken off the list keeps its connection, since it may be handing over.
async fn dial(shared: Arc<SyncShared>, address: SocketAddr) {
    let mut complaint = String::new();
    loop {
        let (was_taken, cause) = match in_time(TcpStream::connect(address)).await {
            Ok(stream) => (true, call(&shared, address, stream, || complaint.clear()).await),
            Err(error) => (false, error.into()),
        };
        let (outcome, pause) = if let Disconnect::Fault(SyncFault::Itself) = cause {
            (Dial::Itself, RESOLVE_AGAIN)
        } else {
            if std::mem::replace(&mut complaint, cause.to_string()) != complaint {
                tracing::warn!("peer {address} is down: {complaint}");
            }
            let outcome = if was_taken && !cause.is_refusal() { Dial::Cut } else { Dial::Down };
            (outcome(complaint.clone()), REDIAL)
        };
        let is_itself = outcome == Dial::Itself;
        shared.peers.lock().dials.insert(address, outcome);
        // This replica's own address is not dialled again, only watched until it leaves the list.
        loop {
            sleep(pause).await;
            let mut peers = shared.peers.lock();
            if peers.addresses().all(|listed| listed != address) {
                peers.dials.remove(&address);
                return;
            } else if !is_itself {
                break;
            }
        }
    }
}

/// Runs one connection to its end. `on_up` is called once it has lasted a moment.
async fn call(
    shared: &SyncShared,
    address: SocketAddr,
    stream: TcpStream,
    on_up: impl FnOnce(),
) -> Disconnect {
    let connected = async {
        stream.set_nodelay(true)?;
        in_time(shared.tls.connect(stream)).await
    };
    let stream = match connected.await {
        Ok(stream) => stream,
        Err(error) => return error.into(),
    };
    let session = shared.with_replica(|replica, now| replica.open(now));
    shared.peers.lock().dials.insert(address, Dial::Open(session));
    let mut carried = std::pin::pin!(carry(shared, session, stream));
    // A connection that ends at its hello is no news.
    if let Ok(cause) = tokio::time::timeout(REDIAL, &mut carried).await {
        return cause;
    }
    tracing::info!("peer {address} is up");
    on_up();
    carried.await
}

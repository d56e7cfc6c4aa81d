//! Carries bytes between one TLS connection and the replica.

use std::io;
use std::time::Duration;

use sidelane_engine::flowsync::{Fault, Link};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::Hub;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Ending {
    #[error("it has closed the connection")]
    Closed,
    #[error(transparent)]
    Fault(#[from] Fault),
    #[error(transparent)]
    Io(io::Error),
}

impl Ending {
    /// Whether the other end is no peer of ours, so that calling again is unlikely to help.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Closed | Self::Fault(Fault::Silent | Fault::Slow) => false,
            Self::Fault(_) => true,
            // That is the kind of what TLS objects to.
            Self::Io(error) => error.kind() == io::ErrorKind::Other,
        }
    }
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

/// Runs a connection that the replica has opened as `link` to its end, and closes the link.
pub async fn carry(hub: &Hub, link: Link, stream: TlsStream<TcpStream>) -> Ending {
    let (reader, mut writer) = tokio::io::split(stream);
    let ending = match flush(hub, link, &mut writer).await {
        // The hello goes out before anything is read, so both ends learn of a reason to part.
        Ok(()) => tokio::select! {
            Err(ending) = read(hub, link, reader) => ending,
            Err(ending) = write(hub, link, writer) => ending,
            Err(ending) = check(hub, link) => ending,
        },
        Err(ending) => ending,
    };
    hub.with_replica(|replica, now| replica.close(link, now));
    ending
}

async fn read(hub: &Hub, link: Link, mut reader: impl AsyncRead + Unpin) -> Result<(), Ending> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match reader.read(&mut buffer).await? {
            0 => return Err(Ending::Closed),
            length => {
                hub.with_replica(|replica, now| replica.receive(link, &buffer[..length], now))?
            }
        }
        // A snapshot that streams in must not keep this replica from its own news.
        tokio::task::yield_now().await;
    }
}

async fn write(hub: &Hub, link: Link, mut writer: impl AsyncWrite + Unpin) -> Result<(), Ending> {
    loop {
        let output = hub.output.notified();
        flush(hub, link, &mut writer).await?;
        output.await;
    }
}

async fn flush(
    hub: &Hub,
    link: Link,
    writer: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Ending> {
    loop {
        let frame = hub.replica.lock().transmit(link, hub.clock.now())?;
        match frame {
            Some(frame) => writer.write_all(&frame).await?,
            None => return Ok(writer.flush().await?),
        }
    }
}

/// Ends a connection on which both reading and writing are stuck.
async fn check(hub: &Hub, link: Link) -> Result<(), Ending> {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        hub.replica.lock().check(link, hub.clock.now())?;
    }
}

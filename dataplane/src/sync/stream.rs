//! Carries bytes between one TLS connection and the replica.

use std::io;
use std::time::Duration;

use sidelane_engine::flowsync::{SessionId, SyncFault};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use super::SyncShared;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum Disconnect {
    #[error("it has closed the connection")]
    Closed,
    #[error(transparent)]
    Fault(#[from] SyncFault),
    #[error(transparent)]
    Io(io::Error),
}

impl Disconnect {
    /// Whether the other end is no peer of ours, so that calling again is unlikely to help.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Closed | Self::Fault(SyncFault::Silent | SyncFault::Slow) => false,
            Self::Fault(_) => true,
            // That is the kind of what TLS objects to.
            Self::Io(error) => error.kind() == io::ErrorKind::Other,
        }
    }
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Closed } else { Self::Io(error) }
    }
}

/// Runs a connection that the replica has opened as `session` to its end, and closes that.
pub async fn carry(
    shared: &SyncShared,
    session: SessionId,
    stream: TlsStream<TcpStream>,
) -> Disconnect {
    let (reader, mut writer) = tokio::io::split(stream);
    let cause = match flush(shared, session, &mut writer).await {
        // The hello goes out before anything is read, so both ends learn of a reason to part.
        Ok(()) => tokio::select! {
            Err(cause) = read(shared, session, reader) => cause,
            Err(cause) = write(shared, session, writer) => cause,
            Err(cause) = check(shared, session) => cause,
        },
        Err(cause) => cause,
    };
    shared.with_replica(|replica, now| replica.close(session, now));
    cause
}

async fn read(
    shared: &SyncShared,
    session: SessionId,
    mut reader: impl AsyncRead + Unpin,
) -> Result<(), Disconnect> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match reader.read(&mut buffer).await? {
            0 => return Err(Disconnect::Closed),
            length => shared
                .with_replica(|replica, now| replica.receive(session, &buffer[..length], now))?,
        }
        // A snapshot that streams in must not keep this replica from its own news.
        tokio::task::yield_now().await;
    }
}

async fn write(
    shared: &SyncShared,
    session: SessionId,
    mut writer: impl AsyncWrite + Unpin,
) -> Result<(), Disconnect> {
    loop {
        let output = shared.output.notified();
        flush(shared, session, &mut writer).await?;
        output.await;
    }
}

async fn flush(
    shared: &SyncShared,
    session: SessionId,
    writer: &mut (impl AsyncWrite + Unpin),
) -> Result<(), Disconnect> {
    loop {
        let frame = shared.replica.lock().transmit(session, shared.clock.now())?;
        match frame {
            Some(frame) => writer.write_all(&frame).await?,
            None => return Ok(writer.flush().await?),
        }
    }
}

/// Ends a connection on which both reading and writing are stuck.
async fn check(shared: &SyncShared, session: SessionId) -> Result<(), Disconnect> {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        shared.replica.lock().check(session, shared.clock.now())?;
    }
}

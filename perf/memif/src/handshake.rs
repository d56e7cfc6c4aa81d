//! The server's side of memif 2.0's control channel: messages of 128 bytes, little-endian.

use std::fs::File;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
};

use crate::rings::{Regions, Ring, Rings};

const ACK: u16 = 1;
const HELLO: u16 = 2;
const INIT: u16 = 3;
const ADD_REGION: u16 = 4;
const ADD_RING: u16 = 5;
const CONNECT: u16 = 6;
const CONNECTED: u16 = 7;
const DISCONNECT: u16 = 8;

const MESSAGE: usize = 128;
const VERSION: u16 = 0x200;
const PATIENCE_MS: u16 = 60_000;

/// The control channel to a client. Dropping it says goodbye.
pub struct Channel(OwnedFd);

impl Channel {
    /// Waits for one client at `path`, which is an abstract name if it starts with `@`.
    pub fn accept(path: &str, on_listening: impl FnOnce()) -> Result<Self> {
        let is_socket =
            |path: &Path| path.metadata().is_ok_and(|file| file.file_type().is_socket());
        let address = match path.strip_prefix('@') {
            Some(name) => UnixAddr::new_abstract(name.as_bytes())?,
            None if is_socket(path.as_ref()) => {
                std::fs::remove_file(path)?;
                UnixAddr::new(path)?
            }
            None => UnixAddr::new(path)?,
        };
        let listener =
            socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?;
        socket::bind(listener.as_raw_fd(), &address)
            .with_context(|| format!("cannot listen at {path}"))?;
        socket::listen(&listener, Backlog::new(1)?)?;
        on_listening();
        let came = readable(listener.as_fd(), PATIENCE_MS);
        if let Some(path) = address.path() {
            std::fs::remove_file(path)?;
        }
        ensure!(came, "no memif client came to {path}; start one with role=client");
        Ok(Self(own(socket::accept(listener.as_raw_fd())?)))
    }

    /// Maps the client's memory and finds its rings.
    pub fn handshake(&self) -> Result<Rings> {
        let mut regions = Regions::default();
        let (mut to_client, mut from_client, mut wake) = (None, None, None);
        self.say(HELLO)?;
        loop {
            let (message, file) = self.hear()?;
            let short = |at: usize| u16::from_le_bytes([message[at], message[at + 1]]);
            let word = |at: usize| usize::from(short(at)) | usize::from(short(at + 2)) << 16;
            match (short(0), file) {
                (INIT, _) => {}
                (ADD_REGION, Some(file)) => {
                    regions.map(short(2), &file, word(4) | word(8) << 32)?
                }
                (ADD_RING, Some(file)) => {
                    ensure!(short(4) == 0, "the client has several queues; give it one");
                    let ring = Ring::find(&regions, short(6), word(8), message[12])?;
                    if short(2) & 1 == 1 {
                        from_client = Some(ring);
                    } else {
                        (to_client, wake) = (Some(ring), Some(file));
                    }
                }
                (CONNECT, _) => break,
                (kind, _) => {
                    let reason = String::from_utf8_lossy(&message[6..]);
                    bail!("the client sent message {kind}: {}", reason.trim_matches('\0'));
                }
            }
            self.say(ACK)?;
        }
        let (Some(to_client), Some(from_client), Some(wake)) = (to_client, from_client, wake)
        else {
            bail!("the client connected without a ring for each direction");
        };
        let rings = Rings::new(regions, to_client, from_client, wake)?;
        self.say(CONNECTED)?;
        Ok(rings)
    }

    /// After the handshake, a client has nothing to say but goodbye.
    pub fn is_closed(&self) -> bool {
        readable(self.0.as_fd(), 0)
    }

    fn say(&self, kind: u16) -> Result<()> {
        let mut message = [0; MESSAGE];
        let mut put =
            |at: usize, bytes: &[u8]| message[at..at + bytes.len()].copy_from_slice(bytes);
        put(0, &kind.to_le_bytes());
        if kind == HELLO || kind == CONNECTED {
            put(2, b"sidelane-load");
        }
        if kind == HELLO {
            // The lowest and highest version, the highest region, and one ring each way.
            let limits = [VERSION, VERSION, Regions::MOST as u16 - 1, 0, 0];
            put(34, &limits.map(u16::to_le_bytes).concat());
            put(44, &[Ring::LARGEST_LOG2]);
        }
        socket::send(self.0.as_raw_fd(), &message, MsgFlags::MSG_NOSIGNAL)
            .context("the client hung up")?;
        Ok(())
    }

    fn hear(&self) -> Result<([u8; MESSAGE], Option<File>)> {
        ensure!(readable(self.0.as_fd(), PATIENCE_MS), "the client fell silent in the handshake");
        let mut message = [0; MESSAGE];
        let mut parts = [IoSliceMut::new(&mut message)];
        let mut extra = [0; 256];
        let heard = socket::recvmsg::<()>(
            self.0.as_raw_fd(),
            &mut parts,
            Some(&mut extra),
            MsgFlags::empty(),
        )?;
        ensure!(heard.bytes == MESSAGE, "the client hung up");
        let file = heard.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::ScmRights(descriptors) => {
                descriptors.first().map(|&raw| own(raw).into())
            }
            _ => None,
        });
        Ok((message, file))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // The client may be gone already.
        let _ = self.say(DISCONNECT);
    }
}

fn readable(socket: BorrowedFd, milliseconds: u16) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], milliseconds) == Ok(1)
}

#[allow(unsafe_code)]
fn own(descriptor: i32) -> OwnedFd {
    // SAFETY: both callers pass a descriptor that the kernel has just made, once.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

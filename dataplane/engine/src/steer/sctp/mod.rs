//! SCTP associations, all of whose paths must reach one backend.
//!
//! A path's entry settles a packet that has the tag it expects. Any other packet is looked up by
//! its tag, and by its address where the tag is not known yet or two associations share it.

mod dialled;
mod identify;
mod init;
mod records;

use std::net::IpAddr;

use arrayvec::ArrayVec;

use super::association::{self, TagState};
use super::{Context, Stop, access};
use crate::conntrack::{Association, Side, may_reopen};
use crate::snapshot::{Frontend, Service};
use crate::table::{Meta, State};
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary, listed_addresses};
use crate::wire::transport::Flow;

/// The addresses of an INIT that are remembered.
pub const MOST_ADDRESSES: usize = 16;

pub type ListedAddresses = ArrayVec<IpAddr, MOST_ADDRESSES>;

/// The addresses in an INIT or INIT ACK, and `None` for any other packet.
pub fn listed(summary: Summary, packet: &[u8]) -> Option<ListedAddresses> {
    matches!(summary.chunk, Chunk::Init(_) | Chunk::InitAck(_))
        .then(|| listed_addresses(packet).take(MOST_ADDRESSES).collect())
}

impl Side {
    /// Whose tag a client's packet carries.
    fn of_tag(summary: Summary) -> Self {
        let is_reflected = matches!(summary.chunk, Chunk::Close { reflected: true, .. });
        if is_reflected { Self::Client } else { Self::Server }
    }

    fn tag_in(self, association: &Association) -> u32 {
        if self == Self::Client { association.client_tag } else { association.server_tag }
    }
}

/// An association and its backend in the service at hand.
#[derive(Clone, Copy)]
pub struct Binding {
    pub backend: u32,
    pub association: Association,
}

impl Binding {
    fn with_server_tag(self, server_tag: u32) -> Self {
        Self { association: Association { server_tag, ..self.association }, ..self }
    }
}

/// A client's packet, steered.
pub struct SteeredPath {
    pub binding: Binding,
    /// Its path's entry.
    pub meta: Meta,
    /// It is an INIT, and not a stray one on a running association.
    pub opens: bool,
}

/// A path's entry, if it has a live one.
type Known = Option<(Meta, Association)>;

/// One path from a client to a frontend, and the records that concern it.
pub struct SctpPath<'a, A> {
    cx: &'a Context<'a>,
    frontend: &'a Frontend,
    service: &'a Service,
    flow: Flow<A>,
}

impl<'a, A: Address> SctpPath<'a, A> {
    pub fn new(cx: &'a Context<'a>, frontend: &'a Frontend, flow: Flow<A>) -> Self {
        Self { cx, frontend, service: cx.tables.service(frontend.service), flow }
    }

    /// Steers a client's packet. One that `may_wait` is not placed by hash while a peer may still
    /// tell of its association.
    pub fn steer(&self, packet: &[u8], may_wait: bool) -> Result<SteeredPath, Stop> {
        let (summary, path) = (Summary::of(packet), self.known()?);
        if self.frontend.is_guarded {
            self.guard(path, summary)?;
        }
        let side = Side::of_tag(summary);
        let mut binding = match summary.chunk {
            Chunk::Init(tag) => {
                self.open(path, tag, &listed(summary, packet).unwrap_or_default())?
            }
            _ => match self.follow(path, side, summary)? {
                Some(binding) => binding,
                None if may_wait && !self.has_lost_backend(side, summary.tag) => {
                    return Err(Stop::Peers);
                }
                None => self.guess(side, summary)?,
            },
        };
        let is_egress = Association::is_egress(binding.association.id);
        if self.frontend.is_guarded {
            access::check(self.cx, self.frontend, self.flow.source.into(), is_egress)?;
        }
        self.complete(&mut binding)?;
        let expected = side.tag_in(&binding.association);
        let is_genuine = expected == summary.tag || expected == 0;
        if let (Chunk::InitAck(tag), true) = (summary.chunk, is_genuine) {
            binding.association.client_tag = tag;
            if is_egress {
                self.note_addresses(binding, &listed(summary, packet).unwrap_or_default())?;
            }
        }

        let (signal, is_init) = (summary.signal(), matches!(summary.chunk, Chunk::Init(_)));
        let is_its = |meta: Meta, known: Association| {
            let has_its_tag = [0, binding.association.client_tag].contains(&known.client_tag);
            (meta.backend(), known.id) == (binding.backend, binding.association.id)
                && (has_its_tag || is_init || meta.state().is_running())
        };
        let before = match path {
            Some((meta, known)) if is_its(meta, known) => Some(meta),
            _ if is_init => None,
            _ => self.inherited(binding),
        };
        let meta = match before {
            // Without the tag, nobody can close an association, here no more than at its ends.
            Some(meta) if signal.closes() && !is_genuine => meta,
            Some(meta) => self.cx.advance(self.frontend, meta, Side::Client, signal),
            None => self.cx.first(self.frontend, binding.backend, signal),
        };
        let stored =
            self.place().find().map(|entry| (entry.meta.with_version_of(meta), entry.value));
        if stored != Some((meta, binding.association)) {
            self.record(binding, meta)?;
        }
        let is_stray = |meta: Meta| meta.state().is_running() && !may_reopen(meta, self.cx.second);
        let crosses_backends_init = path
            .is_some_and(|(meta, known)| meta.state() == State::Opening && known.client_tag == 0);
        Ok(SteeredPath {
            binding,
            meta,
            opens: is_init && !before.is_some_and(is_stray) && !crosses_backends_init,
        })
    }

    /// The path's entry, as the end of its association on any path has left it.
    pub fn known(&self) -> Result<Known, Stop> {
        Ok(self.cx.read(&self.place())?.and_then(|(meta, association)| {
            let (tag_state, second) = (self.tag_state(&association), self.cx.second);
            let meta = match tag_state {
                // It has come back to life on another path.
                TagState::Known(tag)
                    if meta.state().is_closing()
                        && tag.state().is_running()
                        && tag.age(second) < meta.age(second) =>
                {
                    meta.with_state(tag.state())
                }
                _ => association::follow_end(self.cx, self.frontend, meta, &tag_state)?,
            };
            Some((meta, association))
        }))
    }

    fn tag_state(&self, association: &Association) -> TagState {
        association::tag_state(self.cx, self.service.scope, self.flow.ports.0, association)
    }

    /// The state in which a further path of an association starts.
    fn inherited(&self, binding: Binding) -> Option<Meta> {
        let (TagState::Known(tag) | TagState::Shared(tag)) = self.tag_state(&binding.association)
        else {
            return None;
        };
        let state = match tag.state() {
            state if state.is_running() && !self.cx.readmits(self.frontend) => State::Opening,
            // A stray INIT has cast doubt on it, and this shows that it goes on.
            State::Adopted if binding.association.client_tag != 0 => State::Confirmed,
            state if state.is_closing() => {
                return Some(tag.with_owner(self.frontend.id).with_backend(binding.backend));
            }
            state => state,
        };
        Some(self.cx.stamp(self.frontend, binding.backend, state))
    }

    /// The association of the path, or else the one to whose client a packet with this tag went.
    pub fn find(&self, client_tag: Option<u32>) -> Result<Option<Binding>, Stop> {
        let path = self.known()?;
        match client_tag {
            Some(tag) => self.follow(path, Side::Client, Summary { tag, chunk: Chunk::Other }),
            None => {
                Ok(path.map(|(meta, association)| Binding { backend: meta.backend(), association }))
            }
        }
    }

    /// Notes that this backend is ending the association with this id, by a packet with this summary.
    /// Returns the path's entry, unless the packet lacks the tag or the client has gone on to another.
    pub fn close(&self, backend: u32, id: u64, summary: Summary) -> Result<Option<Meta>, Stop> {
        let known = match self.known()? {
            Some((meta, association)) => {
                Some((meta, Binding { backend: meta.backend(), association }))
            }
            None => self.find(Some(summary.tag))?.and_then(|it| Some((self.inherited(it)?, it))),
        };
        let is_its = |(_, it): &(Meta, Binding)| (it.backend, it.association.id) == (backend, id);
        let Some((meta, binding)) = known.filter(is_its) else { return Ok(None) };
        let is_reflected = matches!(summary.chunk, Chunk::Close { reflected: true, .. });
        let side = if is_reflected { Side::Server } else { Side::Client };
        if ![0, summary.tag].contains(&side.tag_in(&binding.association)) {
            return Ok(None);
        }
        let meta = self.cx.advance(self.frontend, meta, Side::Server, summary.signal());
        self.record(binding, meta).map(|()| Some(meta))
    }
}

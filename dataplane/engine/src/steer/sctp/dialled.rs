//! The records of an association that a backend opens, and who may use a path.

use super::{Binding, Known, SctpPath};
use crate::conntrack::{Association, Side, Signal};
use crate::steer::association::TagState;
use crate::steer::{Stop, access, limits};
use crate::table::{Meta, State};
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary};

/// Whether a backend has opened the association, and that goes on.
pub(super) fn is_dialled((meta, association): (Meta, Association)) -> bool {
    Association::is_egress(association.id) && !meta.state().is_closing()
}

impl<A: Address> SctpPath<'_, A> {
    pub fn new_egress(&self, client_tag: u32, server_tag: u32) -> Association {
        Association { client_tag, server_tag, id: self.id() | Association::EGRESS }
    }

    /// Records an association that a backend opens, or that `is_running` and was forgotten.
    pub fn tie(
        &self,
        backend: u32,
        association: Association,
        is_running: bool,
    ) -> Result<(Binding, Meta), Stop> {
        let state = if is_running { State::Adopted } else { State::Opening };
        let (binding, meta) =
            (Binding { backend, association }, self.cx.stamp(self.frontend, backend, state));
        self.record(binding, meta).map(|()| (binding, meta))
    }

    /// The association of an INIT that the backend has sent before, on any path.
    pub fn dialled_with(&self, backend: u32, tag: u32) -> Result<Option<Association>, Stop> {
        let earlier = self.cx.read(&self.tag_place(Side::Server, tag))?.filter(|&(meta, claim)| {
            !claim.contested
                && is_dialled((meta, claim.association))
                && self.cx.tables.counterpart(meta.backend(), self.service) == Some(backend)
        });
        Ok(earlier.map(|(_, claim)| claim.association))
    }

    /// The state and backend of the association that has this path, or has listed its address.
    pub fn holder(&self) -> Result<Option<Meta>, Stop> {
        let by_address = self.holder_of(self.flow.source.into())?;
        let by_address = by_address.map(|(meta, claim)| (meta, claim.association));
        let latest = |(meta, association): (Meta, Association)| match self.tag_state(&association) {
            TagState::Known(tag) => tag,
            _ => meta,
        };
        let holders = self.known()?.into_iter().chain(by_address).map(latest);
        Ok(holders.min_by_key(|meta| (meta.state().is_closing(), meta.age(self.cx.second))))
    }

    /// Whether a peer's packet is of an association that a backend has opened.
    pub fn is_answer(&self, summary: Summary) -> Result<bool, Stop> {
        let (path, side) = (self.known()?, Side::of_tag(summary));
        if let Chunk::Init(_) = summary.chunk {
            return Ok(path.is_some_and(is_dialled));
        }
        Ok(self.follow(path, side, summary)?.is_some_and(|Binding { association, .. }| {
            Association::is_egress(association.id)
                && [0, summary.tag].contains(&side.tag_in(&association))
        }))
    }

    /// Adds the peer's tag, if the INIT ACK has taken another path.
    pub(super) fn complete(&self, binding: &mut Binding) -> Result<(), Stop> {
        let Association { client_tag, server_tag, id } = binding.association;
        if client_tag == 0
            && Association::is_egress(id)
            && let Some((_, claim)) = self.cx.read(&self.tag_place(Side::Server, server_tag))?
            && claim.association.id == id
        {
            binding.association = claim.association;
        }
        Ok(())
    }

    /// Checks a packet to a guarded frontend, as far as that needs no association.
    pub(super) fn guard(&self, path: Known, summary: Summary) -> Result<(), Stop> {
        let is_init = matches!(summary.chunk, Chunk::Init(_));
        let source = self.flow.source;
        let may_be_answer =
            self.service.has_egress_to(source) && (!is_init || path.is_some_and(is_dialled));
        access::check(self.cx, self.frontend, source.into(), may_be_answer)?;
        if is_init { self.admit() } else { Ok(()) }
    }

    /// Counts a new association against the limits. An entry that it replaces has been counted, also
    /// if that one's association has ended on another path.
    pub fn admit(&self) -> Result<(), Stop> {
        let entry = self.place().find().map(|entry| entry.meta);
        limits::admit_if_new(self.cx, self.frontend, entry, Signal::Open)
    }
}

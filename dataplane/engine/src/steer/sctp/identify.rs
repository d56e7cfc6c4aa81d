//! Finds the association of any packet but an INIT: by its path, its tag or its source.

use super::{Binding, Known, SctpPath};
use crate::DropReason::{AmbiguousAssociation, UnknownAssociation};
use crate::conntrack::{Association, AssociationClaim, Side};
use crate::steer::Stop;
use crate::table::Meta;
use crate::wire::address::Address;
use crate::wire::sctp::{Chunk, Summary};

impl<A: Address> SctpPath<'_, A> {
    pub(super) fn follow(
        &self,
        path: Known,
        side: Side,
        Summary { tag, chunk }: Summary,
    ) -> Result<Option<Binding>, Stop> {
        let own = path.map(|(meta, association)| Binding { backend: meta.backend(), association });
        let learn = |binding: Binding| {
            if side == Side::Server { binding.with_server_tag(tag) } else { binding }
        };
        if own.is_some_and(|own| side.tag_in(&own.association) == tag) {
            return Ok(own);
        }
        let opening = own.filter(|own| own.association.server_tag == 0);
        if chunk == Chunk::CookieEcho {
            let opener = if opening.is_some() { opening } else { self.opening_by_address()? };
            if opener.is_some() {
                return Ok(opener.map(learn));
            }
        }

        let holder = self.cx.read(&self.tag_place(side, tag))?;
        if let Some(opening) = opening
            && holder.is_none_or(|(_, claim)| claim.association.id != opening.association.id)
        {
            return Ok(Some(if chunk == Chunk::Probe { opening } else { learn(opening) }));
        }
        match holder {
            Some((meta, claim)) if !claim.contested => self.binding(meta, claim).map(Some),
            Some(_) => match self.holder_of(self.flow.source.into())? {
                Some((meta, claim)) if !claim.contested => {
                    self.binding(meta, claim).map(learn).map(Some)
                }
                _ => own.map(Some).ok_or(AmbiguousAssociation.into()),
            },
            None if chunk == Chunk::CookieEcho => Ok(own.map(learn)),
            None if own.is_some() => Ok(own),
            None => self
                .opening_by_address()?
                .map_or_else(|| self.opened_from_here(), |it| Ok(Some(it))),
        }
    }

    /// The association that was opened on this path, and has used only others since. One that is
    /// adopted here would have the same id, and take its translation.
    fn opened_from_here(&self) -> Result<Option<Binding>, Stop> {
        let holder = self.holder_of(self.flow.source.into())?;
        let Some((_, AssociationClaim { association, .. })) = holder else { return Ok(None) };
        let current = self.cx.read(&self.tag_place(Side::Client, association.client_tag))?;
        let is_its = |(meta, claim): &(Meta, AssociationClaim)| {
            meta.state().is_running() && claim.association.id == self.id()
        };
        current.filter(is_its).map(|(meta, claim)| self.binding(meta, claim)).transpose()
    }

    /// Adopts an association in mid-stream, by hash.
    pub(super) fn guess(
        &self,
        side: Side,
        Summary { tag, chunk }: Summary,
    ) -> Result<Binding, Stop> {
        // A wrong backend would answer ABORT. That is welcome only if the right one is gone.
        if chunk == Chunk::Probe
            && self.service.config.multihoming()
            && !self.has_lost_backend(side, tag)
        {
            return Err(UnknownAssociation.into());
        }
        let server_tag = if side == Side::Server { tag } else { 0 };
        let association = Association { client_tag: 0, server_tag, id: self.id() };
        Ok(Binding { backend: self.cx.choose(self.frontend, &self.flow)?, association })
    }

    pub(super) fn has_lost_backend(&self, side: Side, tag: u32) -> bool {
        let is_gone = |meta: Meta| self.cx.tables.backends.position(meta.backend()).is_none();
        self.place().find().is_some_and(|entry| is_gone(entry.meta))
            || self.tag_place(side, tag).find().is_some_and(|entry| is_gone(entry.meta))
    }

    /// The association that listed this address and has not yet shown its server's tag.
    fn opening_by_address(&self) -> Result<Option<Binding>, Stop> {
        let Some((meta, claim)) = self.holder_of(self.flow.source.into())? else {
            return Ok(None);
        };
        match self.cx.read(&self.tag_place(Side::Client, claim.association.client_tag))? {
            Some((_, now)) if now.contested || now.association.server_tag == 0 => {
                self.binding(meta, claim).map(Some)
            }
            _ => Ok(None),
        }
    }
}

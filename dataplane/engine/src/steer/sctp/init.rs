//! Gives the association that an INIT opens its backend, and notes the addresses that it lists.

use std::net::IpAddr;

use super::dialled::is_dialled;
use super::{Binding, Known, SctpPath};
use crate::conntrack::RecordKind::{Addresses, Tags};
use crate::conntrack::{Association, AssociationClaim, Side, Signal, may_reopen};
use crate::snapshot::Tracking;
use crate::steer::Stop;
use crate::steer::admission::NewEntry;
use crate::table::{Insertion, Meta, State};
use crate::wire::address::Address;

impl<A: Address> SctpPath<'_, A> {
    pub(super) fn open(
        &self,
        path: Known,
        client_tag: u32,
        listed: &[IpAddr],
    ) -> Result<Binding, Stop> {
        let previous =
            if path.is_some() { path } else { self.opened_elsewhere(client_tag, listed)? };
        let fresh = Association { client_tag, server_tag: 0, id: self.id() };
        let is_repeat = |meta: Meta, known: Association| {
            known.client_tag == client_tag && !meta.state().is_closing()
        };
        // Another tag is another association, and if the old one goes on, its tag still leads to its
        // backend. Under NAT the two would need the same ports.
        let as_init_finds = |meta: Meta, known: Association| {
            let is_other = ![0, client_tag].contains(&known.client_tag);
            if is_other && self.frontend.tracking == Tracking::Sctp {
                meta.with_state(State::Closed)
            } else {
                meta
            }
        };
        let binding = match previous {
            Some((meta, known))
                if self.cx.stays(
                    self.frontend,
                    &self.flow,
                    as_init_finds(meta, known),
                    Signal::Open,
                )? =>
            {
                // If both ends open at once, the backend's part has the legs.
                let id = if is_dialled((meta, known)) { known.id } else { fresh.id };
                let association =
                    if is_repeat(meta, known) { known } else { Association { id, ..fresh } };
                Binding { backend: meta.backend(), association }
            }
            _ => {
                let backend = self.cx.choose(self.frontend, &self.flow)?;
                let left = previous.map(|(meta, _)| meta.backend());
                self.agree(Binding { backend, association: fresh }, left, listed)?
            }
        };
        if let Some((_, known)) = path.filter(|(_, known)| known.client_tag != client_tag) {
            self.doubt(&known);
        }
        self.note_addresses(binding, listed).map(|()| binding)
    }

    /// Writes the records of the addresses that an INIT or INIT ACK lists, and of its source.
    pub(super) fn note_addresses(&self, binding: Binding, listed: &[IpAddr]) -> Result<(), Stop> {
        let meta = self.cx.stamp(self.frontend, binding.backend, State::Opening);
        let claim = AssociationClaim { association: binding.association, contested: false };
        let source = self.flow.source.into();
        for address in listed.iter().copied().filter(|&address| address != source).chain([source]) {
            let place = self.address_place(address);
            match self.holder_of(address)? {
                Some((meta, other)) if address != source && self.is_rival(&other, binding)? => {
                    self.put(Addresses, &place, meta, AssociationClaim { contested: true, ..other })
                }
                _ => self.put(Addresses, &place, meta, claim),
            };
        }
        Ok(())
    }

    /// Workers that get an association's INIT at the same time, on one path or on two, agree on its
    /// backend: that of whoever writes the record of its lowest address first. `left` is a backend
    /// that the association has had and is leaving.
    fn agree(&self, own: Binding, left: Option<u32>, listed: &[IpAddr]) -> Result<Binding, Stop> {
        let source = self.flow.source.into();
        let addresses = || listed.iter().copied().chain([source]);
        let lowest = addresses().min().unwrap_or(source);
        let place = self.address_place(lowest);
        let meta = self.cx.stamp(self.frontend, own.backend, State::Opening);
        let claim = AssociationClaim { association: own.association, contested: false };
        let insert = || place.insert(meta, claim, &NewEntry::record(self.cx, self.frontend));
        self.cx.send_queue.watch(Addresses, &place, || {
            loop {
                let entry = match place.find().map_or_else(insert, Insertion::Exists) {
                    Insertion::Exists(entry) => entry,
                    Insertion::Contended => continue,
                    Insertion::Done | Insertion::Full => return Ok(own),
                };
                let (other, is_live) = (entry.value, self.cx.live(entry.meta)?.is_some());
                let is_its = other.association.client_tag == own.association.client_tag
                    && addresses().any(|address| self.id_from(address) == other.association.id);
                let is_recent =
                    entry.meta.state() == State::Opening && !may_reopen(entry.meta, self.cx.second);
                let backend = self.cx.tables.counterpart(entry.meta.backend(), self.service);
                match backend {
                    Some(backend) if is_live && is_its && is_recent && Some(backend) != left => {
                        return Ok(Binding { backend, association: other.association });
                    }
                    _ if !is_its && lowest != source && self.is_rival(&other, own)? => {
                        return Ok(own);
                    }
                    _ if entry.replace(meta, claim) => return Ok(own),
                    _ => {}
                }
            }
        })
    }

    /// Has an association that a new INIT seems to replace end soon, unless it shows that it goes on.
    fn doubt(&self, old: &Association) {
        for side in [Side::Client, Side::Server] {
            let place = self.tag_place(side, side.tag_in(old));
            let is_its =
                |claim: &AssociationClaim| !claim.contested && claim.association.id == old.id;
            if let Some(entry) = place.find()
                && is_its(&entry.value)
                && entry.meta.state() == State::Confirmed
            {
                let doubted = entry.meta.restamped(State::Adopted, self.cx.second);
                self.cx.send_queue.watch(Tags, &place, || entry.update(doubted));
            }
        }
    }

    /// The association that an INIT on a new path repeats or restarts: one that listed this
    /// address, and has the same tag or another address in common.
    fn opened_elsewhere(&self, client_tag: u32, listed: &[IpAddr]) -> Result<Known, Stop> {
        let source = self.flow.source.into();
        let Some((_, claim @ AssociationClaim { association, contested: false })) =
            self.holder_of(source)?
        else {
            return Ok(None);
        };
        let is_its = |&address: &IpAddr| {
            address != source
                && self.address_place(address).find().is_some_and(|entry| entry.value == claim)
        };
        if association.client_tag != client_tag && !listed.iter().any(is_its) {
            return Ok(None);
        }
        let current = self.cx.read(&self.tag_place(Side::Client, association.client_tag))?;
        Ok(current.filter(|(_, claim)| claim.association.id == association.id).and_then(
            |(meta, claim)| {
                let backend = self.cx.tables.counterpart(meta.backend(), self.service)?;
                Some((meta.with_backend(backend), claim.association))
            },
        ))
    }

    /// Whether the claim is that of another association, which is open.
    fn is_rival(&self, claim: &AssociationClaim, of: Binding) -> Result<bool, Stop> {
        let holder = self.cx.read(&self.tag_place(Side::Client, claim.association.client_tag))?;
        Ok(claim.association.id != of.association.id
            && holder.is_some_and(|(meta, _)| !meta.state().is_closing()))
    }
}

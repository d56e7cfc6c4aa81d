//! Reads and writes an association's records: its paths, its tags and its addresses.

use std::net::IpAddr;

use super::{Binding, SctpPath};
use crate::DropReason::BackendNotOnNetwork;
use crate::conntrack::RecordKind::{self, Tags};
use crate::conntrack::{AnyTagged, Association, AssociationClaim, Side, Tagged, tag_key};
use crate::snapshot::Tracking;
use crate::steer::admission::NewEntry;
use crate::steer::{Stop, association};
use crate::table::{ANY_OWNER, Meta, Place, State, Words};
use crate::wire::address::Address;

impl<'a, A: Address> SctpPath<'a, A> {
    const PATHS: RecordKind = RecordKind::Paths(A::FAMILY);

    /// The record of an address that an association has listed, while that lasts.
    pub(super) fn holder_of(
        &self,
        address: IpAddr,
    ) -> Result<Option<(Meta, AssociationClaim)>, Stop> {
        let Some(entry) = self.address_place(address).find() else { return Ok(None) };
        let tag_state = self.tag_state(&entry.value.association);
        let Some(meta) = association::follow(self.cx, self.frontend, entry.meta, &tag_state) else {
            return Ok(None);
        };
        Ok(self.cx.live(meta)?.map(|_| (meta, entry.value)))
    }

    pub(super) fn record(
        &self,
        Binding { backend, association }: Binding,
        meta: Meta,
    ) -> Result<(), Stop> {
        // Under NAT the association's leg decides: without one the packet is dropped.
        if !self.put_path(meta, association) && self.frontend.tracking == Tracking::Sctp {
            self.cx.counters.untracked.add(1);
        }
        // The tag of an adopted association may be another's by chance, so it takes `multihoming`
        // to trust it.
        let is_adopted = association.client_tag == 0 && !Association::is_egress(association.id);
        if is_adopted && !self.service.config.multihoming() {
            return Ok(());
        }
        for side in
            [Side::Client, Side::Server].into_iter().filter(|side| side.tag_in(&association) != 0)
        {
            let place = self.tag_place(side, side.tag_in(&association));
            let mut claim = AssociationClaim { association, contested: false };
            // An INIT proves nothing, even on a path that is in use.
            let is_unanswered = association.server_tag == 0 && meta.state().is_running();
            let mut state = if is_unanswered { State::Opening } else { meta.state() };
            if let Some((old_meta, old)) =
                self.cx.read(&place)?.filter(|(meta, _)| !meta.state().is_closing())
            {
                if old.contested || old.association.id != association.id {
                    claim = AssociationClaim { contested: true, ..old };
                } else if association.server_tag == 0 {
                    claim = old;
                }
                if claim.contested || !state.is_closing() {
                    state = state.further(old_meta.state());
                }
            }
            // A closing path's stamp is when it began to close.
            let stamp = if state.is_closing() {
                meta
            } else {
                self.cx.stamp(self.frontend, backend, state)
            };
            self.put(Tags, &place, stamp, claim);
        }
        Ok(())
    }

    /// A record may have come from another service of the group, whose backends have other ids.
    pub(super) fn binding(&self, meta: Meta, claim: AssociationClaim) -> Result<Binding, Stop> {
        let backend =
            self.cx.tables.counterpart(meta.backend(), self.service).ok_or(BackendNotOnNetwork)?;
        Ok(Binding { backend, association: claim.association })
    }

    pub(super) fn put<K: Words, V: Words>(
        &self,
        kind: RecordKind,
        place: &Place<K, V>,
        meta: Meta,
        value: V,
    ) -> bool {
        let new_entry = NewEntry::record(self.cx, self.frontend);
        self.cx.send_queue.watch(kind, place, || place.put(meta, value, &new_entry))
    }

    fn put_path(&self, meta: Meta, association: Association) -> bool {
        let (place, new_entry) = (self.place(), NewEntry::connection(self.cx, self.frontend));
        let replaced = self
            .cx
            .send_queue
            .watch(Self::PATHS, &place, || place.swap(meta, association, &new_entry));
        replaced.map(|before| self.cx.count(before, Some(meta))).is_some()
    }

    pub(super) fn id(&self) -> u64 {
        self.id_from(self.flow.source.into())
    }

    /// The id of an association that is opened from this address.
    pub(super) fn id_from(&self, source: IpAddr) -> u64 {
        let shared = self.cx.send_queue.association_id(self.service, source, self.flow.ports);
        let id = shared.unwrap_or_else(|| self.address_place(source).hash());
        if Association::is_egress(id) { id >> 1 } else { id }
    }

    pub(super) fn place(&self) -> Place<'a, Tagged<A>, Association> {
        self.cx.records.of().paths.place_of(self.frontend.id, &self.flow)
    }

    pub(super) fn tag_place(
        &self,
        side: Side,
        tag: u32,
    ) -> Place<'a, (u64, u64), AssociationClaim> {
        let key = tag_key(self.service.scope, (tag, self.flow.ports.0, side == Side::Server));
        self.cx.records.tags.place(ANY_OWNER, key)
    }

    pub(super) fn address_place(
        &self,
        address: IpAddr,
    ) -> Place<'a, (AnyTagged, u64), AssociationClaim> {
        let key = (AnyTagged { address, tag: self.flow.ports.0 }, self.service.scope.into());
        self.cx.records.addresses.place(ANY_OWNER, key)
    }
}

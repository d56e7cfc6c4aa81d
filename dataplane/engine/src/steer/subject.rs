//! What the ids in an entry stand for, whatever its kind.

use std::net::IpAddr;

use super::{Context, affinity};
use crate::conntrack::{Body, EntryContext, Expiry, RawEntry, RecordKind, whole_seconds};
use crate::snapshot::{Backend, Frontend, Service};
use crate::table::{Cells, Meta};
use crate::wire::address::family;

#[derive(Clone, Copy)]
pub struct EntrySubject<'a> {
    pub service: &'a Service,
    /// Absent for a record of the whole service.
    pub frontend: Option<&'a Frontend>,
    pub backend: &'a Backend,
}

impl<'a> EntrySubject<'a> {
    pub fn owner(&self) -> u32 {
        self.frontend.map_or(self.service.id, |frontend| frontend.id)
    }

    /// The backend's address, if flows are translated to it.
    pub fn target(&self) -> Option<IpAddr> {
        let frontend = self.frontend.filter(|frontend| frontend.mode.is_nat())?;
        self.backend.targets[family(frontend.vip)]?.address
    }

    pub fn context(&self) -> EntryContext<'a> {
        let (owner, frontend, scope) = (self.owner(), self.frontend, self.service.scope);
        EntryContext { owner, frontend, scope, backend: self.backend.id, target: self.target() }
    }

    /// The entry for a body, unless that doesn't suit the self.
    pub fn entry_of(&self, body: Body) -> Option<RawEntry> {
        let kind = body.kind(self.frontend.map_or(0, |frontend| family(frontend.vip)));
        let cells = kind.record_type().to_cells(body, &self.context())?;
        Some(RawEntry::new(kind, self.owner(), cells))
    }

    /// The body of an entry, unless its service has no more use for it.
    pub fn body_of(&self, kind: RecordKind, cells: &Cells) -> Option<Body> {
        // An entry from before its service changed its mode or group would come back as another.
        let comes_back = |&body: &Body| self.entry_of(body).is_some_and(|it| it.cells == *cells);
        kind.record_type().to_body(cells).filter(comes_back)
    }
}

impl<'a> Context<'a> {
    /// Whether an entry is over, and may be swept.
    #[inline(always)]
    pub fn is_dead(&self, expiry: Expiry, meta: Meta) -> bool {
        match expiry {
            Expiry::ByState => self.live(meta) == Ok(None),
            Expiry::Affinity => !affinity::is_live(self, meta),
            Expiry::Fixed(seconds) => meta.age(self.second) > seconds,
        }
    }

    /// What an entry is of, and the seconds of silence that end it, unless it is dead.
    pub fn subject(&self, kind: RecordKind, meta: Meta) -> Option<(EntrySubject<'a>, u32)> {
        let (service, backend) = self.tables.backend(meta.backend())?;
        let (frontend, timeout) = match kind.properties().expiry {
            Expiry::ByState => {
                let frontend = self.live(meta).ok()??;
                (Some(frontend), frontend.lifetime.timeout(meta.state()))
            }
            expiry if self.is_dead(expiry, meta) => return None,
            Expiry::Affinity => (None, whole_seconds(service.config.affinity?)),
            Expiry::Fixed(seconds) => (Some(self.tables.index.frontend(meta.owner())?), seconds),
        };
        let is_own = frontend.map_or(meta.owner(), |frontend| frontend.service) == service.id;
        is_own.then_some((EntrySubject { service, frontend, backend }, timeout))
    }
}

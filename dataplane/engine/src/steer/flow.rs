//! TCP and UDP flows that aren't translated.

use sidelane_api::config::Protocol;

use super::admission::NewEntry;
use super::reconnects::Reconnects;
use super::{Context, Stop, access};
use crate::conntrack::{Lifetime, Side, Signal, Tagged};
use crate::snapshot::Frontend;
use crate::table::{Insertion, Meta, Place};
use crate::wire::address::Address;
use crate::wire::tcp;
use crate::wire::transport::{self, Flow};

/// The entry that a flow gets if it is new.
pub struct Opening<'a, A> {
    pub place: Place<'a, Tagged<A>, ()>,
    meta: Meta,
}

impl<'a, A: Address> Opening<'a, A> {
    #[inline(always)]
    pub fn new(
        cx: &Context<'a>,
        frontend: u32,
        flow: &Flow<A>,
        signal: Signal,
        backend: u32,
    ) -> Self {
        let meta = Meta::new(frontend, backend, signal.first_state(false), cx.second);
        Self { place: cx.records.of().flows.place_of(frontend, flow), meta }
    }

    /// Makes the entry and returns its backend. If anything is in the way, it leaves the flow to
    /// [`track`].
    #[inline(always)]
    pub fn open(&self, cx: &Context) -> Option<u32> {
        let claim = self.place.vacancy()?.claim()?;
        if !claim.is_alone() {
            claim.withdraw();
            return None;
        }
        claim.commit(self.meta, ()).then(|| {
            cx.count(None, Some(self.meta));
            self.meta.backend()
        })
    }
}

/// The backend of a packet's flow, whose entry this makes or keeps up.
#[inline]
pub fn track<A: Address>(
    cx: &Context,
    reconnects: &mut Reconnects,
    frontend: &Frontend,
    flow: &Flow<A>,
    header: &[u8],
) -> Result<u32, Stop> {
    let signal = transport::signal(flow.protocol, header);
    let place = cx.records.of().flows.place_of(frontend.id, flow);
    loop {
        let found = place.find();
        if frontend.is_guarded {
            access::guard(cx, frontend, *flow, found.as_ref().map(|it| it.meta), signal)?;
        }
        let entry = match found {
            Some(entry) => entry,
            None => {
                let backend = cx.choose(frontend, flow)?;
                let meta = cx.first(frontend, backend, signal);
                match place.insert(meta, (), &NewEntry::connection(cx, frontend)) {
                    Insertion::Exists(entry) => entry,
                    Insertion::Done => {
                        cx.count(None, Some(meta));
                        return Ok(backend);
                    }
                    Insertion::Full | Insertion::Contended => {
                        cx.counters.untracked.add(1);
                        return Ok(backend);
                    }
                }
            }
        };
        // A SYN leaves an entry this old, and so only the segment behind it comes here too.
        let follows_syn = entry.meta.age(cx.second) > Lifetime::STALE;
        let is_reconnect = flow.protocol == Protocol::Tcp
            && entry.meta.state().is_running()
            && (signal == Signal::Open || follows_syn)
            && cx.is_shunned(entry.meta.backend())
            && reconnects.notice(place.hash(), signal, tcp::sequence(header), cx.second);
        let meta = if !is_reconnect && cx.stays(frontend, flow, entry.meta, signal)? {
            cx.advance(frontend, entry.meta, Side::Client, signal)
        } else {
            let backend = cx.choose(frontend, flow).inspect_err(|_| _ = cx.remove(&entry))?;
            cx.first(frontend, backend, signal)
        };
        if cx.update(&entry, meta) {
            return Ok(meta.backend());
        }
    }
}

//! What each lane does in the stages of a pass.

use sidelane_api::config::{Mode, Protocol};

use super::parse::Parsed;
use super::send::{Sender, Staged};
use crate::Packet;
use crate::address::Address;
use crate::records::{Association, FullKey, Tagged};
use crate::snapshot::{Lane, Listener};
use crate::steer::{self, Context, flow, nat};
use crate::table::{Place, Probe, Words};
use crate::wire::{be32, sctp};

/// Where a packet's entry would be, if its lane has entries.
pub trait Prefetch {
    /// Starts loading what settling needs beyond the first bucket.
    fn prefetch_overflow(&self) {}
}

impl Prefetch for () {}

impl<K: Words, V: Words> Prefetch for Probe<'_, K, V> {
    #[inline(always)]
    fn prefetch_overflow(&self) {
        Probe::prefetch_overflow(self);
    }
}

pub trait Handler<A: Address> {
    type Probe<'a>: Prefetch;

    /// Takes the packet if it is of this lane, and starts loading its entry.
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)>;

    /// Forwards the packet if a look at one bucket is enough.
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()>;

    /// Steers and forwards the packet as the general path would.
    fn settle<const LINK: usize>(
        _: &mut Sender<A, LINK>,
        _: &mut Staged<impl Packet>,
    ) -> Option<()> {
        None
    }
}

#[inline(always)]
fn listener_in<A>(lane: Lane, parsed: &Parsed<A>) -> Option<Listener> {
    parsed.listener.filter(|listener| listener.lane == lane)
}

#[inline(always)]
fn prefetched<K: Words, V: Words>(
    listener: Listener,
    place: Place<K, V>,
) -> Option<(Listener, Probe<K, V>)> {
    let probe = place.probe();
    probe.prefetch();
    Some((listener, probe))
}

/// Tracked TCP and UDP without NAT.
pub struct Tracked<const TUNNEL: bool>;

impl<const TUNNEL: bool> Tracked<TUNNEL> {
    #[inline(always)]
    fn send<A: Address, const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        backend: u32,
    ) -> Option<()> {
        if TUNNEL { sender.tunnelled(staged, backend) } else { sender.direct(staged, backend) }
    }
}

impl<A: Address, const TUNNEL: bool> Handler<A> for Tracked<TUNNEL> {
    type Probe<'a> = Probe<'a, Tagged<A>, ()>;

    #[inline(always)]
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)> {
        let listener = listener_in(if TUNNEL { Lane::Tunnel } else { Lane::Direct }, parsed)?;
        prefetched(listener, flow::place(cx, listener.frontend, &parsed.flow))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        Self::send(sender, staged, sender.hit(staged.listener, probe.peek()?.0)?)
    }

    #[inline(always)]
    fn settle<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
    ) -> Option<()> {
        let backend = flow::track(
            sender.cx,
            sender.frontend(staged)?,
            &sender.flow(staged),
            sender.signal(staged),
        );
        Self::send(sender, staged, backend.ok()?)
    }
}

/// TCP and UDP from clients under NAT.
pub struct Nat;

impl<A: Address> Handler<A> for Nat {
    type Probe<'a> = Probe<'a, Tagged<A>, Tagged<A>>;

    #[inline(always)]
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)> {
        let listener = listener_in(Lane::Nat, parsed)?;
        prefetched(listener, nat::place(cx, listener.frontend, &parsed.flow))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        let (meta, source) = probe.peek()?;
        let backend = sender.hit(staged.listener, meta)?;
        sender.translated(
            staged,
            backend,
            &source.flow_to(sender.address(backend)?, staged.protocol),
        )
    }

    #[inline(always)]
    fn settle<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
    ) -> Option<()> {
        let frontend = sender.frontend(staged).filter(|_| sender.has_hops_left(staged))?;
        let (flow, signal) = (sender.flow(staged), sender.signal(staged));
        let course =
            nat::from_client(sender.cx, &mut sender.scratch.ports, frontend, &flow, signal).ok()?;
        sender.translated(staged, course.backend, &course.translation?)
    }
}

/// TCP and UDP from backends under NAT.
pub struct NatReply;

#[inline(always)]
pub fn may_be_reply<A>(cx: &Context, parsed: &Parsed<A>) -> bool {
    parsed.listener.is_none()
        && parsed.flow.protocol != Protocol::Sctp
        && cx.tables.index.nat(parsed.network.id).any
}

impl<A: Address> Handler<A> for NatReply {
    type Probe<'a> = Probe<'a, FullKey<A>, Tagged<A>>;

    #[inline(always)]
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)> {
        // Only the entry can tell the frontend.
        let unknown =
            Listener { frontend: 0, lane: Lane::Nat, mode: Mode::FullNat, refresh: u8::MAX };
        let unknown = may_be_reply(cx, parsed).then_some(unknown)?;
        prefetched(unknown, nat::reply_place(cx, parsed.network.id, &parsed.flow.reversed()))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        let (meta, client) = probe.peek()?;
        let frontend = sender.cx.tables.index.frontend(meta.owner())?;
        let refresh = frontend.lifetime.refresh.min(staged.listener.refresh);
        let backend =
            sender.hit(Listener { frontend: frontend.id, refresh, ..staged.listener }, meta)?;
        sender.cx.tables.backends.place(backend)?;
        sender.reply(staged, &nat::reply_course(frontend, backend, client).translation?)
    }

    #[inline(always)]
    fn settle<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
    ) -> Option<()> {
        let course = nat::from_backend(
            sender.cx,
            sender.network(staged)?.id,
            &sender.flow(staged),
            Some(sender.signal(staged)),
        );
        sender.reply(staged, &course.ok()??.translation?)
    }
}

/// Tracked SCTP without NAT.
pub struct Sctp;

impl<A: Address> Handler<A> for Sctp {
    type Probe<'a> = Probe<'a, Tagged<A>, Association>;

    #[inline(always)]
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)> {
        let listener = listener_in(Lane::Sctp, parsed)?;
        prefetched(listener, steer::sctp::place(cx, listener.frontend, &parsed.flow))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        probe: &Self::Probe<'_>,
    ) -> Option<()> {
        let (meta, association) = probe.peek()?;
        let is_expected = association.server_tag == be32(sender.transport(staged), sctp::TAG);
        sender.untranslated(staged, sender.hit(staged.listener, meta).filter(|_| is_expected)?)
    }

    #[inline(always)]
    fn settle<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
    ) -> Option<()> {
        // Only a path that overflowed its first bucket is settled here. Anything else may depend
        // on a handshake earlier in the burst, which is still waiting for the general path.
        let entry =
            steer::sctp::place(sender.cx, staged.listener.frontend, &sender.flow(staged)).find()?;
        let is_expected = entry.value.server_tag == be32(sender.transport(staged), sctp::TAG);
        sender
            .untranslated(staged, sender.hit(staged.listener, entry.meta).filter(|_| is_expected)?)
    }
}

/// SCTP under NAT, for which the general path finds the entry already loaded.
pub struct SctpNat;

impl<A: Address> Handler<A> for SctpNat {
    type Probe<'a> = Probe<'a, Tagged<A>, Association>;

    #[inline(always)]
    fn prepare<'a>(cx: &Context<'a>, parsed: &Parsed<A>) -> Option<(Listener, Self::Probe<'a>)> {
        let listener = listener_in(Lane::SctpNat, parsed)?;
        prefetched(listener, steer::sctp::place(cx, listener.frontend, &parsed.flow))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        _: &mut Sender<A, LINK>,
        _: &mut Staged<impl Packet>,
        _: &Self::Probe<'_>,
    ) -> Option<()> {
        None
    }
}

/// Services with `tracking: false`.
pub struct Stateless;

impl<A: Address> Handler<A> for Stateless {
    type Probe<'a> = ();

    #[inline(always)]
    fn prepare(_: &Context, parsed: &Parsed<A>) -> Option<(Listener, ())> {
        Some((listener_in(Lane::Stateless, parsed)?, ()))
    }

    #[inline(always)]
    fn forward<const LINK: usize>(
        sender: &mut Sender<A, LINK>,
        staged: &mut Staged<impl Packet>,
        (): &(),
    ) -> Option<()> {
        sender.untranslated(
            staged,
            sender.cx.choose(sender.frontend(staged)?, &sender.flow(staged)).ok()?,
        )
    }
}

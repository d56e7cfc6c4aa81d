//! TCP and UDP egress. The backend is the side that opens, so to the states of a flow it is the client.

use std::net::IpAddr;

use sidelane_api::config::Protocol;

use super::{Dialler, by_mac, from_vip, has_mac, release};
use crate::DropReason::{NoConnection, TableFull};
use crate::conntrack::{FullKey, RecordKind, Side, Signal, Tagged, egress_source_key, reply_key};
use crate::snapshot::{Frontend, NetworkId};
use crate::steer::admission::NewEntry;
use crate::steer::ports::{Demand, Need, PortSearch};
use crate::steer::{self, Arrival, Context, Plan, Rewrite, Stop, limits};
use crate::table::{ANY_OWNER, Entry, Insertion, Meta, Place, State};
use crate::wire::address::Address;
use crate::wire::ethernet::MacWord;
use crate::wire::tcp;
use crate::wire::transport::{Flow, Ports};

/// A backend that is down gets the datagrams to a service's port for only this long after its own last.
const ANSWER_SECONDS: u32 = 3;

type TiePlace<'a, A> = Place<'a, FullKey<A>, Tagged<A>>;

/// The live entry that ties a flow to its backend.
pub struct Tie<'a, A> {
    pub frontend: &'a Frontend,
    /// As the peer sends it.
    answer: Flow<A>,
    entry: Entry<'a, FullKey<A>, Tagged<A>>,
}

fn place<'a, A: Address>(
    cx: &Context<'a>,
    network: NetworkId,
    answer: &Flow<A>,
) -> TiePlace<'a, A> {
    cx.records.of().egress.place(ANY_OWNER, reply_key(network, answer))
}

impl<'a, A: Address> Tie<'a, A> {
    const KIND: RecordKind = RecordKind::Egress(A::FAMILY);

    pub fn of_answer(
        cx: &Context<'a>,
        network: NetworkId,
        answer: &Flow<A>,
    ) -> Result<Option<Self>, Stop> {
        // Without a service that has egress, the table has no memory.
        if super::on_vip(cx, network, *answer).next().is_none() {
            return Ok(None);
        }
        let Some(entry) = place(cx, network, answer).find() else { return Ok(None) };
        let is_allowed =
            |it: &&Frontend| cx.tables.service(it.service).has_egress_to(answer.source);
        let frontend = cx.live(entry.meta)?.filter(is_allowed);
        Ok(frontend.map(|frontend| Self { frontend, answer: *answer, entry }))
    }

    pub(super) fn of_backend(
        cx: &Context<'a>,
        network: NetworkId,
        flow: &Flow<A>,
        sender: Option<MacWord>,
    ) -> Result<Option<Self>, Stop> {
        for (service, frontend) in from_vip(cx, network, flow) {
            let is_its = |tie: &Self| {
                tie.delivered() == flow.reversed()
                    && sender.is_none_or(|mac| has_mac(cx, tie.meta().backend(), mac))
            };
            let mut tie = Self::of_answer(cx, service.network, &flow.reversed())?.filter(is_its);
            if tie.is_none()
                && let Some(backend) = sender.and_then(|mac| by_mac(cx, service, mac))
            {
                tie = Self::translated(cx, egress_source_key(frontend, backend.id, flow), flow)?;
            }
            if tie.is_some() {
                return Ok(tie);
            }
        }
        Self::translated(cx, reply_key(network, &flow.reversed()), flow)
    }

    /// By the record of its source. The port may have passed to another flow since that was written.
    fn translated(cx: &Context<'a>, key: FullKey<A>, flow: &Flow<A>) -> Result<Option<Self>, Stop> {
        let source = cx.records.of().egress_sources.place(ANY_OWNER, key).find();
        let Some(source) = source else { return Ok(None) };
        let Some(frontend) = cx.tables.index.frontend(source.meta.owner()) else {
            return cx.live(source.meta).map(|_| None);
        };
        let answer = source.value.flow_to(frontend.vip(), flow.protocol);
        Ok(Self::of_answer(cx, frontend.network, &answer)?.filter(|tie| {
            (tie.meta().backend(), tie.delivered()) == (source.meta.backend(), flow.reversed())
        }))
    }

    pub fn meta(&self) -> Meta {
        self.entry.meta
    }

    /// An answer as the backend gets it.
    fn delivered(&self) -> Flow<A> {
        let Tagged { address: destination, tag } = self.entry.value;
        Flow { destination, ports: Ports(tag), ..self.answer }
    }

    pub fn inward(&self) -> Plan<'a, A> {
        let (frontend, backend) = (self.frontend, self.meta().backend());
        match self.delivered() {
            same if same == self.answer => Plan::untranslated(frontend, backend),
            to => Plan { frontend, backend, rewrite: Rewrite::Nat(to) },
        }
    }

    pub(super) fn outward(&self, flow: &Flow<A>) -> Plan<'a, A> {
        let to = self.answer.reversed();
        let rewrite = if to == *flow { Rewrite::Reply } else { Rewrite::NatReply(to) };
        Plan { frontend: self.frontend, backend: self.meta().backend(), rewrite }
    }

    /// The plan of a peer's packet, which keeps the entry up.
    pub fn answer(&self, cx: &Context, signal: Signal) -> Plan<'a, A> {
        if !self.needs_proof(cx) {
            self.update(cx, cx.advance(self.frontend, self.meta(), Side::Server, signal));
        }
        self.inward()
    }

    /// Whether only the backend's own packets keep the entry up, since it may be dead.
    fn needs_proof(&self, cx: &Context) -> bool {
        cx.leaves(self.frontend, self.meta().backend(), Signal::Progress)
    }

    /// Has the entry follow a backend's packet, and returns its state.
    fn keep_up(&self, cx: &Context, signal: Signal) -> State {
        let meta = match (self.meta().state(), signal) {
            // It stays new for a moment, in which the peers may not have heard of it.
            (State::New, Signal::Datagram) if self.meta().age(cx.second) == 0 => return State::New,
            // A backend is believed, so the answer to its SYN may have passed another replica.
            (State::New, Signal::Progress | Signal::Finish) => {
                self.meta().with_state(State::Opening)
            }
            _ => self.meta(),
        };
        let mut meta = cx.advance(self.frontend, meta, Side::Client, signal);
        if self.needs_proof(cx) {
            meta = meta.restamped(meta.state(), cx.second);
        }
        self.update(cx, meta);
        meta.state()
    }

    fn update(&self, cx: &Context, meta: Meta) {
        if meta.says(self.meta()) {
            return;
        }
        let place = place(cx, self.frontend.network, &self.answer);
        if cx.send_queue.watch(Self::KIND, &place, || cx.update(&self.entry, meta)) {
            self.write_source(cx, meta);
        }
    }

    /// False if the flow needs a record of its source, and that finds no room.
    fn write_source(&self, cx: &Context, meta: Meta) -> bool {
        let key = egress_source_key(self.frontend, meta.backend(), &self.delivered().reversed());
        let place = cx.records.of().egress_sources.place(ANY_OWNER, key);
        self.delivered() == self.answer
            || place.put(
                meta,
                Tagged::source_of(&self.answer),
                &NewEntry::record(cx, self.frontend),
            )
    }
}

/// The egress flow that a packet to a service's port belongs to, unless its client's `entry` goes first.
pub fn on_service_port<'a, A: Address>(
    cx: &Context<'a>,
    frontend: &Frontend,
    flow: &Flow<A>,
    entry: Option<Meta>,
    signal: Signal,
) -> Result<Option<Tie<'a, A>>, Stop> {
    let has_egress = cx.tables.service(frontend.service).has_egress_to(flow.source);
    if frontend.is_inner() || !has_egress {
        return Ok(None);
    }
    let client = live(cx, entry)?;
    if client
        .is_some_and(|meta| holds_port(frontend, meta) && !super::has_failed(cx, meta.backend()))
    {
        return Ok(None);
    }
    Ok(Tie::of_answer(cx, frontend.network, flow)?.filter(|tie| {
        let (meta, age) = (tie.meta(), |meta: Meta| meta.age(cx.second));
        let is_later = |client: Meta| age(client) <= age(meta);
        let is_over =
            meta.state().has_ended() && (signal == Signal::Open || client.is_some_and(is_later));
        !(is_over || tie.needs_proof(cx) && age(meta) >= ANSWER_SECONDS)
    }))
}

fn live(cx: &Context, entry: Option<Meta>) -> Result<Option<Meta>, Stop> {
    entry.map_or(Ok(None), |meta| Ok(cx.live(meta)?.map(|_| meta)))
}

fn holds_port(frontend: &Frontend, meta: Meta) -> bool {
    frontend.lifetime.is_counted(meta.state())
}

pub(super) fn from_backend<'a, A: Address>(
    cx: &'a Context<'a>,
    search: &mut PortSearch,
    network: NetworkId,
    flow: &Flow<A>,
    arrival: &Arrival,
    reply: Option<&Frontend>,
) -> Result<Option<Plan<'a, A>>, Stop> {
    let signal = arrival.signal(flow);
    let is_syn = flow.protocol == Protocol::Tcp && tcp::is_syn(arrival.header);
    if let Some(frontend) = reply.filter(|_| !is_syn) {
        if from_vip(cx, network, flow).next().is_none() {
            return Ok(None);
        }
        let client = live(cx, steer::entry(cx, frontend, &flow.reversed()))?;
        if client
            .is_some_and(|it| holds_port(frontend, it) && has_mac(cx, it.backend(), arrival.sender))
        {
            return Ok(None);
        }
    }
    let known = Tie::of_backend(cx, network, flow, Some(arrival.sender))?;
    let (state, tie) = match known.filter(|tie| !is_syn || !tie.meta().state().has_ended()) {
        Some(tie) if arrival.is_repeat => (tie.meta().state(), tie),
        Some(tie) => (tie.keep_up(cx, signal), tie),
        None => {
            let opens = is_syn || signal == Signal::Datagram;
            // What is left is from the middle of a connection whose entry was lost.
            if !opens && (reply.is_some() || matches!(signal, Signal::Open | Signal::Reset)) {
                return Ok(None);
            }
            // A datagram that can't have its own entry may still be the reply to a client's.
            let is_its_backend = |of: &&Frontend| {
                let backends = &cx.tables.service(of.service).backends;
                backends.iter().any(|it| has_mac(cx, it.id, arrival.sender))
            };
            let reply = reply.filter(|_| !is_syn);
            let may_be_reply = reply.filter(is_its_backend);
            let dialler = match Dialler::of(cx, network, flow, arrival.sender) {
                Ok(Some(it)) if may_be_reply.is_none_or(|of| of.service == it.service.id) => it,
                Err(stop) if reply.is_none() => return Err(stop),
                _ => return Ok(None),
            };
            match opens.then(|| limits::admit(cx, dialler.service)) {
                Some(Err(_)) if may_be_reply.is_some() => return Ok(None),
                admitted => admitted.transpose()?,
            };
            let tie = open(cx, search, &dialler, flow, opens)?;
            (tie.keep_up(cx, signal), tie)
        }
    };
    release(cx, tie.frontend.service, state.is_unproven(), arrival)?;
    Ok(Some(tie.outward(flow)))
}

/// Ties a flow to its backend. One that `opens` may get another port than it has.
fn open<'a, A: Address>(
    cx: &'a Context<'a>,
    search: &mut PortSearch,
    dialler: &Dialler<'a>,
    flow: &Flow<A>,
    opens: bool,
) -> Result<Tie<'a, A>, Stop> {
    let (frontend, backend, wanted) = (dialler.frontend, dialler.backend.id, dialler.answers(flow));
    let has_ended = |holder: Meta| holder.state().has_ended() || dialler.succeeds(cx, holder);
    let is_open_to_it = match cx.tables.index.frontend_of(frontend.network, &wanted) {
        Some(listener) if listener.service == frontend.service => {
            let client = live(cx, steer::entry(cx, listener, &wanted))?;
            client.is_none_or(|it| !holds_port(listener, it) || dialler.succeeds(cx, it))
        }
        listener => listener.is_none(),
    };
    let kept = is_open_to_it.then(|| take(cx, dialler, flow, wanted, has_ended)).transpose()?;
    let tie = match kept.flatten() {
        Some(tie) => tie,
        None if !opens => return Err(NoConnection.into()),
        None => {
            let (vip, port): (IpAddr, _) = (frontend.vip, flow.ports.destination());
            let need = Need { frontend: frontend.id, backend, port, second: cx.second };
            search.find(need, 1, |_, own, demand: Demand| {
                if cx.tables.index.listens(frontend.network, vip, flow.protocol, own).is_some() {
                    return Ok(None);
                }
                let answer = Flow { ports: Ports::new(port, own), ..wanted };
                take(cx, dialler, flow, answer, |holder| demand.takes_port_of(holder, cx.second))
            })?
        }
    };
    cx.send_queue.ask_for_receipt();
    Ok(tie)
}

/// Writes the entries, unless another flow has the port and doesn't give way.
fn take<'a, A: Address>(
    cx: &'a Context<'a>,
    dialler: &Dialler<'a>,
    flow: &Flow<A>,
    answer: Flow<A>,
    gives_way: impl Fn(Meta) -> bool,
) -> Result<Option<Tie<'a, A>>, Stop> {
    let (frontend, place) = (dialler.frontend, place(cx, dialler.frontend.network, &answer));
    let meta = cx.stamp(frontend, dialler.backend.id, State::New);
    let value = Tagged { address: flow.source, tag: flow.ports.reversed().0 };
    let write = || match place.find() {
        Some(entry) => {
            let is_free = cx.live(entry.meta)?.is_none() || gives_way(entry.meta);
            Ok(is_free && cx.replace(&entry, meta, value))
        }
        None => match place.insert(meta, value, &NewEntry::connection(cx, frontend)) {
            Insertion::Done => {
                cx.count(None, Some(meta));
                Ok(true)
            }
            Insertion::Exists(_) | Insertion::Contended => Ok(false),
            Insertion::Full => Err(Stop::Drop(TableFull)),
        },
    };
    if !cx.send_queue.watch(Tie::<A>::KIND, &place, write)? {
        return Ok(None);
    }
    let entry = place.find().filter(|entry| entry.meta.backend() == meta.backend());
    let Some(tie) = entry.map(|entry| Tie { frontend, answer, entry }) else { return Ok(None) };
    if !tie.write_source(cx, meta) {
        cx.remove(&tie.entry);
        return Err(TableFull.into());
    }
    Ok(Some(tie))
}

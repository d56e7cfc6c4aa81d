//! What the screen says, before it is fitted to a terminal.

use sidelane_api::config::BackendState;
use sidelane_api::messages::{BackendRow, Health, PeerState, TableRow};

use super::StatusSample;
use super::rates::{RateHistory, Rates};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    #[default]
    Calm,
    Wary,
    Alarmed,
}

impl Severity {
    fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::Calm }
    }
}

pub enum Picture {
    /// Scaled to its own peak.
    Sparkline(RateHistory),
    /// Scaled to 1.
    Load(RateHistory),
    /// From 0 to 1.
    Bar(f64),
    Text(String),
}

pub struct SectionRow {
    pub name: String,
    pub state: String,
    pub severity: Severity,
    pub figures: [String; 3],
    pub picture: Picture,
}

pub struct Section {
    /// Of the name, the state, and the figures. The picture is of the last figure.
    pub headings: [&'static str; 5],
    pub rows: Vec<SectionRow>,
}

pub struct Page {
    pub summary: String,
    pub alarm: Option<&'static str>,
    pub sections: Vec<Section>,
}

pub fn compose(reading: &StatusSample, rates: &mut Rates) -> Page {
    let (status, totals) = (&reading.status, &reading.status.totals);
    rates.begin(&status.instance, reading.at);
    let mut rate = |name: &str, counter: u64| short(rates.note(name.into(), counter as f64).now());
    let summary = format!(
        "packets/s: {} in, {} forwarded, {} dropped, {} untracked",
        rate("in", totals.received),
        rate("forwarded", totals.forwarded),
        rate("dropped", totals.dropped),
        rate("untracked", totals.untracked),
    );
    let is_unsaved = status.state.as_ref().is_some_and(|state| !state.unsaved.is_empty());
    let alarms = [(status.stopped, "STOPPED"), (is_unsaved, "UNSAVED")];
    let sections = [ports, workers, services, backends, drops, tables, peers, access];
    Page {
        summary,
        alarm: alarms.into_iter().find_map(|(holds, alarm)| holds.then_some(alarm)),
        sections: sections.map(|section| section(reading, rates)).into(),
    }
}

/// The rates of packets, and the present one of bits.
fn traffic(rates: &mut Rates, key: String, packets: u64, bytes: u64) -> (RateHistory, String) {
    let bits = rates.note(format!("bits {key}"), 8.0 * bytes as f64).now();
    (rates.note(key, packets as f64), short(bits))
}

/// What needs attention comes first, then what is busiest.
fn ranked(mut rows: Vec<SectionRow>) -> Vec<SectionRow> {
    let recent = |row: &SectionRow| match &row.picture {
        Picture::Sparkline(history) => history.0.iter().rev().take(5).sum(),
        _ => 0.0,
    };
    rows.sort_by(|a, b| b.severity.cmp(&a.severity).then(f32::total_cmp(&recent(b), &recent(a))));
    rows
}

fn ports(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.ports.iter().map(|port| {
        let name = &port.name;
        let (received, bits) = traffic(rates, format!("rx {name}"), port.rx_packets, port.rx_bytes);
        let sent = rates.note(format!("tx {name}"), port.tx_packets as f64).now();
        let lost = (port.rx_dropped + port.tx_errors) as f64;
        let (state, severity) = match rates.note(format!("lost {name}"), lost).now() {
            _ if !port.link_up => ("down".into(), Severity::Alarmed),
            0.0 => ("up".into(), Severity::Calm),
            lost => (format!("{} lost/s", short(lost)), Severity::Wary),
        };
        let figures = [short(sent), bits, short(received.now())];
        let picture = Picture::Sparkline(received);
        SectionRow { name: name.clone(), state, severity, figures, picture }
    });
    Section { headings: ["PORT", "LINK", "TX/S", "BIT/S", "RX/S"], rows: rows.collect() }
}

fn workers(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.status.workers.iter().map(|worker| {
        let name = format!("core {}", worker.core);
        let packets = rates.note(format!("worker {name}"), worker.packets as f64).now();
        let load = rates.note(format!("load {name}"), worker.busy_seconds);
        let each = if packets > 0.0 { short(1e9 * load.now() / packets) } else { "-".into() };
        let severity = Severity::Wary.when(load.now() > 0.9);
        // A turn counts when it ends, which for a starved worker may be readings after it began.
        let figures = [each, short(packets), percent(load.now().min(1.0))];
        SectionRow { name, state: String::new(), severity, figures, picture: Picture::Load(load) }
    });
    Section { headings: ["WORKER", "", "NS/PKT", "PKT/S", "LOAD"], rows: rows.collect() }
}

fn services(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.services.iter().map(|service| {
        let name = service.name.clone();
        let (packets, bits) =
            traffic(rates, format!("service {name}"), service.packets, service.bytes);
        let (state, severity) = match service.ready {
            _ if service.fails_open => ("fails open".into(), Severity::Alarmed),
            0 => (service.mode.to_string(), Severity::Alarmed),
            ready => (service.mode.to_string(), Severity::Wary.when(ready < service.backends)),
        };
        let figures =
            [format!("{}/{}", service.ready, service.backends), bits, short(packets.now())];
        SectionRow { name, state, severity, figures, picture: Picture::Sparkline(packets) }
    });
    let rows = ranked(rows.collect());
    Section { headings: ["SERVICE", "MODE", "READY", "BIT/S", "PKT/S"], rows }
}

fn condition(backend: &BackendRow) -> (&'static str, Severity) {
    match backend.health.as_ref().map(|health| health.state) {
        Some(Health::Failing) => ("failing", Severity::Alarmed),
        _ if backend.mac.is_none() => ("unresolved", Severity::Alarmed),
        _ if backend.state != BackendState::Ready => (backend.state.as_str(), Severity::Wary),
        Some(Health::Passing) => ("passing", Severity::Calm),
        _ => ("ready", Severity::Calm),
    }
}

fn backends(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.backends.iter().map(|backend| {
        let key = format!("backend {}\n{}", backend.service, backend.name);
        let (packets, bits) = traffic(rates, key, backend.packets, backend.bytes);
        let (name, (state, severity)) =
            (format!("{}/{}", backend.service, backend.name), condition(backend));
        let figures = [percent(backend.share), bits, short(packets.now())];
        let picture = Picture::Sparkline(packets);
        SectionRow { name, state: state.into(), severity, figures, picture }
    });
    let rows = ranked(rows.collect());
    Section { headings: ["BACKEND", "HEALTH", "SHARE", "BIT/S", "PKT/S"], rows }
}

fn drops(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.drops.iter().map(|drop| {
        let state = drop.network.clone().unwrap_or("-".into());
        let packets = rates.note(format!("drop {} {state}", drop.reason), drop.packets as f64);
        let severity = Severity::Wary.when(packets.now() > 0.0);
        let figures = [String::new(), short(drop.packets as f64), short(packets.now())];
        let picture = Picture::Sparkline(packets);
        SectionRow { name: drop.reason.clone(), state, severity, figures, picture }
    });
    Section { headings: ["DROP", "NETWORK", "", "TOTAL", "PKT/S"], rows: ranked(rows.collect()) }
}

fn used(table: &TableRow) -> String {
    format!("{}{}", if table.is_estimate { "~" } else { "" }, short(table.entries as f64))
}

fn tables(reading: &StatusSample, _: &mut Rates) -> Section {
    let mut tables: Vec<_> = reading.tables.iter().collect();
    tables.sort_by(|a, b| b.fill().total_cmp(&a.fill()));
    let rows = tables.into_iter().map(|table| SectionRow {
        name: table.name.clone(),
        state: String::new(),
        severity: Severity::Wary
            .when(table.fill() > 0.8)
            .max(Severity::Alarmed.when(table.fill() > 1.0)),
        figures: [short(table.capacity as f64), used(table), percent(table.fill())],
        picture: Picture::Bar(table.fill()),
    });
    Section { headings: ["TABLE", "", "ROOM", "USED", "FILL"], rows: rows.collect() }
}

fn peers(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.peers.iter().filter(|peer| peer.state != PeerState::Itself).map(|peer| {
        let name = peer.address.clone();
        let sent = rates.note(format!("to {name}"), peer.sent as f64);
        let received = rates.note(format!("from {name}"), peer.received as f64);
        let lag = peer.lag_seconds.map_or("-".into(), |seconds| short(seconds * 1e3));
        let severity = Severity::Wary
            .when(peer.state != PeerState::Synced)
            .max(Severity::Alarmed.when(peer.state == PeerState::Down));
        let figures = [lag, short(sent.now()), short(received.now())];
        let picture = peer.error.clone().map_or(Picture::Sparkline(received), Picture::Text);
        SectionRow { name, state: peer.state.to_string(), severity, figures, picture }
    });
    let rows = ranked(rows.collect());
    Section { headings: ["PEER", "SYNC", "LAG-MS", "OUT/S", "IN/S"], rows }
}

/// Of the services that have two arms, or have had egress or refused a client.
fn access(reading: &StatusSample, rates: &mut Rates) -> Section {
    let rows = reading.services.iter().filter_map(|service| {
        let (name, refused) = (service.name.clone(), service.limited + service.not_allowed);
        if service.backend_network.is_none() && refused + service.egress_packets == 0 {
            return None;
        }
        let limited = rates.note(format!("limited {name}"), service.limited as f64).now();
        let refused = rates.note(format!("refused {name}"), refused as f64).now();
        let egress = rates.note(format!("egress {name}"), service.egress_packets as f64);
        Some(SectionRow {
            name,
            state: service.backend_network.as_ref().unwrap_or(&service.network).clone(),
            severity: Severity::Wary.when(refused > 0.0).max(Severity::Alarmed.when(limited > 0.0)),
            figures: [short(service.connections as f64), short(refused), short(egress.now())],
            picture: Picture::Sparkline(egress),
        })
    });
    let rows = ranked(rows.collect());
    Section { headings: ["ACCESS", "BACKENDS", "FLOWS", "DENY/S", "OUT/S"], rows }
}

/// Three digits and a prefix, as in 1.23M.
fn short(number: f64) -> String {
    let (mut number, mut prefixes) = (number, ["", "k", "M", "G", "T", "P", "E"].into_iter());
    let mut prefix = prefixes.next().unwrap_or_default();
    while let Some(next) = prefixes.next().filter(|_| number >= 999.5) {
        (number, prefix) = (number / 1000.0, next);
    }
    let decimals = match number {
        _ if prefix.is_empty() => usize::from(number > 0.0 && number < 0.95),
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    format!("{number:.decimals$}{prefix}")
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_keep_to_five_characters() {
        let numbers = [0.0, 0.4, 7.0, 999.4, 999.6, 12_345.0, 99_960.0, 999_999.0, 1.8e19];
        let expected = ["0", "0.4", "7", "999", "1.00k", "12.3k", "100k", "1.00M", "18.0E"];
        assert_eq!(numbers.map(super::short), expected);
    }
}

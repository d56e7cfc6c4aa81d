//! One turn of the thread named `bgp`: BIRD and the taps are brought in line with the networks, and
//! BIRD's sessions and routes are passed on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sidelane_api::config::{Bgp, BgpPeer};
use sidelane_api::messages::{BgpRow, BgpState};
use sidelane_engine::election::Speaker;

use super::bird::{Bird, BirdFiles};
use super::bird_config::{self, MOST_LEARNED};
use super::bird_reports::{BirdSession, BirdSessions};
use super::handle::BirdHandle;
use super::learning::Learner;
use super::passwords::Passwords;
use super::tap::{self, Tap, TapPlan};
use super::{Forwarder, diagnosis};

/// Time for BIRD's last words to get from the tap to the wire.
const FAREWELL: Duration = Duration::from_millis(50);
/// BFD starts after BGP, and at first sends one packet a second.
const BFD_PATIENCE: Duration = Duration::from_secs(5);

pub struct Supervisor {
    handle: Arc<BirdHandle>,
    forwarder: Box<dyn Forwarder>,
    bird: Bird,
    passwords: Passwords,
    /// By network.
    learners: BTreeMap<String, Learner>,
    /// Since when each established session has been without its BFD.
    without_bfd: BTreeMap<String, Instant>,
}

impl Supervisor {
    pub fn new(handle: Arc<BirdHandle>, forwarder: Box<dyn Forwarder>, files: BirdFiles) -> Self {
        let (passwords, learners, without_bfd) = Default::default();
        Self { handle, forwarder, bird: Bird::new(files), passwords, learners, without_bfd }
    }

    /// Tells whether BIRD is known to be in line with `speakers`.
    pub fn reconcile(&mut self, speakers: &Arc<Vec<Speaker>>) -> bool {
        if self.passwords.refresh(speakers) {
            self.bird.outdate();
        }
        // BIRD comes first: it may still have the routes of a balancer that was killed, and would
        // announce them as soon as their tap is back.
        let sessions = self.bird.configure(speakers, &self.passwords);
        if speakers.is_empty() && self.handle.has_networks() {
            std::thread::sleep(FAREWELL);
        }
        let tap_troubles = self.tend_taps(speakers);
        self.learn(speakers, sessions.as_ref().ok());
        let lacking = sessions.iter().flatten();
        let lacking = lacking.filter(|(_, it)| it.lacks_bfd && it.state == BgpState::Established);
        let since = |name| self.without_bfd.get(name).copied().unwrap_or_else(Instant::now);
        self.without_bfd = lacking.map(|(name, _)| (name.clone(), since(name))).collect();

        let (mut rows, failure) = (Vec::new(), sessions.as_ref().err().map(|it| format!("{it:#}")));
        for speaker in speakers.iter() {
            let Some(bgp) = &speaker.network.bgp else { continue };
            let trouble = tap_troubles.get(&speaker.network.name).or(failure.as_ref());
            for peer in &bgp.peers {
                let name = bird_config::session_name(&tap::name(&speaker.network), peer.address);
                let session = sessions.as_ref().ok().and_then(|sessions| sessions.get(&name));
                let mut row = self.row(speaker, bgp, peer, session.filter(|_| trouble.is_none()));
                let is_overdue = |since: &&Instant| since.elapsed() >= BFD_PATIENCE;
                let no_bfd = self.without_bfd.get(&name).filter(is_overdue).map(|_| {
                    "the router does not answer BFD, so a failure takes the hold time to notice; \
                     turn BFD on there"
                });
                row.detail = trouble.cloned().or(row.detail).or(no_bfd.map(Into::into));
                rows.push(row);
            }
        }
        log_changes(&self.handle.rows(), &rows);
        let busy = self.learners.iter().filter(|(_, learner)| learner.is_busy());
        self.handle.report(rows, speakers.clone(), busy.map(|(name, _)| name.clone()).collect());
        sessions.is_ok() || self.bird.is_safe()
    }

    /// Gives, by network, why a tap is missing.
    fn tend_taps(&self, speakers: &[Speaker]) -> BTreeMap<String, String> {
        let plans: BTreeMap<_, _> =
            speakers.iter().map(|it| (&it.network.name, TapPlan::of(it))).collect();
        let is_outdated = |network: &String, tap: &mut Tap| plans.get(network) != Some(&tap.plan);
        // Closing one takes the kernel a while, so not under the lock.
        let outdated: Vec<_> = self.handle.taps.lock().extract_if(.., is_outdated).collect();
        drop(outdated);

        let mut troubles = BTreeMap::new();
        for (network, plan) in plans {
            if self.bird.is_safe() && !self.handle.taps.lock().contains_key(network) {
                match Tap::open(plan) {
                    Ok(tap) => drop(self.handle.taps.lock().insert(network.clone(), tap)),
                    Err(error) => drop(troubles.insert(network.clone(), format!("{error:#}"))),
                }
            }
        }
        troubles
    }

    fn learn(&mut self, speakers: &[Speaker], sessions: Option<&BirdSessions>) {
        let mut before = std::mem::take(&mut self.learners);
        for Speaker { network, .. } in speakers.iter().filter(|it| it.network.learns_routes()) {
            let mut learner = before.remove(&network.name).unwrap_or_default();
            if let Some(news) = learner.update(network, &mut self.bird, sessions, Instant::now()) {
                self.forwarder.learn(&network.name, Some(news));
            }
            self.learners.insert(network.name.clone(), learner);
        }
        before.keys().for_each(|network| self.forwarder.learn(network, None));
    }

    fn row(
        &self,
        speaker: &Speaker,
        bgp: &Bgp,
        peer: &BgpPeer,
        session: Option<&BirdSession>,
    ) -> BgpRow {
        let network = &speaker.network.name;
        let mut row = BgpRow {
            network: network.clone(),
            peer: peer.address,
            asn: peer.asn,
            bfd: peer.bfd,
            interface: tap::name(&speaker.network),
            state: session.map_or(BgpState::Down, |session| session.state.clone()),
            routes: 0,
            learned: session.map_or(0, |session| session.imported),
            detail: self.passwords.trouble(peer),
        };
        let Some(session) = session else { return row };
        let handshakes = self.handle.handshakes(network, peer.address, row.is_established());
        let detail = if row.is_established() {
            let is_announced = |&&route: &&_| bird_config::announces(speaker, peer.address, route);
            row.routes = speaker.routes.iter().filter(is_announced).count();
            self.learners.get(network).and_then(|learner| learning_trouble(learner, session))
        } else {
            let silent = || self.forwarder.silent_neighbor(network, peer.address);
            diagnosis::why_down(bgp, peer, handshakes, session.error.as_deref(), silent)
        };
        row.detail = detail.into_iter().chain(row.detail).reduce(|one, other| one + "; " + &other);
        row
    }
}

fn learning_trouble(learner: &Learner, session: &BirdSession) -> Option<String> {
    if session.has_hit_limit {
        Some(format!(
            "the router has sent more than {MOST_LEARNED} routes of a family, and the rest are \
             refused; have it send fewer, such as a default route, and reset the session there"
        ))
    } else {
        let is_mute = session.imported == 0 && !learner.is_busy();
        is_mute.then(|| "the router has sent no routes; check its export policy".into())
    }
}

fn log_changes(before: &[BgpRow], rows: &[BgpRow]) {
    for row in rows {
        let old = before.iter().find(|old| (&old.network, old.peer) == (&row.network, row.peer));
        let (network, peer, detail) = (&row.network, row.peer, row.detail.as_deref());
        let is_news = old.is_none_or(|old| old.detail != row.detail);
        match (old.is_some_and(BgpRow::is_established), row.is_established(), detail) {
            (false, true, _) => {
                tracing::info!(network, %peer, detail, "a BGP session is established");
            }
            (true, false, _) => tracing::warn!(network, %peer, detail, "a BGP session has ended"),
            (false, false, Some(detail)) if is_news => {
                tracing::warn!(network, %peer, "no BGP session: {detail}");
            }
            (true, true, Some(detail)) if is_news => {
                tracing::warn!(network, %peer, "BGP: {detail}")
            }
            _ => {}
        }
    }
}

//! `announce: bgp`. BIRD speaks BGP and BFD, through a tap for each network; the balancer writes
//! BIRD's configuration, with a static route for each address to announce, and has it reloaded.

mod bird;
mod bird_config;
mod tap;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use bird::BirdFiles;
use bird::{Bird, BirdSession};
use parking_lot::{Condvar, Mutex};
use sidelane_api::config::{BgpPeer, Network};
use sidelane_api::messages::{BgpRow, BgpState, OwnerRow, OwnerState};
use sidelane_engine::election::{LONGEST_FRAME, Speaker};
use tap::{Tap, TapPlan};

/// How often BIRD is asked about its sessions, and what failed is tried again.
const INTERVAL: Duration = Duration::from_millis(250);
/// The most frames to take from one tap before the next gets its turn.
const FRAMES_A_TURN: usize = 64;
/// Time for BIRD's last words to get from the tap to the wire.
const FAREWELL: Duration = Duration::from_millis(50);

/// What the thread that deals with BIRD shares with the others.
#[derive(Default)]
pub struct BirdHandle {
    desired: Mutex<Desired>,
    changed: Condvar,
    /// By network.
    taps: Mutex<BTreeMap<String, Tap>>,
    rows: Mutex<Vec<BgpRow>>,
    /// What BIRD was running when `rows` were made.
    running: Mutex<Arc<Vec<Speaker>>>,
}

#[derive(Default)]
struct Desired {
    speakers: Arc<Vec<Speaker>>,
    is_closed: bool,
    are_new: bool,
}

impl BirdHandle {
    pub fn want(&self, speakers: Vec<Speaker>) {
        let mut desired = self.desired.lock();
        if !desired.is_closed && *desired.speakers != speakers {
            (desired.speakers, desired.are_new) = (speakers.into(), true);
            self.changed.notify_one();
        }
    }

    /// Ends all sessions for good.
    pub fn close(&self) {
        *self.desired.lock() = Desired { speakers: Arc::default(), is_closed: true, are_new: true };
        self.changed.notify_one();
    }

    pub fn write(&self, network: &str, frame: &[u8]) {
        self.taps.lock().get(network).inspect(|tap| tap.write(frame));
    }

    /// Passes on what the kernel has sent, with the name of each frame's network.
    pub fn read(&self, mut take: impl FnMut(&str, &[u8])) {
        for (network, tap) in &*self.taps.lock() {
            let mut buffer = [0; LONGEST_FRAME];
            for _ in 0..FRAMES_A_TURN {
                let Some(frame) = tap.read(&mut buffer) else { break };
                take(network, frame);
            }
        }
    }

    pub fn rows(&self) -> Vec<BgpRow> {
        self.rows.lock().clone()
    }

    /// Corrects the rows of VIPs that are to be announced, but that no session carries.
    pub fn mark_unannounced(&self, owners: &mut [OwnerRow]) {
        let (speakers, sessions) = (self.running.lock().clone(), self.rows());
        for row in owners.iter_mut().filter(|row| row.state == OwnerState::Announced) {
            let speaker = speakers.iter().find(|speaker| speaker.network.name == row.network);
            let carries = |session: &BgpRow| {
                session.network == row.network
                    && session.is_established()
                    && speaker
                        .is_some_and(|it| bird_config::announces(it, session.peer, row.address))
            };
            if !sessions.iter().any(carries) {
                row.state = OwnerState::Withdrawn;
                row.reason = Some("no BGP session carries it; see `sidelane show bgp`".into());
                row.owners.clear();
            }
        }
    }

    pub fn is_announcing(&self) -> bool {
        self.rows.lock().iter().any(|row| row.routes > 0)
    }

    /// Whether BIRD runs any session. One that isn't shown as established may be so by now.
    pub fn is_speaking(&self) -> bool {
        self.rows.lock().iter().any(|row| row.state != BgpState::Down)
    }

    pub fn has_networks(&self) -> bool {
        !self.rows.lock().is_empty()
    }

    /// A network needs a session in each family in which it has peers.
    pub fn missing_sessions(&self, networks: &[Network]) -> Vec<String> {
        let rows = self.rows.lock();
        let complaint = |Network { name, bgp, .. }: &Network| {
            let established =
                || rows.iter().filter(|row| &row.network == name && row.is_established());
            let mut peers = bgp.iter().flat_map(|bgp| &bgp.peers).map(|peer| peer.address);
            let peer =
                peers.find(|peer| established().all(|row| row.peer.is_ipv4() != peer.is_ipv4()))?;
            Some(format!(
                "network `{name}` has no BGP session with {peer}; see `sidelane show bgp`"
            ))
        };
        networks.iter().filter_map(complaint).collect()
    }
}

/// Starts the thread, which sleeps while no network speaks BGP and ends with the process.
pub fn spawn(handle: Arc<BirdHandle>, socket: &Path) -> std::io::Result<()> {
    let mut bird = Bird::new(BirdFiles::beside(socket));
    let run = move || {
        let mut speakers = Arc::default();
        loop {
            let is_settled = reconcile(&handle, &mut bird, &speakers);
            let mut desired = handle.desired.lock();
            if is_settled && speakers.is_empty() {
                handle.changed.wait_while(&mut desired, |desired| !desired.are_new);
            } else {
                handle.changed.wait_while_for(&mut desired, |desired| !desired.are_new, INTERVAL);
            }
            desired.are_new = false;
            speakers = desired.speakers.clone();
        }
    };
    std::thread::Builder::new().name("bgp".into()).spawn(run).map(drop)
}

/// Brings BIRD and the taps in line with `speakers`, and tells whether BIRD is known to be.
fn reconcile(handle: &BirdHandle, bird: &mut Bird, speakers: &Arc<Vec<Speaker>>) -> bool {
    // BIRD comes first: it may still have the routes of a balancer that was killed, and would
    // announce them as soon as their tap is back.
    let sessions = bird.configure(speakers);
    if speakers.is_empty() && handle.has_networks() {
        std::thread::sleep(FAREWELL);
    }
    let plans: BTreeMap<_, _> =
        speakers.iter().map(|it| (&it.network.name, TapPlan::of(it))).collect();
    let is_outdated = |network: &String, tap: &mut Tap| plans.get(network) != Some(&tap.plan);
    // Closing one takes the kernel a while, so not under the lock.
    let outdated: Vec<_> = handle.taps.lock().extract_if(.., is_outdated).collect();
    drop(outdated);

    let mut rows = Vec::new();
    for speaker in speakers.iter() {
        let (network, plan) = (&speaker.network.name, &plans[&speaker.network.name]);
        let mut trouble = sessions.as_ref().err().map(|error| format!("{error:#}"));
        if bird.is_safe() && !handle.taps.lock().contains_key(network) {
            match Tap::open(plan.clone()) {
                Ok(tap) => drop(handle.taps.lock().insert(network.clone(), tap)),
                Err(error) => trouble = Some(format!("{error:#}")),
            }
        }
        for peer in speaker.network.bgp.iter().flat_map(|bgp| &bgp.peers) {
            let name = bird_config::session_name(&plan.name, peer.address);
            let known = sessions.as_ref().ok().and_then(|sessions| sessions.get(&name));
            let session = match (&trouble, known) {
                (None, Some(session)) => session.clone(),
                _ => BirdSession { state: BgpState::Down, detail: trouble.clone() },
            };
            rows.push(row(speaker, peer, &plan.name, session));
        }
    }
    log_changes(&handle.rows(), &rows);
    *handle.rows.lock() = rows;
    *handle.running.lock() = speakers.clone();
    sessions.is_ok() || bird.is_safe()
}

fn row(speaker: &Speaker, peer: &BgpPeer, tap: &str, session: BirdSession) -> BgpRow {
    let mut row = BgpRow {
        network: speaker.network.name.clone(),
        peer: peer.address,
        asn: peer.asn,
        bfd: peer.bfd,
        interface: tap.into(),
        state: session.state,
        routes: 0,
        detail: session.detail,
    };
    if row.is_established() {
        let is_announced = |&&route: &&_| bird_config::announces(speaker, peer.address, route);
        row.routes = speaker.routes.iter().filter(is_announced).count();
    }
    row
}

fn log_changes(before: &[BgpRow], rows: &[BgpRow]) {
    for row in rows {
        let old = before.iter().find(|old| (&old.network, old.peer) == (&row.network, row.peer));
        let (network, peer, detail) = (&row.network, row.peer, row.detail.as_deref());
        match (old.is_some_and(BgpRow::is_established), row.is_established(), detail) {
            (false, true, _) => tracing::info!(network, %peer, "a BGP session is established"),
            (true, false, _) => tracing::warn!(network, %peer, detail, "a BGP session has ended"),
            (false, false, Some(detail)) if old.is_none_or(|old| old.detail != row.detail) => {
                tracing::warn!(network, %peer, "no BGP session: {detail}");
            }
            _ => {}
        }
    }
}

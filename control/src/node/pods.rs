//! Carries out one pod's assignment, and reports it in the pod's condition.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use k8s_openapi::jiff::Timestamp;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tracing::{info, warn};

use super::cri::{Runtime, Sandbox};
use crate::cluster::write::{Error, Write, seconds};
use crate::compute::duties::Assignment;
use crate::index::Index;
use crate::model::configured::Configured;
use crate::model::pod::{Phase, Pod, SetupBy};
use crate::setup::{self, Duty, Failure, Journal, Outcome};

pub struct Pods {
    client: kube::Client,
    runtime: Runtime,
    state_dir: PathBuf,
    /// By UID.
    done: HashMap<String, Done>,
    complaints: HashMap<String, String>,
}

struct Done {
    /// The pod's primary addresses and its phase, in which a new sandbox shows.
    seen: (Vec<std::net::IpAddr>, Phase),
    assignment: Assignment,
    lines: BTreeSet<String>,
}

impl Pods {
    pub fn new(client: kube::Client, runtime: Runtime, state_dir: PathBuf) -> anyhow::Result<Self> {
        fs::create_dir_all(&state_dir).with_context(|| {
            format!("cannot create {} (name a writable --state-dir)", state_dir.display())
        })?;
        Ok(Self { client, runtime, state_dir, done: HashMap::new(), complaints: HashMap::new() })
    }

    /// Forgets what we believe of the pods, and the records of those that are gone.
    pub fn distrust(&mut self, index: &Index) {
        let live: HashSet<_> = index.pods.iter().map(|pod| pod.uid.as_str()).collect();
        self.done.clear();
        self.complaints.retain(|uid, _| live.contains(uid.as_str()));
        for entry in fs::read_dir(&self.state_dir).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let uid = name.to_str().and_then(|it| it.strip_prefix("pod-")?.strip_suffix(".json"));
            if uid.is_some_and(|uid| !live.contains(uid)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// Returns whether all went well; if not, it should be tried again.
    pub async fn serve(&mut self, pod: &Pod, assignment: Assignment) -> bool {
        let seen = (pod.primary_addresses.clone(), pod.phase);
        let done = self.done.remove(&pod.uid);
        let (lines, mut complaint) = match done
            .filter(|it| it.seen == seen && it.assignment == assignment)
        {
            Some(done) => (done.lines, None),
            None => match self.set_up(pod, &assignment.duties).await {
                Ok(Some(outcomes)) => describe(pod, &assignment, outcomes),
                // Its sandbox is yet to start, or has stopped.
                Ok(None) => return pod.terminating || assignment.duties.is_empty(),
                Err(error) => (unconfirmed(pod, &assignment, &error), Some(format!("{error:#}"))),
            },
        };
        let settled = complaint.is_none();
        if let Err(error @ Error::Other(_)) = self.report(pod, &lines).await {
            complaint.get_or_insert(error.to_string());
        }
        if settled {
            self.done.insert(pod.uid.clone(), Done { seen, assignment, lines });
        }
        let Some(complaint) = complaint else {
            self.complaints.remove(&pod.uid);
            return true;
        };
        if self.complaints.insert(pod.uid.clone(), complaint.clone()).as_ref() != Some(&complaint) {
            warn!("pod {}: {complaint}", pod.name);
        }
        false
    }

    async fn set_up(&self, pod: &Pod, duties: &[Duty]) -> anyhow::Result<Option<Vec<Outcome>>> {
        let journal = self.state_dir.join(format!("pod-{}.json", pod.uid));
        if duties.is_empty() && !journal.exists() {
            return Ok(Some(Vec::new()));
        }
        let Some(Sandbox { id, namespace }) = self.runtime.sandbox(&pod.uid).await? else {
            return Ok(duties.is_empty().then(Vec::new));
        };
        let work = || {
            let shown = namespace.display();
            let file = fs::File::open(&namespace)
                .with_context(|| format!("cannot open {shown} (mount the node's directory)"))?;
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
                .with_context(|| format!("cannot enter {shown} (run privileged)"))?;
            setup::converge(duties, &mut Journal::open(Some(journal), id)?)
        };
        // A thread of its own, which ends inside the pod's namespace and so takes nothing else there.
        let joined = tokio::task::block_in_place(|| std::thread::scope(|it| it.spawn(work).join()));
        joined.map_err(|_| anyhow!("the set-up panicked"))?.map(Some)
    }

    async fn report(&self, pod: &Pod, lines: &BTreeSet<String>) -> Result<(), Error> {
        let wanted = (pod.gated || !lines.is_empty()).then_some(lines);
        match (&pod.configured, wanted) {
            (Some(Configured::Lines(shown)), Some(wanted)) if shown == wanted => return Ok(()),
            (None | Some(Configured::Foreign(_)), None) => return Ok(()),
            _ => info!("pod {} is set up for {lines:?}", pod.name),
        }
        let condition = Configured::patch(wanted, &seconds(Timestamp::now()));
        let write = Write::PodCondition { name: pod.name.clone(), uid: pod.uid.clone(), condition };
        write.send(&self.client).await
    }
}

/// The lines of the pod's condition, and the first failure.
fn describe(
    pod: &Pod,
    assignment: &Assignment,
    outcomes: Vec<Outcome>,
) -> (BTreeSet<String>, Option<String>) {
    let mut lines = assignment.refusals.clone();
    let mut complaint = None;
    for (at, outcome) in outcomes.into_iter().enumerate() {
        // The interface is then a VF on vfio-pci, whose application takes the VIPs itself.
        let by_itself = |it: &Failure| {
            matches!(it, Failure::NoInterface(_)) && pod.settings.setup_by != Some(SetupBy::Node)
        };
        let failure = outcome.err().filter(|it| !by_itself(it)).map(|it| it.to_string());
        if let Some((service, line)) = assignment.lines.get(at) {
            let refusal = failure.as_ref().map(|why| Configured::refusal_line(service, why));
            lines.insert(refusal.unwrap_or_else(|| line.clone()));
        }
        complaint = complaint.or(failure);
    }
    (lines, complaint)
}

/// The lines of a pod that we could not get into. What was set up before is still there: a
/// runtime that restarts must not take every backend of the node out of service.
fn unconfirmed(pod: &Pod, assignment: &Assignment, error: &anyhow::Error) -> BTreeSet<String> {
    let why = format!("{error:#}; mend the node role's DaemonSet");
    let lines = assignment.lines.iter().map(|(service, line)| match &pod.configured {
        Some(Configured::Lines(shown)) if shown.contains(line) => line.clone(),
        _ => Configured::refusal_line(service, &why),
    });
    lines.chain(assignment.refusals.iter().cloned()).collect()
}

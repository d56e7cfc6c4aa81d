//! Carries out one pod's set-up, and reports it in the pod's condition.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tracing::{info, warn};

use super::cri::{Runtime, Sandbox};
use crate::cluster::api::Error;
use crate::compute::pod_setup::PodSetup;
use crate::index::Index;
use crate::model::Name;
use crate::model::configured::{Configured, Line};
use crate::model::pod::{Phase, Pod, SetupBy};
use crate::model::write::{Write, seconds};
use crate::setup::{self, Failure, Journal, Outcome, VipSetup};

pub struct Pods {
    node: Arc<Node>,
    /// By UID.
    done: HashMap<String, Done>,
    complaints: HashMap<String, String>,
}

/// What it takes to set up a pod. Several are set up at a time.
struct Node {
    client: kube::Client,
    runtime: Runtime,
    state_dir: PathBuf,
}

pub struct Served {
    pub name: Name,
    uid: String,
    done: Option<Done>,
    complaint: Option<String>,
    try_again: bool,
}

struct Done {
    /// The pod's primary addresses and its phase, in which a new sandbox shows.
    seen: (Vec<std::net::IpAddr>, Phase),
    wanted: PodSetup,
    lines: BTreeSet<Line>,
    /// What is missing, though the pod can take traffic.
    lack: Option<String>,
}

impl Pods {
    pub fn new(client: kube::Client, runtime: Runtime, state_dir: PathBuf) -> anyhow::Result<Self> {
        fs::create_dir_all(&state_dir).with_context(|| {
            format!("cannot create {} (name a writable --state-dir)", state_dir.display())
        })?;
        let node = Arc::new(Node { client, runtime, state_dir });
        Ok(Self { node, done: HashMap::new(), complaints: HashMap::new() })
    }

    /// Forgets what we believe of the pods, and the records of those that are gone.
    pub fn distrust(&mut self, index: &Index) {
        let live: HashSet<_> = index.pods.iter().map(|pod| pod.uid.as_str()).collect();
        self.done.clear();
        self.complaints.retain(|uid, _| live.contains(uid.as_str()));
        for entry in fs::read_dir(&self.node.state_dir).into_iter().flatten().flatten() {
            let name = entry.file_name();
            let uid = name.to_str().and_then(|it| it.strip_prefix("pod-")?.strip_suffix(".json"));
            if uid.is_some_and(|uid| !live.contains(uid)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }

    /// The result is for [`Self::finish`].
    pub fn serve(&mut self, pod: &Pod, wanted: PodSetup) -> impl Future<Output = Served> + use<> {
        let (node, pod, done) = (self.node.clone(), pod.clone(), self.done.remove(&pod.uid));
        async move { node.serve(&pod, wanted, done).await }
    }

    /// Returns whether all went well; if not, the pod should be tried again.
    pub fn finish(&mut self, Served { name, uid, done, complaint, try_again }: Served) -> bool {
        self.done.extend(done.map(|done| (uid.clone(), done)));
        let former = self.complaints.remove(&uid);
        if let Some(complaint) = complaint {
            if former.as_ref() != Some(&complaint) {
                warn!("pod {name}: {complaint}");
            }
            self.complaints.insert(uid, complaint);
        }
        !try_again
    }
}

impl Node {
    async fn serve(&self, pod: &Pod, wanted: PodSetup, done: Option<Done>) -> Served {
        let (name, uid) = (pod.name.clone(), pod.uid.clone());
        let seen = (pod.primary_addresses.clone(), pod.phase);
        let ((lines, mut failure), lack) = match done
            .filter(|it| it.seen == seen && it.wanted == wanted)
        {
            Some(done) => ((done.lines, None), done.lack),
            None => match self.set_up(pod, &wanted.vips).await {
                Ok(Some(outcomes)) => {
                    let lack = outcomes.iter().flatten().flatten().next().map(Failure::to_string);
                    (describe(pod, &wanted, outcomes), lack)
                }
                // Its sandbox is yet to start, or has stopped.
                Ok(None) => {
                    let try_again = !pod.terminating && !wanted.vips.is_empty();
                    return Served { name, uid, done: None, complaint: None, try_again };
                }
                Err(error) => {
                    ((unconfirmed(pod, &wanted, &error), Some(format!("{error:#}"))), None)
                }
            },
        };
        let settled = failure.is_none();
        if let Err(error @ Error::Other(_)) = self.report(pod, &lines).await {
            failure.get_or_insert(error.to_string());
        }
        let (try_again, complaint) = (failure.is_some(), failure.or(lack.clone()));
        let done = settled.then_some(Done { seen, wanted, lines, lack });
        Served { name, uid, done, complaint, try_again }
    }

    async fn set_up(&self, pod: &Pod, setups: &[VipSetup]) -> anyhow::Result<Option<Vec<Outcome>>> {
        let journal = self.state_dir.join(format!("pod-{}.json", pod.uid));
        if setups.is_empty() && !journal.exists() {
            return Ok(Some(Vec::new()));
        }
        let Some(Sandbox { id, namespace }) = self.runtime.sandbox(&pod.uid).await? else {
            return Ok(setups.is_empty().then(Vec::new));
        };
        let setups = setups.to_vec();
        let work = move || {
            let shown = namespace.display();
            let file = fs::File::open(&namespace)
                .with_context(|| format!("cannot open {shown} (mount the node's directory)"))?;
            move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
                .with_context(|| format!("cannot enter {shown} (run privileged)"))?;
            setup::converge(&setups, &mut Journal::open(Some(journal), id)?)
        };
        // A thread of its own, which ends inside the pod's namespace and so takes nothing else there.
        let (sender, outcomes) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().spawn(move || sender.send(work()))?;
        outcomes.await.context("the set-up panicked")?.map(Some)
    }

    async fn report(&self, pod: &Pod, lines: &BTreeSet<Line>) -> Result<(), Error> {
        let wanted = (pod.gated || !lines.is_empty()).then_some(lines);
        match (&pod.configured, wanted) {
            (Some(Configured::Lines(shown)), Some(wanted)) if shown == wanted => return Ok(()),
            (None | Some(Configured::Foreign(_)), None) => return Ok(()),
            _ => info!(
                "pod {} is set up for {:?}",
                pod.name,
                BTreeSet::from_iter(lines.iter().map(Line::to_string))
            ),
        }
        let condition = Configured::patch(wanted, &seconds(Timestamp::now()));
        let write = Write::PodCondition { name: pod.name.clone(), uid: pod.uid.clone(), condition };
        write.send(&self.client).await
    }
}

/// The lines of the pod's condition, and the first failure.
fn describe(
    pod: &Pod,
    wanted: &PodSetup,
    outcomes: Vec<Outcome>,
) -> (BTreeSet<Line>, Option<String>) {
    let mut lines = wanted.refusals.clone();
    let mut complaint = None;
    for (at, outcome) in outcomes.into_iter().enumerate() {
        // The interface is then a VF on vfio-pci, whose application takes the VIPs itself.
        let by_itself = |it: &Failure| {
            matches!(it, Failure::NoInterface(_)) && pod.settings.setup_by != Some(SetupBy::Node)
        };
        let failure = outcome.err().filter(|it| !by_itself(it)).map(|it| it.to_string());
        if let Some((service, line)) = wanted.lines.get(at) {
            let refusal = failure.as_ref().map(|why| Line::left_out(service, why));
            lines.insert(refusal.unwrap_or_else(|| line.clone()));
        }
        complaint = complaint.or(failure);
    }
    (lines, complaint)
}

/// The lines of a pod that we could not get into. What was set up before is still there: a
/// runtime that restarts must not take every backend of the node out of service.
fn unconfirmed(pod: &Pod, wanted: &PodSetup, error: &anyhow::Error) -> BTreeSet<Line> {
    let why = format!("{error:#}; mend the node role's DaemonSet");
    let lines = wanted.lines.iter().map(|(service, line)| match &pod.configured {
        Some(Configured::Lines(shown)) if shown.contains(line) => line.clone(),
        _ => Line::left_out(service, &why),
    });
    lines.chain(wanted.refusals.iter().cloned()).collect()
}

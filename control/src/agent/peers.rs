//! Finds the balancer's other replicas among the pods, and names them to the dataplane.

use sidelane_api::client::{Client, Error};
use sidelane_api::messages::{Peers, Status};
use tracing::{info, warn};

use crate::cli::InvalidInput;
use crate::index::Index;
use crate::model::pod::Phase;
use crate::model::selector::Selector;

#[derive(clap::Args)]
pub struct PeerOptions {
    /// Picks the pods of this balancer's replicas, with which the dataplane syncs its flows
    #[arg(long, value_name = "LABELS")]
    peer_selector: Option<String>,
    /// The namespace of those pods
    #[arg(long, value_name = "NAME", env = "POD_NAMESPACE")]
    pod_namespace: Option<String>,
}

pub struct Replicas {
    /// Their namespace and labels.
    pods: Option<(String, Selector)>,
    peers: Peers,
    /// The instance of the dataplane that has been told `peers`.
    told: Option<String>,
}

impl Replicas {
    pub fn new(options: PeerOptions) -> Result<Self, InvalidInput> {
        let read = |text: String| {
            let invalid = |cause: &str, remedy| {
                InvalidInput(format!("--peer-selector `{text}`: {cause}; {remedy}"))
            };
            let example = "write it like sidelane.io/balancer=lan";
            let selector = Selector::parse(&text).map_err(|cause| invalid(&cause, example))?;
            if selector.is_empty() {
                return Err(invalid("it would pick every pod", example));
            }
            let namespace = options.pod_namespace.filter(|name| !name.is_empty());
            let remedy = "give --pod-namespace, or POD_NAMESPACE from the downward API";
            Ok((namespace.ok_or_else(|| invalid("its namespace is not known", remedy))?, selector))
        };
        let pods = options.peer_selector.map(read).transpose()?;
        Ok(Self { pods, peers: Peers::default(), told: None })
    }

    /// Readiness doesn't count: a new replica is not ready until it has its peers' flows, and one
    /// that terminates has flows to hand over. Our own pod is in the list, as the dataplane allows.
    pub fn update(&mut self, index: &Index) {
        let Some((namespace, selector)) = &self.pods else { return };
        let pods = index.select(namespace, selector).into_iter();
        let addresses = pods
            .filter(|pod| pod.phase != Phase::Ended)
            .filter_map(|pod| pod.primary_addresses.first());
        let mut peers: Vec<_> = addresses.map(ToString::to_string).collect();
        peers.sort();
        peers.dedup();
        if self.peers.peers != peers {
            (self.peers, self.told) = (Peers { peers }, None);
        }
    }

    /// Tells the dataplane, unless it knows. Even an empty list spares it the wait for one.
    pub async fn tell(&mut self, dataplane: &Client, status: &Status) -> Result<(), Error> {
        if self.told.as_ref() == Some(&status.instance) {
            return Ok(());
        }
        if status.sync.is_some() {
            match dataplane.set_peers(&self.peers).await {
                Ok(_) => info!("named the replicas: [{}]", self.peers.peers.join(", ")),
                // Its services matter more than its peers, so this must not hold them up.
                Err(refusal @ Error::Refused { .. }) => warn!("the peers are refused: {refusal}"),
                Err(error) => return Err(error),
            }
        } else if self.pods.is_some() {
            warn!(
                "--peer-selector has no effect, and no flows are shared; give the dataplane `sync`"
            );
        }
        self.told = Some(status.instance.clone());
        Ok(())
    }
}

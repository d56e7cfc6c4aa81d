//! Watches that keep an [`Index`] filled.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{self as core, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::watcher::{self, Config, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tracing::warn;

use crate::index::{Change, Index, Update};
use crate::metrics::METRICS;
use crate::model::{Name, keys, objects};

/// How long one watch request lasts.
pub const RENEWAL: Duration = Duration::from_secs(60);
/// How many updates may wait, and so be applied in one go.
pub const BACKLOG: usize = 1024;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// Between looks for a kind whose CRD is not installed.
const ABSENT_KIND_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

/// Whose watches these are, which decides what they cover.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// With the namespace of the agents' Leases.
    Controller(&'a str),
    Agent,
    /// What a tenant may read of one namespace.
    Tenant(&'a str),
    /// Only what tells whose an address is.
    Whois,
    Node(&'a str),
}

pub struct Watches {
    updates: mpsc::Receiver<Update>,
    failures: mpsc::Receiver<String>,
    tasks: JoinSet<()>,
    /// How many kinds of object have not been listed yet.
    unlisted: usize,
}

impl Watches {
    pub fn start(client: &Client, scope: Scope) -> Self {
        let (updates, update_queue) = mpsc::channel(BACKLOG);
        let (failures, failure_queue) = mpsc::channel(1);
        let access = "apply the roles in deploy/rbac.yaml";
        let feed = Feed { failures: Some(failures), ..Feed::new(client, &updates, access) };
        let all = everything;
        let mut tasks = JoinSet::new();
        // Headless Services work without our CRD and without Multus'.
        let optional = Feed { optional: true, ..feed.clone() };
        macro_rules! watch {
            ($feed:ident, $object:ty, $config:expr, $update:ident) => {{
                tasks.spawn($feed.clone().run::<$object, _>($config, Update::$update));
            }};
        }
        match scope {
            Scope::Controller(home) => {
                watch!(optional, objects::ServiceNetwork, all(), Network);
                watch!(optional, objects::AttachmentDefinition, all(), Ipam);
                watch!(feed, objects::Pod, all(), Pod);
                watch!(feed, EndpointSlice, all(), Slice);
                watch!(feed, objects::Node, all(), Node);
                watch!(feed, core::Event, all().labels(keys::OWNER), Event);
                // A tenant could forge a report in any other namespace.
                let leases = Api::<Lease>::namespaced(client.clone(), home);
                tasks.spawn(feed.clone().run_on(
                    leases,
                    all().labels(keys::REPORT),
                    Update::Balancer,
                ));
            }
            Scope::Agent => {
                watch!(feed, objects::ServiceNetwork, all(), Network);
                // Agents read the pods themselves: slices cannot hold a MAC or a weight, and
                // backends then follow the pods even while no controller runs.
                watch!(feed, objects::Pod, all(), Pod);
                watch!(feed, EndpointSlice, all().labels(&format!("!{}", keys::OWNER)), Slice);
                let copies = format!("{},{}", keys::OWNER, keys::SOURCE_CLUSTER);
                watch!(feed, EndpointSlice, all().labels(&copies), Copy);
                watch!(feed, objects::Node, all(), Node);
            }
            Scope::Tenant(namespace) => {
                let access = "ask for the role `view` in that namespace";
                let feed = || Feed { access, ..feed.clone() };
                let services = Api::<Service>::namespaced(client.clone(), namespace);
                tasks.spawn(feed().run_on(services, all(), Update::Service));
                let pods = Api::<objects::Pod>::namespaced_with(client.clone(), namespace, &());
                tasks.spawn(feed().run_on(pods, all(), Update::Pod));
                let slices = Api::<EndpointSlice>::namespaced(client.clone(), namespace);
                tasks.spawn(feed().run_on(slices, all(), Update::Slice));
            }
            Scope::Whois => {
                watch!(optional, objects::ServiceNetwork, all(), Network);
                watch!(feed, objects::Pod, all(), Pod);
            }
            Scope::Node(node) => {
                watch!(feed, objects::ServiceNetwork, all(), Network);
                watch!(feed, objects::Pod, all().fields(&format!("spec.nodeName={node}")), Pod);
            }
        }
        if !matches!(scope, Scope::Whois | Scope::Tenant(_)) {
            watch!(feed, Service, all(), Service);
            watch!(feed, objects::Namespace, all(), Namespace);
        }
        Self { updates: update_queue, failures: failure_queue, unlisted: tasks.len(), tasks }
    }

    /// Fills `index` until every kind has been listed whole. On an error the watches keep
    /// trying, so the caller may give up or call this again.
    pub async fn try_list(&mut self, index: &mut Index) -> anyhow::Result<()> {
        while self.unlisted > 0 {
            tokio::select! {
                Some(update) = self.updates.recv() => {
                    self.unlisted -= usize::from(index.apply(update));
                }
                Some(failure) = self.failures.recv() => anyhow::bail!(failure),
            }
        }
        Ok(())
    }

    pub async fn list(&mut self, index: &mut Index) {
        while self.try_list(index).await.is_err() {}
        crate::probes::set_ready();
    }

    /// Waits for a change, and applies it and all that are queued behind it. Cancel-safe.
    pub async fn follow(&mut self, index: &mut Index) {
        let mut batch = Vec::new();
        tokio::select! {
            _ = self.updates.recv_many(&mut batch, BACKLOG) => {}
            // Going on with a kind of object frozen would be worse than a restart.
            ended = self.tasks.join_next() => panic!("a watch has ended: {ended:?}"),
        }
        for update in batch {
            index.apply(update);
        }
    }
}

pub fn everything() -> Config {
    Config::default().timeout(RENEWAL.as_secs() as u32)
}

/// Turns the events of one watch into updates.
pub struct Feed<U> {
    client: Client,
    updates: mpsc::Sender<U>,
    on_broker: bool,
    /// The remedy for a refusal.
    access: &'static str,
    /// Where failures go besides the log.
    failures: Option<mpsc::Sender<String>>,
    /// Whether a kind that the API server has never had counts as having no objects.
    optional: bool,
}

impl<U> Clone for Feed<U> {
    fn clone(&self) -> Self {
        let (client, updates) = (self.client.clone(), self.updates.clone());
        Self { client, updates, failures: self.failures.clone(), ..*self }
    }
}

impl<U> Feed<U> {
    pub fn new(client: &Client, updates: &mpsc::Sender<U>, access: &'static str) -> Self {
        let (client, updates) = (client.clone(), updates.clone());
        Self { client, updates, on_broker: false, access, failures: None, optional: false }
    }

    pub fn on_broker(self) -> Self {
        Self { on_broker: true, ..self }
    }

    pub async fn run<Object, Record>(self, config: Config, wrap: fn(Change<Record>) -> U)
    where
        Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
        Record: From<Object>,
    {
        let api = Api::<Object>::all(self.client.clone());
        self.run_on(api, config, wrap).await
    }

    pub async fn run_on<Object, Record>(
        self,
        api: Api<Object>,
        config: Config,
        wrap: fn(Change<Record>) -> U,
    ) where
        Object: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
        Record: From<Object>,
    {
        let mut events = watcher::watcher(api, config).boxed();
        // A list is handed over whole, so that nothing acts on a part of it.
        let mut listed = BTreeMap::new();
        let mut pause = FIRST_PAUSE;
        let (mut optional, mut is_missing) = (self.optional, false);
        let (whose, prefix) = if self.on_broker { ("the broker's ", "broker_") } else { ("", "") };
        let plural = Object::plural(&());
        let [changes, errors] = METRICS.watch(&format!("{prefix}{plural}"));
        while let Some(event) = events.next().await {
            let change = match event {
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    listed.insert(Name::of(object.meta()), Box::new(object.into()));
                    continue;
                }
                Ok(Event::InitDone) => Change::All(std::mem::take(&mut listed)),
                Ok(Event::Apply(object)) => {
                    Change::One(Name::of(object.meta()), Some(Box::new(object.into())))
                }
                Ok(Event::Delete(object)) => Change::One(Name::of(object.meta()), None),
                Err(watcher::Error::InitialListFailed(kube::Error::Api(status)))
                    if optional && status.code == 404 =>
                {
                    if is_missing {
                        tokio::time::sleep(ABSENT_KIND_PAUSE).await;
                        continue;
                    }
                    is_missing = true;
                    let _ = self.updates.send(wrap(Change::All(BTreeMap::new()))).await;
                    continue;
                }
                Err(error) => {
                    errors.inc();
                    let failure = explain(&format!("{whose}{plural}"), self.access, &error);
                    warn!("{failure}");
                    if let (Some(failures), watcher::Error::InitialListFailed(_)) =
                        (&self.failures, &error)
                    {
                        let _ = failures.try_send(failure);
                    }
                    tokio::time::sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                    continue;
                }
            };
            (pause, optional) = (FIRST_PAUSE, false);
            changes.inc();
            if self.updates.send(wrap(change)).await.is_err() {
                return;
            }
        }
    }
}

fn explain(plural: &str, access: &str, error: &watcher::Error) -> String {
    use watcher::Error::{InitialListFailed, WatchError, WatchStartFailed};
    let status = match error {
        InitialListFailed(kube::Error::Api(status))
        | WatchStartFailed(kube::Error::Api(status))
        | WatchError(status) => status,
        _ => return format!("cannot watch {plural}: {error}; check that the API server is up"),
    };
    let remedy = match status.code {
        401 | 403 => access,
        404 => "run `sidelane-control crds | kubectl apply -f -`",
        410 => "listing them again",
        _ => "check the API server's health",
    };
    format!("cannot watch {plural}: {}; {remedy}", status.message.trim())
}

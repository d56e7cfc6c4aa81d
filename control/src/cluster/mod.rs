//! Talking to the Kubernetes API.

pub mod api;
pub mod lease;
pub mod queue;
pub mod watch;
mod write;

use anyhow::Context;

pub async fn connect() -> anyhow::Result<kube::Client> {
    let config = kube::Config::infer()
        .await
        .context("no Kubernetes cluster is configured; set KUBECONFIG, or run this in a pod")?;
    client(config)
}

pub fn client(mut config: kube::Config) -> anyhow::Result<kube::Client> {
    // A watch whose server vanished without a reset is noticed only by its silence.
    config.read_timeout = Some(watch::RENEWAL * 3 / 2);
    kube::Client::try_from(config).context("the kubeconfig cannot be used; check it with kubectl")
}

//! The key of flow sync. The first replica to start makes it, since a chart that made it would
//! make another each time that it is rendered.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Secret;
use kube::api::Patch;
use serde_json::json;

use crate::cluster::api::{self, Error};
use crate::model::Name;

const ENTRY: &str = "key";
/// Tells the chart that the key is not its own to keep.
const MADE_HERE: &str = "sidelane.io/key-from-balancer";

/// Copies the Secret's key to `file`, after giving the Secret one if it has none.
pub async fn fetch(client: &kube::Client, secret: &Name, file: &Path) -> anyhow::Result<()> {
    let key = settle(client, secret).await.with_context(|| {
        format!("cannot get a key from the Secret {secret} (check that it and its Role exist)")
    })?;
    let mut options = fs::File::options();
    options.write(true).create(true).truncate(true).mode(0o600);
    let written = options.open(file).and_then(|mut file| file.write_all(&key));
    written.with_context(|| format!("cannot write {} (mount a writable volume)", file.display()))
}

async fn settle(client: &kube::Client, name: &Name) -> anyhow::Result<Vec<u8>> {
    let secrets = api::within::<Secret>(client, &name.namespace);
    for _ in 0..10 {
        let secret = api::read(secrets.get(&name.name)).await?;
        if let Some(key) = secret.data.and_then(|mut data| data.remove(ENTRY)) {
            return Ok(key.0);
        }
        // The version makes this fail if another replica has been quicker.
        let version = secret.metadata.resource_version;
        let patch = json!({
            "metadata": {"resourceVersion": version, "annotations": {MADE_HERE: "true"}},
            "stringData": {ENTRY: random_key()?},
        });
        match api::write(secrets.patch(&name.name, &api::patch_params(), &Patch::Merge(patch)))
            .await
        {
            Ok(_) | Err(Error::Conflict) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("something keeps removing it")
}

fn random_key() -> std::io::Result<String> {
    let mut bytes = [0; 32];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes.map(|byte| format!("{byte:02x}")).concat())
}

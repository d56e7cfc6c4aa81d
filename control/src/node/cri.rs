//! The two calls of the Container Runtime Interface that find a pod's network namespace.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use prost::Message;
use serde_json::Value;
use tokio::net::UnixStream;

const USUAL_SOCKETS: [&str; 3] = [
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/k3s/containerd/containerd.sock",
];
const PATIENCE: Duration = Duration::from_secs(5);
/// A gRPC message starts with a compression flag and its length.
const FRAME_HEADER: usize = 5;

pub struct Runtime {
    socket: PathBuf,
}

pub struct Sandbox {
    pub id: String,
    pub namespace: PathBuf,
}

impl Runtime {
    pub fn new(endpoint: Option<&str>) -> anyhow::Result<Self> {
        let usual = || USUAL_SOCKETS.into_iter().find(|path| Path::new(path).exists());
        let socket = endpoint.or_else(usual).with_context(|| {
            let usual = USUAL_SOCKETS.join(", ");
            format!("no container runtime is at {usual}; name its socket with --runtime-endpoint")
        })?;
        Ok(Self { socket: socket.trim_start_matches("unix://").into() })
    }

    /// The pod's running sandbox, if it has one.
    pub async fn sandbox(&self, pod_uid: &str) -> anyhow::Result<Option<Sandbox>> {
        let found = tokio::time::timeout(PATIENCE, self.find(pod_uid)).await;
        found.context("no answer in time").flatten().with_context(|| {
            let socket = self.socket.display();
            format!("cannot ask the container runtime at {socket} (check --runtime-endpoint)")
        })
    }

    async fn find(&self, pod_uid: &str) -> anyhow::Result<Option<Sandbox>> {
        let filter = Filter {
            state: Some(State { state: READY }),
            label_selector: HashMap::from([("io.kubernetes.pod.uid".into(), pod_uid.into())]),
        };
        let list: List = self.call("ListPodSandbox", ListRequest { filter: Some(filter) }).await?;
        let Some(Listed { id, .. }) = list.items.into_iter().max_by_key(|it| it.created_at) else {
            return Ok(None);
        };
        let request = StatusRequest { pod_sandbox_id: id.clone(), verbose: true };
        let status: Status = self.call("PodSandboxStatus", request).await?;
        // The interface has no field for it, but containerd and CRI-O both show the OCI spec.
        let info: Value = serde_json::from_str(status.info.get("info").map_or("null", |it| it))?;
        let mut namespaces =
            info["runtimeSpec"]["linux"]["namespaces"].as_array().into_iter().flatten();
        let path = namespaces.find(|it| it["type"] == "network").and_then(|it| it["path"].as_str());
        let path = path.context("it names no network namespace for the pod")?;
        Ok(Some(Sandbox { id, namespace: path.into() }))
    }

    async fn call<Answer: Message + Default>(
        &self,
        method: &str,
        request: impl Message,
    ) -> anyhow::Result<Answer> {
        let (client, connection) =
            h2::client::handshake(UnixStream::connect(&self.socket).await?).await?;
        // A failure of the connection shows in the response.
        tokio::spawn(connection);
        let head =
            http::Request::post(format!("http://localhost/runtime.v1.RuntimeService/{method}"))
                .header("content-type", "application/grpc")
                .header("te", "trailers");
        let (response, mut stream) = client.ready().await?.send_request(head.body(())?, false)?;
        let mut frame = BytesMut::new();
        frame.put_u8(0);
        frame.put_u32(request.encoded_len().try_into()?);
        request.encode(&mut frame)?;
        stream.send_data(Bytes::from(frame), true)?;

        let (head, mut body) = response.await?.into_parts();
        let mut answer = Vec::new();
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            answer.extend(chunk);
        }
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        if trailers.get("grpc-status").is_none_or(|status| status != "0") {
            let cause = trailers.get("grpc-message").and_then(|message| message.to_str().ok());
            bail!("{method} failed: {}", cause.unwrap_or("no cause given"));
        }
        ensure!(answer.len() >= FRAME_HEADER, "{method} gave no answer");
        Ok(Answer::decode(&answer[FRAME_HEADER..])?)
    }
}

// The fields that we use of runtime.v1, with their numbers there.

const READY: i32 = 0;

#[derive(Message)]
struct ListRequest {
    #[prost(message, tag = "1")]
    filter: Option<Filter>,
}

#[derive(Message)]
struct Filter {
    #[prost(message, tag = "2")]
    state: Option<State>,
    #[prost(map = "string, string", tag = "3")]
    label_selector: HashMap<String, String>,
}

#[derive(Message)]
struct State {
    #[prost(int32, tag = "1")]
    state: i32,
}

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    items: Vec<Listed>,
}

#[derive(Message)]
struct Listed {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(int64, tag = "4")]
    created_at: i64,
}

#[derive(Message)]
struct StatusRequest {
    #[prost(string, tag = "1")]
    pod_sandbox_id: String,
    #[prost(bool, tag = "2")]
    verbose: bool,
}

#[derive(Message)]
struct Status {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

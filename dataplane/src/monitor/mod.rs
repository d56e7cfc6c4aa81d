//! The HTTP listener of `--metrics`. Anybody may reach it, so it changes nothing.

mod metrics;
mod routes;

use std::net::TcpListener;
use std::sync::Arc;

use axum::response::IntoResponse;

use crate::http::{self, Limits};
use crate::runtime::Dataplane;

const LIMITS: Limits =
    Limits { connections: 64, body: 0, refuse: |status, error| (status, error).into_response() };

/// Never ends without a listener.
pub async fn serve(listener: Option<TcpListener>, dataplane: Arc<Dataplane>) -> anyhow::Result<()> {
    let Some(listener) = listener else { return std::future::pending().await };
    let listener = tokio::net::TcpListener::from_std(listener)?;
    http::serve(async || Ok(listener.accept().await?.0), routes::router(dataplane), LIMITS).await
}

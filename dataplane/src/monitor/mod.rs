//! The HTTP listener of `--metrics`. Anybody may reach it, so it changes nothing.

mod metrics;
mod routes;

use std::net::TcpListener;
use std::sync::Arc;

use sidelane_telemetry::http;

use crate::runtime::Dataplane;

/// Never ends without a listener.
pub async fn serve(listener: Option<TcpListener>, dataplane: Arc<Dataplane>) -> anyhow::Result<()> {
    let Some(listener) = listener else { return std::future::pending().await };
    let listener = tokio::net::TcpListener::from_std(listener)?;
    http::serve_metrics(listener, routes::router(dataplane)).await;
    Ok(())
}

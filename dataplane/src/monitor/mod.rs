//! The HTTP listener of `--metrics`. Anybody may reach it, so it changes nothing.

mod metrics;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::routing::get;
use sidelane_telemetry::http;
use sidelane_telemetry::metrics::CONTENT_TYPE;
use tokio::sync::Mutex;

use self::metrics::Exporter;
use crate::runtime::Dataplane;
use crate::socket::aside;

/// Far longer than a throttled or busy CPU keeps a worker waiting.
const HUNG: Duration = Duration::from_secs(10);

type ProbeAnswer = (StatusCode, String);

/// Never ends without a listener.
pub async fn serve(listener: Option<TcpListener>, dataplane: Arc<Dataplane>) -> anyhow::Result<()> {
    let Some(listener) = listener else { return std::future::pending().await };
    let listener = tokio::net::TcpListener::from_std(listener)?;
    http::serve_metrics(listener, router(dataplane)).await;
    Ok(())
}

fn router(dataplane: Arc<Dataplane>) -> Router {
    // One scrape at a time, so that many can't take the threads that the socket needs.
    let exporter = Arc::new(Mutex::new(Exporter::default()));
    let scrape = async move |State(dataplane): State<Arc<Dataplane>>| {
        let mut exporter = exporter.lock_owned().await;
        let text = aside(move || exporter.scrape(&dataplane)).await;
        ([(header::CONTENT_TYPE, CONTENT_TYPE)], text)
    };
    Router::new()
        .route("/metrics", get(scrape))
        .route("/livez", get(live))
        .route("/readyz", get(ready))
        .with_state(dataplane)
}

/// Takes no lock, so that a long change of the tables doesn't get the process killed.
async fn live(State(dataplane): State<Arc<Dataplane>>) -> ProbeAnswer {
    let reason = |core| format!("the worker on core {core} has made no progress for {HUNG:?}");
    verdict(&dataplane.stuck_workers(HUNG).into_iter().map(reason).collect::<Vec<_>>())
}

async fn ready(State(dataplane): State<Arc<Dataplane>>) -> ProbeAnswer {
    verdict(&aside(move || dataplane.unready()).await)
}

fn verdict(reasons: &[String]) -> ProbeAnswer {
    match reasons {
        [] => (StatusCode::OK, "ok\n".into()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    }
}

//! What each route of the HTTP listener answers.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;

use crate::runtime::Dataplane;

type Verdict = (StatusCode, String);

pub fn router(dataplane: Arc<Dataplane>) -> Router {
    Router::new().route("/readyz", get(ready)).with_state(dataplane)
}

async fn ready(State(dataplane): State<Arc<Dataplane>>) -> Verdict {
    let reasons = tokio::task::spawn_blocking(move || dataplane.unready()).await;
    verdict(&reasons.expect("a panic aborts the process"))
}

fn verdict(reasons: &[String]) -> Verdict {
    match reasons {
        [] => (StatusCode::OK, "ok\n".into()),
        _ => (StatusCode::SERVICE_UNAVAILABLE, reasons.join("\n") + "\n"),
    }
}

//! `/livez` and `/readyz`, for the listener of `--metrics`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;

/// More than any request may take, so that an outage of the API server restarts nothing.
const GRACE: Duration = Duration::from_secs(120);

static READY: AtomicBool = AtomicBool::new(false);
static DEADLINE: Mutex<Option<Instant>> = Mutex::new(None);

/// The role has read what it needs from the API server. An outage of that does not undo this.
pub fn set_ready() {
    READY.store(true, Ordering::Relaxed);
}

/// The role's loop is going round, and will do so again within `period`.
pub fn beat(period: Duration) {
    *DEADLINE.lock().unwrap_or_else(PoisonError::into_inner) =
        Some(Instant::now() + period + GRACE);
}

pub fn routes() -> Router {
    let live = || async {
        let deadline = *DEADLINE.lock().unwrap_or_else(PoisonError::into_inner);
        answer(deadline.is_none_or(|it| Instant::now() < it), "the role is stuck; restart it\n")
    };
    let ready = || async {
        answer(READY.load(Ordering::Relaxed), "it has not read the API server yet; see its log\n")
    };
    Router::new().route("/livez", get(live)).route("/readyz", get(ready))
}

fn answer(passes: bool, otherwise: &'static str) -> (StatusCode, &'static str) {
    if passes { (StatusCode::OK, "ok\n") } else { (StatusCode::SERVICE_UNAVAILABLE, otherwise) }
}

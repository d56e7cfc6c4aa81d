//! Every answer that is not a success, in one shape.

use axum::Json;
use axum::extract::rejection::{BytesRejection, PathRejection, QueryRejection};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use sidelane_api::load;
use sidelane_api::messages::ErrorBody;
use sidelane_api::validate::{Problem, abridged, legible};
use sidelane_engine::Error;

pub struct Refusal(StatusCode, ErrorBody);

impl Refusal {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self(status, ErrorBody { error: legible(error.into()), problems: Vec::new() })
    }

    pub fn invalid(problems: Vec<Problem>) -> Self {
        let error = "the request was refused, and nothing has changed".into();
        Self(StatusCode::BAD_REQUEST, ErrorBody { error, problems: abridged(problems) })
    }

    /// `kind` is a noun of the configuration, such as `network`.
    pub fn unknown(kind: &str, name: &str) -> Self {
        let listing = if kind == "network" { "config".into() } else { format!("{kind}s") };
        let error = format!("there is no {kind} `{name}`; `sidelane show {listing}` lists them");
        Self::new(StatusCode::NOT_FOUND, error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(problems) => Self::invalid(problems),
            other => Self::new(StatusCode::INSUFFICIENT_STORAGE, other.to_string()),
        }
    }
}

impl From<load::Error> for Refusal {
    fn from(error: load::Error) -> Self {
        match error.problems() {
            [located] if error.lacks_memory() => {
                Self::new(StatusCode::INSUFFICIENT_STORAGE, located.problem.to_string())
            }
            _ => Self::invalid(error.into_problems()),
        }
    }
}

impl From<BytesRejection> for Refusal {
    fn from(rejection: BytesRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<PathRejection> for Refusal {
    fn from(rejection: PathRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

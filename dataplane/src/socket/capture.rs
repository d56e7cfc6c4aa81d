//! Streams a capture for as long as its client stays.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;

use super::refusal::Refusal;
use super::routes::{Answer, Content, Shared, aside, read};
use crate::capture::{Capture, MOST_CAPTURES, Refused};

const PAUSE: Duration = Duration::from_millis(10);

pub async fn capture(State(dataplane): Shared, body: Content) -> Answer {
    let query = aside(|| read(body)).await?;
    let capture = aside(move || Capture::start(dataplane, &query)).await?;
    let blocks = futures_util::stream::unfold(capture, async |mut capture| {
        loop {
            let blocks;
            (blocks, capture) = aside(move || (capture.read(), capture)).await;
            if !blocks.is_empty() {
                return Some((Ok::<_, Infallible>(blocks), capture));
            }
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(([(header::CONTENT_TYPE, "application/x-pcapng")], Body::from_stream(blocks))
        .into_response())
}

impl From<Refused> for Refusal {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Invalid(problem) => Self::invalid(vec![problem]),
            Refused::TooMany => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{MOST_CAPTURES} captures are running already; end one"),
            ),
        }
    }
}

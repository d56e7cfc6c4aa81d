//! Streams a capture for as long as its client stays.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;

use super::refusal::Refusal;
use super::routes::{Answer, DataplaneState, RawBody, aside, read};
use crate::capture::{Capture, CaptureRefusal, MOST_CAPTURES};
use crate::runtime::Dataplane;

const PAUSE: Duration = Duration::from_millis(10);

pub async fn capture(State(dataplane): DataplaneState, body: RawBody) -> Answer {
    let query = aside(|| read(body)).await?;
    let (captures, ports, clock) =
        (dataplane.captures.clone(), dataplane.port_names(), dataplane.clock);
    let capture = aside(move || Capture::start(captures, &ports, clock, &query)).await?;
    let blocks = futures_util::stream::unfold((capture, dataplane), async |mut state| {
        loop {
            let blocks;
            (blocks, state) = aside(move || (next_blocks(&mut state.0, &state.1), state)).await;
            if !blocks.is_empty() {
                return Some((Ok::<_, Infallible>(blocks), state));
            }
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(([(header::CONTENT_TYPE, "application/x-pcapng")], Body::from_stream(blocks))
        .into_response())
}

fn next_blocks(capture: &mut Capture, dataplane: &Dataplane) -> Vec<u8> {
    capture.read(|port, frame, generation| {
        let balancer = dataplane.balancer.lock();
        let flow = balancer.flow_of(port, frame, generation)?;
        let answer = balancer.explain(&flow, dataplane.clock.now()).ok()?;
        Some(format!("{}/{}", answer.service?, answer.backend?))
    })
}

impl From<CaptureRefusal> for Refusal {
    fn from(refused: CaptureRefusal) -> Self {
        match refused {
            CaptureRefusal::Invalid(problem) => Self::invalid(vec![problem]),
            CaptureRefusal::TooMany => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{MOST_CAPTURES} captures are running already; end one"),
            ),
        }
    }
}

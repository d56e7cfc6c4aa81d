//! The routes of flow sync.

use axum::http::StatusCode;
use sidelane_api::messages::Peers;
use sidelane_api::validate::check_peers;

use super::refusal::Refusal;
use super::routes::{Answer, DataplaneState, RawBody, answer, read};
use crate::runtime::Dataplane;
use crate::sync::FlowSyncer;

fn syncer(dataplane: &Dataplane) -> Result<&FlowSyncer, Refusal> {
    let error = "flow sync is off; add `sync` to the configuration and restart the balancer";
    dataplane.sync.as_ref().ok_or_else(|| Refusal::new(StatusCode::CONFLICT, error))
}

pub async fn list(shared: DataplaneState) -> Answer {
    answer(shared, |dataplane| Ok(syncer(dataplane)?.rows())).await
}

pub async fn set(shared: DataplaneState, body: RawBody) -> Answer {
    answer(shared, |dataplane| {
        let (syncer, given) = (syncer(dataplane)?, read::<Peers>(body)?);
        let problems = check_peers(&given.peers);
        if !problems.is_empty() {
            return Err(Refusal::invalid(problems));
        }
        syncer.set_peers_of_agent(given.peers.clone());
        Ok(given)
    })
    .await
}

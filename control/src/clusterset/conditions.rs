//! The conditions of a ServiceExport or a ServiceImport.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::objects::Status;
use crate::cluster::write::seconds;

pub struct Condition {
    pub kind: &'static str,
    pub holds: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &'static str, holds: bool, reason: &str, message: impl Into<String>) -> Self {
        Self { kind, holds, reason: reason.into(), message: message.into() }
    }

    pub fn to_json(&self, metadata: &ObjectMeta, old: &Status, now: Timestamp) -> Value {
        let status = if self.holds { "True" } else { "False" };
        let same = old.conditions.iter().find(|it| it.r#type == self.kind && it.status == status);
        let since = same.and_then(|it| it.last_transition_time.clone());
        json!({
            "type": self.kind, "status": status, "reason": self.reason, "message": self.message,
            "lastTransitionTime": since.unwrap_or_else(|| seconds(now)),
            "observedGeneration": metadata.generation.unwrap_or_default(),
        })
    }
}

//! What one cluster says of an exported Service, beside its endpoints.
//!
//! It is stored as JSON in an annotation of each slice and read by other releases: fields may be
//! added, and any other change needs a new `version`.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::Labels;

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExportInfo {
    pub version: u32,
    /// When the ServiceExport was made. The oldest wins a conflict.
    pub created: Timestamp,
    pub headless: bool,
    pub ports: Vec<Port>,
    /// Fields that a Service's spec and a ServiceImport's have in common, such as `sessionAffinity`.
    pub properties: BTreeMap<String, Value>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub annotations: Labels,
}

/// As in a ServiceImport.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub protocol: String,
    pub port: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<String>,
}

impl Port {
    pub fn collides(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
    }
}

impl ExportInfo {
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|info: &Self| info.version == VERSION)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("its keys are strings")
    }
}

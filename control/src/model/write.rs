//! Writes to the API, as values. Pure code makes them, and `cluster::write` carries them out.

use k8s_openapi::api::core::v1::Event;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::Name;

#[derive(Debug, PartialEq)]
pub enum Write {
    /// Creates the slice if it has no resource version, else replaces that version.
    Slice(Box<EndpointSlice>),
    DeleteSlice {
        name: Name,
        version: String,
    },
    DeleteEndpoints(Name),
    /// A merge patch of the status, which holds only for this resource version.
    ServiceStatus {
        name: Name,
        version: String,
        status: Value,
    },
    /// One entry of a strategic merge patch of the conditions.
    PodCondition {
        name: Name,
        uid: String,
        condition: Value,
    },
    Event(Box<Event>),
    DeleteEvent(Name),
    /// Replaces the whole status of the ServiceNetwork of that name.
    NetworkStatus(String, Value),
    DeleteLease {
        name: Name,
        version: String,
    },
}

impl Write {
    /// The Event that it creates (`true`) or deletes. Nothing waits for that, or fails with it.
    pub fn event(&self) -> Option<(Name, bool)> {
        match self {
            Self::Event(event) => Some((Name::of(&event.metadata), true)),
            Self::DeleteEvent(name) => Some((name.clone(), false)),
            _ => None,
        }
    }
}

/// A time as most fields of the API hold it.
pub fn seconds(time: Timestamp) -> String {
    format!("{time:.0}")
}

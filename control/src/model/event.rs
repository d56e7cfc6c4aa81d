//! A Warning that the controller has given, and that the API server still has.

use k8s_openapi::api::core::v1::Event;

use super::{Name, keys, label};

#[derive(Clone, Debug, PartialEq)]
pub struct WarningEvent {
    pub uid: String,
    pub service: Name,
    /// The UID of the Service or pod that shows it.
    pub subject: String,
    pub message: String,
}

impl From<Event> for WarningEvent {
    fn from(event: Event) -> Self {
        let service = label(&event.metadata, keys::OWNER).unwrap_or_default();
        Self {
            service: Name::new(event.metadata.namespace.as_deref().unwrap_or_default(), service),
            uid: event.metadata.uid.unwrap_or_default(),
            subject: event.involved_object.uid.unwrap_or_default(),
            message: event.message.unwrap_or_default(),
        }
    }
}

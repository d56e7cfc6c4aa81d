//! What the dataplane and its clients share: the configuration and the socket's messages.

pub mod config;
pub mod messages;
pub mod validate;

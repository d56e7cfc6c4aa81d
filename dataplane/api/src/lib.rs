//! What the dataplane and its clients share: the configuration and the socket's messages.

#[cfg(feature = "client")]
pub mod client;
pub mod config;
pub mod difference;
pub mod filter;
#[cfg(feature = "load")]
pub mod load;
pub mod messages;
pub mod routes;
pub mod validate;

//! Logs on standard error, as text or JSON.

mod limit;
mod text;

use std::io::{IsTerminal, stderr};
use std::str::FromStr;

pub use limit::suppressed;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry, fmt};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word.to_ascii_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("use text or json"),
        }
    }
}

/// `levels` says what is logged.
pub fn start(levels: impl Layer<Registry> + Send + Sync, format: Format) {
    let output = || fmt::layer().with_writer(stderr).log_internal_errors(false);
    let output = match format {
        Format::Text => output()
            .with_ansi(stderr().is_terminal())
            .with_target(false)
            .fmt_fields(fmt::format::debug_fn(text::field).delimited(" "))
            .boxed(),
        Format::Json => output().json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(levels).with(limit::Limit).with(output).init();
}

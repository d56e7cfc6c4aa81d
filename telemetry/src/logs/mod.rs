//! Logs on standard error, as text or JSON.

mod limit;

use std::fmt::Debug;
use std::io::{IsTerminal, stderr};
use std::str::FromStr;

pub use limit::suppressed;
use tracing::field::Field;
use tracing_subscriber::fmt::format::Writer;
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
            .fmt_fields(fmt::format::debug_fn(write_field).delimited(" "))
            .boxed(),
        Format::Json => output().json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(levels).with(limit::Limit).with(output).init();
}

fn write_field(writer: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> std::fmt::Result {
    writer.write_str(&plain(&match field.name() {
        "message" => format!("{value:?}"),
        name => format!("{name}={value:?}"),
    }))
}

/// Indents further lines, and spells out the characters that aren't text, so that what users wrote
/// can't forge a line of the log or steer a terminal.
fn plain(text: &str) -> String {
    text.split('\n').map(crate::harmless).collect::<Vec<_>>().join("\n    ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_starts_no_line_and_holds_no_control_character() {
        let written = plain("café\nERROR\r\u{1b}[2J\u{202e}");
        assert_eq!(written, "café\n    ERROR\\r\\u{1b}[2J\\u{202e}");
    }
}

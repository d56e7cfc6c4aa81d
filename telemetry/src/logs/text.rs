//! Keeps what users wrote from forging a line of the log, or steering a terminal.

use std::fmt::{self, Debug, Write};

use tracing::field::Field;
use tracing_subscriber::fmt::format::Writer;

pub fn field(writer: &mut Writer<'_>, field: &Field, value: &dyn Debug) -> fmt::Result {
    match field.name() {
        "message" => write!(Plain(writer), "{value:?}"),
        name => write!(Plain(writer), "{name}={value:?}"),
    }
}

/// Indents further lines, and spells out the characters that aren't text.
struct Plain<W>(W);

impl<W: Write> Write for Plain<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let lines: Vec<_> = text.split('\n').map(crate::harmless).collect();
        self.0.write_str(&lines.join("\n    "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_starts_no_line_and_holds_no_control_character() {
        let mut written = String::new();
        Plain(&mut written).write_str("café\nERROR\r\u{1b}[2J\u{202e}").unwrap();
        assert_eq!(written, "café\n    ERROR\\r\\u{1b}[2J\\u{202e}");
    }
}

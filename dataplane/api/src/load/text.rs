//! Turns a file's bytes, however an editor saved them, into plain text.

use super::MAX_BYTES;
use crate::validate::Problem;

/// Bytes that fit no encoding become U+FFFD, so that they matter only outside comments.
pub(super) fn decode(content: &[u8]) -> Result<String, Problem> {
    if content.len() > MAX_BYTES {
        let cause = format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20);
        return Err(Problem::new("", cause, "check that it is the right file, or shorten it"));
    }
    // It follows a byte order mark.
    let (text, ..) = encoding_rs::UTF_8.decode(content);
    // DOS tools end a file with Ctrl-Z.
    let text = text.trim_end_matches('\x1a');
    if text.contains('\0') {
        let cause = "it has zero bytes, so it is not a text file, or its encoding is UTF-32, or \
                     UTF-16 without a byte order mark";
        return Err(Problem::new("", cause, "give a YAML or JSON file, saved as UTF-8"));
    }
    // Text pasted from web pages brings no-break and zero-width spaces.
    let text = text.replace('\u{a0}', " ").replace(['\u{feff}', '\u{200b}'], "");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

//! Turns a file's bytes, however an editor saved them, into plain text.

use super::MAX_BYTES;
use crate::validate::Problem;

/// Bytes that fit no encoding become U+FFFD, so that they matter only outside comments.
pub(super) fn decode(content: &[u8]) -> Result<String, Problem> {
    if content.len() > MAX_BYTES {
        let cause = format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20);
        return Err(Problem::new("", cause, "check that it is the right file, or shorten it"));
    }
    // The byte order mark, or else the zeros around a first character that is ASCII, tell the
    // encoding (YAML 1.2, section 5.2).
    let text = match content {
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, _, ..] => utf32(content, u32::from_be_bytes),
        [0xff, 0xfe, 0, 0, ..] | [_, 0, 0, 0, ..] => utf32(content, u32::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(content, u16::from_be_bytes),
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(content, u16::from_le_bytes),
        _ => String::from_utf8_lossy(content).into_owned(),
    };
    // DOS tools end a file with Ctrl-Z.
    let text = text.trim_end_matches('\x1a');
    if text.contains('\0') {
        return Err(Problem::new("", "it is not a text file", "give a YAML or JSON file"));
    }
    // Text pasted from web pages brings no-break and zero-width spaces.
    let text = text.replace('\u{a0}', " ").replace(['\u{feff}', '\u{200b}'], "");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(content: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units = content.as_chunks().0.iter().copied().map(unit);
    char::decode_utf16(units).map(|c| c.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

fn utf32(content: &[u8], unit: fn([u8; 4]) -> u32) -> String {
    let units = content.as_chunks().0.iter().copied().map(unit);
    units.map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}

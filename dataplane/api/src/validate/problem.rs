//! Why something is refused, in words that are bounded and harmless whatever the input was.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::KeyPath;

/// Checks give up once they have found more.
pub const MOST_PROBLEMS: usize = 100;
/// In characters, for each part of a problem.
const LONGEST_PART: usize = 600;

/// One reason to refuse a configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub key: KeyPath,
    pub cause: String,
    pub remedy: String,
}

impl Problem {
    pub fn new(key: impl Into<KeyPath>, cause: impl Display, remedy: impl Display) -> Self {
        Self { key: key.into(), cause: legible(cause), remedy: legible(remedy) }
    }

    /// The same problem, seen from the structure that holds its subject at `parent`.
    pub fn under(self, parent: impl Into<KeyPath>) -> Self {
        Self { key: self.key.under(parent), ..self }
    }
}

impl Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.to_string();
        if !key.is_empty() {
            write!(f, "{key}: ")?;
        }
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

/// The first [`MOST_PROBLEMS`], and if there are more, one that says so.
pub fn abridged(mut problems: Vec<Problem>) -> Vec<Problem> {
    if problems.len() > MOST_PROBLEMS {
        problems.truncate(MOST_PROBLEMS);
        let cause = format_args!("there are more than these {MOST_PROBLEMS} problems");
        problems.push(Problem::new("", cause, "correct them and try again"));
    }
    problems
}

/// A message that quotes input: on one line, with escapes for whatever would steer a terminal, and
/// without its middle if it is long.
pub fn legible(message: impl Display) -> String {
    let mut text = message.to_string();
    if text.chars().nth(LONGEST_PART).is_some() {
        let starts = || text.char_indices().map(|(at, _)| at);
        let kept = LONGEST_PART / 2 - 2;
        let middle = starts().nth(kept).unwrap_or(0)..starts().nth_back(kept).unwrap_or(0);
        text.replace_range(middle, "...");
    }
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        let steers = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if steers || character.is_control() {
            plain.extend(character.escape_default());
        } else {
            plain.push(character);
        }
    }
    plain
}

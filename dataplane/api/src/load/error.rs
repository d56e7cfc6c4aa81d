//! Problems with their places in a file, and how they are shown.

use std::fmt;

use serde::Serialize;

use super::size::Excess;
use crate::validate::{MOST_PROBLEMS, Problem, legible};

/// One slip in an anchor can be repeated thousands of times, so only this many are shown.
const MOST_SHOWN: usize = 20;
const WIDEST_EXCERPT: usize = 160;

/// Both count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LineColumn {
    pub line: u32,
    pub column: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Located {
    /// Absent if the problem is with the file as a whole.
    #[serde(flatten)]
    pub place: Option<LineColumn>,
    #[serde(flatten)]
    pub problem: Problem,
}

/// Why a file or a body was refused.
#[derive(Debug)]
pub struct Error {
    file: String,
    problems: Vec<Located>,
    /// The source line of each problem that is shown, if it is short enough to help.
    excerpts: Vec<Option<String>>,
    lacks_memory: bool,
}

impl Error {
    pub(super) fn new(file: &str, text: &str, problems: impl IntoIterator<Item = Located>) -> Self {
        let problems: Vec<Located> = problems.into_iter().collect();
        let excerpt = |located: &Located| {
            let line = text.lines().nth(located.place?.line.checked_sub(1)? as usize)?;
            let helps = line.len() <= WIDEST_EXCERPT && !line.trim().is_empty();
            helps.then(|| without_password(line).replace(char::is_control, " "))
        };
        let excerpts = problems.iter().take(MOST_SHOWN).map(excerpt).collect();
        Self { file: legible(file), problems, excerpts, lacks_memory: false }
    }

    pub(super) fn of_whole(file: &str, problem: Problem) -> Self {
        Self::new(file, "", [Located { place: None, problem }])
    }

    pub(super) fn of_excess(file: &str, excess: Excess) -> Self {
        Self { lacks_memory: excess != Excess::Size, ..Self::of_whole(file, excess.problem()) }
    }

    /// Whether it might have been read with more memory.
    pub fn lacks_memory(&self) -> bool {
        self.lacks_memory
    }

    pub fn problems(&self) -> &[Located] {
        &self.problems
    }

    pub fn into_problems(self) -> Vec<Problem> {
        self.problems.into_iter().map(|located| located.problem).collect()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for (Located { place, problem }, excerpt) in self.problems.iter().zip(&self.excerpts) {
            write!(f, "{separator}error: {}", self.file)?;
            separator = "\n";
            match place {
                Some(LineColumn { line, column }) => write!(f, ":{line}:{column}: {problem}")?,
                None => write!(f, ": {problem}")?,
            }
            if let (Some(LineColumn { line, column }), Some(excerpt)) = (place, excerpt) {
                let column = (*column as usize).min(WIDEST_EXCERPT + 1);
                write!(f, "\n{line:>6} | {excerpt}\n{:>6} | {:>column$}", "", "^")?;
            }
        }
        match self.problems.len() - self.excerpts.len() {
            0 => Ok(()),
            _ if self.problems.len() > MOST_PROBLEMS => {
                write!(f, "\n... and over {} more", MOST_PROBLEMS - MOST_SHOWN)
            }
            more => write!(f, "\n... and {more} more"),
        }
    }
}

impl std::error::Error for Error {}

/// Errors end up in logs, so the text stops where a password has been typed in place of its file.
fn without_password(text: &str) -> String {
    let lower = text.to_ascii_lowercase();
    let mut ends = lower.match_indices("password").map(|(at, word)| at + word.len());
    let end =
        ends.find(|&end| lower[end..].trim_start_matches(['"', '\'', ' ']).starts_with([':', '=']));
    end.map_or(text.into(), |end| format!("{}...", &text[..end]))
}

/// Input as it is quoted in a message: short, on one line, and harmless to a terminal.
pub(super) fn quoted(text: &str) -> String {
    let text = without_password(text);
    let mut characters = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    let start: String = characters.by_ref().take(60).collect();
    format!("`{start}{}`", if characters.next().is_some() { "..." } else { "" })
}

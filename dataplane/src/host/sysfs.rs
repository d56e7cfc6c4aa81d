//! Reads the small files through which the kernel describes the machine.

use std::fs;
use std::path::Path;

/// The names in a directory, in order. Empty if it is missing.
pub fn names_in(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|it| it.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// `None` if the file is missing, or has a word such as `max`.
pub fn number(file: impl AsRef<Path>) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

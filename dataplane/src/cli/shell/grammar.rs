//! Matches lines against the commands' patterns, for running, completion and help.
//!
//! In a pattern, a word in capitals stands for any one word, and one that ends in `...` for the rest
//! of the line.

use super::Shell;
use super::commands::COMMANDS;
use crate::cli::Failure;

pub struct ShellCommand {
    pub pattern: &'static str,
    pub help: &'static str,
    /// Takes the words that the pattern leaves open.
    pub run: fn(&mut Shell, &[String]) -> Result<(), Failure>,
}

fn is_open(part: &str) -> bool {
    part.contains(|letter: char| letter.is_ascii_uppercase())
}

fn is_rest(part: &str) -> bool {
    part.ends_with("...")
}

impl ShellCommand {
    /// The part of the pattern that takes the word at this position.
    fn part(&self, position: usize) -> Option<&'static str> {
        let mut parts = self.pattern.split(' ');
        parts.clone().nth(position).or(parts.next_back().filter(|last| is_rest(last)))
    }

    /// How many of the words, from the first on, fit.
    fn fitting(&self, words: &[String]) -> usize {
        let fits = |(position, word): &(usize, &String)| {
            self.part(*position).is_some_and(|part| is_open(part) || part == *word)
        };
        words.iter().enumerate().take_while(fits).count()
    }

    /// How many of the words, from the first on, it spells out.
    fn spelling(&self, words: &[String]) -> usize {
        self.pattern.split(' ').zip(words).take_while(|(part, word)| part == word).count()
    }

    fn arguments(&self, words: &[String]) -> Option<Vec<String>> {
        let needed = self.pattern.split(' ').filter(|part| !part.starts_with('[')).count();
        (words.len() >= needed && self.fitting(words) == words.len()).then(|| {
            let open = (0..).zip(words).filter(|(at, _)| self.part(*at).is_some_and(is_open));
            open.map(|(_, word)| word.clone()).collect()
        })
    }
}

/// The first command that takes the words, and its arguments.
pub fn parse(words: &[String]) -> Result<(&'static ShellCommand, Vec<String>), String> {
    let most = COMMANDS.iter().map(|command| command.spelling(words)).max().unwrap_or(0);
    if most == 0 {
        return Err(format!("there is no command `{}`; `help` lists them", words[0]));
    }
    // So that a slip in `show port stats` isn't taken for a `show SUBJECT`.
    let nearest = COMMANDS.iter().filter(|command| command.spelling(words) == most);
    if let Some(found) = nearest.clone().find_map(|it| Some((it, it.arguments(words)?))) {
        return Ok(found);
    }
    let usage: String = nearest.map(|command| format!("\n  {}", command.pattern)).collect();
    Err(format!("`{}` is not a command; write{usage}", words.join(" ")))
}

/// The commands that start with the words.
pub fn starting_with(words: &[String]) -> impl Iterator<Item = &'static ShellCommand> {
    COMMANDS.iter().filter(move |command| command.fitting(words) == words.len())
}

/// What may follow the words: literal words, and the names of open ones with the arguments so far.
pub fn next(words: &[String]) -> impl Iterator<Item = Expected> {
    starting_with(words).filter_map(|command| {
        let part = command.part(words.len())?;
        // The words that a closing `...` has taken already, which pair up as keys and values.
        let rest = (words.len() + 1).saturating_sub(command.pattern.split(' ').count());
        Some(match is_open(part) {
            false => Expected::Word(part),
            true if rest.is_multiple_of(2) => Expected::Open(part),
            true => Expected::Value,
        })
    })
}

#[derive(Debug, PartialEq)]
pub enum Expected {
    Word(&'static str),
    Open(&'static str),
    /// The second word of a pair in the rest of the line.
    Value,
}

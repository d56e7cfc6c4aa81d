//! The line editor, with history and completion.

use std::path::PathBuf;
use std::time::Duration;

use clap::CommandFactory;
use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context, Editor};

use super::Shell;
use super::grammar::{self, Expected};
use crate::cli::output::harmless;
use crate::cli::remote::{Remote, SocketFlag};
use crate::cli::{Cli, Failure};

const PROMPT: &str = "sidelane> ";
const HISTORY: &str = ".sidelane_history";
/// Tab must not hang the prompt on a balancer that doesn't answer.
const PATIENCE: Duration = Duration::from_secs(2);

pub fn converse(session: &mut Shell) -> Result<(), Failure> {
    // Without bracketed paste, pasted lines run one by one.
    let config = Config::builder().completion_type(CompletionType::List).bracketed_paste(false);
    let mut editor = Editor::<_, FileHistory>::with_config(config.auto_add_history(true).build())?;
    let socket = session.remote.client.socket().into();
    editor.set_helper(Some(Completion(Remote::new(SocketFlag { socket })?)));
    let history = std::env::var_os("HOME").map(|home| PathBuf::from(home).join(HISTORY));
    // A container may have no home, or a read-only one.
    history.iter().for_each(|file| _ = editor.load_history(file));
    while !session.has_quit {
        match editor.readline(PROMPT) {
            Ok(line) => {
                history.iter().for_each(|file| _ = editor.append_history(file));
                session.attempt(&line);
            }
            Err(ReadlineError::Interrupted) => {}
            Err(ReadlineError::Eof) => break,
            Err(ReadlineError::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                Failure::invalid("that is not UTF-8; set the terminal to it").report();
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// What `sidelane show` can show.
pub fn subjects() -> Vec<String> {
    let cli = Cli::command();
    let arguments = cli.find_subcommand("show").into_iter().flat_map(|it| it.get_positionals());
    let values = arguments.flat_map(|argument| argument.get_possible_values());
    values.filter(|value| !value.is_hide_set()).map(|value| value.get_name().into()).collect()
}

/// The keys by which connections are picked.
pub fn filters() -> Vec<String> {
    let cli = Cli::command();
    let options = cli.find_subcommand("flush").into_iter().flat_map(|it| it.get_opts());
    let names = options.filter_map(|option| option.get_long());
    names.filter(|name| !["socket", "json", "all"].contains(name)).map(String::from).collect()
}

struct Completion(Remote);

impl Completion {
    async fn candidates(&self, expected: Expected, words: &[String]) -> Option<Vec<String>> {
        let client = &self.0.client;
        let last = words.last().map_or("", String::as_str);
        let owned = |words: &[&str]| words.iter().map(|&word| word.into()).collect();
        Some(match (expected, last) {
            (Expected::Word(word), _) => owned(&[word]),
            (Expected::Open("PORT"), _) => {
                let ports = client.ports(None).await.ok()?.into_iter();
                ports.map(|port| port.name).chain(["all".into()]).collect()
            }
            (Expected::Open("SERVICE"), _) | (Expected::Value, "service") => {
                client.services(None).await.ok()?.into_iter().map(|row| row.name).collect()
            }
            (Expected::Open("NETWORK"), _) | (Expected::Value, "network" | "backend_network") => {
                client.ports(None).await.ok()?.into_iter().flat_map(|port| port.networks).collect()
            }
            (Expected::Open("BACKEND"), _) | (Expected::Value, "backend") => {
                let rows = client.backends(None).await.ok()?.into_iter();
                let is_meant = |service: &str| last == "backend" || last == service;
                rows.filter(|row| is_meant(&row.service)).map(|row| row.name).collect()
            }
            (Expected::Open("PROTOCOL"), _) | (Expected::Value, "protocol") => {
                owned(&["tcp", "udp", "sctp"])
            }
            (Expected::Open("SUBJECT"), _) => subjects(),
            (Expected::Open("FILTER..." | "[FILTER]..."), _) => filters(),
            (Expected::Open("SETTING..." | "[SETTING]..."), _) => match words.get(1)?.as_str() {
                "backend" => owned(&["weight", "mac", "group", "state"]),
                "service" => owned(&[
                    "mode",
                    "network",
                    "hash",
                    "idle_timeout",
                    "affinity",
                    "backend_network",
                    "allow",
                    "egress",
                    "limits",
                    "quota",
                ]),
                _ => owned(&["port", "vlan", "addresses", "gateway_addresses", "announce", "mtu"]),
            },
            _ => return None,
        })
    }
}

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        at: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        // The last word starts after the last space that is not within quotes.
        let starts = line[..at].rmatch_indices(' ').map(|(space, _)| space + 1).chain([0]);
        let split = |start| Some((start, shlex::split(&line[..start])?));
        let (start, words) = starts.into_iter().find_map(split).unwrap_or_default();
        let typed = line[start..at].trim_start_matches(['\'', '"']);
        let mut found = Vec::new();
        for expected in grammar::next(&words) {
            if expected == Expected::Open("FILE") {
                return FilenameCompleter::new().complete_path(line, at);
            }
            let in_time = async {
                Ok(tokio::time::timeout(PATIENCE, self.candidates(expected, &words)).await)
            };
            found.extend(
                self.0.wait(in_time).ok().and_then(Result::ok).flatten().unwrap_or_default(),
            );
        }
        found.retain(|word| word.starts_with(typed) && harmless(word) == *word);
        found.sort();
        found.dedup();
        let pair = |word: String| {
            let replacement = format!("{} ", shlex::try_quote(&word).ok()?);
            Some(Pair { display: word, replacement })
        };
        Ok((start, found.into_iter().filter_map(pair).collect()))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Completion {}

impl rustyline::validate::Validator for Completion {}

impl rustyline::Helper for Completion {}

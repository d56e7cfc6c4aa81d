//! `sidelane shell` and `run -i`: a prompt in the manner of testpmd. It is a client of the socket.

mod commands;
mod edit;
mod grammar;
mod prompt;
mod save;
mod testpmd;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Parser;

use super::output::{self, Columns};
use super::remote::{Remote, SocketFlag};
use super::{Cli, Failure};

/// How deep `load` may nest. A file that loads itself ends here.
const DEEPEST: usize = 16;
/// In `help`, a longer pattern gets a line of its own, so that 80 columns are enough.
const PATTERN_WIDTH: usize = 29;

#[derive(clap::Args)]
pub struct Args {
    /// A script to run instead of standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    socket: SocketFlag,
}

pub fn main(Args { file, socket }: Args) -> Result<(), Failure> {
    let mut session = Shell::new(socket)?;
    session.remote.wait(session.remote.client.status())?;
    match file.filter(|file| file != Path::new("-")) {
        Some(file) => session.load(&file),
        None if io::stdin().is_terminal() => prompt::converse(&mut session),
        None => session.script("standard input", io::stdin().lock()),
    }
}

/// The prompt of `run -i`. A mistake never ends it, since that would end the balancer.
pub fn attend(socket: SocketFlag) -> Result<(), Failure> {
    let mut session = Shell::new(socket)?;
    if io::stdin().is_terminal() {
        return prompt::converse(&mut session);
    }
    let mut lines = io::stdin().lock().split(b'\n');
    while let Some(line) = (!session.has_quit).then(|| lines.next()).flatten() {
        session.attempt(&String::from_utf8_lossy(&line?));
    }
    Ok(())
}

pub struct Shell {
    remote: Remote,
    /// By port: the counters at its last `show port stats`.
    samples: HashMap<String, testpmd::Sample>,
    depth: usize,
    has_quit: bool,
}

impl Shell {
    fn new(socket: SocketFlag) -> Result<Self, Failure> {
        let remote = Remote::new(socket)?;
        Ok(Self { remote, samples: HashMap::new(), depth: 0, has_quit: false })
    }

    fn run(&mut self, line: &str) -> Result<(), Failure> {
        let words = shlex::split(line.trim_start_matches('\u{feff}').trim_end_matches('\r'))
            .ok_or_else(|| Failure::invalid("a quotation is not closed; close it"))?;
        if words.is_empty() {
            return Ok(());
        }
        let (command, arguments) = grammar::parse(&words).map_err(Failure::Invalid)?;
        (command.run)(self, &arguments)
    }

    fn attempt(&mut self, line: &str) {
        if let Err(failure) = self.run(line) {
            failure.report();
        }
    }

    /// Stops at the first failure, so that no command runs without those that it counts on.
    fn script(&mut self, name: &str, text: impl BufRead) -> Result<(), Failure> {
        for (line, number) in text.lines().zip(1..) {
            let place = format!("{name}:{number}");
            let line = line.map_err(|error| Failure::invalid(format!("{place}: {error}")))?;
            self.run(&line).map_err(|failure| match failure {
                Failure::Invalid(message) => {
                    Failure::Invalid(format!("{place}: {}", message.trim_start_matches("error: ")))
                }
                Failure::Failed(error) => Failure::Failed(error.context(place)),
            })?;
            if self.has_quit {
                break;
            }
        }
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Result<(), Failure> {
        let name = path.display().to_string();
        if self.depth == DEEPEST {
            return Err(Failure::invalid(format!("{name} loads itself; remove that `load`")));
        }
        let file = File::open(path).map_err(|error| {
            Failure::invalid(format!("cannot read {name}: {error}; give a file of commands"))
        })?;
        self.depth += 1;
        let outcome = self.script(&name, BufReader::new(file));
        self.depth -= 1;
        outcome
    }

    /// Runs a command of the binary. Among `options`, `service web` is short for `--service=web`.
    fn delegate(&self, command: &[&str], options: &[String]) -> Result<(), Failure> {
        let socket = format!("--socket={}", self.remote.client.socket().display());
        let mut line = vec!["sidelane".to_owned()];
        line.extend(command.iter().map(|&word| word.into()).chain([socket]));
        let mut options = options.iter();
        while let Some(word) = options.next() {
            if word.starts_with('-') {
                line.extend([word].into_iter().chain(options.by_ref()).cloned());
            } else {
                line.push(
                    options.next().map_or(format!("--{word}"), |it| format!("--{word}={it}")),
                );
            }
        }
        match Cli::try_parse_from(line) {
            Ok(cli) => cli.command.run(),
            Err(error) if error.use_stderr() => {
                // The rest is the usage of the binary, not of the shell.
                let text = error.render().to_string();
                let cause = text.split("\n\n").next().unwrap_or_default();
                Err(Failure::invalid(format!("{cause}; see `help {}`", command[0])))
            }
            Err(help) => Ok(help.print()?),
        }
    }

    fn quit(&mut self, _: &[String]) -> Result<(), Failure> {
        self.has_quit = true;
        Ok(())
    }
}

fn help(words: &[String]) -> Result<(), Failure> {
    let commands: Vec<_> = grammar::starting_with(words).collect();
    if commands.is_empty() {
        let words = words.join(" ");
        return Err(Failure::invalid(format!(
            "no command starts with `{words}`; try `help` alone"
        )));
    }
    let notes = [
        ("PORT", "a port's number or name, or all".into()),
        ("SUBJECT", prompt::subjects().join(", ")),
        ("FILTER", format!("KEY VALUE, with one of {}", prompt::filters().join(", "))),
        ("SETTING", "KEY VALUE, with a key of the configuration; `default` unsets it".into()),
    ];
    let is_used = |name: &str| {
        let mut parts = commands.iter().flat_map(|command| command.pattern.split(' '));
        parts.any(|part| part.trim_matches(['[', ']', '.']) == name)
    };
    let notes = notes.into_iter().filter(|(name, _)| is_used(name));
    let notes: Vec<_> = notes.map(|(name, text)| vec![name.into(), text]).collect();
    Ok(output::print(|out| {
        for command in &commands {
            let mut pattern = command.pattern;
            if pattern.len() > PATTERN_WIDTH {
                writeln!(out, "{pattern}")?;
                pattern = "";
            }
            writeln!(out, "{pattern:PATTERN_WIDTH$}  {}", command.help)?;
        }
        writeln!(out)?;
        Columns::default().write(&notes, out)
    })?)
}

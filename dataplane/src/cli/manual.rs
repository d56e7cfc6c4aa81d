//! `sidelane completions` and `sidelane man`, which are made from the command line's definition.

use std::fs;
use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, Failure, output};

pub fn completions(shell: Shell) -> Result<(), Failure> {
    // The generator would panic on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sidelane", &mut script);
    Ok(output::print(|out| out.write_all(&script))?)
}

pub fn man_pages(directory: &Path) -> Result<(), Failure> {
    let advice = || format!("cannot write to {}; name another directory", directory.display());
    fs::create_dir_all(directory).with_context(advice)?;
    Ok(clap_mangen::generate_to(Cli::command(), directory).with_context(advice)?)
}

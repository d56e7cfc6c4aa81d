//! `sidelane bird`: becomes BIRD, with the files through which a balancer drives it.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, anyhow};
use sidelane_api::routes;

use super::Failure;
use crate::bgp::BirdFiles;

/// Debian puts it where only root's `PATH` looks.
const PROGRAMS: [&str; 2] = ["bird", "/usr/sbin/bird"];

#[derive(clap::Args)]
pub struct Args {
    /// The balancer's socket, beside which BIRD's files are kept
    #[arg(long, value_name = "PATH", env = "SIDELANE_SOCKET", default_value = routes::DEFAULT_SOCKET)]
    socket: PathBuf,
    /// More arguments for BIRD, as in `-- -u bird`
    #[arg(last = true, value_name = "ARGUMENT")]
    more: Vec<String>,
}

pub fn main(Args { socket, more }: Args) -> Result<(), Failure> {
    let files = BirdFiles::beside(&socket);
    files.ensure_config().with_context(|| {
        format!("cannot write {}; run as the balancer's user", files.config.display())
    })?;
    for program in PROGRAMS {
        let mut bird = Command::new(program);
        bird.arg("-f").arg("-c").arg(&files.config).arg("-s").arg(&files.control);
        // So that it tells the routers that forwarding has gone on meanwhile.
        bird.args(files.restarts_gracefully().then_some("-R"));
        let error = bird.args(&more).exec();
        if error.kind() != ErrorKind::NotFound {
            return Err(anyhow!(error).context(format!("cannot run {program}")).into());
        }
    }
    Err(anyhow!("BIRD is not installed; install BIRD 2, which in Debian is the package bird2")
        .into())
}

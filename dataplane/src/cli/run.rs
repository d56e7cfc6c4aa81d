//! `sidelane run`.

use std::path::PathBuf;

use super::Failure;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration, in YAML or JSON
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

pub fn main(args: Args) -> Result<(), Failure> {
    if !args.config.exists() {
        return Err(Failure::invalid(format!("{} does not exist", args.config.display())));
    }
    Err(anyhow::anyhow!("this build has no ports to forward on").into())
}

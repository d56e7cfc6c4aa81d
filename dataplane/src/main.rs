//! The `sidelane` binary: the dataplane and the commands that go with it.

mod cli;
mod replay;

fn main() -> std::process::ExitCode {
    cli::main()
}

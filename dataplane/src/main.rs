//! The `sidelane` binary: the dataplane and the commands that go with it.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}

//! The `sidelane` binary: the dataplane and the commands that go with it.

mod bgp;
mod capture;
mod cli;
mod doctor;
mod dpdk;
mod host;
mod monitor;
mod pktgen;
mod ports;
mod replay;
mod runtime;
mod socket;
mod state;
mod sync;

fn main() -> std::process::ExitCode {
    cli::main()
}

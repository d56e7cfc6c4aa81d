//! The fuzz targets. Each takes any bytes, and panics if it finds a fault.
//!
//! `scripts/fuzz` gives them a fixed series of inputs, and `fuzz/run` those that libFuzzer finds.

#![cfg_attr(feature = "libfuzzer", no_main)]

mod capture;
mod config;
mod engine;
mod heartbeat;
#[cfg(not(feature = "libfuzzer"))]
mod repeatable;
mod steps;
mod sync;

fn target(name: &str) -> fn(&[u8]) {
    match name {
        "capture" => capture::run,
        "config" => config::run,
        "engine" => engine::run,
        "heartbeat" => heartbeat::run,
        "sync" => sync::run,
        _ => panic!("there is no target {name}"),
    }
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    target(&std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target"))(input);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [name, runs, seeds @ ..]
            if let Ok(runs) = runs.parse()
                && !seeds.is_empty() =>
        {
            let seeds = seeds.iter().map(std::fs::read).collect::<Result<_, _>>()?;
            repeatable::fuzz(name, target(name), seeds, runs)
        }
        _ => {
            eprintln!("usage: sidelane-fuzz TARGET RUNS SEED_FILE...");
            std::process::exit(2)
        }
    }
}

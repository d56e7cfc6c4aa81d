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

type Target = fn(&[u8]);

/// Each with the number of damaged inputs that a brief run gives it.
const TARGETS: &[(&str, Target, usize)] = &[
    ("capture", capture::run, 20_000),
    ("config", config::run, 3000),
    ("engine", engine::run, 3000),
    ("heartbeat", heartbeat::run, 2000),
    ("sync", sync::run, 2000),
];

fn target(name: &str) -> Target {
    let found = TARGETS.iter().find(|(known, ..)| *known == name);
    found.unwrap_or_else(|| panic!("there is no target {name}")).1
}

#[cfg(feature = "libfuzzer")]
libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    target(&std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target"))(input);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [corpus] => TARGETS.iter().try_for_each(|&(name, target, runs)| {
            eprintln!("fuzzing {name}");
            repeatable::fuzz(name, target, repeatable::seeds(&format!("{corpus}/{name}"))?, runs)
        }),
        [name, runs, seeds @ ..]
            if let Ok(runs) = runs.parse()
                && !seeds.is_empty() =>
        {
            let seeds = seeds.iter().map(std::fs::read).collect::<Result<_, _>>()?;
            repeatable::fuzz(name, target(name), seeds, runs)
        }
        _ => {
            eprintln!("usage: sidelane-fuzz CORPUS, or sidelane-fuzz TARGET RUNS SEED_FILE...");
            std::process::exit(2)
        }
    }
}

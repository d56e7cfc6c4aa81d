//! Fuzzes without feedback, so that it needs no special build and every run has the same inputs.

use std::{fs, io, panic};

use fastrand::Rng;

const ARTIFACTS: &str = "fuzz/artifacts";

/// The files in a folder, in the order of their names.
pub fn seeds(folder: &str) -> io::Result<Vec<Vec<u8>>> {
    let mut paths =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().map(fs::read).collect()
}

/// Gives the target every seed, and then `runs` damaged ones. The first input that fails is saved.
pub fn fuzz(name: &str, target: fn(&[u8]), seeds: Vec<Vec<u8>>, runs: usize) -> io::Result<()> {
    let mut random = Rng::with_seed(0);
    let damaged = (0..runs).map(|_| damaged(&seeds, &mut random));
    for (number, input) in seeds.iter().cloned().chain(damaged).enumerate() {
        if panic::catch_unwind(|| target(&input)).is_err() {
            let path = format!("{ARTIFACTS}/{name}-{number}");
            fs::create_dir_all(ARTIFACTS)?;
            fs::write(&path, input)?;
            return Err(io::Error::other(format!(
                "to see it again: sidelane-fuzz {name} 0 {path}"
            )));
        }
    }
    Ok(())
}

/// Most changes keep the length, since inputs have fields that state it.
fn damaged(seeds: &[Vec<u8>], random: &mut Rng) -> Vec<u8> {
    let [mut input, other] = [(); 2].map(|()| seeds[random.usize(..seeds.len())].clone());
    for _ in 0..random.usize(1..=4) {
        if input.is_empty() {
            break;
        }
        let at = random.usize(..input.len());
        let span = at..input.len().min(at + random.usize(1..=8));
        match random.u8(..12) {
            0..3 => input[at] ^= 1 << random.u8(..8),
            3..5 => input[at] = random.u8(..),
            5 => input[at] = input[at].wrapping_add_signed(random.i8(-4..=4)),
            6 => input[span].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]),
            7 => input[span].iter_mut().zip(other.iter().skip(at)).for_each(|(a, b)| *a = *b),
            8 => drop(input.drain(span)),
            9 => drop(input.splice(at..at, input[span].to_vec())),
            10 => drop(input.splice(at.., other[random.usize(..=other.len())..].to_vec())),
            _ => input.extend(&other),
        }
    }
    input
}

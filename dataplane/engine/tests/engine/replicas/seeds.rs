//! Which seeds a simulation runs.

use std::ops::Range;

/// Schedules that share their engines, which take longer to make than a schedule to run.
const BATCH: u64 = 20;

fn variable(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().expect("the variable is a number"))
}

/// Runs the usual number of schedules, or `SCHEDULES` of them, or one batch from `SEED` on. Returns
/// whether they were the usual ones.
pub fn in_batches(usual: u64, mut run: impl FnMut(Range<u64>)) -> bool {
    let (seed, schedules) = (variable("SEED"), variable("SCHEDULES"));
    let (first, count) = (seed.unwrap_or(0), schedules.unwrap_or(seed.map_or(usual, |_| BATCH)));
    (first..first + count).step_by(BATCH as usize).for_each(|first| run(first..first + BATCH));
    seed.or(schedules).is_none()
}

/// Names the seed if its schedule fails.
pub struct Running(pub u64);

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("schedule {} failed; SEED={} repeats it", self.0, self.0 / BATCH * BATCH);
        }
    }
}

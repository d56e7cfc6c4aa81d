//! Divides the CPUs between the workers and everything else.

use std::ops::RangeInclusive;
use std::{io, thread};

use sidelane_api::key;
use sidelane_api::validate::Problem;

use super::sys;

/// Each worker costs queues and buffers on every port, so a large machine isn't taken whole.
const MOST_BY_DEFAULT: usize = 8;

#[derive(Debug, PartialEq)]
pub struct Cores {
    pub workers: Vec<u32>,
    pub housekeeping: Vec<u32>,
}

impl Cores {
    /// `allowed` is the affinity mask, and `quota` the CPUs' worth of time that the cgroup grants.
    /// By default workers get those CPUs first that are `near` the cards.
    pub fn choose(
        wanted: &[u32],
        allowed: &[u32],
        quota: usize,
        near: &[u32],
    ) -> Result<Self, Problem> {
        if let Some(index) = wanted.iter().position(|core| !allowed.contains(core)) {
            return Err(Problem::new(
                key!(cores[index]),
                format_args!("this process may not use core {}", wanted[index]),
                format_args!("choose among {}, or leave `cores` out", list(allowed)),
            ));
        }
        let mut ranked = allowed.to_vec();
        ranked.sort_by_key(|core| near.contains(core));
        let workers = if wanted.is_empty() {
            let count = allowed.len().min(quota).saturating_sub(1).clamp(1, MOST_BY_DEFAULT);
            &ranked[allowed.len() - count..]
        } else {
            wanted
        };
        let spare: Vec<u32> = allowed.iter().copied().filter(|c| !workers.contains(c)).collect();
        let housekeeping = if spare.is_empty() { allowed.to_vec() } else { spare };
        Ok(Self { workers: workers.to_vec(), housekeeping })
    }
}

/// The `allowed` and the `quota` of this thread.
pub fn granted() -> io::Result<(Vec<u32>, usize)> {
    let allowed = sys::allowed_cpus()?;
    let quota = thread::available_parallelism().map_or(allowed.len(), usize::from);
    Ok((allowed, quota))
}

/// Reads one part of a list such as `0-3,8`.
pub fn range(part: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = part.split_once('-').unwrap_or((part, part));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
}

pub fn list(cores: &[u32]) -> String {
    cores.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(wanted: &[u32], allowed: &[u32], quota: usize) -> (String, String) {
        let cores = Cores::choose(wanted, allowed, quota, &[]).unwrap();
        (list(&cores.workers), list(&cores.housekeeping))
    }

    #[test]
    fn one_cpu_is_left_to_housekeeping_where_there_are_several() {
        assert_eq!(chosen(&[], &[0, 1], 2), ("1".into(), "0".into()));
        assert_eq!(chosen(&[], &[4, 6, 9], 3), ("6,9".into(), "4".into()));
        assert_eq!(chosen(&[], &[7], 1), ("7".into(), "7".into()));
        assert_eq!(chosen(&[0, 1], &[0, 1], 2), ("0,1".into(), "0,1".into()));
    }

    #[test]
    fn a_quota_limits_the_default() {
        assert_eq!(chosen(&[], &[0, 1, 2, 3], 2), ("3".into(), "0,1,2".into()));
    }

    #[test]
    fn the_cards_node_comes_first() {
        let cores = Cores::choose(&[], &[0, 1, 2, 3], 4, &[0, 1]).unwrap();
        assert_eq!(cores, Cores { workers: vec![3, 0, 1], housekeeping: vec![2] });
    }

    #[test]
    fn a_core_outside_the_mask_is_refused() {
        assert_eq!(
            Cores::choose(&[2, 0], &[2, 3], 2, &[]).unwrap_err().key.to_string(),
            "cores[1]"
        );
    }
}

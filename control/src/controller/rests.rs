//! Spaces the plans of a Service that is costly to plan. Its changes are then written together,
//! and its churn leaves the controller time for the other Services.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::Name;

/// A quicker plan earns no rest.
const COSTLY: Duration = Duration::from_millis(10);
/// A rest is this many times as long as the plan before it.
const TIMES: u32 = 4;
const LONGEST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Rests(HashMap<Name, Rest>);

struct Rest {
    until: Instant,
    has_put_off_a_plan: bool,
}

impl Rests {
    pub fn planned(&mut self, service: &Name, cost: Duration, now: Instant) {
        if cost >= COSTLY {
            let until = now + LONGEST.min(cost * TIMES);
            self.0.insert(service.clone(), Rest { until, has_put_off_a_plan: false });
        } else {
            self.0.remove(service);
        }
    }

    /// If so, [`Self::end`] will give the Service back.
    pub fn puts_off(&mut self, service: &Name, now: Instant) -> bool {
        let rest = self.0.get_mut(service).filter(|rest| now < rest.until);
        rest.map(|rest| rest.has_put_off_a_plan = true).is_some()
    }

    /// Ends the rests that are over, and returns the Services that they have put off.
    pub fn end(&mut self, now: Instant) -> Vec<Name> {
        let over = self.0.extract_if(|_, rest| rest.until <= now);
        over.filter_map(|(name, rest)| rest.has_put_off_a_plan.then_some(name)).collect()
    }

    pub fn put_off(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().filter_map(|(name, rest)| rest.has_put_off_a_plan.then_some(name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_costly_service_is_put_off_and_given_back_once() {
        let [small, large, quiet] = ["small", "large", "quiet"].map(|name| Name::new("", name));
        let (mut rests, start) = (Rests::default(), Instant::now());
        let after = |millis| start + Duration::from_millis(millis);
        for (service, millis) in [(&small, 1), (&large, 30), (&quiet, 30)] {
            rests.planned(service, Duration::from_millis(millis), start);
        }
        assert!(!rests.puts_off(&small, start));
        assert!(rests.puts_off(&large, start) && rests.puts_off(&large, after(119)));
        assert_eq!(rests.end(after(119)), []);
        assert_eq!(rests.end(after(120)), [large]);
        assert!(rests.is_empty());
    }

    #[test]
    fn a_stall_of_the_process_brings_no_long_rest() {
        let (mut rests, service, start) = (Rests::default(), Name::new("", "web"), Instant::now());
        rests.planned(&service, Duration::from_secs(60), start);
        assert!(!rests.puts_off(&service, start + LONGEST));
    }
}

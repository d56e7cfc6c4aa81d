//! Spaces the plans of a Service that is costly to plan. Its changes are then written together,
//! and its churn leaves the controller time for the other Services.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::Name;

/// A quicker plan needs no cooldown.
const COSTLY: Duration = Duration::from_millis(10);
/// A cooldown is this many times as long as the plan before it.
const TIMES: u32 = 4;
const LONGEST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct PlanThrottle(HashMap<Name, Cooldown>);

struct Cooldown {
    until: Instant,
    has_put_off_a_plan: bool,
}

impl PlanThrottle {
    pub fn planned(&mut self, service: &Name, cost: Duration, now: Instant) {
        if cost >= COSTLY {
            let until = now + LONGEST.min(cost * TIMES);
            self.0.insert(service.clone(), Cooldown { until, has_put_off_a_plan: false });
        } else {
            self.0.remove(service);
        }
    }

    /// If so, [`Self::end`] will give the Service back.
    pub fn puts_off(&mut self, service: &Name, now: Instant) -> bool {
        let cooldown = self.0.get_mut(service).filter(|cooldown| now < cooldown.until);
        cooldown.map(|cooldown| cooldown.has_put_off_a_plan = true).is_some()
    }

    /// Ends the cooldowns that are over, and returns the Services that they have put off.
    pub fn end(&mut self, now: Instant) -> Vec<Name> {
        let over = self.0.extract_if(|_, cooldown| cooldown.until <= now);
        over.filter_map(|(name, cooldown)| cooldown.has_put_off_a_plan.then_some(name)).collect()
    }

    pub fn put_off(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().filter_map(|(name, cooldown)| cooldown.has_put_off_a_plan.then_some(name))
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
        let (mut throttle, start) = (PlanThrottle::default(), Instant::now());
        let after = |millis| start + Duration::from_millis(millis);
        for (service, millis) in [(&small, 1), (&large, 30), (&quiet, 30)] {
            throttle.planned(service, Duration::from_millis(millis), start);
        }
        assert!(!throttle.puts_off(&small, start));
        assert!(throttle.puts_off(&large, start) && throttle.puts_off(&large, after(119)));
        assert_eq!(throttle.end(after(119)), []);
        assert_eq!(throttle.end(after(120)), [large]);
        assert!(throttle.is_empty());
    }

    #[test]
    fn a_stall_of_the_process_brings_no_long_cooldown() {
        let (mut throttle, service, start) =
            (PlanThrottle::default(), Name::new("", "web"), Instant::now());
        throttle.planned(&service, Duration::from_secs(60), start);
        assert!(!throttle.puts_off(&service, start + LONGEST));
    }
}

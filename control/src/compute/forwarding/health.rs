//! Fits a Service's health check to its forwarding.

use sidelane_api::config::{Network, Service};
use sidelane_api::key;
use sidelane_api::validate;

use crate::model::{Reason, Warning, keys};

/// Takes out a check that the dataplane would refuse, so that the Service is still forwarded.
pub fn fit(service: &mut Service, network: &Network, warnings: &mut Vec<Warning>) {
    let problems = validate::health_check(service, network);
    warnings.extend(problems.iter().map(|problem| {
        let cause = format_args!("{} is not run: {}", keys::HEALTH_CHECK, problem.cause);
        // What has no key of the check's own is the lack of a source.
        if *problem.key == *key!(health_check) {
            let remedy = format_args!("give its agent --address {}=ADDRESS/LENGTH", network.name);
            Warning::new(Reason::BalancerCannotServe, cause, remedy)
        } else {
            Warning::new(Reason::InvalidAnnotation, cause, &problem.remedy)
        }
    }));
    if !problems.is_empty() {
        service.health_check = None;
    }
}

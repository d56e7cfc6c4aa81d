//! Fits a Service's health check to its forwarding.

use sidelane_api::config::{Network, Service};
use sidelane_api::key;
use sidelane_api::validate;

use crate::model::{Notice, Reason, keys};

/// Takes out a check that the dataplane would refuse, so that the Service is still forwarded.
pub fn fit(service: &mut Service, network: &Network, notices: &mut Vec<Notice>) {
    let problems = validate::health_check(service, network);
    notices.extend(problems.iter().map(|problem| {
        let cause = format_args!("{} is not run: {}", keys::HEALTH_CHECK, problem.cause);
        // What has no key of the check's own is the lack of a source.
        if *problem.key == *key!(health_check) {
            let remedy = format_args!("give its agent --address {}=ADDRESS/LENGTH", network.name);
            Notice::new(Reason::BalancerCannotServe, cause, remedy)
        } else {
            Notice::new(Reason::InvalidAnnotation, cause, &problem.remedy)
        }
    }));
    if !problems.is_empty() {
        service.health_check = None;
    }
}

//! Withholds the egress of a Service whose backends' packets an older one could claim too.

use std::collections::{BTreeMap, BTreeSet};

use sidelane_api::config::{Egress, Network, Service};
use sidelane_api::{key, validate};

use super::admitted::Admitted;
use crate::index::Index;
use crate::model::{Name, Reason, Warning, keys};

/// What each such Service asked for, and why it doesn't get that. It still takes its clients.
pub type Withheld = BTreeMap<Name, (Egress, Warning)>;

/// Decides afresh for all Services, and gives those that it has changed.
pub fn settle(
    index: &Index,
    networks: &[Network],
    services: &mut Admitted,
    withheld: &mut Withheld,
) -> BTreeSet<Name> {
    let before = std::mem::take(withheld);
    for (name, (egress, _)) in &before {
        services.set_egress(name, Some(egress.clone()));
    }
    loop {
        let mut dialling: Vec<(&Name, &Service)> =
            services.iter().filter(|(_, it)| it.egress.is_some()).collect();
        dialling.sort_by_cached_key(|(name, _)| index.services.get(name).map(|it| it.seniority()));
        let problems = validate::ambiguous_egress(networks, dialling.iter().map(|it| it.1));
        let later = |problem: validate::Problem| {
            Some((dialling[problem.key.item_of(key!(services))?.0].0.clone(), problem))
        };
        let refused: BTreeMap<_, _> = problems.into_iter().filter_map(later).collect();
        if refused.is_empty() {
            break;
        }
        for (name, problem) in refused {
            let cause = format_args!("{} is not served: {}", keys::EGRESS, problem.cause);
            let warning = Warning::new(Reason::BalancerCannotServe, cause, problem.remedy);
            withheld
                .extend(services.set_egress(&name, None).map(|egress| (name, (egress, warning))));
        }
    }
    let [had, has] = [&before, &*withheld].map(|it| BTreeSet::from_iter(it.keys().cloned()));
    &had ^ &has
}

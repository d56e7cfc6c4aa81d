//! Sorts a service's backends by where they stand.

use std::collections::BTreeMap;
use std::net::IpAddr;

use sidelane_api::config::{self, Locality, LocalityPolicy};

use super::pools::PoolBuilder;
use crate::snapshot::rendezvous::{Lot, MOST_MEMBERS};
use crate::snapshot::{Backend, BackendsByLocation, LocalBackends, Network, Picker};

impl PoolBuilder {
    pub(super) fn by_location(
        &mut self,
        config: &config::Service,
        rule: &Locality,
        network: &Network,
        backends: &[Backend],
    ) -> BackendsByLocation {
        let mut by_place = BTreeMap::<_, Vec<_>>::new();
        for backend in backends {
            if let Some(place) = config.backends[backend.position].topology.get(&rule.key) {
                by_place.entry(place).or_default().push(backend);
            }
        }
        let here = network.config.topology.get(&rule.key).or(self.topology.get(&rule.key)).cloned();
        let is_ready = |member: &&Backend| member.takes_new_flows && member.is_ready(config);
        let members_here = here.as_ref().and_then(|here| by_place.get(here));
        let is_ready_here = members_here.is_some_and(|members| members.iter().any(is_ready));
        let locals = by_place.into_iter().filter_map(|(place, mut members)| {
            match rule.policy {
                LocalityPolicy::Prefer => members.retain(|member| member.takes_new_flows),
                LocalityPolicy::Require => keep_the_fittest(config, &mut members),
            }
            (!members.is_empty()).then(|| (place.clone(), self.locals(config, members)))
        });
        BackendsByLocation { here, is_ready_here, locals: locals.collect() }
    }

    /// `members` are in the order of their names.
    fn locals(&mut self, config: &config::Service, mut members: Vec<&Backend>) -> LocalBackends {
        let pool =
            (members.len() > MOST_MEMBERS).then(|| self.pool(config, members.iter().copied()));
        members.sort_unstable_by_key(|member| member.id);
        let lot = |member: &&Backend| {
            Lot::new(self.hash_seed, &member.name, share(config, &members, member))
        };
        LocalBackends {
            ids: members.iter().map(|member| member.id).collect(),
            picker: match pool {
                Some(pool) => Picker::Tables(Box::new(pool)),
                None => Picker::Lots(members.iter().map(lot).collect()),
            },
        }
    }
}

/// Whether a VIP's traffic should come to this balancer rather than to another replica.
pub fn attracts(config: &config::Service, places: &[BackendsByLocation], vip: IpAddr) -> bool {
    let binds = |rule: &Locality| {
        rule.external && rule.policy == LocalityPolicy::Require && rule.covers(vip)
    };
    config.locality.iter().zip(places).all(|(rule, places)| !binds(rule) || places.is_ready_here)
}

/// Under `require` a place is on its own: its draining backends serve while it has no ready one,
/// whatever the other places have.
fn keep_the_fittest(config: &config::Service, members: &mut Vec<&Backend>) {
    members.retain(|it| !it.is_down && it.has_weight(config));
    if members.iter().any(|it| it.is_ready(config)) {
        members.retain(|it| it.is_ready(config));
    }
}

/// A member's part of its group's weight.
fn share(config: &config::Service, members: &[&Backend], member: &Backend) -> f64 {
    let own = &config.backends[member.position];
    let all = members.iter().map(|other| &config.backends[other.position]);
    let of_group = all.filter(|other| other.group == own.group).map(|it| f64::from(it.weight()));
    f64::from(config.group_weight(own.group.as_deref())) * f64::from(own.weight())
        / of_group.sum::<f64>()
}

//! What `show owners` lists.

use std::net::IpAddr;

use sidelane_api::messages::{OwnerRole, OwnerRow, OwnerState, ReplicaName};

use super::membership::{LACKS_FLOWS, Membership};
use super::seat::{Purpose, Seat, Tenure};
use crate::snapshot::Network;

pub fn of(network: &Network, member: &Membership, own_name: &str) -> Vec<OwnerRow> {
    let own = ReplicaName { name: own_name.into(), mac: network.mac.mac() };
    let row = |address, role, state, reason: Option<&str>| OwnerRow {
        network: network.config.name.clone(),
        address,
        role,
        state,
        owners: Vec::new(),
        standby: Vec::new(),
        reason: reason.map(Into::into),
    };
    let elected = |(&address, seat): (&IpAddr, &Seat)| {
        let role = match seat.offer.purpose {
            Purpose::Vip | Purpose::FullNatVip => OwnerRole::Vip,
            Purpose::NatSource => OwnerRole::Nat,
            Purpose::Gateway => OwnerRole::Gateway,
            Purpose::Route => return None,
        };
        let defers = member.is_behind && !seat.tenure.answers();
        let obstacle = member.obstacle.or(defers.then_some(LACKS_FLOWS));
        let state = match seat.tenure {
            Tenure::Sole | Tenure::Contested => OwnerState::Owner,
            _ if obstacle.is_some() || member.ceded.contains(&address) => OwnerState::Withdrawn,
            _ if seat.is_listening => OwnerState::Listening,
            _ => OwnerState::Standby,
        };
        let mut row =
            row(address, role, state, obstacle.or(member.impaired.get(&address).copied()));
        let rivals = seat.rivals.iter().map(|&(rival, bid)| {
            let name = ReplicaName { name: member.election.name_of(rival).into(), mac: rival.mac };
            (name, bid.holds, bid.rank > 0)
        });
        let mut all: Vec<_> = rivals.collect();
        all.push((own.clone(), seat.tenure.holds(), obstacle.is_none()));
        all.sort_by_key(|(replica, ..)| replica.mac);
        for (replica, holds, is_able) in all {
            if holds {
                row.owners.push(replica);
            } else if is_able {
                row.standby.push(replica);
            }
        }
        Some(row)
    };
    let routed = |&vip: &IpAddr| match member.why_unannounced(vip) {
        None => OwnerRow {
            owners: vec![own.clone()],
            ..row(vip, OwnerRole::Vip, OwnerState::Announced, None)
        },
        reason => row(vip, OwnerRole::Vip, OwnerState::Withdrawn, reason),
    };
    member
        .routed
        .keys()
        .map(routed)
        .chain(member.election.seats().iter().filter_map(elected))
        .collect()
}

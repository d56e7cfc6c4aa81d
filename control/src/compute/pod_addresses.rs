//! Which pod has an address on a network, and where that pod stands.

use std::net::IpAddr;

use sidelane_api::config::Topology;

use crate::index::Index;
use crate::model::multus::Attachment;
use crate::model::network::ServiceNetwork;
use crate::model::pod::{Phase, Pod};

/// A pod's word that an address is its own.
#[derive(Clone, Copy)]
pub struct AddressClaim<'a> {
    pub pod: &'a Pod,
    pub attachment: &'a Attachment,
    pub address: IpAddr,
}

impl AddressClaim<'_> {
    /// Whether the pod's own annotation gave the address, and not its network's plugin.
    pub fn is_declared(&self) -> bool {
        self.attachment.addresses.is_empty()
    }
}

/// A pod's claims on all of its secondary networks. One that has ended keeps its annotation, but
/// not its addresses.
pub fn claims(pod: &Pod) -> impl Iterator<Item = AddressClaim<'_>> {
    let attachments = if pod.phase == Phase::Ended { &[] } else { pod.attachments() };
    attachments.iter().flat_map(move |attachment| {
        let addresses = pod.addresses_on(attachment).iter();
        addresses.map(move |&address| AddressClaim { pod, attachment, address })
    })
}

/// Those of a pod's claims that a ServiceNetwork believes.
pub fn claims_on<'a>(
    index: &'a Index,
    network: &'a ServiceNetwork,
    pod: &'a Pod,
) -> impl Iterator<Item = AddressClaim<'a>> {
    claims(pod).filter(|claim| {
        index.belongs_to(&claim.attachment.network, network) && network.believes(claim.address)
    })
}

/// Of the claims to one address, those that count: a plugin's report before a pod's own word, and
/// a pod that stays before one on its way out, whose address may have been given away already.
pub fn strongest(mut claims: Vec<AddressClaim>) -> Vec<AddressClaim> {
    let weakness = |claim: &AddressClaim| (claim.is_declared(), claim.pod.terminating);
    let least = claims.iter().map(weakness).min();
    claims.retain(|claim| Some(weakness(claim)) == least);
    claims.sort_by_key(|claim| &claim.pod.name);
    claims.dedup_by_key(|claim| &claim.pod.name);
    claims
}

/// Those of a node's labels that are asked for.
pub fn topology<'a>(
    index: &Index,
    node: Option<&str>,
    keys: impl Iterator<Item = &'a str>,
) -> Topology {
    keys.filter_map(|key| Some((key.into(), index.node_label(node?, key)?.into()))).collect()
}

//! A digest of one cluster's slices in the broker, which that cluster puts in its Lease.
//!
//! A cluster renews its Lease before it has noticed that the broker has lost its slices, and no
//! time bounds the gap. While the broker's slices don't add up to the inventory, some are still to
//! come.

use super::sources::{own, slice_id};
use super::view::View;
use crate::model::{digest, keys};

fn of(ids: impl Iterator<Item = String>) -> String {
    format!("{:016x}", ids.fold(0, |sum, id| digest(&[&id]).wrapping_add(sum)))
}

/// Of all that this cluster exports, whether or not it is in the broker yet.
pub fn exported(view: &View) -> String {
    let sources = view.exports.subjects().filter_map(|name| own(view, &name)?.ok());
    of(sources.flat_map(|source| source.slices).map(|exported| exported.id))
}

/// Of what the broker has from a cluster.
pub fn published(view: &View, cluster: &str) -> String {
    let its =
        view.published.iter().filter(|it| it.slice.label(keys::SOURCE_CLUSTER) == Some(cluster));
    of(its.map(slice_id))
}

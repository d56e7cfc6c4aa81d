//! What east keeps of west's two slices while the broker is filled again.

use std::time::Duration;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::objects::{ClustersetSlice, Lease};
use super::peers::RENEWALS;
use super::view::{Update, View};
use super::{inventory, sources};
use crate::index::Change;
use crate::model::{joined, keys};
use crate::testing::{change, name};

struct East {
    view: View,
    /// In west's Lease.
    inventory: Option<String>,
    second: i64,
}

fn copy(namespace: &str, id: &str, exists: bool) -> Change<ClustersetSlice> {
    let name = name(&format!("{namespace}/shop-west-{id}"));
    let mut labels =
        json!({keys::OWNER: "shop", keys::EXPORTED_NAME: "shop", keys::SOURCE_CLUSTER: "west"});
    if namespace == "broker" {
        labels[keys::SOURCE_NAMESPACE] = "a".into();
    }
    let annotations = json!({keys::EXPORT_INFO: r#"{"version":1}"#});
    let metadata = json!({"name": &*name.name, "namespace": namespace, "labels": labels, "annotations": annotations});
    let slice = json!({"metadata": metadata, "addressType": "IPv4", "endpoints": []});
    change::<EndpointSlice, _>(&name, if exists { &slice } else { &Value::Null })
}

impl East {
    /// Just after the broker has lost its data.
    fn new() -> Self {
        let view = View::new("east".into(), Duration::from_secs(30));
        let mut east = Self { view, inventory: None, second: 0 };
        for id in ["1", "2"] {
            east.apply(Update::Slice(copy("a", id, true)));
            east.publish(id, true);
        }
        east.inventory = Some(inventory::published(&east.view, "west"));
        east.apply(Update::Published(Change::All(Default::default())));
        east
    }

    fn apply(&mut self, update: Update) {
        self.view.apply(update, Timestamp::from_second(self.second).unwrap());
    }

    fn publish(&mut self, id: &str, exists: bool) {
        self.apply(Update::Published(copy("broker", id, exists)));
    }

    /// The slices that east wants after both clusters have renewed their Leases so often.
    fn after(&mut self, renewals: u32) -> String {
        for cluster in ["west", "east"].repeat(renewals as usize) {
            self.second += 1;
            let renewed = Timestamp::from_second(self.second).unwrap();
            let lease = Lease {
                cluster: cluster.into(),
                renewed,
                term: None,
                inventory: self.inventory.clone(),
            };
            self.apply(Update::Lease(Change::One(name(cluster), Some(lease.into()))));
        }
        let slices = sources::of(&self.view, &name("shop")).into_iter().flat_map(|it| it.slices);
        let mut ids: Vec<_> = slices.map(|exported| exported.id).collect();
        ids.sort();
        joined(ids)
    }
}

#[test]
fn nothing_is_dropped_however_late_and_piecemeal_it_is_published_again() {
    let mut east = East::new();
    assert_eq!(east.after(10 * RENEWALS), "1, 2");
    for id in ["2", "1"] {
        east.publish(id, true);
        assert_eq!(east.after(0), "1, 2");
        assert_eq!(east.after(10 * RENEWALS), "1, 2");
    }
    east.publish("1", false);
    assert_eq!(east.after(0), "2");
}

#[test]
fn what_was_withdrawn_goes_whether_or_not_that_was_seen() {
    let mut east = East::new();
    east.publish("1", true);
    east.inventory = Some(inventory::published(&east.view, "west"));
    assert_eq!(east.after(RENEWALS), "1");

    let mut east = East::new();
    east.publish("1", true);
    east.publish("1", false);
    assert_eq!(east.after(1), "2");
}

#[test]
fn a_cluster_without_an_inventory_gets_one_term() {
    let mut east = East { inventory: None, ..East::new() };
    east.publish("1", true);
    assert_eq!(east.after(RENEWALS - 1), "1, 2");
    assert_eq!(east.after(1), "1");
}

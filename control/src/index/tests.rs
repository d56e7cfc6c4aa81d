//! A change marks the Services that it concerns, and no others.

use serde_json::{Value, json};

use super::addresses::Key;
use super::{Change, Update};
use crate::model::{joined, keys};
use crate::testing::{ApiKind, World, annotated};

fn world() -> World {
    let mut world = World::new(json!({"namespaceSelector": {"matchLabels": {"may": "yes"}}}));
    for (at, name) in ["a/web", "a/db", "b/web", "c/web"].into_iter().enumerate() {
        world.service(name, json!({}));
        world.pod(&format!("{name}-0"), &format!("10.1.0.1{at}"), json!({}));
    }
    world.index.take_dirty();
    world
}

fn dirty(world: &mut World) -> String {
    joined(world.index.take_dirty().services)
}

#[test]
fn a_pod_concerns_the_services_that_select_it_before_or_after() {
    let mut world = world();
    world.patch(ApiKind::Pod, "web-0", json!({"status": {"conditions": []}}));
    assert_eq!(dirty(&mut world), "a/web");
    world.patch(ApiKind::Pod, "web-0", json!({"metadata": {"labels": {"app": "db"}}}));
    assert_eq!(dirty(&mut world), "a/db, a/web");
    world.patch(ApiKind::Pod, "web-0", annotated(json!({"unread": "by us"})));
    assert_eq!(dirty(&mut world), "");
}

#[test]
fn an_address_concerns_those_who_name_it() {
    let mut world = world();
    world.pod("b/unselected-0", "10.1.0.11", json!({}));
    assert_eq!(dirty(&mut world), "a/db");
    world.service("b/new", json!({"spec": {"clusterIPs": ["10.1.0.10"]}}));
    assert_eq!(dirty(&mut world), "a/web, b/new");
    world.patch(ApiKind::Network, "/lan", json!({"status": {"balancerAddresses": ["10.1.0.12"]}}));
    assert_eq!(dirty(&mut world), "b/web");
}

#[test]
fn a_networks_usage_and_a_reports_renewal_concern_no_service() {
    let mut world = world();
    world.patch(ApiKind::Network, "/lan", json!({"status": {"poolUsage": "3/16"}}));
    assert_eq!(dirty(&mut world), "");
    for is_news in [true, false] {
        world.balancer("lb", "10.1.0.2/24", json!({}));
        assert_eq!(world.index.take_dirty().addressing, is_news);
    }
    world.add_network(json!({"mtu": 9000}));
    assert_eq!(dirty(&mut world), "a/db, a/web, b/web, c/web");
}

#[test]
fn a_namespace_concerns_its_services_when_its_admission_changes() {
    let mut world = world();
    for (labels, marked) in [(json!({"other": "1"}), ""), (json!({"may": "yes"}), "c/web")] {
        world.patch(ApiKind::Namespace, "/c", json!({"metadata": {"labels": labels}}));
        assert_eq!(dirty(&mut world), marked);
    }
}

#[test]
fn a_service_that_goes_concerns_the_pods_at_its_gate() {
    let mut world = world();
    let gated = json!({"spec": {"readinessGates": [{"conditionType": keys::CONFIGURED}]}});
    world.pod("web-1", "10.1.0.20", gated);
    world.index.take_dirty();
    world.patch(ApiKind::Service, "web", Value::Null);
    assert_eq!(joined(world.index.take_dirty().pods), "a/web-1");
}

#[test]
fn a_fresh_list_ends_what_it_lacks() {
    let mut world = world();
    for is_first in [true, false] {
        assert_eq!(world.index.apply(Update::Pod(Change::All(Default::default()))), is_first);
    }
    assert_eq!(dirty(&mut world), "a/db, a/web, b/web, c/web");
    assert!(world.index.uses.of(Key::Address([10, 1, 0, 10].into())).is_empty());
}

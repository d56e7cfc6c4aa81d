use serde_json::{Value, json};

use crate::compute::forwarding::{self, NetworkBinding};
use crate::model::joined;
use crate::model::keys::MODE;
use crate::testing::{ApiKind, World, annotated, assert_has, name};

fn with_two_replicas(spec: Value) -> World {
    let mut world = World::new(spec);
    world.balancer("one", "10.1.0.2/24", json!({}));
    world.balancer("two", "10.1.0.3/24", json!({}));
    world.service("direct", json!({}));
    world
}

fn sources(world: &mut World) -> String {
    world.settle();
    let network = world.index.networks.get(&name("/lan")).unwrap();
    joined(forwarding::network(network, &NetworkBinding::default()).nat_addresses)
}

#[test]
fn each_replica_gets_a_free_address_that_outlasts_it_and_the_controller() {
    let mut world = with_two_replicas(json!({}));
    world.pod("b/any-0", "10.1.0.206", json!({}));
    assert_eq!(sources(&mut world), "");
    world.service("nat", annotated(json!({MODE: "full-nat"})));
    assert_eq!(sources(&mut world), "10.1.0.205, 10.1.0.207");
    assert_eq!(world.network_status()["poolUsage"], "4/16");

    world.patch(ApiKind::Lease, "one", Value::Null);
    world.patch(ApiKind::Lease, "two", Value::Null);
    world.add_network(json!({"vipPools": ["10.1.9.0/28"]}));
    world.settle();
    world.restart();
    world.balancer("three", "10.1.0.4/24", json!({}));
    assert_eq!(sources(&mut world), "10.1.0.205, 10.1.0.207");
    world.add_network(json!({"natPools": ["10.1.0.240-10.1.0.241"]}));
    assert_eq!(sources(&mut world), "10.1.0.240, 10.1.0.241");
}

#[test]
fn a_pool_that_has_no_address_for_it_is_told_of() {
    for pool in ["192.0.2.0/28", "10.1.0.192/31"] {
        let mut world = with_two_replicas(json!({"vipPools": [pool]}));
        world.service("nat", annotated(json!({MODE: "full-nat"})));
        assert_eq!(sources(&mut world), "");
        assert_has(world.events("nat"), "NatSourceMissing");
        assert_has(world.network_status(), "give it natPools");
        assert!(world.events("direct").is_empty());
        world.patch(ApiKind::Service, "direct", Value::Null);
        assert_eq!(sources(&mut world), if pool.starts_with("10.") { "10.1.0.192" } else { "" });
    }
}

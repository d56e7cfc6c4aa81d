use serde_json::{Value, json};

use crate::model::keys::{MODE, NETWORK, PROXY_NAME, READY, SELECTOR};
use crate::testing::{ApiKind, World, annotated, assert_has};

fn served() -> World {
    let mut world = World::new(json!({}));
    world.balancer("one", "10.1.0.2/24", json!({}));
    world.pod("web-0", "10.1.0.10", json!({}));
    world.service("web", json!({}));
    assert_has(world.condition("web", READY), "EndpointsReady");
    world
}

#[test]
fn a_service_is_ready_while_any_balancer_serves_it() {
    let mut world = served();
    let refusal = json!({"refusals": [{"message": "no source; give one", "whole": true, "services": ["a/web"]}]});
    world.balancer("two", "10.1.0.3/24", refusal);
    assert_has(world.condition("web", READY), "EndpointsReady");
    assert_has(world.events("web"), "BalancerCannotServe: no source");
    assert_eq!(
        world.network_status()["balancers"][0]["errors"],
        json!(["a/web: no source; give one"])
    );

    world.balancer("one", "10.1.0.2/24", json!({"serving": false, "outage": "link down; mend it"}));
    assert_has(
        world.condition("web", READY),
        "NotServed: no balancer serves the Service: no source",
    );
    world.patch(ApiKind::Lease, "two", Value::Null);
    assert_has(world.condition("web", READY), "ServiceNetwork lan: link down");
    world.patch(ApiKind::Lease, "one", Value::Null);
    assert_has(world.condition("web", READY), "start one");
    let status = world.network_status();
    assert_eq!(
        (&status["servingBalancers"], &status["conditions"][1]["status"]),
        (&json!(0), &json!("False"))
    );
}

#[test]
fn a_replica_that_comes_and_a_restart_rewrite_no_service() {
    let mut world = served();
    world.balancer("two", "10.1.0.3/24", json!({"serving": false, "outage": "starting; wait"}));
    assert_eq!(world.settle(), 1);
    world.patch(ApiKind::Service, "web", annotated(json!({MODE: "nonsense"})));
    world.settle();
    world.restart();
    assert_eq!(world.settle(), 0);
}

#[test]
fn each_mistake_has_an_event_while_it_lasts_and_one_for_its_end() {
    let labels = |proxy: Value| json!({"labels": {PROXY_NAME: proxy}});
    let misspelt =
        json!({"labels": null, "annotations": {NETWORK: null, "sidelane.io/netwrok": "lan"}});
    for (metadata, words) in [
        (json!({"annotations": {SELECTOR: "app=wbe"}}), "NoPodSelected: the selector app=wbe"),
        (json!({"annotations": {"sidelane/mode": "dsr"}}), "write sidelane.io/mode"),
        (json!({"annotations": {NETWORK: null}}), "names no network"),
        (misspelt, "sidelane.io/netwrok"),
        (labels(json!("Sidelane")), "`Sidelane`"),
        (labels(json!("cilium")), "`cilium`"),
    ] {
        let mut world = served();
        let right = world.get(ApiKind::Service, "web")["metadata"].clone();
        world.patch(ApiKind::Service, "web", json!({"metadata": metadata}));
        world.settle();
        world.wait(10);
        let told = world.events("web");
        assert_has(&told, words);
        // As the API server does after an hour.
        told.keys().for_each(|event| world.patch(ApiKind::Event, event, Value::Null));
        assert_eq!(world.events("web"), told);

        world.patch(ApiKind::Service, "web", json!({"metadata": {"annotations": null}}));
        world.patch(ApiKind::Service, "web", json!({"metadata": right}));
        let after = world.events("web");
        assert_eq!(after.len(), told.len());
        assert!(
            after
                .values()
                .all(|it| it.starts_with("Resolved") && it.ends_with("no mistake remains")),
            "{after:?}"
        );
    }
}

#[test]
fn pods_that_follow_their_service_at_once_bring_no_event() {
    let mut world = served();
    world.service("late", json!({}));
    world.settle();
    world.wait(9);
    world.settle();
    world.pod("late-0", "10.1.0.11", json!({}));
    world.wait(60);
    assert!(world.events("late").is_empty());
}

use serde_json::{Value, json};

use crate::compute::pod_setup::waits_at_the_gate;
use crate::model::configured::Configured;
use crate::model::keys::{ADDRESSES, CONFIGURED, NETWORK, NETWORK_STATUS, SELECTOR, VALID};
use crate::testing::{ApiKind, World, annotated, assert_has, attached, merged, name};

fn by_hand() -> Value {
    annotated(json!({SELECTOR: null}))
}

#[test]
fn the_default_subnets_are_the_ipams_or_else_the_balancers() {
    let mut world = World::new(json!({"podSubnets": null}));
    world.service("web", json!({}));
    for (pod, address) in [("web-0", "10.1.0.10"), ("web-1", "10.1.0.100"), ("web-2", "10.9.0.1")] {
        world.pod(pod, address, json!({}));
    }
    assert_has(world.network_status(), "set podSubnets");
    world.balancer("lb", "", json!({"addresses": []}));
    assert_eq!(world.backends("web"), "");
    assert_has(world.condition("web", VALID), "set podSubnets");

    world.balancer("lb", "10.1.0.2/24", json!({}));
    assert_eq!(world.backends("web"), "web-0, web-1");
    world.patch(ApiKind::Lease, "lb", Value::Null);
    assert_eq!(world.backends("web"), "web-0, web-1");

    let config = json!({"ipam": {"type": "whereabouts", "range": "10.1.0.10-10.1.0.99/24"}});
    world.patch(ApiKind::Attachment, "a/lan", json!({"spec": {"config": config.to_string()}}));
    assert_eq!(world.backends("web"), "web-0");
    assert_has(world.condition("web", VALID), "10.1.0.100 of web-1 is outside the IPAM ranges");

    world.add_network(json!({"podSubnets": ["10.9.0.0/24"]}));
    assert_eq!(world.backends("web"), "web-2");
}

#[test]
fn no_endpoint_is_what_the_network_or_another_namespace_has() {
    let spec = json!({
        "podSubnets": ["10.0.0.0/8"], "natPools": ["10.1.0.3/32"],
        "routes": [{"to": "0.0.0.0/0", "via": "10.1.0.1"}],
    });
    for (address, what) in [
        ("10.1.0.1", "a gateway"),
        ("10.1.0.2", "a balancer's address"),
        ("10.1.0.3", "a balancer's NAT address"),
        ("10.1.0.4", "in use by a pod of another namespace"),
        ("10.1.0.192", "a VIP"),
        ("10.96.9.9", "a VIP"),
    ] {
        let mut world = World::new(spec.clone());
        world.balancer("lb", "10.1.0.2/24", json!({}));
        world.pod("b/victim-0", "10.1.0.4", json!({}));
        world.service("b/victim", json!({"spec": {"clusterIPs": ["10.96.9.9"]}}));
        world.settle();
        world.pod("reported-0", address, json!({}));
        world.pod("declared-0", "", annotated(json!({ADDRESSES: address})));
        world.endpoints("written", &[address]);
        for (service, patch) in
            [("reported", json!({})), ("declared", json!({})), ("written", by_hand())]
        {
            world.service(service, patch);
            assert_eq!(world.backends(service), "", "{service} {address}");
            assert_has(world.condition(service, VALID), &format!(" is {what};"));
        }
        assert_eq!(world.backends("b/victim"), "victim-0");
    }
}

#[test]
fn an_endpoint_goes_when_its_address_becomes_a_vip_and_returns_after() {
    let mut world = World::new(json!({}));
    world.endpoints("x", &["10.1.0.200"]);
    world.service("x", by_hand());
    assert_has(world.condition("x", VALID), "Valid: ");
    world.service("y", json!({"spec": {"loadBalancerIP": "10.1.0.200"}}));
    assert_has(world.condition("x", VALID), "is a VIP");
    world.patch(ApiKind::Service, "y", Value::Null);
    assert_has(world.condition("x", VALID), "Valid: ");
}

#[test]
fn an_address_stays_with_the_pod_that_had_it_until_that_one_leaves() {
    let mut world = World::new(json!({}));
    world.index.apply(crate::index::Update::Pod(crate::index::Change::All(Default::default())));
    world.pod("b/web-0", "10.1.0.5", json!({}));
    world.wait(1);
    world.pod("a/web-0", "10.1.0.6", json!({}));
    for service in ["a/web", "b/web"] {
        world.service(service, json!({}));
    }
    world.patch(ApiKind::Pod, "b/web-0", attached(json!({"ips": ["10.1.0.6"]})));
    assert_eq!([world.backends("a/web"), world.backends("b/web")], ["web-0", ""]);
    world.patch(
        ApiKind::Pod,
        "a/web-0",
        json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}),
    );
    assert_eq!([world.backends("a/web"), world.backends("b/web")], ["", "web-0"]);
    assert_has(world.condition("b/web", VALID), "Valid: ");
}

#[test]
fn another_namespaces_mac_is_never_sent_to_and_another_networks_address_is_free() {
    let (mut world, mac) = (World::new(json!({})), "02:00:00:00:00:0a");
    world.pod("b/victim-0", "", attached(json!({"mac": mac})));
    world.pod("b/elsewhere-0", "", attached(json!({"name": "b/wan", "ips": ["10.1.0.7"]})));
    world.pod("web-0", "", attached(json!({"mac": mac})));
    world.pod("web-1", "", attached(json!({"mac": mac, "ips": ["10.1.0.7"]})));
    world.service("web", json!({}));
    let [backend] = &world.forwarded("web").backends[..] else { panic!() };
    assert_eq!((backend.identity(), backend.mac), ("web-1".into(), None));
    assert_has(world.condition("web", VALID), &format!("{mac} of web-0"));
}

#[test]
fn a_new_pod_that_a_service_cannot_use_waits_at_its_gate() {
    let gated = json!({"spec": {"readinessGates": [{"conditionType": CONFIGURED}]}});
    let elsewhere = attached(json!({"name": "a/wan"}));
    let starting = json!({"metadata": {"annotations": {NETWORK_STATUS[0]: ""}}, "status": {"phase": "Pending"}});
    let passed = json!({"status": {"conditions": [{"type": CONFIGURED, "status": "True", "reason": "SetUpByNode"}]}});
    let named = json!({"spec": {"ports": [{"port": 80, "targetPort": "http"}]}});
    for (service, pod, words) in [
        (json!({}), json!({}), None),
        (json!({}), elsewhere.clone(), Some("not attached")),
        (json!({"spec": {"clusterIP": "None"}}), elsewhere.clone(), Some("not attached")),
        (annotated(json!({NETWORK: "lna"})), json!({}), Some("not attached")),
        (json!({}), starting, Some("not on the network yet")),
        (json!({}), attached(json!({"ips": ["10.9.0.1"]})), Some("podSubnets")),
        (named, json!({}), Some("port named http")),
        (json!({}), merged(elsewhere.clone(), passed), None),
        (annotated(json!({SELECTOR: "app=other"})), elsewhere, None),
    ] {
        let mut world = World::new(json!({}));
        world.service("web", service);
        world.pod("web-0", "10.1.0.5", merged(gated.clone(), pod));
        let waits = waits_at_the_gate(&world.index, world.index.pods.get(&name("web-0")).unwrap());
        assert_has(&waits, words.unwrap_or("[]"));
        let lines = waits.into_iter().chain(["dsr 10.1.0.200 on net2 ()".into()]).collect();
        assert_eq!(Configured::Lines(lines).holds(), words.is_none());
    }
}

#[test]
fn a_pods_teids_are_refused_by_name() {
    let mut world = World::new(json!({}));
    world.service("upf", json!({}));
    world.pod("upf-0", "10.1.0.10", annotated(json!({"sidelane.io/teids": "0-255"})));
    assert_has(world.events("upf"), "sidelane.io/teids of pod upf-0");
}

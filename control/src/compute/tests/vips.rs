use serde_json::{Value, json};

use crate::model::keys::{GRANTED, NETWORK, PROXY_NAME, RECORD, VALID, VIPS};
use crate::testing::{ApiKind, World, annotated, assert_has};

fn asking(address: &str) -> Value {
    annotated(json!({VIPS: address}))
}

fn add(world: &mut World, service: &str) -> String {
    world.service(service, json!({}));
    world.vips(service)
}

#[test]
fn no_address_that_is_in_use_is_granted() {
    let routes = json!([{"to": "0.0.0.0/0", "via": "10.1.0.193"}]);
    let mut world = World::new(json!({"routes": routes, "natPools": ["10.1.0.194/32"]}));
    world.pod("b/any-0", "10.1.0.192", json!({}));
    world.balancer("lb", "10.1.0.195/24", json!({}));
    assert_eq!(add(&mut world, "web"), "10.1.0.196");
    for (host, what) in [(192, "a pod's"), (193, "a gateway"), (194, "NAT"), (195, "a balancer's")]
    {
        let service = format!("s{host}");
        world.service(&service, asking(&format!("10.1.0.{host}")));
        assert_eq!(world.vips(&service), "");
        assert_has(world.condition(&service, VALID), what);
    }
    world.patch(ApiKind::Pod, "b/any-0", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!(world.vips("s192"), "10.1.0.192");
}

#[test]
fn no_slip_moves_a_vip() {
    let slips = [
        (ApiKind::Network, "/lan", json!({"spec": {"vipPools": ["10.1.9.192/28"]}})),
        (ApiKind::Network, "/lan", json!({"spec": {"vipPools": ["fd00::/120"]}})),
        (ApiKind::Network, "/lan", json!({"spec": {"vipPools": []}})),
        (ApiKind::Network, "/lan", json!({"spec": {"natPools": ["10.1.0.192/28"]}})),
        (ApiKind::Network, "/lan", json!({"spec": {"namespaces": ["typo"]}})),
        (ApiKind::Network, "/lan", json!({"spec": {"attachments": ["a/lna"]}})),
        (ApiKind::Network, "/lan", Value::Null),
        (ApiKind::Service, "y", json!({"metadata": {"labels": {PROXY_NAME: "sidelan"}}})),
        (ApiKind::Service, "y", annotated(json!({NETWORK: null, "sidelane.oi/network": "lan"}))),
    ];
    for (at, (kind, name, slip)) in slips.into_iter().enumerate() {
        let mut world = World::new(json!({}));
        let before = ["z", "y"].map(|service| add(&mut world, service));
        let right = world.get(kind, name).clone();
        world.patch(kind, name, slip);
        assert!(!world.condition("y", VALID).starts_with("Valid"), "{at}");
        if at < 4 {
            assert_eq!(world.vips("y"), before[1]);
            assert_has(world.forwarded("y").vips, &before[1]);
        }
        world.restart();
        add(&mut world, "newcomer");
        let undo = json!({"metadata": {"annotations": {"sidelane.oi/network": null}}, "spec": {"natPools": null}});
        world.patch(kind, name, json!({"metadata": right["metadata"], "spec": right["spec"]}));
        world.patch(kind, name, undo);
        assert_eq!(["z", "y"].map(|service| world.vips(service)), before, "{at}");
        assert!(world.condition("y", VALID).starts_with("Valid"), "{at}");
    }
}

#[test]
fn freed_vips_rest_in_order_and_over_a_restart() {
    let mut world = World::new(json!({"vipPools": ["10.1.0.10-10.1.0.13"]}));
    assert_eq!(
        ["a", "b", "c"].map(|it| add(&mut world, it)),
        ["10.1.0.10", "10.1.0.11", "10.1.0.12"]
    );
    for service in ["c", "a"] {
        world.patch(ApiKind::Service, service, Value::Null);
        world.settle();
    }
    world.restart();
    let later = ["d", "e", "f", "g"].map(|it| add(&mut world, it));
    assert_eq!(later, ["10.1.0.13", "10.1.0.12", "10.1.0.10", ""]);
    assert_eq!(world.network_status()["poolUsage"], "4/4");
}

#[test]
fn restricted_pools_are_for_their_namespaces_or_on_request() {
    let mut world = World::new(json!({"restrictedPools": [
        {"addresses": ["10.1.0.192-10.1.0.193"], "namespaces": ["b"]},
        {"addresses": ["10.1.0.194/31"], "onRequest": true},
    ]}));
    assert_eq!(["a/x", "b/x"].map(|it| add(&mut world, it)), ["10.1.0.196", "10.1.0.192"]);
    world.service("a/theirs", asking("10.1.0.193"));
    assert_has(world.condition("a/theirs", VALID), "AddressNotGranted");
    world.service("a/asks", asking("10.1.0.195"));
    assert_eq!(world.vips("a/asks"), "10.1.0.195");
    assert_eq!(["b/y", "b/z"].map(|it| add(&mut world, it)), ["10.1.0.193", "10.1.0.197"]);
}

#[test]
fn a_namespace_selector_replaces_the_default_and_follows_the_labels() {
    let selector =
        json!({"matchExpressions": [{"key": "team", "operator": "In", "values": ["5g"]}]});
    let mut world = World::new(json!({"namespaces": null, "namespaceSelector": selector}));
    assert_eq!(["a/x", "c/x"].map(|it| add(&mut world, it)), ["", ""]);
    world.patch(ApiKind::Namespace, "/c", json!({"metadata": {"labels": {"team": "5g"}}}));
    assert_eq!(["a/x", "c/x"].map(|it| world.vips(it)), ["", "10.1.0.192"]);
    world.patch(ApiKind::Namespace, "/c", json!({"metadata": {"labels": null}}));
    assert_has(world.condition("c/x", VALID), "NetworkNotGranted");
}

#[test]
fn the_released_record_becomes_data_which_then_stands_alone() {
    let sentence = "ServiceNetwork lan grants 10.1.0.200, 10.1.0.205";
    let condition = json!({
        "type": GRANTED, "status": "True", "reason": "FromPool", "message": sentence,
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    });
    let status =
        json!({"conditions": [condition], "loadBalancer": {"ingress": [{"ip": "10.1.0.205"}]}});
    let mut world = World::new(json!({}));
    world.service("older", asking("10.1.0.200"));
    world.wait(1);
    world.service("web", json!({"spec": {"externalIPs": ["10.1.0.200"]}, "status": status}));
    let data = r#"{"version":1,"grant":{"network":"lan","addresses":["10.1.0.200","10.1.0.205"]}}"#;
    assert_eq!(world.condition("web", RECORD), format!("Recorded: {data}"));
    assert_eq!(world.condition("web", GRANTED), format!("FromPool: {sentence}"));

    let mut conditions = world.get(ApiKind::Service, "web")["status"]["conditions"].clone();
    conditions.as_array_mut().unwrap().retain(|it| it["type"] == RECORD);
    world.patch(
        ApiKind::Service,
        "web",
        json!({"status": {"conditions": conditions, "loadBalancer": null}}),
    );
    world.restart();
    assert_eq!([world.vips("web"), world.vips("older")], ["10.1.0.205", ""]);
}

#[test]
fn bgp_announces_a_cluster_ip_only_from_a_pool() {
    let bgp = json!({"localASN": 1, "peers": [{"address": "10.1.0.1", "asn": 2}]});
    let mut world = World::new(json!({"announce": "bgp", "bgp": bgp}));
    world.service("web", json!({}));
    world.service("plain", json!({"spec": {"type": "ClusterIP", "loadBalancerClass": null}}));
    let web = world.forwarded("web");
    assert_eq!((web.vips.len(), &web.unannounced[..]), (2, &web.vips[..1]));
    assert_has(world.condition("plain", VALID), "not announced by BGP");
    world.add_network(
        json!({"restrictedPools": [{"addresses": ["10.96.0.0/16"], "onRequest": true}]}),
    );
    assert!(world.forwarded("web").unannounced.is_empty());
    assert_has(world.condition("plain", VALID), "Valid: ");
}

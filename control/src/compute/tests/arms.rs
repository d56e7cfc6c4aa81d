use serde_json::{Value, json};
use sidelane_api::config::BackendState;

use crate::compute::pod_setup::{for_pod, service_setup};
use crate::model::keys::{BACKEND_SETUP, EGRESS, MODE, READY, REPORT, VALID, VIP_NETWORK, VIPS};
use crate::model::{joined, keys};
use crate::setup::{VipRole, VipSetup};
use crate::testing::{ApiKind, World, annotated, assert_has, attached, merged, name};

/// The Service `web` has a pod on `lan`, and its VIP on `wan`.
fn two_arms() -> World {
    let mut world = World::new(json!({"gatewayAddresses": ["10.1.0.254"]}));
    world.add_vip_network("wan", json!({}));
    world.pod("web-0", "10.1.0.10", json!({}));
    world.service("web", annotated(json!({VIP_NETWORK: "wan"})));
    world
}

fn annotate(world: &mut World, annotations: Value) {
    world.patch(ApiKind::Service, "web", annotated(annotations));
}

fn setups(world: &mut World, pod: &str) -> Vec<VipSetup> {
    world.settle();
    let index = &world.index;
    let service = service_setup(index, index.services.get(&name("web")).unwrap()).unwrap();
    for_pod(index, index.pods.get(&name(pod)).unwrap(), &[&service]).vips
}

#[test]
fn a_vip_needs_the_grant_and_outlasts_its_loss() {
    let mut world = two_arms();
    assert_eq!(world.vips("web"), "192.0.2.1");
    let service = world.forwarded("web");
    assert_eq!(joined(service.network.iter().chain(&service.backend_network)), "wan, lan");

    world.add_vip_network("wan", json!({"backendNetworks": ["other"]}));
    assert_has(world.condition("web", VALID), "add lan to the spec.backendNetworks of wan");
    assert_has(world.condition("web", READY), "NotForwarded");
    assert_eq!(world.vips("web"), "");
    annotate(&mut world, json!({VIP_NETWORK: "wna"}));
    assert_has(world.condition("web", VALID), "UnknownNetwork: `wna`");
    world.add_vip_network("wan", json!({}));
    annotate(&mut world, json!({VIP_NETWORK: "wan"}));
    assert_eq!(world.vips("web"), "192.0.2.1");

    annotate(&mut world, json!({VIP_NETWORK: "lan"}));
    assert_eq!(world.vips("web"), "10.1.0.192");
    assert_eq!(world.forwarded("web").backend_network, None);
}

#[test]
fn only_full_nat_does_without_a_gateway_address() {
    let mut world = two_arms();
    world.add_network(json!({"gatewayAddresses": []}));
    assert_has(world.condition("web", VALID), "mode dsr needs an IPv4 gateway address on lan");
    assert_has(world.condition("web", READY), "NotForwarded");
    annotate(&mut world, json!({MODE: "full-nat"}));
    world.balancer("one", "10.1.0.2/24", json!({}));
    assert_has(world.condition("web", VALID), "every setting is honoured");
    assert_eq!(world.network_status()["natAddresses"], json!(["10.1.0.207"]));
}

#[test]
fn only_a_balancer_on_both_networks_serves_it() {
    let mut world = two_arms();
    let mut report = |holder: &str, networks: Value| {
        let report = json!({"networks": networks}).to_string();
        world.patch(ApiKind::Lease, holder, annotated(json!({REPORT: report})));
        world.condition("web", READY)
    };
    let up = json!({"serving": true});
    report("inner", json!({"lan": up}));
    assert_has(report("outer", json!({"wan": up})), "serves both ServiceNetworks wan and lan");
    let down = json!({"outage": "link down; mend it"});
    assert_has(report("both", json!({"lan": up, "wan": down})), "wan and lan: link down");
    assert_has(report("both", json!({"lan": up, "wan": up})), "EndpointsReady");
    let refusal = json!({"message": "a clash; move", "whole": true, "services": ["a/web"]});
    let refusing = json!({"serving": true, "refusals": [refusal]});
    assert_has(report("both", json!({"lan": refusing, "wan": up})), "the Service: a clash");
}

#[test]
fn a_vip_is_no_address_of_the_pods_network() {
    let mut world = two_arms();
    world.add_vip_network("wan", json!({"vipPools": ["10.1.0.10-10.1.0.11", "10.1.0.254/32"]}));
    assert_eq!(world.vips("web"), "10.1.0.11");
    world.pod("web-1", "10.1.0.11", json!({}));
    assert_eq!(world.backends("web"), "web-0");
    annotate(&mut world, json!({VIPS: "10.1.0.254"}));
    assert_has(world.condition("web", VALID), "on ServiceNetwork lan is a gateway");
}

#[test]
fn backends_and_clients_behind_the_balancer_go_through_its_gateway() {
    let mut world = two_arms();
    world.pod("web-0", "10.1.0.10", annotated(json!({BACKEND_SETUP: "node"})));
    world.pod("inner-0", "10.1.0.20", json!({}));
    world.pod("outer-0", "", attached(json!({"name": "edge/wan", "ips": ["192.0.2.70"]})));
    for (pod, is_behind) in [("web-0", true), ("inner-0", true), ("outer-0", false)] {
        let [_, setup] = &setups(&mut world, pod)[..] else { panic!("{pod}") };
        assert_eq!(setup.vip.to_string(), "192.0.2.1");
        assert_eq!(setup.transit.far_side.is_some(), is_behind, "{pod}");
        assert_eq!(matches!(setup.role, VipRole::Backend { .. }), pod == "web-0");
    }
}

#[test]
fn egress_comes_from_a_pooled_vip_and_is_set_up_even_under_full_nat() {
    let mut world = two_arms();
    world.pod("web-0", "10.1.0.10", annotated(json!({BACKEND_SETUP: "node"})));
    annotate(&mut world, json!({EGRESS: "198.51.100.7/24, 2001:db8::/32", MODE: "full-nat"}));
    let egress = world.forwarded("web").egress.unwrap();
    assert_eq!(
        (joined(egress.to), joined(egress.source)),
        ("198.51.100.0/24".into(), "192.0.2.1".into())
    );
    assert_has(world.condition("web", VALID), "2001:db8::/32 needs an IPv6 gateway address");
    assert_eq!(world.backends("web"), "web-0");
    let first =
        setups(&mut world, "web-0").into_iter().min_by_key(|it| it.transit.egress.is_empty());
    assert_has(first.unwrap().transit, "198.51.100.0/24");

    annotate(&mut world, json!({EGRESS: "10.0.0.0/8"}));
    assert_has(world.condition("web", VALID), "holds the cluster's own addresses");
    world.patch(ApiKind::Service, "web", json!({"spec": {"type": "ClusterIP"}}));
    assert_has(world.condition("web", VALID), "needs an IPv4 VIP from a pool");
    assert_eq!(world.forwarded("web").egress, None);
}

#[test]
fn a_pod_may_dial_out_before_it_is_ready_and_takes_no_client() {
    let mut world = two_arms();
    let starting = json!({"status": {"phase": "Pending", "conditions": []}});
    world.pod("web-1", "10.1.0.11", starting);
    assert_eq!(world.backends("web"), "web-0");
    annotate(&mut world, json!({EGRESS: "198.51.100.0/24"}));
    assert_eq!(world.backends("web"), "web-0, web-1");
    annotate(&mut world, json!({"sidelane.io/port-ranges": "udp/10000-20000"}));
    assert_eq!(world.backends("web"), "web-0, web-1");
    let backend = &world.forwarded("web").backends[1];
    assert_eq!(backend.state, BackendState::Down);
}

#[test]
fn a_slip_in_one_entry_leaves_the_others_and_the_service_alone() {
    let mut world = two_arms();
    annotate(&mut world, json!({"sidelane.io/port-ranges": "udp/10000-20000, 30000-31000"}));
    assert_has(world.condition("web", VALID), "`30000-31000` in sidelane.io/port-ranges");
    assert_eq!(joined(world.forwarded("web").ports.iter().map(|it| it.port)), "80, 10000-20000");
    annotate(&mut world, json!({EGRESS: "198.51.100.0/24, 203.0.113.0/33"}));
    assert_has(world.condition("web", VALID), "`203.0.113.0/33` in sidelane.io/egress");
    assert_eq!(joined(world.forwarded("web").egress.unwrap().to), "198.51.100.0/24");
    for limits in ["{connections: 5, newPerSecond: 5}", "{connections: 0}"] {
        annotate(&mut world, json!({"sidelane.io/limits": limits}));
        assert_has(world.condition("web", VALID), "no limit applies");
        assert_eq!(world.forwarded("web").limits, None);
    }
}

#[test]
fn a_service_that_names_no_vip_network_is_told_to() {
    let mut world = World::new(json!({"vipPools": []}));
    world.service("web", json!({}));
    assert_has(world.condition("web", VALID), VIP_NETWORK);
}

#[test]
fn source_ranges_fail_closed() {
    let mut world = two_arms();
    annotate(&mut world, json!({keys::SOURCE_RANGES: "10.0.0.0/8, fd00::/8"}));
    assert_eq!(joined(world.forwarded("web").allow.unwrap()), "10.0.0.0/8, fd00::/8");
    let field = |range| json!({"spec": {"loadBalancerSourceRanges": [range]}});
    world.patch(ApiKind::Service, "web", field(" 198.51.100.0/24 "));
    assert_eq!(joined(world.forwarded("web").allow.unwrap()), "198.51.100.0/24");
    world.patch(ApiKind::Service, "web", field("198.51.100.0/33"));
    assert_has(world.condition("web", READY), "NotForwarded");
}

#[test]
fn port_ranges_go_around_the_listed_ports_and_count_in_sharing() {
    let mut world = World::new(json!({}));
    let mut ask = |service: &str, port: u16, ranges: &str| {
        let notes = annotated(json!({VIPS: "10.1.0.200", "sidelane.io/port-ranges": ranges}));
        world.service(service, merged(notes, json!({"spec": {"ports": [{"port": port}]}})));
        world.condition(service, VALID)
    };
    ask("sip", 80, "tcp/70-89,TCP/85-90, udp/10000-20000");
    assert_has(ask("clash", 443, "udp/20000-30000"), "Service sip, also with UDP port 20000");
    assert_has(ask("clash", 443, "udp/20001-30000"), "every setting is honoured");
    let ports = world.forwarded("sip").ports;
    assert_eq!(joined(ports.iter().map(|it| it.port)), "80, 70-79, 81-90, 10000-20000");
}

#[test]
fn a_namespace_gets_its_quota_of_vips_and_older_services_keep_theirs() {
    let mut world = World::new(json!({"quota": {"vips": 2, "connections": 500}}));
    for service in ["one", "two", "late", "b/other"] {
        world.service(service, json!({}));
        world.settle();
    }
    assert_has(
        world.condition("late", VALID),
        "QuotaExceeded: namespace a has used up its quota of 2",
    );
    assert_eq!(world.vips("b/other"), "10.1.0.194");
    assert_has(world.forwarded("b/other").quota, r#"name: "b", connections: 500"#);

    let ask = |vips| annotated(json!({VIPS: vips}));
    world.patch(ApiKind::Service, "two", ask("10.1.0.200"));
    assert_eq!(world.vips("two"), "10.1.0.200");
    world.service("shares", merged(ask("10.1.0.200"), json!({"spec": {"ports": [{"port": 81}]}})));
    assert_eq!(world.vips("shares"), "10.1.0.200");
    // What a failed request leaves a Service with still counts.
    let external = json!({"spec": {"externalIPs": ["10.1.0.201"]}});
    world.patch(ApiKind::Service, "one", merged(ask("10.9.9.9"), external));
    assert_has(world.condition("one", VALID), "used up its quota");

    world.add_network(json!({"quota": {"vips": 1}}));
    world.restart();
    assert_eq!(
        [world.vips("one"), world.vips("two"), world.vips("late")],
        ["10.1.0.192", "10.1.0.200", ""]
    );
    world.add_network(json!({"quota": {"vips": 2}}));
    world.patch(ApiKind::Service, "one", Value::Null);
    assert_ne!(world.vips("late"), "");
}

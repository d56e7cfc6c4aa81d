//! From objects to the dataplane's table, and to the report.

use serde_json::{Value, json};

use super::bindings::NetworkBindings;
use super::index_for;
use super::pusher::Health;
use super::reporter::report;
use super::table::{Difference, Table};
use crate::compute::forwarding::NetworkBinding;
use crate::model::report::NetworkReport;
use crate::model::{joined, keys};
use crate::testing::{ApiKind, World, annotated, assert_has, merged, name};

struct Agent {
    world: World,
    bindings: NetworkBindings,
    table: Table,
}

impl Agent {
    fn new(addresses: &[&str], spec: Value) -> Self {
        let addresses = addresses.iter().map(|it| it.parse().unwrap()).collect();
        let bindings = NetworkBindings::from([(
            "lan".into(),
            NetworkBinding { addresses, ..NetworkBinding::default() },
        )]);
        let mut world = World::default();
        world.index = index_for(&bindings);
        world.add_network(spec);
        Self { world, bindings, table: Table::default() }
    }

    fn update(&mut self) -> Difference {
        let dirty = self.world.index.take_dirty();
        self.table.update(&self.world.index, &self.bindings, None, dirty)
    }

    fn report(&self, health: &Health) -> NetworkReport {
        report(&self.table, &self.bindings, health).networks["lan"].clone()
    }
}

#[test]
fn before_any_controller_has_spoken_it_believes_only_its_own_subnets() {
    for (own, backends) in [(&["10.1.0.2/24"][..], "web-10.1.0.9"), (&[], "")] {
        let mut agent = Agent::new(own, json!({"podSubnets": null}));
        agent.world.service("web", json!({}));
        for address in ["10.1.0.2", "10.1.0.9", "10.9.0.9"] {
            agent.world.pod(&format!("web-{address}"), address, json!({}));
        }
        agent.update();
        let found = agent.table.services[&name("web")].backends.iter();
        assert_eq!(joined(found.map(|it| it.identity())), backends);
    }
}

#[test]
fn a_pod_changes_one_service_and_a_networks_status_only_what_it_must() {
    let mut agent = Agent::new(&["10.1.0.2/24"], json!({}));
    ["web", "db"].into_iter().for_each(|it| agent.world.service(it, json!({})));
    assert!(agent.update().networks);
    agent.world.pod("web-0", "10.1.0.10", json!({}));
    agent.world.patch(ApiKind::Network, "/lan", json!({"status": {"poolUsage": "2/16"}}));
    let difference = agent.update();
    assert!(!difference.networks && !difference.concerns_report);
    assert_eq!(joined(difference.warnings.keys()), "a/web");
    agent.world.patch(
        ApiKind::Network,
        "/lan",
        json!({"status": {"natAddresses": ["10.1.0.207"]}}),
    );
    assert!(agent.update().networks);
    assert_eq!(joined(&agent.table.networks[0].nat_addresses), "10.1.0.207");
}

#[test]
fn what_it_cannot_serve_is_reported_until_it_can() {
    let mut agent = Agent::new(&[], json!({}));
    let same_vip = json!({"spec": {"clusterIPs": ["10.96.9.9"]}});
    agent.world.service("first", same_vip.clone());
    agent.world.wait(1);
    agent.world.service("clash", same_vip);
    agent.world.service("nat", annotated(json!({keys::MODE: "full-nat"})));
    agent.update();
    let report = agent.report(&Health::default());
    assert!(report.serving && report.refusals.iter().all(|it| it.whole));
    assert_eq!(joined(report.refusals.iter().flat_map(|it| &it.services)), "a/nat, a/clash");

    for (service, left) in [("first", 1), ("nat", 0)] {
        agent.world.patch(ApiKind::Service, service, Value::Null);
        assert!(agent.update().concerns_report);
        assert_eq!(agent.report(&Health::default()).refusals.len(), left);
    }
}

#[test]
fn it_serves_nothing_while_its_dataplane_cannot_forward() {
    let mut agent = Agent::new(&[], json!({}));
    agent.update();
    for (health, words) in [
        (Health { failure: Some("no socket".into()), ..Health::default() }, "no socket"),
        (Health { stopped: true, ..Health::default() }, "stopped"),
        (Health { links: vec![("net1".into(), false)], ..Health::default() }, "net1 is down"),
    ] {
        assert!(!agent.report(&health).serving);
        assert_has(agent.report(&health).outage, words);
    }
}

#[test]
fn a_report_fits_an_annotation_however_many_services_fail() {
    let mut agent = Agent::new(&[], json!({}));
    for number in 0..2000 {
        agent.world.service(
            &format!("{number:0>120}"),
            annotated(json!({keys::MODE: "full-nat", keys::SELECTOR: "a=b"})),
        );
    }
    agent.update();
    let size = json!(agent.report(&Health::default())).to_string().len();
    assert!((100_000..256 * 1024).contains(&size), "{size}");
}

#[test]
fn one_vip_behind_one_network_goes_to_the_older_service() {
    let mut agent = Agent::new(&["10.1.0.2/24"], json!({"gatewayAddresses": ["10.1.0.254"]}));
    for (service, network) in [("old", "east"), ("new", "west"), ("elsewhere", "north")] {
        agent.world.add_vip_network(network, json!({}));
        agent.world.service(service, annotated(json!({keys::VIP_NETWORK: network})));
        let grant = json!({"type": keys::GRANTED, "reason": "FromPool", "status": "True",
            "message": format!("ServiceNetwork {network} grants 192.0.2.1"),
            "lastTransitionTime": "2020-01-01T00:00:00Z"});
        agent.world.patch(ApiKind::Service, service, json!({"status": {"conditions": [grant]}}));
        agent.world.wait(1);
    }
    agent.bindings.extend(["east", "west"].map(|it| (it.into(), NetworkBinding::default())));
    agent.update();
    assert_eq!(joined(agent.table.services.keys()), "a/old");
    let [refusal] = &agent.report(&Health::default()).refusals[..] else { panic!() };
    assert_eq!((joined(&refusal.services).as_str(), refusal.whole), ("a/new", true));
    assert_has(&refusal.message, "port 80 of 192.0.2.1 on network `lan`");
}

#[test]
fn ambiguous_egress_is_withheld_from_the_later_service_while_it_lasts() {
    let mut agent = Agent::new(&["10.1.0.2/24"], json!({"gatewayAddresses": ["10.1.0.254"]}));
    for service in ["old", "new"] {
        let notes = json!({keys::EGRESS: "198.51.100.0/24", keys::MODE: "full-nat", keys::SELECTOR: "app=sip"});
        agent
            .world
            .service(service, merged(annotated(notes), json!({"spec": {"type": "ClusterIP"}})));
        agent.world.wait(1);
    }
    let dialling = |agent: &Agent| {
        joined(agent.table.services.iter().filter(|it| it.1.egress.is_some()).map(|it| it.0))
    };
    agent.update();
    assert_eq!(dialling(&agent), "a/new, a/old");
    agent.world.pod("sip-0", "10.1.0.10", json!({}));
    assert!(agent.update().concerns_report);
    assert_eq!(dialling(&agent), "a/old");
    let [refusal] = &agent.report(&Health::default()).refusals[..] else { panic!() };
    assert_eq!((joined(&refusal.services).as_str(), refusal.whole), ("a/new", false));

    agent.world.patch(ApiKind::Service, "old", Value::Null);
    assert!(agent.update().services.contains(&name("new")));
    assert_eq!(dialling(&agent), "a/new");
    assert!(agent.report(&Health::default()).refusals.is_empty());
}

#[test]
fn a_gateway_address_that_it_cannot_have_costs_only_itself() {
    let gateways = json!({"gatewayAddresses": ["10.1.0.2", "10.9.0.254", "10.1.0.254"]});
    let mut agent = Agent::new(&["10.1.0.2/24"], gateways);
    agent.update();
    assert_eq!(joined(&agent.table.networks[0].gateway_addresses), "10.1.0.254");
    assert_has(agent.report(&Health::default()).misfit, "a gateway address is left out");
}

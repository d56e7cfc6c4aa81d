use serde_json::{Value, json};
use sidelane_api::config::Mode;

use crate::model::keys::{BACKEND_SETUP, VALID};
use crate::testing::{ApiKind, World, annotated, assert_has, attached, merged};

fn listening(port: u16) -> Value {
    json!({"spec": {"containers": [{"ports": [{"name": "http", "containerPort": port}]}]}})
}

fn named() -> Value {
    json!({"spec": {"ports": [{"port": 80, "targetPort": "http"}]}})
}

fn unready() -> Value {
    json!({"status": {"conditions": []}})
}

#[test]
fn no_pod_changes_the_mode_that_a_service_gets_or_had_under_the_last_release() {
    let valid = json!({"type": VALID, "status": "True", "reason": "Valid", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let released = merged(named(), json!({"status": {"conditions": [valid]}}));
    for (service, port, mode) in [
        (named(), 80, Mode::FullNat),
        (released.clone(), 80, Mode::Dsr),
        (released, 81, Mode::FullNat),
    ] {
        let mut world = World::new(json!({}));
        world.pod("web-0", "10.1.0.10", listening(port));
        world.service("web", service);
        assert_eq!(world.forwarded("web").mode, mode);
        world.pod("web-canary", "10.1.0.11", merged(listening(8080), unready()));
        world.restart();
        assert_eq!(world.forwarded("web").mode, mode);
        assert_has(world.backends("web"), "web-0");
        world.patch(ApiKind::Pod, "web-0", Value::Null);
        assert_eq!(world.forwarded("web").mode, mode);
    }
}

#[test]
fn a_pod_that_the_dataplane_would_refuse_is_left_out_alone() {
    let mut world = World::new(json!({}));
    world.service("web", named());
    world.pod("web-0", "10.1.0.10", listening(80));
    world.pod("web-1", "10.1.0.11", listening(0));
    assert_eq!(world.backends("web"), "web-0");
    assert_has(world.condition("web", VALID), "web-1 is left out");
}

#[test]
fn unready_pods_take_no_vip_away() {
    let mut world = World::new(json!({"podSubnets": ["10.1.0.0/24", "fd00::/64"]}));
    world.service("web", json!({"spec": {"clusterIPs": ["10.96.0.9", "fd00:96::9"]}}));
    world.pod("web-0", "", attached(json!({"ips": ["10.1.0.10", "fd00::10"]})));
    let before = world.forwarded("web").vips;
    for host in 11..14 {
        world.pod(&format!("web-{host}"), &format!("10.1.0.{host}"), unready());
    }
    assert_eq!((world.forwarded("web").vips, before.len()), (before, 3));
}

#[test]
fn sctp_gets_full_nat_unless_its_first_pods_hold_the_vip_or_it_had_dsr_before() {
    let sctp = json!({"spec": {"ports": [{"port": 38412, "protocol": "SCTP"}]}});
    let valid = json!({"type": VALID, "status": "True", "reason": "Valid", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    let released = merged(sctp.clone(), json!({"status": {"conditions": [valid]}}));
    let untracked = merged(sctp.clone(), annotated(json!({"sidelane.io/tracking": "false"})));
    let set_up_by = |who| annotated(json!({BACKEND_SETUP: who}));
    for (service, first, later, mode) in [
        (&sctp, "node", "self", Mode::FullNat),
        (&sctp, "self", "node", Mode::Dsr),
        (&released, "node", "node", Mode::Dsr),
        (&untracked, "node", "node", Mode::Dsr),
    ] {
        let mut world = World::new(json!({}));
        world.service("amf", service.clone());
        world.settle();
        world.pod("amf-0", "10.1.0.10", set_up_by(first));
        assert_eq!(world.forwarded("amf").mode, mode);
        world.pod("amf-1", "10.1.0.11", set_up_by(later));
        world.patch(ApiKind::Pod, "amf-0", Value::Null);
        world.restart();
        assert_eq!(world.forwarded("amf").mode, mode);
    }
}

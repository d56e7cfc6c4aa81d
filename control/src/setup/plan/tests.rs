use super::*;
use crate::setup::Transit;
use crate::setup::hosted::{HostedVip, recover};
use crate::setup::interface::SourceTable;

fn parse<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn route(to: &str, via: Option<&str>) -> Route {
    Route { to: parse(to), via: via.map(parse) }
}

/// A pod's net1, beside an eth0 that has the default route of IPv4.
fn net1() -> Interface {
    let sources =
        [("fd00:1::/64", "fd00:1::11"), ("10.1.0.0/24", "10.1.0.11"), ("0.0.0.0/0", "10.244.0.9")];
    Interface {
        addresses: vec![parse("10.1.0.11/24"), parse("fd00:1::11/64")],
        sources: sources.map(|(to, source)| (parse(to), parse(source))).into(),
        ..Interface::default()
    }
}

fn backend(vip: &str, mode: Mode, ports: &[(Protocol, &str)]) -> VipSetup {
    let ports = ports.iter().map(|&(protocol, ports)| (protocol, parse(ports))).collect();
    let routes = vec![route("172.16.0.0/16", Some("10.1.0.1"))];
    let (vip, interface, (gateways, egress)) = (parse(vip), "net1".into(), Default::default());
    HostedVip { vip, interface, mode, routes, ports, gateways, egress }.setup()
}

fn plan(setup: &VipSetup, interface: &Interface) -> BTreeSet<Item> {
    items(setup, interface, &[(setup, interface)]).unwrap().into_iter().collect()
}

fn filters(items: &BTreeSet<Item>) -> Vec<Filter> {
    let filter = |item: &Item| match item {
        Item::Filter { filter } => Some(filter.clone()),
        _ => None,
    };
    items.iter().filter_map(filter).collect()
}

#[test]
fn without_udp_direct_return_needs_no_netfilter() {
    let setup = backend("192.0.2.10", Mode::Dsr, &[(Protocol::Tcp, "80"), (Protocol::Sctp, "80")]);
    let items = plan(&setup, &net1());
    assert!(items.contains(&Item::Address { interface: "lo".into(), address: setup.vip }));
    assert!(!items.iter().any(Item::is_optional));
}

#[test]
fn udp_goes_to_the_address_that_the_server_will_answer_from() {
    let ports = ["5061", "53", "5060"].map(|port| (Protocol::Udp, port));
    for mode in [Mode::Dsr, Mode::Gue] {
        let items = plan(&backend("192.0.2.10", mode, &ports), &net1());
        let redirect = Filter::Redirect {
            vip: parse("192.0.2.10"),
            ports: vec![parse("53"), parse("5060-5061")],
            targets: net1().sources[1..].into(),
        };
        assert_eq!(filters(&items), [redirect]);
        assert!(!items.iter().any(|item| matches!(item, Item::LastResort { .. })));
    }
}

#[test]
fn without_a_default_route_a_udp_server_gets_one_of_its_own() {
    let items = plan(&backend("fd00:2::10", Mode::Dsr, &[(Protocol::Udp, "53")]), &net1());
    let [Filter::Redirect { targets, .. }] = &filters(&items)[..] else { panic!("{items:?}") };
    assert_eq!(targets.last(), Some(&(parse("::/0"), parse("fd00:1::11"))));
    assert!(items.iter().any(|item| matches!(item, Item::LastResort { ipv6: true, .. })));
}

#[test]
fn the_dnat_vips_of_an_interface_and_family_share_what_they_learn() {
    let vips = ["192.0.2.11", "192.0.2.10", "fd00:2::10"];
    let (setups, net1) = (vips.map(|it| backend(it, Mode::Dnat, &[(Protocol::Tcp, "80")])), net1());
    let all: Vec<_> = setups.iter().map(|setup| (setup, &net1)).collect();
    let of = |setup| filters(&items(setup, &net1, &all).unwrap().into_iter().collect());
    let vips = vec![parse("192.0.2.10"), parse("192.0.2.11")];
    assert_eq!(of(&setups[0])[0], Filter::MarkDirect { interface: "net1".into(), vips });
    assert_eq!(of(&setups[0]), of(&setups[1]));
}

#[test]
fn an_ipvlan_is_refused_the_modes_that_it_cannot_serve() {
    for (ipvlan, mode, serves) in [
        (Ipvlan::Bridged, Mode::Dsr, false),
        (Ipvlan::Bridged, Mode::Dnat, true),
        (Ipvlan::Routed, Mode::Dsr, false),
        (Ipvlan::Routed, Mode::Dnat, false),
        (Ipvlan::Routed, Mode::Ipip, true),
    ] {
        let interface = Interface { ipvlan: Some(ipvlan), ..net1() };
        let setup = backend("192.0.2.10", mode, &[(Protocol::Tcp, "80")]);
        assert_eq!(items(&setup, &interface, &[]).is_ok(), serves, "{mode}");
    }
}

#[test]
fn a_client_gets_its_route_in_every_table_that_it_is_routed_by() {
    let interface = Interface {
        routes: vec![route("0.0.0.0/0", Some("10.1.0.1"))],
        source_tables: [(100, false), (101, true)]
            .map(|(table, ipv6)| SourceTable { table, ipv6 })
            .into(),
        ..net1()
    };
    for (announced, via) in [(true, None), (false, Some(parse("10.1.0.1")))] {
        let setup = VipSetup {
            role: VipRole::Client { announced },
            ..backend("10.96.0.7", Mode::Dsr, &[])
        };
        let (to, name) = (parse("10.96.0.7/32"), &setup.interface);
        let route =
            |table| Item::Route { table, to, via, interface: name.clone(), fragments: false };
        assert_eq!(plan(&setup, &interface), [MAIN_TABLE, 100].map(route).into());
    }
}

#[test]
fn the_items_of_any_mode_lead_back_to_their_vip() {
    for mode in [Mode::Dsr, Mode::Ipip, Mode::Gre, Mode::Gue, Mode::Dnat] {
        for vip in ["192.0.2.10", "fd00:2::10"] {
            let ports = [(Protocol::Tcp, "80"), (Protocol::Udp, "53")];
            let ports = if mode == Mode::Dnat { &ports[..] } else { &[] };
            let items = plan(&backend(vip, mode, ports), &net1());
            let [found] = &recover(&items.iter().collect::<Vec<_>>())[..] else { panic!("{mode}") };
            assert_eq!((found.vip, found.mode), (parse(vip), mode));
            let needed = |items: BTreeSet<Item>| {
                items.into_iter().filter(|it| matches!(it, Item::Rule { .. })).collect::<Vec<_>>()
            };
            assert_eq!(needed(plan(&found.setup(), &net1())), needed(items));
        }
    }
}

fn with_transit(setup: VipSetup, transit: Transit) -> VipSetup {
    VipSetup { transit: Transit { gateways: vec![parse("10.1.0.254")], ..transit }.into(), ..setup }
}

#[test]
fn a_shared_vip_has_one_way_to_its_peers() {
    let plain = backend("192.0.2.10", Mode::Dsr, &[]);
    let egress = vec![route("198.51.100.0/24", None)];
    let (dialling, net1) =
        (with_transit(plain.clone(), Transit { egress, ..Transit::default() }), net1());
    let all = [(&plain, &net1), (&dialling, &net1)];
    assert_eq!(items(&plain, &net1, &all).unwrap(), items(&dialling, &net1, &all).unwrap());
}

#[test]
fn a_later_service_does_not_change_the_source_of_an_older_ones_egress() {
    for (mode, source) in [(Mode::Dsr, "192.0.2.10"), (Mode::FullNat, "10.1.0.11")] {
        let dialling = |vip, mode, peers: &[&str], precedence| {
            let egress = peers.iter().map(|to| route(to, None)).collect();
            let transit = Transit { egress, ..Transit::default() };
            VipSetup { precedence, ..with_transit(backend(vip, mode, &[]), transit) }
        };
        let older = dialling("192.0.2.10", mode, &["198.51.100.0/24"], 0);
        let later = dialling("192.0.2.20", Mode::Dsr, &["198.51.100.0/25", "203.0.113.0/24"], 1);
        let items = egress::items(&[(&later, &net1()), (&older, &net1())]);
        let is_unbounds = |of: u32| {
            let is_its = |it: &Item| matches!(it, Item::Rule { from: Source::Unbound(_), table, .. } if *table == of);
            items.iter().any(is_its)
        };
        let routes = items.iter().filter_map(|item| match *item {
            Item::EgressRoute { table, to, source, .. } if is_unbounds(table) => Some((to, source)),
            _ => None,
        });
        let expected = [("198.51.100.0/24", source), ("203.0.113.0/24", "192.0.2.20")];
        assert_eq!(
            routes.collect::<BTreeSet<_>>(),
            expected.map(|(to, source)| (parse(to), parse(source))).into()
        );
    }
}

#[test]
fn a_range_of_ports_under_dnat_leaves_the_clusters_dns_alone() {
    let setup = backend("192.0.2.10", Mode::Dnat, &[(Protocol::Udp, "10000-60000")]);
    let (far_side, cluster_ips) = (Some(Vec::new()), vec![parse("10.101.3.4")]);
    let items = plan(
        &with_transit(setup, Transit { far_side, cluster_ips, ..Transit::default() }),
        &net1(),
    );
    let table = items.iter().find_map(|item| match item {
        Item::Rule { from: Source::Unbound(_), table, .. } => Some(*table),
        _ => None,
    });
    assert!(items.contains(&Item::Throw { table: table.unwrap(), to: parse("10.96.0.0/12") }));
}

//! Packets in several segments.

use fastrand::Rng;
use sidelane_api::config::Network;
use sidelane_engine::DropReason;

use crate::rig::*;

/// The Ethernet, IP and transport headers, with SCTP's first chunk header.
fn headers(message: &Message) -> usize {
    Message { payload: Vec::new(), ..message.clone() }.frame().len()
}

#[test]
fn cuts_behind_the_headers_change_nothing() {
    let mut rng = Rng::with_seed(3);
    for outer in Family::ALL {
        let services = || every_service(0..3).into_iter().map(|each| tunnelled_over(outer, each));
        let [mut whole, mut cut] = [(); 2].map(|()| {
            let mut rig = Rig::replay(10_000, services().collect());
            // An MTU at which IPv6 is fragmented for a tunnel, as IPv4 is.
            let networks = VLANS.map(|vlan| Network { mtu: Some(1280), ..network(vlan) });
            rig.balancer.replace(networks.into(), services().collect(), rig.now).unwrap();
            rig
        });
        for (client, kind) in (0..).zip(kinds().repeat(6)) {
            let mut message = kind.message(client);
            let (headers, link) = (headers(&message), if kind.vlan.is_some() { 18 } else { 14 });
            let most = link + 1280 - headers;
            let length = if rng.bool() { rng.usize(1..most) } else { most - rng.usize(..20) };
            message.payload = (0..length).map(|_| rng.u8(..)).collect();
            let mut frame = message.frame();
            if kind.family == Family::V4 {
                allow_fragments(&mut frame[link..]);
            }
            let end = frame.len();
            frame.extend(vec![0; rng.usize(..4)]);
            let mut offsets: Vec<_> =
                (0..rng.usize(1..6)).map(|_| rng.usize(headers..end)).collect();
            offsets.sort();

            for rig in [&mut whole, &mut cut] {
                rig.send(&message.with(Step::Open).frame());
            }
            // One cut at the very end keeps the reference off the burst path, whose ids differ.
            let expected = whole.burst(vec![Chain::cut(&frame, &[end - 1])]);
            assert!(!expected.is_empty(), "{kind:?}");
            assert_eq!(
                cut.burst(vec![Chain::cut(&frame, &offsets)]),
                expected,
                "{kind:?} {offsets:?}"
            );
        }
        assert_eq!(cut.totals(), whole.totals());
        assert!(cut.totals().generated > 0, "some were fragmented");
    }
}

fn allow_fragments(datagram: &mut [u8]) {
    let (mut header, _) = etherparse::Ipv4Header::from_slice(datagram).unwrap();
    header.dont_fragment = false;
    header.header_checksum = header.calc_header_checksum();
    datagram[..20].copy_from_slice(&header.to_bytes());
}

#[test]
fn a_cut_within_the_headers_is_a_counted_drop() {
    let mut rig = Rig::replay(1000, every_service(0..3));
    for kind in kinds() {
        let message = kind.message(0);
        for offset in 1..headers(&message) {
            let sent = rig.burst(vec![Chain::cut(&message.frame(), &[offset])]);
            assert!(sent.is_empty(), "{kind:?} cut at {offset}");
        }
    }
    assert_eq!(rig.dropped(DropReason::Truncated), rig.totals().received);
}

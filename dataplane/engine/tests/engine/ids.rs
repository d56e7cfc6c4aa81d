//! The ids in entries, which are used again once their holders are gone.

use sidelane_api::config::{Mode, Protocol};

use crate::rig::*;

/// Long enough for two sweeps.
const SWEEPS: u64 = 45_000;

#[test]
fn no_newcomer_inherits_the_flows_of_what_was_removed() {
    for mode in [Mode::Dsr, Mode::FullNat] {
        for (pause, removes_service) in [0, 15_000, 25_000, SWEEPS]
            .into_iter()
            .flat_map(|pause| [(pause, false), (pause, true)])
        {
            let mut rig = Rig::live(1000, vec![service(0, mode, 0..1)]);
            // The change comes in the middle of a sweep, behind which there are then entries.
            rig.run(10_000);
            for (client, &protocol) in (0..90).zip(Protocol::ALL.iter().cycle()) {
                let message = Kind::new(mode, Family::V4, protocol).message(client);
                rig.send_all(
                    [Step::Open, Step::Data, Step::Data].map(|step| message.with(step).frame()),
                );
            }
            assert_eq!(rig.connections().len(), 90);

            rig.apply(if removes_service { vec![] } else { vec![service(0, mode, [])] });
            rig.run(pause);
            rig.apply(vec![service(0, mode, 1..2)]);
            assert_eq!(rig.connections(), [], "{mode} after {pause} ms");
            assert_eq!(rig.balancer.backends()[0].packets, 0);
        }
    }
}

/// The arrays by id grow only while no id is free, which shows in their size.
fn grows_with_new_backends(rig: &mut Rig, backends: std::ops::Range<u8>) -> bool {
    let before = rig.balancer.status().table_bytes;
    rig.apply(vec![service(0, Mode::Dsr, backends)]);
    rig.balancer.status().table_bytes > before
}

#[test]
fn an_id_is_reused_only_after_a_sweep() {
    let mut rig = Rig::live(1000, vec![service(0, Mode::Dsr, 0..4)]);
    assert!(grows_with_new_backends(&mut rig, 4..8));
    rig.run(10_000);
    assert!(grows_with_new_backends(&mut rig, 8..12));
    rig.run(SWEEPS);
    assert!(!grows_with_new_backends(&mut rig, 12..16));
}

#[test]
fn a_worker_with_an_old_snapshot_delays_reuse_until_it_parks() {
    let mut rig = Rig::live(1000, vec![service(0, Mode::Dsr, 0..4)]);
    let mut stalled = rig.balancer.worker();
    process(&mut stalled, rig.now, Vec::new());
    assert!(grows_with_new_backends(&mut rig, 4..8));
    rig.run(SWEEPS);
    assert_eq!(rig.balancer.status().retired_snapshots, 1);
    assert!(grows_with_new_backends(&mut rig, 8..12));

    stalled.park();
    rig.run(SWEEPS);
    assert_eq!(rig.balancer.status().retired_snapshots, 0);
    assert!(!grows_with_new_backends(&mut rig, 12..16));
}

#[test]
fn a_worker_that_spins_without_traffic_holds_no_old_snapshot() {
    let mut rig = Rig::live(1000, vec![service(0, Mode::Dsr, 0..4)]);
    let mut idle = rig.balancer.worker();
    process(&mut idle, rig.now, Vec::new());
    rig.apply(vec![]);
    idle.resume(rig.now, 0, &mut Vec::new(), &mut Chains);
    rig.tick();
    assert_eq!(rig.balancer.status().retired_snapshots, 0);
}

//! More flows than the table has room for.

use sidelane_engine::DropReason;

use crate::rig::*;

const CONNECTIONS: u32 = 1000;
const KEPT: u32 = CONNECTIONS / 4;

#[test]
fn a_flood_breaks_no_confirmed_flow_and_is_counted() {
    for (mode, protocol) in modes_and_protocols() {
        let kind = Kind::new(mode, Family::V4, protocol);
        let frames = |clients: std::ops::Range<u32>, step| {
            clients.map(move |client| kind.message(client).with(step).frame())
        };
        let mut rig = Rig::replay(CONNECTIONS.into(), vec![service(0, mode, 0..4)]);
        rig.send_all(frames(0..KEPT, Step::Open));
        rig.send_all(frames(0..KEPT, Step::Data));
        rig.wait(1000);
        let before = rig.send_all(frames(0..KEPT, Step::Data));
        assert_eq!(before.len(), KEPT as usize);
        // A flow that lost its entry would now very likely move. All are silent for a while.
        rig.apply(vec![service(0, mode, 0..40)]);
        rig.wait(100_000);

        // Ten times the table at once, and then as much again over five seconds.
        let flood = rig.send_all(frames(KEPT..KEPT + 10 * CONNECTIONS, Step::Open));
        let (tracked, totals) = (rig.connections().len() as u64, rig.totals());
        let refused = rig.dropped(DropReason::TableFull);
        assert_eq!(totals.dropped, refused, "{kind:?}");
        assert_eq!(flood.len() as u64 + refused, u64::from(10 * CONNECTIONS), "{kind:?}");
        if mode.is_nat() {
            assert!(refused > 0 && totals.untracked == 0, "{kind:?}: {totals:?}");
        } else {
            assert_eq!(refused, 0, "{kind:?}");
            assert_eq!(tracked + totals.untracked, u64::from(KEPT + 10 * CONNECTIONS), "{kind:?}");
        }
        for wave in 11..21 {
            rig.wait(500);
            rig.send_all(frames(wave * CONNECTIONS..(wave + 1) * CONNECTIONS, Step::Open));
        }
        assert!(rig.totals().evicted > u64::from(CONNECTIONS), "{kind:?}: {:?}", rig.totals());
        assert!(rig.send_all(frames(0..KEPT, Step::Data)) == before, "{kind:?}");
    }
}

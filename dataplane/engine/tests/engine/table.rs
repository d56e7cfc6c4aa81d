//! The connection table on its own.

use std::collections::HashMap;

use fastrand::Rng;
use sidelane_engine::table::{Insertion, Keying, Meta, State, Table};

fn secret(rng: &mut Rng) -> [u64; 3] {
    [(); 3].map(|()| rng.u64(..))
}

#[test]
fn it_behaves_like_a_map() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let table = Table::<(u64, u64), u64>::new(rng.usize(1..200), secret(&mut rng)).unwrap();
        let mut map = HashMap::new();
        let describe = |meta: Meta, value| (meta.backend(), value);
        for _ in 0..5000 {
            // Many keys differ in only their owner or one word, and one is all zeros.
            let (owner, key) = (rng.u32(1..4), (rng.u64(..20), rng.u64(..5)));
            let (meta, value) = (Meta::new(owner, rng.u32(..8), State::New, 0), rng.u64(..4));
            let (place, known) = (table.place(owner, key), map.get(&(owner, key)).copied());
            assert_eq!(place.find().map(|entry| describe(entry.meta, entry.value)), known);
            if let Some((meta, value)) =
                place.probe().peek().filter(|(meta, _)| meta.owner() == owner)
            {
                assert_eq!(Some(describe(meta, value)), known);
            }
            let written = match (rng.u8(..100), place.find()) {
                (99, _) => {
                    table.renew_marks(0..table.buckets(), Keying::WithOwner);
                    table.age_marks();
                    None
                }
                (0, _) => {
                    table.sweep(
                        0..table.buckets(),
                        |other| other.backend() == meta.backend(),
                        drop,
                    );
                    map.retain(|_, (backend, _)| *backend != meta.backend());
                    None
                }
                (1..30, Some(entry)) => {
                    assert!(entry.remove() && !entry.remove());
                    map.remove(&(owner, key));
                    None
                }
                (30..45, Some(entry)) => entry.update(meta).then_some(entry.value),
                (45..60, _) => place.put(meta, value, &()).then_some(value),
                _ => match place.insert(meta, value, &()) {
                    Insertion::Done if known.is_none() => Some(value),
                    Insertion::Full if known.is_none() => None,
                    Insertion::Exists(entry)
                        if Some(describe(entry.meta, entry.value)) == known =>
                    {
                        None
                    }
                    _ => panic!("seed {seed}: the insertion disagrees with {known:?}"),
                },
            };
            map.extend(written.map(|value| ((owner, key), describe(meta, value))));
        }
        let entries = table.entries(0..table.buckets());
        let listed: Vec<_> = entries
            .map(|(key, meta, value)| ((meta.owner(), key), describe(meta, value)))
            .collect();
        assert!(listed.len() == map.len() && !map.is_empty());
        assert_eq!(HashMap::from_iter(listed), map);
    }
}

#[test]
fn at_capacity_it_tracks_every_flow_in_36_bytes() {
    const FLOWS: u32 = 50_000;
    // An IPv4 flow's key has the address and the ports as they are on the wire.
    fn key(address: u32, port: u32) -> u64 {
        u64::from(address.swap_bytes()) | u64::from((port << 16 | 80).swap_bytes()) << 32
    }
    /// A flow's owner and key, from its number.
    type Pattern = fn(u32, &mut Rng) -> (u32, u64);
    let patterns: [(&str, Pattern); 6] = [
        ("addresses", |flow, _| (1, key(0x0a00_0000 + flow, 38412))),
        ("ports", |flow, _| (1, key(0x0a00_0001, 1024 + flow))),
        ("both", |flow, _| (1, key(0x0a00_0000 + flow / 200, 1024 + flow % 200))),
        ("subnets", |flow, _| (1, key(0x0a00_0001 + (flow << 8), 5060))),
        ("services", |flow, _| (1 + flow / 5, key(0x0a00_0001, 1024 + flow % 5))),
        ("random", |_, rng| (1, rng.u64(..))),
    ];
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        for (name, pattern) in patterns {
            let table = Table::<u64, ()>::new(FLOWS as usize, secret(&mut rng)).unwrap();
            let is_refused = |&flow: &u32| {
                let (owner, key) = pattern(flow, &mut rng);
                let meta = Meta::new(owner, 1, State::New, 0);
                !matches!(table.place(owner, key).insert(meta, (), &()), Insertion::Done)
            };
            let refused = (0..FLOWS).filter(is_refused).count();
            assert_eq!(refused, 0, "{name}, seed {seed}");
            assert!(table.bytes() <= 36 * FLOWS as usize);
        }
    }
}

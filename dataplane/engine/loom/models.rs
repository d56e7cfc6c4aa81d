//! The lock-free protocols under loom, which tries the ways in which two threads can interleave and
//! the stale values that each load may return.
//!
//! This crate compiles the engine's own files with loom's atomics. A feature of the engine would
//! do too, but all of the engine and its users would then be built a second time.

#[allow(dead_code)]
#[path = "../src/snapshot/rcu.rs"]
mod rcu;
#[allow(dead_code, unused_imports)]
#[path = "../src/table/mod.rs"]
mod table;

use std::sync::Arc;

use loom::sync::atomic::{AtomicU64, Ordering::Relaxed};
use loom::thread;
use rcu::Publisher;
use table::{ANY_OWNER, Eviction, Insertion, Meta, State, Table};

/// Two words each, so that both can be torn.
type Pair = (u64, u64);
type Flows = Table<Pair, Pair>;

const OWNER: u32 = 1;
const KEY: Pair = (7, 1);
/// Lookups take it for `KEY` until they read its second word.
const LOOKALIKE: Pair = (7, 2);

fn model(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 20_000;
    builder.check(test);
}

/// Runs both at once.
fn race<S: 'static, A: 'static, B>(
    shared: &Arc<S>,
    first: impl FnOnce(&S) -> A + 'static,
    second: impl FnOnce(&S) -> B,
) -> (A, B) {
    let theirs = shared.clone();
    let first = thread::spawn(move || first(&theirs));
    let second = second(shared);
    (first.join().unwrap(), second)
}

/// The smallest table, in which all keys compete for the same slots.
fn table() -> Arc<Flows> {
    Arc::new(Table::new(0, [1, 2, 3]).unwrap())
}

fn meta(backend: u32, state: State) -> Meta {
    Meta::new(OWNER, backend, state, 0)
}

fn value(backend: u32) -> Pair {
    (backend.into(), backend.into())
}

fn add(table: &Flows, key: Pair, backend: u32, state: State) -> bool {
    let insertion = table.place(OWNER, key).insert(meta(backend, state), value(backend), &());
    matches!(insertion, Insertion::Done)
}

fn is_closed(meta: Meta) -> bool {
    meta.state() == State::Closed
}

struct ClosedGiveWay;

impl Eviction for ClosedGiveWay {
    fn worth(&self, meta: Meta) -> u32 {
        meta.state() as u32
    }

    fn evicts(&self, meta: Meta) -> bool {
        is_closed(meta)
    }
}

/// What a worker does with a flow that it didn't find. Returns the backend that it must use.
fn track(table: &Flows, backend: u32) -> Option<u32> {
    match table.place(OWNER, KEY).insert(meta(backend, State::New), value(backend), &ClosedGiveWay)
    {
        Insertion::Done => Some(backend),
        Insertion::Exists(entry) => {
            assert_eq!(entry.value, value(entry.meta.backend()));
            Some(entry.meta.backend())
        }
        Insertion::Contended | Insertion::Full => None,
    }
}

fn backends_of_key(table: &Flows) -> Vec<u32> {
    let entries = table.entries(0..table.buckets()).filter(|&(key, ..)| key == KEY);
    entries.map(|(_, meta, _)| meta.backend()).collect()
}

fn assert_converged(table: &Flows, (first, second): (Option<u32>, Option<u32>)) {
    assert_eq!(first, second);
    assert_eq!(backends_of_key(table), [first.expect("there was room")]);
}

#[test]
fn racing_inserts_converge() {
    model(1, || {
        let table = table();
        assert_converged(&table, race(&table, |table| track(table, 1), |table| track(table, 2)));
    });
}

#[test]
fn racing_inserts_converge_while_a_sweep_frees_an_earlier_slot() {
    race_with_a_sweep(1);
}

#[test]
#[ignore = "slow"]
fn racing_inserts_converge_while_a_sweep_is_preempted_twice() {
    race_with_a_sweep(2);
}

fn race_with_a_sweep(preemptions: usize) {
    model(preemptions, || {
        let table = table();
        add(&table, LOOKALIKE, 9, State::Closed);
        let sweep_and_track = |table: &Flows| {
            table.sweep(0..1, is_closed, drop);
            track(table, 2)
        };
        assert_converged(&table, race(&table, |table| track(table, 1), sweep_and_track));
    });
}

#[test]
fn an_insertion_in_steps_converges_with_a_whole_one() {
    model(1, || {
        let table = table();
        let in_steps = |table: &Flows| {
            let claim = table.place(OWNER, KEY).vacancy().and_then(|vacancy| vacancy.claim());
            match claim {
                Some(claim) if !claim.is_alone() => claim.withdraw(),
                Some(claim) => {
                    let is_in = claim.commit(meta(1, State::New), value(1));
                    if is_in {
                        return Some(1);
                    }
                }
                None => {}
            }
            track(table, 1)
        };
        assert_converged(&table, race(&table, in_steps, |table| track(table, 2)));
    });
}

#[test]
fn racing_inserts_converge_when_they_evict() {
    model(1, || {
        let table = table();
        let state = |number| if number < 2 { State::Closed } else { State::Confirmed };
        let slots = (0..).take_while(|&at| add(&table, (100 + at, 0), 9, state(at))).count();
        assert_converged(&table, race(&table, |table| track(table, 1), |table| track(table, 2)));
        let entries = table.entries(0..table.buckets());
        assert_eq!(
            entries.filter(|(_, meta, _)| meta.state() == State::Confirmed).count(),
            slots - 2
        );
    });
}

#[test]
fn an_insert_that_spills_converges_with_one_that_finds_room() {
    model(1, || {
        // Two windows, and keys that all start in one of them.
        let table = Arc::new(Flows::new(15, [1, 2, 3]).unwrap());
        let home = |key| ((table.place(OWNER, key).hash() >> 32) * 6) >> 32;
        let neighbours = (100..).map(|word| (word, 0)).filter(|&key| home(key) == home(KEY));
        for (key, state) in
            neighbours.zip([State::Closed].into_iter().chain([State::Confirmed; 11]))
        {
            assert!(add(&table, key, 9, state));
        }
        let spill = |table: &Flows| match table.place(OWNER, KEY).insert(
            meta(1, State::New),
            value(1),
            &(),
        ) {
            Insertion::Done => Some(1),
            Insertion::Exists(entry) => Some(entry.meta.backend()),
            Insertion::Contended | Insertion::Full => None,
        };
        assert_converged(&table, race(&table, spill, |table| track(table, 2)));
    });
}

#[test]
fn an_insert_does_not_evict_its_own_key() {
    model(1, || {
        let table = table();
        let state = |number| if number == 0 { State::Closed } else { State::Confirmed };
        (0..).take_while(|&at| add(&table, (100 + at, 0), 9, state(at))).for_each(drop);
        let close = |table: &Flows, backend| {
            let closed = meta(backend, State::Closed);
            let insertion = table.place(OWNER, KEY).insert(closed, value(backend), &ClosedGiveWay);
            matches!(insertion, Insertion::Done)
        };
        let (first, second) = race(&table, move |table| close(table, 1), |table| close(table, 2));
        assert_ne!(first, second);
    });
}

#[test]
fn exactly_one_of_two_flows_gets_a_port() {
    model(1, || {
        let table = table();
        add(&table, LOOKALIKE, 9, State::Closed);
        let claim = |table: &Flows, backend| {
            let place = table.place(ANY_OWNER, KEY);
            let outcome = place.insert(meta(backend, State::New), value(backend), &());
            matches!(outcome, Insertion::Done).then_some(backend)
        };
        let sweep_and_claim = |table: &Flows| {
            table.sweep(0..1, is_closed, drop);
            claim(table, 2)
        };
        let (first, second) = race(&table, move |table| claim(table, 1), sweep_and_claim);
        let winners: Vec<_> = first.into_iter().chain(second).collect();
        assert_eq!(winners.len(), 1);
        assert_eq!(backends_of_key(&table), winners);
    });
}

/// What each way of reading gives for `KEY`.
const READERS: [fn(&Flows) -> Option<Pair>; 3] = [
    |table| table.place(OWNER, KEY).find().map(|entry| entry.value),
    |table| {
        table
            .place(OWNER, KEY)
            .probe()
            .peek()
            .filter(|(meta, _)| meta.owner() == OWNER)
            .map(|hit| hit.1)
    },
    |table| table.entries(0..1).find(|&(key, ..)| key == KEY).map(|(.., value)| value),
];

#[test]
fn a_reader_never_sees_half_a_value() {
    for read in READERS {
        model(2, move || {
            let table = table();
            add(&table, KEY, 1, State::New);
            // The meta word differs in nothing but its version.
            let replace = |table: &Flows| {
                assert!(table.place(OWNER, KEY).put(meta(1, State::New), value(2), &()));
            };
            let (seen, ()) = race(&table, read, replace);
            assert!([None, Some(value(1)), Some(value(2))].contains(&seen), "{seen:?}");
        });
    }
}

#[test]
fn a_reader_never_takes_a_reused_slot_for_its_own() {
    for read in READERS {
        model(2, move || {
            let table = table();
            add(&table, KEY, 1, State::Closed);
            let reuse = |table: &Flows| {
                table.sweep(0..1, is_closed, drop);
                table.place(OWNER, LOOKALIKE).insert(meta(1, State::Closed), value(2), &());
            };
            let (seen, ()) = race(&table, read, reuse);
            assert!([None, Some(value(1))].contains(&seen), "{seen:?}");
        });
    }
}

#[test]
fn a_sweep_spares_an_entry_that_was_just_revived() {
    model(3, || {
        let table = table();
        add(&table, KEY, 1, State::Closed);
        let revive = |table: &Flows| {
            table.place(OWNER, KEY).find().is_some_and(|entry| entry.update(meta(1, State::New)))
        };
        let (revived, ()) = race(&table, revive, |table| table.sweep(0..1, is_closed, drop));
        assert_eq!(backends_of_key(&table).len(), usize::from(revived));
    });
}

/// A snapshot that knows the ids up to its value.
type Generation = AtomicU64;
const FREED: u64 = 0;

/// Stands in for freeing: loom objects to this write unless every read came before it. The memory
/// is returned, so that a broken protocol fails the test instead of crashing it.
fn reclaim(publisher: &mut Publisher<Generation>) -> Vec<Arc<Generation>> {
    let mut reclaimed = publisher.reclaim();
    for snapshot in &mut reclaimed {
        Arc::get_mut(snapshot).unwrap().with_mut(|generation| *generation = FREED);
    }
    reclaimed
}

#[test]
fn no_snapshot_is_reclaimed_while_it_is_held() {
    model(4, || {
        let mut publisher = Publisher::new(Generation::new(1));
        let mut reader = publisher.reader();
        let worker = thread::spawn(move || {
            let first = reader.enter().get().load(Relaxed);
            let second = reader.enter().get().load(Relaxed);
            assert!(FREED < first && first <= second);
        });
        let mut freed = Vec::new();
        for generation in [2, 3] {
            publisher.publish(Generation::new(generation));
            freed.extend(reclaim(&mut publisher));
        }
        worker.join().unwrap();
        freed.extend(reclaim(&mut publisher));
        assert_eq!(freed.len(), 2);
    });
}

#[test]
fn a_parked_reader_holds_nothing_and_wakes_safely() {
    model(4, || {
        let mut publisher = Publisher::new(Generation::new(1));
        let mut reader = publisher.reader();
        let worker = thread::spawn(move || {
            for _ in 0..2 {
                assert_ne!(reader.enter().get().load(Relaxed), FREED);
                reader.park();
            }
            reader
        });
        publisher.publish(Generation::new(2));
        let mut freed = reclaim(&mut publisher);
        let _parked = worker.join().unwrap();
        publisher.publish(Generation::new(3));
        freed.extend(reclaim(&mut publisher));
        assert_eq!((freed.len(), publisher.retired().len()), (2, 0));
    });
}

#[test]
fn a_reader_that_meets_a_newer_id_knows_that_its_snapshot_is_stale() {
    model(2, || {
        let (table, mut publisher) = (table(), Publisher::new(Generation::new(1)));
        let (mut behind, mut ahead) = (publisher.reader(), publisher.reader());
        let look_up = move |table: &Flows| {
            let snapshot = behind.enter();
            let id = table.place(OWNER, KEY).find().map_or(0, |entry| entry.meta.backend());
            if u64::from(id) > snapshot.get().load(Relaxed) {
                assert!(snapshot.is_stale());
                assert_eq!(behind.enter().get().load(Relaxed), u64::from(id));
            }
        };
        race(&table, look_up, |table| {
            publisher.publish(Generation::new(2));
            add(table, KEY, ahead.enter().get().load(Relaxed) as u32, State::New);
        });
    });
}

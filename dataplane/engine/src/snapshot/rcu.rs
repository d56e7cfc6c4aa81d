//! Immutable snapshots that readers use without locks or writes, and only the publisher frees.
//!
//! A reader announces the snapshot that it holds, and keeps it from one burst to the next. Taking
//! a newer one, or parking, is its quiescent point.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use crate::table::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::table::atomic::{AtomicPtr, write_before_loads};

struct Published<T> {
    current: CachePadded<AtomicPtr<T>>,
    /// Keeps the snapshots alive for readers that outlive the publisher.
    bequest: OnceLock<Vec<Arc<T>>>,
}

type Announcement<T> = Arc<CachePadded<AtomicPtr<T>>>;

pub struct Publisher<T> {
    shared: Arc<Published<T>>,
    readers: Vec<Announcement<T>>,
    current: Arc<T>,
    retired: Vec<Arc<T>>,
}

impl<T> Publisher<T> {
    pub fn new(first: T) -> Self {
        let current = Arc::new(first);
        let pointer = AtomicPtr::new(Arc::as_ptr(&current).cast_mut());
        let shared = Arc::new(Published { current: pointer.into(), bequest: OnceLock::new() });
        Self { shared, readers: Vec::new(), current, retired: Vec::new() }
    }

    pub fn reader(&mut self) -> Reader<T> {
        let held = Arc::new(CachePadded::new(AtomicPtr::new(ptr::null_mut())));
        self.readers.push(held.clone());
        Reader { shared: self.shared.clone(), held }
    }

    pub fn current(&self) -> Snapshot<'_, T> {
        Snapshot { value: &self.current, current: &self.shared.current }
    }

    pub fn publish(&mut self, next: T) {
        self.retired.push(std::mem::replace(&mut self.current, Arc::new(next)));
        self.shared.current.store(Arc::as_ptr(&self.current).cast_mut(), SeqCst);
    }

    /// The replaced snapshots that have not been reclaimed, oldest first.
    pub fn retired(&self) -> &[Arc<T>] {
        &self.retired
    }

    /// Gives up the replaced snapshots that no reader holds.
    pub fn reclaim(&mut self) -> Vec<Arc<T>> {
        write_before_loads();
        let is_held = |snapshot: &Arc<T>| {
            self.readers.iter().any(|held| ptr::eq(held.load(SeqCst), Arc::as_ptr(snapshot)))
        };
        self.retired.extract_if(.., |snapshot| !is_held(snapshot)).collect()
    }
}

impl<T> Drop for Publisher<T> {
    fn drop(&mut self) {
        self.retired.push(self.current.clone());
        self.shared.bequest.get_or_init(|| std::mem::take(&mut self.retired));
    }
}

pub struct Reader<T> {
    shared: Arc<Published<T>>,
    held: Announcement<T>,
}

impl<T> Reader<T> {
    /// The newest snapshot. While nothing changes this costs two loads.
    #[inline]
    pub fn enter(&mut self) -> Snapshot<'_, T> {
        let mut newest = self.shared.current.load(Acquire);
        while newest != self.held.load(Relaxed) {
            self.held.store(newest, SeqCst);
            write_before_loads();
            newest = self.shared.current.load(SeqCst);
        }
        // SAFETY: the snapshot was still current after this reader had announced it, so the
        // publisher sees the announcement before it can reclaim it. The announcement stands
        // while `self` is borrowed, and `bequest` covers the publisher's end.
        Snapshot { value: unsafe { &*newest }, current: &self.shared.current }
    }

    /// Lets go of the snapshot, so that a sleeping reader keeps none alive.
    pub fn park(&mut self) {
        self.held.store(ptr::null_mut(), Release);
    }
}

impl<T> Drop for Reader<T> {
    fn drop(&mut self) {
        self.park();
    }
}

pub struct Snapshot<'a, T> {
    value: &'a T,
    current: &'a AtomicPtr<T>,
}

impl<'a, T> Snapshot<'a, T> {
    #[inline]
    pub fn get(&self) -> &'a T {
        self.value
    }

    /// Whether a newer snapshot has been published.
    pub fn is_stale(&self) -> bool {
        !ptr::eq(self.current.load(Acquire), self.value)
    }
}

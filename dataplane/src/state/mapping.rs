//! Keeps the process alive, and its writes whole, when a mapped file is cut short or replaced.
//!
//! Touching a page that a file no longer has raises SIGBUS. The handler puts empty memory in the
//! place of what is gone. To move a table that others write to, it is made read-only for as long as
//! the copy takes, and the handler of SIGSEGV has the writers wait. Neither costs anything until then.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use sidelane_engine::table::Recover;

use super::sys::MappedFile;

const SIGNALS: [c_int; 2] = [libc::SIGBUS, libc::SIGSEGV];
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;
const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Free while `start` is 0.
struct GuardedRange {
    start: AtomicUsize,
    end: AtomicUsize,
    /// Where the memory that stands in for the file begins.
    intact_end: AtomicUsize,
    page: AtomicUsize,
}

/// More than there are kinds of table.
static SLOTS: [GuardedRange; 64] = [const {
    GuardedRange {
        start: AtomicUsize::new(0),
        end: AtomicUsize::new(0),
        intact_end: AtomicUsize::new(0),
        page: AtomicUsize::new(0),
    }
}; 64];
static EARLIER_HANDLERS: OnceLock<[libc::sigaction; 2]> = OnceLock::new();

/// Covers a mapping for as long as it exists.
pub struct FaultGuard(&'static GuardedRange);

impl FaultGuard {
    /// `page` is the file system's.
    ///
    /// # Safety
    ///
    /// The bytes must stay mapped for as long as anything touches them, and may turn to zeros.
    pub unsafe fn new(start: *const u8, bytes: usize, page: usize) -> Self {
        EARLIER_HANDLERS.get_or_init(|| SIGNALS.map(install));
        let claim = |slot: &&GuardedRange| {
            slot.start.compare_exchange(0, start.addr(), SeqCst, SeqCst).is_ok()
        };
        let guard = Self(SLOTS.iter().find(claim).expect("there is a slot for each file"));
        guard.cover(bytes, page);
        guard
    }

    pub fn of_table(table: &dyn Recover, page: usize) -> Self {
        // SAFETY: only the engine's tables are `Recover`. One is mapped whole from `start` for as
        // long as anything can touch it, and zeros are empty slots.
        unsafe { Self::new(table.start(), bytes_of(table), page) }
    }

    fn cover(&self, bytes: usize, page: usize) {
        let end = self.0.start.load(SeqCst) + bytes.next_multiple_of(page);
        self.0.page.store(page, SeqCst);
        self.0.intact_end.store(end, SeqCst);
        self.0.end.store(end, SeqCst);
    }

    /// Moves the guarded table, with its entries, to the start of a file that has pages for it.
    pub fn move_table(&self, table: &dyn Recover, file: &File) -> io::Result<()> {
        let (start, bytes) = (table.start(), bytes_of(table));
        assert_eq!(start.addr(), self.0.start.load(SeqCst));
        let mut writer = MappedFile::new(file)?;
        // Page faults are taken now, while nobody waits.
        writer.populate();
        for offset in (0..bytes).step_by(PAGE) {
            // SAFETY: it is a word of the table, to which all access is atomic.
            let word = unsafe { AtomicU64::from_ptr(start.add(offset).cast_mut().cast()) };
            std::hint::black_box(word.load(Relaxed));
        }
        let protect = |access| {
            let length = bytes.next_multiple_of(HUGE_PAGE);
            // SAFETY: the range is the table's, and a write that it stops is made again.
            let failed = unsafe { libc::mprotect(start.cast_mut().cast(), length, access) } < 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        let moved = protect(libc::PROT_READ).and_then(|()| {
            // SAFETY: these are the table's bytes, which nobody can change now.
            writer.write(0, unsafe { std::slice::from_raw_parts(start, bytes) });
            table.move_into(file.as_fd())?;
            self.cover(bytes, writer.page());
            Ok(())
        });
        protect(READ_WRITE).expect("a table that stayed read-only would stop forwarding");
        moved
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        self.0.end.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

pub fn bytes_of(table: &dyn Recover) -> usize {
    8 * table.layout().words as usize
}

/// Returns the handler that it replaces.
fn install(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the handler makes only system calls.
    unsafe {
        let [mut action, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = (on_fault as *const ()).addr();
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, &mut earlier);
        earlier
    }
}

/// When it returns, the instruction that faulted runs again.
extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid description.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr()) };
    let covers = |slot: &&GuardedRange| {
        let start = slot.start.load(SeqCst);
        is_fault && start != 0 && (start..slot.end.load(SeqCst)).contains(&address.addr())
    };
    match SLOTS.iter().find(covers) {
        Some(_) if signal == libc::SIGSEGV => std::thread::sleep(Duration::from_micros(50)),
        Some(slot) if stand_in(slot, address) => {}
        // SAFETY: the action is one that the kernel gave, or else the default.
        _ => unsafe {
            let earlier = EARLIER_HANDLERS.get().map(|all| all[usize::from(signal != SIGNALS[0])]);
            libc::sigaction(signal, &earlier.unwrap_or(std::mem::zeroed()), std::ptr::null_mut());
            if !is_fault {
                libc::raise(signal);
            }
        },
    }
}

/// Replaces the pages from this address on. Of threads that fault together, one does it.
fn stand_in(slot: &GuardedRange, address: *mut c_void) -> bool {
    let from = address.map_addr(|address| address - address % slot.page.load(SeqCst));
    let length = slot.intact_end.fetch_min(from.addr(), SeqCst).saturating_sub(from.addr());
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
    // SAFETY: the range lies within the guarded mapping, whose owner allows zeros.
    length == 0 || unsafe { libc::mmap(from, length, READ_WRITE, flags, -1, 0) } != libc::MAP_FAILED
}

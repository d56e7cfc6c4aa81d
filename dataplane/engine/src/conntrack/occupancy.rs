//! Who uses how much of each table of connections, and what is whose fair share.
//!
//! A table is shared out equally among the networks that use it, and a network's part among its
//! services. Anybody may take more while there is room. The slots beyond `connections` are what
//! keeps a share free for its owner even then, so no open flow ever has to give way.

use std::io;

use super::{Frontend, NetworkId, Tracking};
use crate::table::atomic::{AtomicU64, Ordering::Relaxed};
use crate::table::{Memory, Meta, State};
use crate::wire::address::family;

/// The tables of connections, in two families.
const TABLES: usize = 2 * Tracking::ACCOUNTS;
/// The accounts of the tables that see both directions of a flow.
const TWO_WAY: [usize; 2] = [Tracking::Nat.accounts(), Tracking::Egress.accounts()];
/// A table's accounts: its total, then each network's, then each service's.
const ACCOUNTS: usize = 1 + NetworkId::LIMIT as usize + Meta::OWNERS as usize;
/// The frontends whose changes a thread can collect at once.
const PENDING: usize = 16;

fn table_of(frontend: &Frontend) -> usize {
    2 * frontend.tracking.accounts() + family(frontend.vip)
}

/// Entries by how firmly they hold their room. Closed ones don't.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub unproven: u64,
    /// They never give way.
    pub open: u64,
    /// Most of these are over, but nothing tells which.
    pub ending: u64,
}

impl Usage {
    pub fn flows(self) -> u64 {
        self.unproven + self.open
    }
}

/// The table, network and service to which a frontend's entries are charged.
#[derive(Clone, Copy)]
struct Payer(u64);

impl Payer {
    fn of(frontend: &Frontend) -> Self {
        let (table, network) = (table_of(frontend) as u64, u64::from(frontend.vip_network.0));
        Self(table << 48 | network << 32 | u64::from(frontend.service))
    }

    fn table(self) -> usize {
        (self.0 >> 48) as usize
    }

    fn accounts(self) -> [usize; 3] {
        let (network, service) = (usize::from((self.0 >> 32) as u16), self.0 as u32 as usize);
        [0, 1 + network, 1 + NetworkId::LIMIT as usize + service]
            .map(|at| self.table() * ACCOUNTS + at)
    }
}

/// What one thread has changed and not yet entered in the accounts, which all threads write.
#[derive(Default)]
pub struct Changes {
    /// A bit for each row that is in use.
    used: AtomicU64,
    /// A frontend, and by state how many more entries it has.
    rows: [(AtomicU64, [AtomicU64; 8]); PENDING],
}

pub struct Occupancy {
    /// `connections`, and a margin for entries that have died since the last sweep.
    capacity: u64,
    /// By frontend. It outlasts the frontend, whose entries do too.
    payers: Memory,
    highest_frontend: AtomicU64,
    /// The fields of a [`Usage`] for each account.
    accounts: Memory,
}

impl Occupancy {
    pub fn new(connections: u64) -> io::Result<Self> {
        Ok(Self {
            capacity: connections + connections / 8,
            payers: Memory::zeroed(Meta::OWNERS as usize)?,
            highest_frontend: AtomicU64::new(0),
            accounts: Memory::zeroed(3 * TABLES * ACCOUNTS)?,
        })
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Must come before the frontend's first entry.
    pub fn enrol(&self, frontend: &Frontend) {
        self.payers.words()[frontend.id as usize].store(Payer::of(frontend).0, Relaxed);
        self.highest_frontend.fetch_max(frontend.id.into(), Relaxed);
    }

    /// Notes one entry more or less.
    #[inline(always)]
    pub fn count(&self, changes: &Changes, meta: Meta, change: i64) {
        let row = meta.owner() as usize % PENDING;
        let (owner, counts) = &changes.rows[row];
        if owner.load(Relaxed) != u64::from(meta.owner()) {
            self.take_row(changes, row, meta.owner());
        }
        let count = &counts[meta.state() as usize];
        count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
    }

    #[inline(never)]
    fn take_row(&self, changes: &Changes, row: usize, frontend: u32) {
        self.enter_row(changes, row);
        changes.rows[row].0.store(frontend.into(), Relaxed);
        changes.used.store(changes.used.load(Relaxed) | 1 << row, Relaxed);
    }

    /// Enters a thread's changes. It must, before it lets go of its snapshot for long.
    #[inline(always)]
    pub fn enter(&self, changes: &Changes) {
        let mut used = changes.used.load(Relaxed);
        while used != 0 {
            self.enter_row(changes, used.trailing_zeros() as usize);
            used &= used - 1;
            changes.used.store(used, Relaxed);
        }
    }

    #[inline(never)]
    fn enter_row(&self, changes: &Changes, row: usize) {
        let (owner, counts) = &changes.rows[row];
        let frontend = owner.load(Relaxed) as usize;
        if frontend == 0 {
            return;
        }
        let payer = Payer(self.payers.words()[frontend].load(Relaxed));
        let sum = |states: &[State]| {
            states
                .iter()
                .map(|&state| counts[state as usize].load(Relaxed))
                .fold(0, u64::wrapping_add)
        };
        let mut usage = [
            sum(&[State::New, State::Opening]),
            sum(&[State::Confirmed, State::Adopted]),
            sum(&[State::Reset]),
        ];
        // Only where the second FIN is seen is a half-closed connection known to be open.
        let half_closed = &mut usage[if TWO_WAY.contains(&(payer.table() / 2)) { 1 } else { 2 }];
        *half_closed =
            half_closed.wrapping_add(sum(&[State::ClientFinished, State::ServerFinished]));
        for (field, change) in usage.into_iter().enumerate().filter(|&(_, change)| change != 0) {
            for account in payer.accounts() {
                self.accounts.words()[3 * account + field].fetch_add(change, Relaxed);
            }
        }
        counts.iter().chain([owner]).for_each(|word| word.store(0, Relaxed));
    }

    #[inline(always)]
    fn usage(&self, account: usize) -> Usage {
        // An entry's end may be entered before its start, by another thread.
        let field = |at: usize| {
            (self.accounts.words()[3 * account + at].load(Relaxed) as i64).max(0) as u64
        };
        Usage { unproven: field(0), open: field(1), ending: field(2) }
    }

    /// Of the table that has the frontend's connections.
    #[inline(always)]
    pub fn total(&self, frontend: &Frontend) -> Usage {
        self.usage(table_of(frontend) * ACCOUNTS)
    }

    /// The frontend's service's, in that table.
    pub fn of_service(&self, frontend: &Frontend) -> Usage {
        self.usage(Payer::of(frontend).accounts()[2])
    }

    /// A service's flows in all tables.
    pub fn flows_of(&self, service: u32) -> u64 {
        let account = 1 + NetworkId::LIMIT as usize + service as usize;
        (0..TABLES).map(|table| self.usage(table * ACCOUNTS + account).flows()).sum()
    }

    /// The entries that the frontend's service can count on.
    pub fn share(&self, sharers: &Sharers, frontend: &Frontend) -> u64 {
        let (networks, services) = sharers.of(frontend);
        (self.capacity / networks / services).max(1)
    }

    /// Whether the frontend's service, or all of its network, has less than its share.
    pub fn is_within_share(
        &self,
        sharers: &Sharers,
        frontend: &Frontend,
        measure: fn(Usage) -> u64,
    ) -> bool {
        let [_, network, service] =
            Payer::of(frontend).accounts().map(|at| measure(self.usage(at)));
        service < self.share(sharers, frontend) || network < self.capacity / sharers.of(frontend).0
    }

    /// What open flows leave of one and a half times the capacity of the frontend's table.
    fn left(&self, frontend: &Frontend) -> u64 {
        (3 * self.capacity / 2).saturating_sub(self.total(frontend).open)
    }

    /// Whether the frontend's service may have one more open flow. Beyond its share it may have twice
    /// what is left: the whole capacity if it is alone, and never the last room.
    pub fn admits(&self, sharers: &Sharers, frontend: &Frontend) -> bool {
        self.of_service(frontend).open < 2 * self.left(frontend)
            || self.is_within_share(sharers, frontend, |usage| usage.open)
    }

    /// Each table's.
    pub fn totals(&self) -> [Usage; TABLES] {
        std::array::from_fn(|table| self.usage(table * ACCOUNTS))
    }

    /// Whether a connection that was reset may be open again, though a new one may not.
    pub fn readmits(&self, frontend: &Frontend) -> bool {
        self.of_service(frontend).open < 2 * self.left(frontend) + self.capacity / 8
    }

    /// Starts from nothing, for all entries to be counted again.
    pub fn clear(&self) {
        let payers = self.payers.words()[..=self.highest_frontend.load(Relaxed) as usize]
            .iter()
            .map(|payer| Payer(payer.load(Relaxed)));
        for account in payers.filter(|payer| payer.0 != 0).flat_map(Payer::accounts) {
            self.accounts.words()[3 * account..][..3]
                .iter()
                .for_each(|field| field.store(0, Relaxed));
        }
    }
}

/// How many networks, and services on each, use each table.
#[derive(Default)]
pub struct Sharers {
    networks: [u32; TABLES],
    /// By network.
    services: Vec<[u32; TABLES]>,
}

impl Sharers {
    /// Takes the frontends of a service that tracks its flows.
    pub fn add(&mut self, frontends: &[Frontend]) {
        for table in 0..TABLES {
            if let Some(frontend) = frontends.iter().find(|it| table_of(it) == table) {
                let network = frontend.vip_network.index();
                self.services.resize(self.services.len().max(network + 1), [0; TABLES]);
                self.networks[table] += u32::from(self.services[network][table] == 0);
                self.services[network][table] += 1;
            }
        }
    }

    fn of(&self, frontend: &Frontend) -> (u64, u64) {
        let table = table_of(frontend);
        let services =
            self.services.get(frontend.vip_network.index()).map_or(0, |counts| counts[table]);
        (self.networks[table].max(1).into(), services.max(1).into())
    }
}

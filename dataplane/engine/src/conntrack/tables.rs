//! The tables that workers share: one for each kind of record, so that none can crowd out another.

use std::collections::BTreeSet;
use std::io;

use sidelane_api::config::{Protocol, Service};

use super::kinds::FamilyRecords;
use super::{Feature, RawEntry, RecordKind, Records, Tracking};
use crate::table::Keying;
use crate::wire::address::{Address, family, of_family};

/// A smaller table has no further windows to spill into.
const LEAST_CAPACITY: usize = 64;

/// Makes [`RecordKind`], which names a table, and [`Records`], which has them all, from the list of
/// kinds.
macro_rules! record_kinds {
    (
        per_family { $($kind:ident, $field:ident: $type:ident;)* }
        shared { $($shared_kind:ident, $shared_field:ident: $shared_type:ident;)* }
    ) => {
        /// Names one of the tables. A number is an [`Address::FAMILY`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum RecordKind {
            $($kind(usize),)*
            $($shared_kind,)*
        }

        impl RecordKind {
            pub const ALL: &[Self] = &[$(Self::$kind(0), Self::$kind(1),)* $(Self::$shared_kind,)*];

            /// `None` if the table serves both families.
            pub fn family(self) -> Option<usize> {
                match self {
                    $(Self::$kind(family))|* => Some(family),
                    $(Self::$shared_kind)|* => None,
                }
            }

            pub fn properties(self) -> &'static Properties {
                match self {
                    $(Self::$kind(_) => &$type::<Ipv4Addr>::PROPERTIES,)*
                    $(Self::$shared_kind => &$shared_type::PROPERTIES,)*
                }
            }

            pub fn record_type(self) -> &'static dyn AnyRecordType {
                match self {
                    $(Self::$kind(0) => &PhantomData::<$type<Ipv4Addr>>,)*
                    $(Self::$kind(_) => &PhantomData::<$type<Ipv6Addr>>,)*
                    $(Self::$shared_kind => &PhantomData::<$shared_type>,)*
                }
            }
        }

        pub struct FamilyRecords<A: Address> {
            $(pub $field: TableOf<$type<A>>,)*
        }

        impl<A: Address> FamilyRecords<A> {
            fn reserve(connections: usize, secret: [u64; 3]) -> io::Result<Self> {
                Ok(Self { $($field: Table::new($type::<A>::capacity(connections), secret)?,)* })
            }
        }

        pub struct Records {
            pub(super) v4: FamilyRecords<Ipv4Addr>,
            pub(super) v6: FamilyRecords<Ipv6Addr>,
            $(pub $shared_field: TableOf<$shared_type>,)*
        }

        impl Records {
            pub(super) fn reserve(connections: usize, secret: [u64; 3]) -> io::Result<Self> {
                Ok(Self {
                    v4: FamilyRecords::reserve(connections, secret)?,
                    v6: FamilyRecords::reserve(connections, secret)?,
                    $($shared_field: Table::new($shared_type::capacity(connections), secret)?,)*
                })
            }

            pub fn table(&self, kind: RecordKind) -> &dyn AnyTable {
                match kind {
                    $(RecordKind::$kind(0) => &self.v4.$field,)*
                    $(RecordKind::$kind(_) => &self.v6.$field,)*
                    $(RecordKind::$shared_kind => &self.$shared_field,)*
                }
            }
        }
    };
}
pub(super) use record_kinds;

impl Records {
    pub fn new(connections: usize, secret: [u64; 3]) -> io::Result<Self> {
        Self::reserve(connections.max(LEAST_CAPACITY), secret)
    }

    /// Removes an entry, unless its key has passed to another value, as a port may have.
    pub fn remove_exactly(&self, entry: &RawEntry) -> Option<()> {
        let table = self.table(entry.kind);
        let slot = table.locate(entry.owner, &entry.cells)?;
        let (meta, cells) = table.read(slot)?;
        (cells == entry.cells).then(|| _ = table.remove(slot, meta))
    }

    #[inline(always)]
    pub fn of<A: Address>(&self) -> &FamilyRecords<A> {
        of_family(&self.v4, &self.v6)
    }
}

impl RecordKind {
    /// The tables that a service needs. Some may come more than once.
    pub fn needed_by(service: &Service) -> Vec<Self> {
        let is_used =
            |&&protocol: &&Protocol| service.ports.iter().any(|it| it.protocol == protocol);
        let tracking = |&protocol| Feature::Tracking(Tracking::of(service, protocol));
        let features = [Feature::Forwarding]
            .into_iter()
            .chain(service.affinity.map(|_| Feature::Affinity))
            .chain(service.egress.as_ref().map(|_| Feature::Tracking(Tracking::Egress)))
            .chain(Protocol::ALL.iter().filter(is_used).map(tracking));
        let mut kinds = Vec::new();
        for family in service.vips.iter().map(|&vip| family(vip)).collect::<BTreeSet<_>>() {
            let of_family =
                Self::ALL.iter().filter(|it| it.family().is_none_or(|its| its == family));
            for feature in features.clone() {
                kinds.extend(of_family.clone().filter(|kind| kind.serves(feature)));
            }
        }
        kinds
    }

    pub fn serves(self, feature: Feature) -> bool {
        self.properties().needed_by.contains(&feature)
    }

    pub fn lists_connections(self) -> bool {
        self.properties().is_connection
    }

    pub fn keying(self) -> Keying {
        self.properties().keying
    }

    pub fn name(self) -> String {
        let prefix = self.family().map_or("", |family| ["ipv4_", "ipv6_"][family]);
        format!("{prefix}{}", self.properties().name)
    }
}

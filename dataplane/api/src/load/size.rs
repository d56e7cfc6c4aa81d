//! How large a document is, and the limits on that, which are the same for YAML and JSON.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::{MAX_BYTES, MAX_DEPTH, MAX_TEXT, MAX_VALUES};
use crate::validate::Problem;

/// What a document would take if its aliases were written out.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub values: usize,
    /// The lists and mappings among the values.
    pub collections: usize,
    pub bytes: usize,
}

/// A limit that a document is past.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Excess {
    Size,
    /// With the bytes that there are.
    Memory(u64),
}

impl Size {
    pub const VALUE: Self = Self { values: 1, collections: 0, bytes: 0 };
    pub const COLLECTION: Self = Self { values: 0, collections: 1, bytes: 0 };

    pub fn of_text(text: &str) -> Self {
        Self { bytes: text.len(), ..Self::default() }
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            values: self.values - earlier.values,
            collections: self.collections - earlier.collections,
            bytes: self.bytes - earlier.bytes,
        }
    }

    /// `room` is the memory that reading may take.
    pub fn grow(&mut self, by: Self, room: u64) -> Result<(), Excess> {
        self.values += by.values;
        self.collections += by.collections;
        self.bytes += by.bytes;
        // The tree and the model together, with lists that have grown to twice their length.
        let memory = 64 * self.values + 256 * self.collections + 2 * self.bytes;
        if self.values > MAX_VALUES || self.bytes > MAX_BYTES {
            Err(Excess::Size)
        } else if memory as u64 > room {
            Err(Excess::Memory(room))
        } else {
            Ok(())
        }
    }
}

impl Excess {
    pub fn problem(self) -> Problem {
        match self {
            Self::Size => {
                let cause = format_args!(
                    "with any aliases expanded, it is past the limit of {MAX_VALUES} values or {} MiB",
                    MAX_BYTES >> 20
                );
                Problem::new("", cause, "look for aliases of aliases, or shorten it")
            }
            Self::Memory(room) => Problem::new(
                "",
                format_args!("reading it takes more than the {} MiB of free memory", room >> 20),
                "give the balancer more memory, or make the change in smaller parts",
            ),
        }
    }
}

/// Whether the content is JSON that can be read without a tree. It keeps nothing of what it reads.
pub(super) fn is_plain_json(content: &[u8], room: u64) -> Result<bool, Excess> {
    let mut tally =
        JsonSizer { size: Size::default(), room, depth: 0, excess: None, may_be_list: false };
    let is_plain = content.len() <= MAX_BYTES
        && (&mut tally).deserialize(&mut serde_json::Deserializer::from_slice(content)).is_ok();
    tally.excess.map_or(Ok(is_plain), Err)
}

struct JsonSizer {
    size: Size,
    room: u64,
    depth: usize,
    excess: Option<Excess>,
    /// Whether the next value is that of a key which takes a list.
    may_be_list: bool,
}

/// serde_json takes a list for a mapping's values in order, and so `[]` for all the defaults. Lists
/// anywhere else are left to the reader of trees: a key that is missing here only costs time.
fn takes_list(key: &str) -> bool {
    matches!(
        key,
        "addresses"
            | "backends"
            | "clients"
            | "cores"
            | "delete"
            | "eal"
            | "groups"
            | "locality"
            | "nat_addresses"
            | "neighbors"
            | "networks"
            | "peers"
            | "ports"
            | "put"
            | "routes"
            | "services"
            | "unannounced"
            | "vips"
    )
}

impl JsonSizer {
    fn grow<E: de::Error>(&mut self, by: Size) -> Result<(), E> {
        self.excess = self.size.grow(by, self.room).err();
        require(self.excess.is_none())
    }

    fn descend<E: de::Error>(&mut self) -> Result<(), E> {
        self.depth += 1;
        require(self.depth <= MAX_DEPTH).and_then(|()| self.grow(Size::COLLECTION))
    }
}

/// The error's words are never shown: the reader of trees has better ones, and a place.
fn require<E: de::Error>(condition: bool) -> Result<(), E> {
    if condition { Ok(()) } else { Err(E::custom("past a limit")) }
}

impl<'de> DeserializeSeed<'de> for &mut JsonSizer {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        self.grow(Size::VALUE)?;
        from.deserialize_any(self)
    }
}

macro_rules! without_text {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for &mut JsonSizer {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    without_text!(visit_unit(), visit_bool(bool), visit_u64(u64), visit_i64(i64), visit_f64(f64));

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.may_be_list = takes_list(text);
        require(text.len() <= MAX_TEXT).and_then(|()| self.grow(Size::of_text(text)))
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut items: S) -> Result<(), S::Error> {
        require(std::mem::take(&mut self.may_be_list))?;
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {
            self.may_be_list = false;
        }
        self.depth -= 1;
        Ok(())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut entries: M) -> Result<(), M::Error> {
        self.descend()?;
        while entries.next_key_seed(&mut *self)?.is_some() {
            entries.next_value_seed(&mut *self)?;
        }
        self.depth -= 1;
        Ok(())
    }
}

//! The configuration's scalar values and their spellings.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Reads a `T` from its text, or from a number's.
pub(crate) struct FromText<T>(pub PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for FromText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Reads and writes a value as its text.
macro_rules! serde_as_text {
    ($name:ident) => {
        impl Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::config::FromText(std::marker::PhantomData))
            }
        }
    };
}
pub(crate) use serde_as_text;

/// Declares an enum of fixed words, read in any letter case. The first is the default.
macro_rules! words {
    ($name:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            #[default]
            $first,
            $($variant),*
        }

        impl $name {
            pub const ALL: &[Self] = &[Self::$first, $(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    Self::$first => $first_word,
                    $(Self::$variant => $word),*
                }
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let found = Self::ALL.iter().find(|word| letters(word.as_str()).eq(letters(text)));
                let choices = concat!($first_word $(, ", ", $word)*);
                found.copied().ok_or_else(|| format!("`{text}` is not known; use one of {choices}"))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }

        serde_as_text!($name);
    };
}

/// A word without its letter case and joiners, so that `FullNAT` and `full_nat` are `full-nat`.
fn letters(word: &str) -> impl Iterator<Item = u8> {
    word.bytes().filter(|byte| !b"-_ ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
}

words!(Protocol { Tcp = "tcp", Udp = "udp", Sctp = "sctp" });
words!(Mode { Dsr = "dsr", Ipip = "ipip", Gre = "gre", Gue = "gue", Dnat = "dnat", FullNat = "full-nat" });
words!(HashInput { Flow = "flow", Source = "source", Ports = "ports" });
words!(Announce { Arp = "arp", Bgp = "bgp", None = "none" });
words!(BackendState { Ready = "ready", Draining = "draining", Down = "down" });
words!(LocalityPolicy { Prefer = "prefer", Require = "require" });
words!(UnknownClient { Nowhere = "nowhere", Here = "here" });
words!(ProbeProtocol { Arp = "arp", Ping = "ping", Tcp = "tcp", Sctp = "sctp" });

impl Mode {
    pub fn is_nat(self) -> bool {
        matches!(self, Self::Dnat | Self::FullNat)
    }

    pub fn is_tunnel(self) -> bool {
        matches!(self, Self::Ipip | Self::Gre | Self::Gue)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// Whether this can be one interface's address: not zero, broadcast or multicast.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self.0 != [0; 6]
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bare = text.strip_prefix("0x").unwrap_or(text);
        let groups: Vec<&str> = bare.split([':', '-', '.', ' ']).collect();
        // BSD's tools leave out the leading zero of each byte.
        let short_bytes = groups.len() == 6 && groups.iter().all(|g| matches!(g.len(), 1 | 2));
        let even = groups.iter().all(|group| group.len() * groups.len() == 12);
        let digits: String = groups.iter().map(|group| format!("{group:0>2}")).collect();
        let well_formed = (short_bytes || even) && digits.bytes().all(|b| b.is_ascii_hexdigit());
        match u64::from_str_radix(&digits, 16).map(u64::to_be_bytes) {
            Ok([0, 0, bytes @ ..]) if well_formed && digits.len() == 12 => Ok(Self(bytes)),
            _ => Err(format!("`{text}` is not a MAC address; write it like 02:00:00:00:01:0b")),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, g] = self.0;
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}

serde_as_text!(Mac);

/// An inclusive range of ports: `80`, `5000-5999` or `any`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub const ANY: Self = Self { first: 1, last: u16::MAX };

    pub fn single(port: u16) -> Self {
        Self { first: port, last: port }
    }

    #[inline]
    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("any") {
            return Ok(Self::ANY);
        }
        let (first, last) = text.split_once(['-', '\u{2013}']).unwrap_or((text, text));
        // Tools that know only floating point write 80 as 80.0.
        let number = |port: &str| port.trim().trim_end_matches(".0").parse();
        match (number(first), number(last)) {
            (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(Self { first, last }),
            (Ok(first), Ok(last)) if 0 < last && last < first => {
                Err(format!("`{text}` runs backwards; write {last}-{first}"))
            }
            _ => Err(format!(
                "`{text}` is not a port; use 1 to 65535, a range like 5000-5999, or any"
            )),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::ANY => f.write_str("any"),
            Self { first, last } if first == last => write!(f, "{first}"),
            Self { first, last } => write!(f, "{first}-{last}"),
        }
    }
}

impl Serialize for PortRange {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.first == self.last {
            serializer.serialize_u16(self.first)
        } else {
            serializer.collect_str(self)
        }
    }
}

impl<'de> Deserialize<'de> for PortRange {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FromText(PhantomData))
    }
}

/// A length of time, written like `90s` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_duration(&text.to_ascii_lowercase())
            .map(Self)
            .map_err(|_| format!("`{text}` is not a duration; give a unit, as in 90s, 15m or 3h"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

serde_as_text!(Span);

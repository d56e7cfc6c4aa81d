//! The tags that a BGP route carries to the routers' policies.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::serde_as_text;

/// From IANA's registry. Each has 65535 as its first half.
const WELL_KNOWN: [(&str, u16); 7] = [
    ("no-export", 0xff01),
    ("no-advertise", 0xff02),
    ("no-export-subconfed", 0xff03),
    // What most routers call the one above.
    ("local-as", 0xff03),
    ("no-peer", 0xff04),
    ("graceful-shutdown", 0),
    ("blackhole", 666),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Community {
    /// RFC 1997.
    Standard(u16, u16),
    /// RFC 8092.
    Large(u32, u32, u32),
}

impl FromStr for Community {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_lowercase().replace('_', "-");
        if let Some(&(_, value)) = WELL_KNOWN.iter().find(|(name, _)| *name == word) {
            return Ok(Self::Standard(u16::MAX, value));
        }
        let numbers: Option<Vec<u32>> = text.split(':').map(|part| part.parse().ok()).collect();
        let remedy = match numbers.as_deref() {
            Some(&[asn, first, second]) => return Ok(Self::Large(asn, first, second)),
            Some(&[asn, value]) => match (asn.try_into(), value.try_into()) {
                (Ok(asn), Ok(value)) => return Ok(Self::Standard(asn, value)),
                _ => {
                    format!("keep both halves below 65536, or use a large one like {asn}:0:{value}")
                }
            },
            _ if text.contains([',', ' ']) => "write several as a list".into(),
            _ => {
                let names = WELL_KNOWN.map(|(name, _)| name).join(", ");
                format!("write it like 64512:100 or 64512:1:2, or use one of {names}")
            }
        };
        Err(format!("`{text}` is not a community; {remedy}"))
    }
}

impl fmt::Display for Community {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = WELL_KNOWN.iter().find(|&&(_, value)| *self == Self::Standard(u16::MAX, value));
        match (known, self) {
            (Some((name, _)), _) => f.write_str(name),
            (None, Self::Standard(asn, value)) => write!(f, "{asn}:{value}"),
            (None, Self::Large(asn, first, second)) => write!(f, "{asn}:{first}:{second}"),
        }
    }
}

serde_as_text!(Community);

//! Where in a configuration or a request a problem is.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::ops::Deref;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The steps of a key, written as it is printed: `key!(services[index].ports[0].target_port)`.
/// An expression in braces gives a field's name. It allocates nothing, so a check that finds no
/// problem doesn't pay for its key.
#[macro_export]
macro_rules! key {
    (@name { $name:expr }) => { $name };
    (@name $name:ident) => { stringify!($name) };
    ($($field:tt $([$index:expr])*).+) => {
        &[$(
            $crate::validate::KeyStep::Field($crate::key!(@name $field).into()),
            $($crate::validate::KeyStep::Index($index),)*
        )+] as &[$crate::validate::KeyStep]
    };
}

#[derive(Clone, Debug, PartialEq)]
pub enum KeyStep {
    Field(Cow<'static, str>),
    Index(usize),
}

/// The way from the top of a document to one value. It has no steps for the document as a whole.
/// In messages and in JSON it is a string such as `services[2].ports[0].target_port`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyPath(Vec<KeyStep>);

impl KeyPath {
    /// If it leads into an item of `list`: that item's position, and the steps within the item.
    pub fn item_of(&self, list: &[KeyStep]) -> Option<(usize, &[KeyStep])> {
        match self.strip_prefix(list)? {
            [KeyStep::Index(position), rest @ ..] => Some((*position, rest)),
            _ => None,
        }
    }

    /// The same place, seen from the structure that holds it at `parent`.
    pub fn under(self, parent: impl Into<Self>) -> Self {
        let own = self.0.into_iter().filter(|step| *step != KeyStep::Field("".into()));
        Self(parent.into().0.into_iter().chain(own).collect())
    }
}

impl Deref for KeyPath {
    type Target = [KeyStep];

    fn deref(&self) -> &[KeyStep] {
        &self.0
    }
}

impl From<&[KeyStep]> for KeyPath {
    fn from(steps: &[KeyStep]) -> Self {
        Self(steps.into())
    }
}

/// Reads the printed form.
impl From<&str> for KeyPath {
    fn from(text: &str) -> Self {
        fn last_index(part: &str) -> Option<(&str, usize)> {
            let (before, digits) = part.strip_suffix(']')?.rsplit_once('[')?;
            let index: usize = digits.parse().ok()?;
            (index.to_string() == digits).then_some((before, index))
        }
        let mut steps = Vec::new();
        for mut part in text.rsplit('.').filter(|_| !text.is_empty()) {
            while let Some((before, index)) = last_index(part) {
                steps.push(KeyStep::Index(index));
                part = before;
            }
            steps.push(KeyStep::Field(part.to_owned().into()));
        }
        steps.reverse();
        Self(steps)
    }
}

/// Fields may be a stranger's words, so this is [`legible`](super::legible).
impl Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for (position, step) in self.iter().enumerate() {
            match step {
                KeyStep::Field(name) if position == 0 => text += name,
                KeyStep::Field(name) => write!(text, ".{name}")?,
                KeyStep::Index(index) => write!(text, "[{index}]")?,
            }
        }
        f.write_str(&super::legible(text))
    }
}

impl Serialize for KeyPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for KeyPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.as_str().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_keeps_its_steps_through_json() {
        let key = KeyPath::from(key!(services[2].backends[0].target_ports.{80.to_string()}));
        let json = serde_json::to_string(&key).unwrap();
        assert_eq!(json, r#""services[2].backends[0].target_ports.80""#);
        let read: KeyPath = serde_json::from_str(&json).unwrap();
        assert_eq!(read, key);
        assert_eq!(read.item_of(key!(services)), Some((2, &key[2..])));
        assert_eq!(read.item_of(key!(services[2].ports)), None);
    }

    #[test]
    fn any_key_from_a_server_is_printed_as_it_came() {
        for text in ["", "[3].a", "a[1][2]", "a[01]", "a[+1]", "a[", "long...", ".", "--network"] {
            assert_eq!(KeyPath::from(text).to_string(), text);
        }
    }
}

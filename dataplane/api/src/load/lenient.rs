//! Reads the model from a tree. The model's types decide what each value means, so a quoted
//! number is a number, one value is a list of one, and an empty value is an absent one.

use std::fmt::Display;

use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor};

use super::error::quoted;
use super::tree::{YamlEntry, YamlNode, YamlValue};
use super::{MAX_TEXT, scalars};
use crate::config::one_or_many;
use crate::validate::{KeyStep, Problem};

pub(super) fn read<T: DeserializeOwned>(root: &YamlNode) -> Result<T, Problem> {
    // Top-level keys that start with `x-` are ignored, as a place to define anchors.
    let root = match &root.value {
        YamlValue::Map(entries) => {
            let kept = entries.iter().filter(|entry| !entry.key.starts_with("x-"));
            YamlValue::Map(kept.cloned().collect())
        }
        other => other.clone(),
    };
    T::deserialize(YamlReader(&root)).map_err(|refusal| refusal.0)
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ReadError(Problem);

impl ReadError {
    fn new(cause: impl Display, remedy: impl Display) -> Self {
        Self(Problem::new("", cause, remedy))
    }

    fn in_field(self, name: &str) -> Self {
        Self(self.0.under(&[KeyStep::Field(name.to_owned().into())][..]))
    }
}

impl de::Error for ReadError {
    /// The model's own parsers say "cause; remedy".
    fn custom<T: Display>(message: T) -> Self {
        let message = message.to_string();
        let (cause, remedy) = message.rsplit_once("; ").unwrap_or((&message, ""));
        Self::new(cause, remedy)
    }

    fn missing_field(field: &'static str) -> Self {
        Self::new("this key is required, and is missing or empty", format_args!("give `{field}`"))
            .in_field(field)
    }
}

#[derive(Clone, Copy)]
struct YamlReader<'a>(&'a YamlValue<'a>);

impl<'a> YamlReader<'a> {
    fn mismatch(self, wanted: &str, remedy: impl Display) -> ReadError {
        let found = match self.0 {
            YamlValue::Empty { .. } => "nothing".into(),
            YamlValue::Scalar(text) => quoted(text),
            YamlValue::List(_) => "a list".into(),
            YamlValue::Map(_) => "a mapping".into(),
        };
        ReadError::new(format_args!("expected {wanted} but found {found}"), remedy)
    }

    fn text(self) -> Result<&'a str, ReadError> {
        let remedy = match self.0 {
            YamlValue::Scalar(text) if text.len() <= MAX_TEXT => return Ok(text.trim()),
            YamlValue::Scalar(text) => {
                let cause = format_args!("{} is {} bytes long", quoted(text), text.len());
                let remedy = format_args!("shorten it to at most {MAX_TEXT}");
                return Err(ReadError::new(cause, remedy));
            }
            YamlValue::Empty { .. } => "fill it in or remove it",
            YamlValue::List(_) => "give a single value, without brackets or `-`",
            YamlValue::Map(_) => "give a single value, in quotes if it holds or ends in a colon",
        };
        Err(self.mismatch("one value", remedy))
    }

    fn number(self, most: u64) -> Result<u64, ReadError> {
        let number = scalars::whole_number(self.text()?).ok_or_else(|| {
            self.mismatch("a whole number", "write digits alone, with no sign or unit")
        })?;
        if number > most {
            let cause = format_args!("{number} is too large");
            return Err(ReadError::new(cause, format_args!("use at most {most}")));
        }
        Ok(number)
    }
}

macro_rules! numbers {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
            visitor.visit_u64(self.number(<$type>::MAX.into())?)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for YamlReader<'_> {
    type Error = ReadError;

    /// Whatever is not a number, a boolean or a collection is read from its text.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        let text = self.text()?;
        visitor.visit_str(text).map_err(|ReadError(problem)| {
            if !problem.remedy.is_empty() {
                let cause = problem.cause.replacen(&format!("`{text}`"), &quoted(text), 1);
                return ReadError::new(cause, problem.remedy);
            }
            // Only the address types come from other crates, which offer no remedy.
            let (cause, remedy) = scalars::address_advice(text);
            ReadError::new(format_args!("{} {cause}", quoted(text)), remedy)
        })
    }

    numbers!(deserialize_u8: u8, deserialize_u16: u16, deserialize_u32: u32, deserialize_u64: u64);

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        let value = scalars::boolean(self.text()?);
        visitor.visit_bool(value.ok_or_else(|| self.mismatch("a boolean", "write true or false"))?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        // Keys with empty values never get here.
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.0 {
            YamlValue::List(items) => {
                visitor.visit_seq(ListReader(items.iter().map(|item| &item.value).enumerate()))
            }
            one => visitor.visit_seq(ListReader(std::iter::once(one).enumerate())),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        match (name, self.0) {
            (one_or_many::NAME, YamlValue::List(_)) => self.deserialize_seq(visitor),
            (one_or_many::NAME, _) => visitor.visit_some(self),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ReadError> {
        match self.0 {
            YamlValue::Map(entries) => {
                visitor.visit_map(MapReader { rest: entries.iter(), current: None })
            }
            _ => Err(self.mismatch("a mapping", "write it like {key: value}")),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ReadError> {
        let YamlValue::Map(entries) = self.0 else {
            let remedy = format_args!("write `key: value` with the keys {}", known.join(", "));
            return Err(self.mismatch("a mapping", remedy));
        };
        if let Some(unknown) = entries.iter().find(|entry| !known.contains(&&*entry.key)) {
            return Err(unknown_key(&unknown.key, known));
        }
        entries.iter().try_for_each(refuse_blank_guard)?;
        self.deserialize_map(visitor)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 f32 f64 char str string bytes byte_buf unit unit_struct tuple
        tuple_struct enum identifier ignored_any
    }
}

/// Without these keys a guard is off, which a template that rendered nothing must not bring about.
fn refuse_blank_guard(YamlEntry { key, node }: &YamlEntry) -> Result<(), ReadError> {
    let YamlValue::Empty { is_blank: true } = node.value else { return Ok(()) };
    let (cause, remedy) = match &**key {
        "allow" => (
            "the list of allowed clients is blank",
            "list the clients, write `[]` to admit nobody, or remove the key to admit everyone",
        ),
        "password_file" => {
            ("it names no file", "give the file's path, or remove the key to use no password")
        }
        _ => return Ok(()),
    };
    Err(ReadError::new(cause, remedy).in_field(key))
}

fn unknown_key(key: &str, known: &[&'static str]) -> ReadError {
    let remedy = match scalars::nearest(key, known) {
        _ if key.contains(':') => "put a space after the colon".into(),
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("check its indentation, or use one of {}", known.join(", ")),
    };
    let key = quoted(key);
    ReadError::new(format_args!("the key {key} is not known"), remedy)
        .in_field(key.trim_matches('`'))
}

struct ListReader<I>(I);

impl<'de, 'a, I: Iterator<Item = (usize, &'a YamlValue<'a>)>> de::SeqAccess<'de> for ListReader<I> {
    type Error = ReadError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ReadError> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        let item = seed.deserialize(YamlReader(item));
        item.map(Some).map_err(|ReadError(it)| ReadError(it.under(&[KeyStep::Index(index)][..])))
    }
}

struct MapReader<'a> {
    rest: std::slice::Iter<'a, YamlEntry<'a>>,
    current: Option<&'a YamlEntry<'a>>,
}

impl<'de> de::MapAccess<'de> for MapReader<'_> {
    type Error = ReadError;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ReadError> {
        self.current = self.rest.find(|entry| !matches!(entry.node.value, YamlValue::Empty { .. }));
        let Some(YamlEntry { key, .. }) = self.current else { return Ok(None) };
        let read = seed.deserialize(YamlReader(&YamlValue::Scalar(key.as_ref().into())));
        read.map(Some).map_err(|refusal| refusal.in_field(key))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, ReadError> {
        let Some(YamlEntry { key, node }) = self.current else {
            return seed.deserialize(().into_deserializer());
        };
        seed.deserialize(YamlReader(&node.value)).map_err(|refusal| refusal.in_field(key))
    }
}

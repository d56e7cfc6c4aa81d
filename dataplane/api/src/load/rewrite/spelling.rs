//! Writes values as a person would in YAML.

use serde_json::{Map, Value};

/// On one line.
pub fn flow(value: &Value) -> String {
    match value {
        Value::String(text) => word(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(flow).collect::<Vec<_>>().join(", "))
        }
        Value::Object(entries) => {
            let entry = |(key, value)| format!("{}: {}", word(key), flow(value));
            format!("{{{}}}", name_first(entries).map(entry).collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

/// The lines of an entry of a mapping.
pub fn entry(key: &str, value: &Value) -> Vec<String> {
    match value.as_array().filter(|_| is_table(value)) {
        Some(items) => {
            let below = items.iter().flat_map(item).map(|line| format!("  {line}"));
            [format!("{}:", word(key))].into_iter().chain(below).collect()
        }
        None => vec![format!("{}: {}", word(key), flow(value))],
    }
}

/// The lines of an item of a list.
pub fn item(value: &Value) -> Vec<String> {
    let lines = match value.as_object().filter(|entries| entries.values().any(is_table)) {
        Some(entries) => name_first(entries).flat_map(|(key, value)| entry(key, value)).collect(),
        None => vec![flow(value)],
    };
    let marks = std::iter::once('-').chain(std::iter::repeat(' '));
    marks.zip(lines).map(|(mark, line)| format!("{mark} {line}")).collect()
}

fn is_table(value: &Value) -> bool {
    value[0].is_object()
}

fn name_first(entries: &Map<String, Value>) -> impl Iterator<Item = (&str, &Value)> {
    let others = entries.iter().filter(|(key, _)| *key != "name");
    entries.get_key_value("name").into_iter().chain(others).map(|(key, value)| (&**key, value))
}

fn word(text: &str) -> String {
    let is_plain = text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|each| each.is_ascii_alphanumeric() || "._/-".contains(each))
        && !text.eq_ignore_ascii_case("null");
    if is_plain { text.into() } else { Value::from(text).to_string() }
}
